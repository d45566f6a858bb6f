"""The GPU's code for each routine. Importing a module here registers its code."""

from treadle.backends.gpu.routines import gemm as gemm
from treadle.backends.gpu.routines import sort as sort
from treadle.backends.gpu.routines.registry import ROUTINES as ROUTINES
