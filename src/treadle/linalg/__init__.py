"""Linear algebra on stacks of matrices: the array API standard's extension, and NumPy's additions."""

from numpy.linalg import LinAlgError

from treadle.linalg.determinants import det, slogdet
from treadle.linalg.eigen import eig, eigh, eigvals, eigvalsh
from treadle.linalg.exponential import expm
from treadle.linalg.least_squares import lstsq, matrix_rank, pinv
from treadle.linalg.lu import lu_factor, lu_solve
from treadle.linalg.norms import cond, matrix_norm, norm, vector_norm
from treadle.linalg.products import diagonal, matrix_power, multi_dot, outer, trace
from treadle.linalg.singular import svd, svdvals
from treadle.linalg.solving import cho_solve, inv, solve, solve_triangular
from treadle.linalg.triangular import cholesky, qr
from treadle.linalg.tridiagonal import tridiagonal_solve
from treadle.ops import cross, matmul, matrix_transpose, tensordot, vecdot

__all__ = [
    "LinAlgError",
    "cho_solve",
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "expm",
    "inv",
    "lstsq",
    "lu_factor",
    "lu_solve",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "tridiagonal_solve",
    "vecdot",
    "vector_norm",
]
