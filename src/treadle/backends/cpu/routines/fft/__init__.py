"""The code of the Fourier transforms."""

from treadle.backends.cpu.routines.fft import code as code
from treadle.backends.cpu.routines.fft import static as static
