"""Cases, polynomials, segments, and what runs backwards or moves by a computed shift."""

import numpy as np
import scipy.special

import treadle as td
from tests.support.op_table.row import Op, both, named

IDS = np.array([2, 0, 2, 1, 0, 2])
PLACES = np.array([[3, 0], [1, 1], [-1, 2]])


def by_segments(name):
    return Op(
        lambda x: getattr(td, f"segment_{name}")(x, IDS, 3),
        lambda x: np.stack([getattr(np, name)(x[segment == IDS], 0) for segment in range(3)]),
        ((6, 19),),
    )


def backwards(name, ufunc):
    return Op(lambda x: getattr(td, name)(x, 1, reverse=True), lambda x: ufunc.accumulate(x[:, ::-1], 1)[:, ::-1])


def put(x, values):
    result = x.copy()
    np.put_along_axis(result, PLACES, values, 1)
    return result


def subtracted(x, values):
    result = x.copy()
    np.subtract.at(result, IDS, values)
    return result


def signed(logsumexp):
    def function(x, b):
        size, sign = logsumexp(x, -1, b=b, return_sign=True)
        return size * sign

    return function


OPS = {
    "cbrt": named("cbrt"),
    "sinc": named("sinc"),
    "polyval": named("polyval", (5,), (3, 19)),
    "select": both(lambda xp, x, y: xp.select([x > 1, x > y], [x * y, y], 0.25), (3, 19), (19,)),
    "nanprod": both(lambda xp, x: xp.nanprod(xp.where(x > 1, xp.nan, x), 0)),
    "ix_": both(lambda xp, x: x[xp.ix_([True, False, True], [4, 0, 4])]),
    "triu_indices": both(lambda xp, x: x[xp.triu_indices(3, 1, 4)] * x[xp.tril_indices(3)]),
    "hanning": Op(lambda x: x * td.hanning(x.shape[1], x.dtype), lambda x: x * np.hanning(x.shape[1])),
    "put_along_axis": Op(lambda x, values: td.put_along_axis(x, PLACES, values, 1), put, ((3, 19), (2,))),
    "at, subtract": Op(lambda x, values: td.asarray(x).at[IDS].subtract(values), subtracted, ((3, 19), (6, 1))),
    "roll, computed": both(lambda xp, x: xp.roll(x, (xp.argmax(x), -xp.argmin(x)), (0, 1))),
    "view": both(lambda xp, x: x.copy().view(xp.int8)[:, x.itemsize - 1 :: x.itemsize] < 0, smooth=False),
    "logsumexp, weighted": Op(
        lambda x, b: td.logsumexp(x, 0, b), lambda x, b: scipy.special.logsumexp(x, 0, b), ((19,), (3, 19)), True
    ),
    "logsumexp, signed": Op(signed(td.logsumexp), signed(scipy.special.logsumexp), ((3, 5), (5,))),
    **{f"segment_{name}": by_segments(name) for name in ("max", "min", "prod")},
    "cumsum, reversed": backwards("cumsum", np.add),
    "cumprod, reversed": backwards("cumprod", np.multiply),
    "cummax, reversed": backwards("cummax", np.maximum),
    "cummin, reversed": backwards("cummin", np.minimum),
}
