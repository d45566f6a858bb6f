"""The code of the factorisations. Importing a module here registers its code."""

from treadle.backends.cpu.routines.linalg import blocked as blocked
from treadle.backends.cpu.routines.linalg import small as small
from treadle.backends.cpu.routines.linalg import triangular as triangular
