"""Running totals, sorting, and updates at positions that repeat or are out of range."""

import numpy as np

import treadle as td
from tests.support.op_table.basics import CUBE, ROWS
from tests.support.op_table.row import Op, both

STRAYS = np.array([2, 7, 0, -4, 2, 3])
INSIDE = np.array([0, 2, 4])


def combined(ufunc, x, index, value):
    x = x.copy()
    ufunc.at(x, index, value) if ufunc else x.__setitem__(index, value)
    return x


UPDATES = {"set": None, "add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}

OPS = {
    **{
        f"{n} on axis {axis}": both(lambda xp, x, n=n, axis=axis: getattr(xp, n)(x, axis))
        for n in ("cumsum", "cumprod", "sort")
        for axis in (0, 1, None)
    },
    "cumulative_sum": both(lambda xp, x: xp.cumulative_sum(x, axis=1, include_initial=True), CUBE),
    "cumulative_prod": both(lambda xp, x: xp.cumulative_prod(x.T, axis=1, include_initial=True), CUBE),
    "cummax": Op(lambda x: td.cummax(x, 1), lambda x: np.maximum.accumulate(x, 1)),
    "cummin": Op(lambda x: td.cummin(x, 0), lambda x: np.minimum.accumulate(x, 0)),
    "argsort": both(lambda xp, x: xp.argsort(x, 1), CUBE, smooth=False),
    "partition": both(lambda xp, x: xp.sort(xp.partition(x, 7)[:, :7])),
    "argpartition": both(lambda xp, x: xp.argpartition(x, (0, -1), 1)[:, [0, -1]], CUBE, smooth=False),
    "lexsort": both(lambda xp, x, y: xp.lexsort((x, xp.floor(y))), (3, 19), (3, 19), smooth=False),
    "top_k": Op(lambda x: td.top_k(x, 4).values, lambda x: -np.sort(-x)[:, :4]),
    "searchsorted": both(lambda xp, x, y: xp.searchsorted(xp.sort(x), y), (11,), (3, 19), smooth=False),
    **{
        f"{n} at": Op(
            lambda x, y, n=n: getattr(x.at[ROWS], n)(y),
            lambda x, y, n=n: combined(UPDATES[n], x, ROWS, y),
            ((3, 19), (4, 19)),
        )
        for n in ("multiply", "min", "max")
    },
    **{
        f"{n}, dropping": Op(
            lambda x, y, n=n: getattr(x.at[STRAYS], n)(y, mode="drop"),
            lambda x, y, n=n: combined(UPDATES[n], x, STRAYS[INSIDE], y[INSIDE]),
            ((3, 5), (6, 5)),
        )
        for n in UPDATES
    },
    "set, clipping": Op(
        lambda x, y: x.at[STRAYS].set(y, mode="clip"),
        lambda x, y: combined(None, x, STRAYS.clip(0, 2), y),
        ((3, 5), (6, 5)),
    ),
    "get, clipping": Op(lambda x: x.at[STRAYS, ::2].get(mode="clip"), lambda x: x[STRAYS.clip(0, 2), ::2]),
    "get, filling": Op(
        lambda x: x.at[td.ds(-1, 5), 3].get(mode="fill", fill_value=9), lambda x: np.pad(x[:, 3], 1, constant_values=9)
    ),
    "segment_sum": Op(
        lambda x: td.segment_sum(x, [4, 0, 4], 6), lambda x: combined(np.add, np.zeros((6, 19)), [4, 0, 4], x)
    ),
}
