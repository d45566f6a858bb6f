"""A vectorised quicksort, and the routines that are built on it."""

from treadle.backends.cpu.routines.sorting import positions as positions
from treadle.backends.cpu.routines.sorting import values as values
