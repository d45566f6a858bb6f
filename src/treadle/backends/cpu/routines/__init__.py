"""The CPU's code for each routine. Importing a module here registers its code."""

from treadle.backends.cpu.routines import attention as attention
from treadle.backends.cpu.routines import direct_conv as direct_conv
from treadle.backends.cpu.routines import fft as fft
from treadle.backends.cpu.routines import gemm as gemm
from treadle.backends.cpu.routines import linalg as linalg
from treadle.backends.cpu.routines import quantized as quantized
from treadle.backends.cpu.routines import ragged as ragged
from treadle.backends.cpu.routines import selection as selection
from treadle.backends.cpu.routines import small_gemm as small_gemm
from treadle.backends.cpu.routines import sort as sort
from treadle.backends.cpu.routines import sorting as sorting
from treadle.backends.cpu.routines import winograd as winograd
