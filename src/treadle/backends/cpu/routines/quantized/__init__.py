"""The code of products with quantised weights."""

from treadle.backends.cpu.routines.quantized import gemm as gemm
from treadle.backends.cpu.routines.quantized import rounding as rounding
