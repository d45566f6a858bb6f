"""Linear algebra. Rows make their operands well conditioned, and are indifferent to the signs of vectors."""

import numpy as np
import scipy.linalg

import treadle as td
from tests.support.op_table.row import Op, both

SQUARE, TALL, WIDE = (2, 3, 3), (5, 3), (2, 4)


def spread(xp, x):
    """Near a diagonal matrix whose values are far apart."""
    rows, columns = x.shape[-2:]
    return x / 4 + xp.eye(rows, columns, dtype=x.dtype) * xp.arange(2, 2 + 2 * columns, 2, dtype=x.dtype)


def symmetric(xp, x):
    return spread(xp, (x + x.mT) / 2)


def flat(xp, parts):
    return xp.concat([xp.reshape(part, (-1,)) for part in parts])


def squares(name, prepare, shape, **options):
    return both(lambda xp, x: flat(xp, [y**2 for y in getattr(xp.linalg, name)(prepare(xp, x), **options)]), shape)


def of(name, prepare, shape, **options):
    return both(lambda xp, x: getattr(xp.linalg, name)(prepare(xp, x), **options), shape)


def as_given(xp, x):
    return x


def eig(xp, x):
    w, v = xp.linalg.eig(spread(xp, x))
    return xp.real(v * w[:, None] ** 2 @ xp.conj(v).mT)


OPS = {
    **{f"linalg.{n}": of(n, spread, SQUARE) for n in "inv det cond".split()},
    **{f"linalg.{n}": of(n, symmetric, SQUARE) for n in "cholesky eigvalsh".split()},
    **{f"linalg.{n}": of(n, spread, TALL) for n in "pinv svdvals".split()},
    **{f"linalg.{n}": of(n, as_given, SQUARE, offset=1) for n in "diagonal trace".split()},
    **{f"linalg.{n}": of(n, as_given, SQUARE) for n in "norm vector_norm matrix_norm".split()},
    "linalg.slogdet": squares("slogdet", spread, SQUARE),
    "linalg.eigh": squares("eigh", symmetric, SQUARE),
    "linalg.qr": squares("qr", spread, TALL),
    "linalg.svd": squares("svd", spread, WIDE, full_matrices=False),
    "linalg.eig": both(eig, SQUARE),
    "linalg.eigvals": both(lambda xp, x: xp.real(xp.linalg.eigvals(spread(xp, x)) ** 3).sum(-1), SQUARE),
    "linalg.solve": both(lambda xp, a, b: xp.linalg.solve(spread(xp, a), b), SQUARE, (4, 1, 3, 2)),
    "linalg.solve_triangular": Op(
        lambda a, b: td.linalg.solve_triangular(spread(td, a), b, lower=True),
        lambda a, b: scipy.linalg.solve_triangular(spread(np, a), b, lower=True),
        ((3, 3), (3,)),
    ),
    "linalg.cho_solve": Op(
        lambda c, b: td.linalg.cho_solve((spread(td, c), False), b),
        lambda c, b: scipy.linalg.cho_solve((spread(np, c), False), b),
        ((3, 3), (3, 2)),
    ),
    "linalg.lu_factor": Op(
        lambda x: td.linalg.lu_factor(spread(td, x)[:, ::-1]).lu,
        lambda x: scipy.linalg.lu_factor(spread(np, x)[:, ::-1])[0],
        (SQUARE,),
    ),
    "linalg.lu_solve": Op(
        lambda a, b: td.linalg.lu_solve(td.linalg.lu_factor(spread(td, a)[::-1]), b),
        lambda a, b: np.linalg.solve(spread(np, a)[::-1], b),
        ((3, 3), (3,)),
    ),
    "linalg.expm": Op(lambda x: td.linalg.expm(3 * x) / 99, lambda x: scipy.linalg.expm(3 * x) / 99, (SQUARE,)),
    "linalg.tridiagonal_solve": Op(
        lambda x, b: td.linalg.tridiagonal_solve(x[0] / 4, x[1] / 4 + 2, x[2] / 4, b),
        lambda x, b: np.linalg.solve(sum(map(np.diag, (x[0, 1:] / 4, x[1] / 4 + 2, x[2, :-1] / 4), (-1, 0, 1))), b),
        ((3, 4), (4, 2)),
    ),
    "linalg.lstsq": both(lambda xp, a, b: flat(xp, xp.linalg.lstsq(spread(xp, a), b)[:2]), TALL, (5, 2)),
    "linalg.matrix_rank": Op(
        td.linalg.matrix_rank, lambda x: np.int32(np.linalg.matrix_rank(x)), (TALL,), smooth=False
    ),
    "linalg.matrix_power": both(lambda xp, x: xp.linalg.matrix_power(spread(xp, x), -3), SQUARE),
    "linalg.cross": both(lambda xp, x, y: xp.linalg.cross(x, y, axis=-2), (2, 3, 4), (3, 1)),
    "linalg.outer": both(lambda xp, x, y: xp.linalg.outer(x, y), (3,), (4,)),
    "linalg.multi_dot": both(lambda xp, *xs: xp.linalg.multi_dot(xs), (3, 5), (5, 2), (2,)),
}
