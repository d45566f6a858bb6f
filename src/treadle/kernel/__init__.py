"""Blocked kernels, written in Python and compiled like everything else. The conventions are those of JAX's Pallas."""

from treadle.kernel.calling import call
from treadle.kernel.language import cdiv, num_programs, program_id, when
from treadle.kernel.specs import BlockSpec
from treadle.ops.index_parser import ds

__all__ = ["BlockSpec", "call", "cdiv", "ds", "num_programs", "program_id", "when"]
