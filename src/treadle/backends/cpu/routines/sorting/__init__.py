"""A vectorised quicksort, and the routines that are built on it. `compiler/routines/quicksort.py` says how they fit."""

from treadle.backends.cpu.routines.sorting import buckets as buckets
from treadle.backends.cpu.routines.sorting import counting as counting
from treadle.backends.cpu.routines.sorting import ties as ties
from treadle.backends.cpu.routines.sorting import values as values
