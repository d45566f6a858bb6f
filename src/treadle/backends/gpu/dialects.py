"""All that differs between OpenCL C and CUDA C++, as text that goes before the kernels."""

from __future__ import annotations

#: The threads in a work-group. It never varies, so that neither code nor the order of additions does.
GROUP = 256

_TYPES = """
typedef signed char i8; typedef short i16; typedef int i32; typedef long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32; typedef unsigned long u64;
typedef float f32; typedef double f64;
"""

OPENCL = f"""
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT OFF
{_TYPES}
#define KERNEL __kernel __attribute__((reqd_work_group_size({GROUP}, 1, 1)))
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local
#define LANE get_local_id(0)
#define GROUP_NUMBER get_group_id(0)
#define GROUP_COUNT get_num_groups(0)
#ifdef POCL_DEVICE_ADDRESS_BITS
// PoCL assumes that all threads agree on a branch that directly follows a barrier. This keeps the two apart.
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); __asm__ volatile("")
#else
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#endif
#define EXCHANGE atomic_xchg
#define f32_with_bits as_float
#define f64_with_bits as_double
#define bits_of_f32 as_uint
#define bits_of_f64 as_ulong
static inline u16 bits_of_half(f32 x) {{ u16 bits; vstore_half_rte(x, 0, (half*)&bits); return bits; }}
static inline f32 half_with_bits(u16 bits) {{ return vload_half(0, (const half*)&bits); }}
"""

CUDA = f"""
{_TYPES}
#define KERNEL extern "C" __global__ __launch_bounds__({GROUP})
#define GLOBAL
#define LOCAL
#define SHARED __shared__
#define LANE threadIdx.x
#define GROUP_NUMBER blockIdx.x
#define GROUP_COUNT gridDim.x
#define BARRIER __syncthreads()
#define EXCHANGE atomicExch
#define f32_with_bits __uint_as_float
#define f64_with_bits(bits) __longlong_as_double((i64)(bits))
#define bits_of_f32 __float_as_uint
#define bits_of_f64(x) ((u64)__double_as_longlong(x))
__device__ inline u16 bits_of_half(f32 x) {{ u16 h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }}
__device__ inline f32 half_with_bits(u16 h) {{ f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }}
"""
