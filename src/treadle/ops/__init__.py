"""The NumPy-style functions, composed from primitives."""

from treadle.ops import creation, cumulative, elementwise, indexing, products, reductions, shapes, sorting
from treadle.ops import methods as methods  # importing it gives arrays their operators
from treadle.ops.creation import *
from treadle.ops.cumulative import *
from treadle.ops.elementwise import *
from treadle.ops.indexing import *
from treadle.ops.products import *
from treadle.ops.reductions import *
from treadle.ops.shapes import *
from treadle.ops.sorting import *

__all__: list[str] = []
__all__ += creation.__all__
__all__ += cumulative.__all__
__all__ += elementwise.__all__
__all__ += indexing.__all__
__all__ += products.__all__
__all__ += reductions.__all__
__all__ += shapes.__all__
__all__ += sorting.__all__
