"""The NumPy-style functions, composed from primitives."""

from typing import TYPE_CHECKING

from treadle.ops import advice as advice
from treadle.ops import (
    bits,
    contraction,
    conveniences,
    conversion,
    covariance,
    creation,
    cross_product,
    cumulative,
    datatypes,
    diagonals,
    elementwise,
    histograms,
    index_arrays,
    indexing,
    piecewise,
    products,
    quantization,
    ragged,
    reductions,
    repetition,
    searching,
    segments,
    sets,
    shapes,
    signals,
    sorting,
    stacking,
    statistics,
)
from treadle.ops import methods as methods  # importing it gives arrays their operators
from treadle.ops.bits import *
from treadle.ops.contraction import *
from treadle.ops.conveniences import *
from treadle.ops.conversion import *
from treadle.ops.covariance import *
from treadle.ops.creation import *
from treadle.ops.cross_product import *
from treadle.ops.cumulative import *
from treadle.ops.datatypes import *
from treadle.ops.diagonals import *
from treadle.ops.elementwise import *
from treadle.ops.histograms import *
from treadle.ops.index_arrays import *
from treadle.ops.indexing import *
from treadle.ops.piecewise import *
from treadle.ops.products import *
from treadle.ops.quantization import *
from treadle.ops.ragged import *
from treadle.ops.reductions import *
from treadle.ops.repetition import *
from treadle.ops.searching import *
from treadle.ops.segments import *
from treadle.ops.sets import *
from treadle.ops.shapes import *
from treadle.ops.signals import *
from treadle.ops.sorting import *
from treadle.ops.stacking import *
from treadle.ops.statistics import *

# A type checker cannot add these lists up. It would find this one empty, and then see no function in `td`.
if not TYPE_CHECKING:
    __all__ = []
    __all__ += bits.__all__
    __all__ += contraction.__all__
    __all__ += conveniences.__all__
    __all__ += conversion.__all__
    __all__ += covariance.__all__
    __all__ += creation.__all__
    __all__ += cumulative.__all__
    __all__ += datatypes.__all__
    __all__ += diagonals.__all__
    __all__ += elementwise.__all__
    __all__ += histograms.__all__
    __all__ += index_arrays.__all__
    __all__ += indexing.__all__
    __all__ += piecewise.__all__
    __all__ += products.__all__
    __all__ += quantization.__all__
    __all__ += ragged.__all__
    __all__ += reductions.__all__
    __all__ += repetition.__all__
    __all__ += searching.__all__
    __all__ += segments.__all__
    __all__ += sets.__all__
    __all__ += shapes.__all__
    __all__ += signals.__all__
    __all__ += sorting.__all__
    __all__ += stacking.__all__
    __all__ += statistics.__all__
    __all__ += cross_product.__all__
