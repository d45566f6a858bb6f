"""Treadle: lazy, differentiable arrays that compile to vectorised, threaded native code."""

import typing as _typing
from math import e, inf, nan, pi

from treadle import _moved
from treadle import ops as _ops
from treadle import storage as _storage
from treadle.compiler.sublinear import SublinearMemoryConfig
from treadle.core.array import Array
from treadle.core.ref import Ref
from treadle.core.requests import (
    async_eval,
    clear_cache,
    eval,
    get_active_memory,
    get_cache_memory,
    get_peak_memory,
    reset_peak_memory,
    set_cache_limit,
    set_memory_limit,
    set_num_threads,
    synchronize,
)
from treadle.core.streams import (
    cpu,
    default_device,
    default_stream,
    gpu,
    is_available,
    new_stream,
    set_default_device,
    stream,
)
from treadle.export import load_program
from treadle.importers import from_onnx, from_torch
from treadle.ir.dtypes import (
    bfloat16,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from treadle.ir.dtypes import bool_ as bool
from treadle.ir.errors import AxisError, CheckError, DTypeError, MemoryBudgetError, ShapeError, TraceError
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.node import Node
from treadle.ops import *
from treadle.ops import datatypes as _datatypes
from treadle.program.callbacks import debug_callback, pure_callback
from treadle.program.jit import RetraceWarning, eval_shape, jit
from treadle.program.program import Program, RefEffect
from treadle.program.signature import ShapeDtype
from treadle.runtime.stream import Device, Stream
from treadle.storage import *
from treadle.transforms.autocasting import autocast
from treadle.transforms.autodiff import grad, jvp, linearize, value_and_grad, vjp
from treadle.transforms.checkpointing import checkpoint
from treadle.transforms.control_flow import cond, fori_loop, scan, switch, while_loop
from treadle.transforms.custom import custom_jvp, custom_vjp
from treadle.transforms.debugging import debug_nans, disable_jit
from treadle.transforms.default_dtype import default_dtype, get_default_dtype, set_default_dtype
from treadle.transforms.effects import assert_equal, check, debug_print
from treadle.transforms.implicit import custom_linear_solve, custom_root
from treadle.transforms.jacobians import hessian, jacfwd, jacrev
from treadle.transforms.naming import named_scope
from treadle.transforms.sequences import associative_scan, map
from treadle.transforms.vectorize import vmap

from treadle import distributed, fft, kernel, linalg, nn, optim, random, special, tree  # isort: skip

__version__ = "0.1.0"

__array_api_version__ = _datatypes.API_VERSION

newaxis = None


def __array_namespace_info__() -> _datatypes.NamespaceInfo:
    """The devices, dtypes and capabilities of this namespace of the array API standard."""
    return _datatypes.NamespaceInfo()


__all__ = [
    "Array",
    "AxisError",
    "CheckError",
    "DTypeError",
    "Device",
    "Graph",
    "MemoryBudgetError",
    "Node",
    "Program",
    "Ref",
    "RefEffect",
    "RetraceWarning",
    "ShapeDtype",
    "ShapeError",
    "Stream",
    "SublinearMemoryConfig",
    "TraceError",
    "assert_equal",
    "associative_scan",
    "async_eval",
    "autocast",
    "bfloat16",
    "bool",
    "check",
    "checkpoint",
    "clear_cache",
    "complex64",
    "complex128",
    "cond",
    "cpu",
    "custom_jvp",
    "custom_linear_solve",
    "custom_root",
    "custom_vjp",
    "debug_callback",
    "debug_nans",
    "debug_print",
    "default_device",
    "default_dtype",
    "default_stream",
    "disable_jit",
    "distributed",
    "e",
    "eval",
    "eval_shape",
    "fft",
    "float16",
    "float32",
    "float64",
    "fori_loop",
    "from_onnx",
    "from_torch",
    "get_active_memory",
    "get_cache_memory",
    "get_default_dtype",
    "get_peak_memory",
    "gpu",
    "grad",
    "hessian",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_available",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "kernel",
    "linalg",
    "linearize",
    "load_program",
    "map",
    "named_scope",
    "nan",
    "new_stream",
    "newaxis",
    "nn",
    "optim",
    "pi",
    "pure_callback",
    "random",
    "reset_peak_memory",
    "scan",
    "set_cache_limit",
    "set_default_device",
    "set_default_dtype",
    "set_memory_limit",
    "set_num_threads",
    "special",
    "stream",
    "switch",
    "synchronize",
    "tree",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]  # fmt: skip
if not _typing.TYPE_CHECKING:
    __all__ += _ops.__all__
    __all__ += _storage.__all__

_ops.advice.advise_on_names(
    "treadle", "treadle.fft", "treadle.linalg", "treadle.nn", "treadle.optim", "treadle.random", "treadle.special"
)
_moved.keep_old_names()
