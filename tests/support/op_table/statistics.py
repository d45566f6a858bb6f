"""Quantiles, averages, and results whose size depends on values."""

import numpy as np

import treadle as td
from tests.support.op_table.row import Op, both, named

CUBE = (4, 3, 5)
COUNTS = np.array([2, 0, 3])
KNOTS = np.array([-1.0, -0.25, 0.5, 1.25], np.float32)
HOLES = np.arange(19) % 4 == 1


def first(values, size):
    return np.pad(values[:size], (0, max(size - len(values), 0)))


OPS = {
    **{n: named(n) for n in "deg2rad rad2deg nan_to_num median ptp".split()},
    **{
        n: both(lambda xp, x, n=n: getattr(xp, n)(xp.where(HOLES, np.nan, x), 1))
        for n in "nansum nanmean nanmax nanmin nanvar nanstd nanmedian".split()
    },
    **{
        f"{n}, where and initial": both(lambda xp, x, y, n=n: getattr(xp, n)(x, 1, where=HOLES, initial=y), (3, 19), ())
        for n in "sum prod max min".split()
    },
    "mean, where": both(lambda xp, x: xp.mean(xp.where(HOLES, x, np.nan), 1, where=HOLES)),
    "digitize": both(lambda xp, x, shift: xp.digitize(x, KNOTS + shift / 16), (3, 19), (4,), smooth=False),
    "round to decimals": both(lambda xp, x: xp.round(x * 8, 1)),
    "vecdot": both(lambda xp, x, y: xp.vecdot(x, y, axis=-2), CUBE, (3, 1)),
    "vdot": named("vdot", (2, 3), (6,)),
    "diff": both(lambda xp, x, y: xp.diff(x, 2, 0, prepend=y, append=1.5), (3, 4), (2, 4)),
    "quantile": both(lambda xp, x: xp.quantile(x, [0, 0.3, 1], (2, 0), keepdims=True), CUBE),
    "quantile, by its fraction": both(lambda xp, x, q: xp.quantile(x, q / 3, 1), (3, 19), (2,), positive=True),
    "percentile": both(lambda xp, x: xp.percentile(x, 40, 1, method="midpoint")),
    "nanquantile": both(
        lambda xp, x, q: xp.nanquantile(xp.where(HOLES, np.nan, x), q / 3, 1), (3, 19), (2,), positive=True
    ),
    "nanpercentile": both(lambda xp, x: xp.nanpercentile(xp.where(HOLES, np.nan, x), 30, keepdims=True)),
    "average": both(lambda xp, x, w: xp.average(x, (2, 0), w), CUBE, (5, 4), positive=True),
    "interp": both(lambda xp, x, shift, y: xp.interp(x, KNOTS + shift / 16, y, right=2), (3, 19), (4,), (4,)),
    "trapezoid": both(lambda xp, y, x: xp.trapezoid(y, x, axis=1), CUBE, (3,)),
    "gradient": both(lambda xp, x: xp.stack(xp.gradient(x, [-1, 0.25, 0.5, 2], 0.5, axis=(0, 2))), CUBE),
    "convolve": named("convolve", (19,), (4,)),
    "correlate": named("correlate", (4,), (19,)),
    "cov": both(lambda xp, x, y: xp.cov(x, y, rowvar=False), (19, 3), (19,)),
    "corrcoef": both(lambda xp, x: xp.corrcoef(x)),
    "histogram": both(lambda xp, x: xp.histogram(x, 7, (-1, 1.5))[0], smooth=False),
    "histogram of weights": both(lambda xp, w: xp.histogram(KNOTS, 3, density=True, weights=w)[0], (4,), positive=True),
    "repeat": both(lambda xp, x: xp.repeat(x, 2, 1), CUBE),
    "repeat by counts": both(lambda xp, x: xp.repeat(x, COUNTS, 1), CUBE),
    "bincount": Op(lambda w: td.bincount(COUNTS, w, size=5), lambda w: np.bincount(COUNTS, w, 5), ((3,),)),
    "count_nonzero": both(lambda xp, x: xp.count_nonzero(x > 0, axis=1), smooth=False),
    "nonzero": Op(lambda x: td.nonzero(x > 0, size=29)[1], lambda x: first(np.nonzero(x > 0)[1], 29), smooth=False),
    "isin": both(lambda xp, x, y: xp.isin(xp.floor(x * 50), xp.floor(y * 50)), (3, 19), (70,), smooth=False),
    "unique": Op(lambda x: td.unique(x, size=60, fill_value=0), lambda x: first(np.unique(x), 60)),
}
