"""The special functions. Their accuracy over the whole domain is in tests/special."""

import scipy.special

import treadle as td
from tests.support.op_table.basics import PAIR
from tests.support.op_table.row import Op


def row(name, arguments=lambda *xs: xs, shapes=((3, 19),), positive=True):
    ours, theirs = (getattr(module, name) for module in (td.special, scipy.special))
    return Op(lambda *xs: ours(*arguments(*xs)), lambda *xs: theirs(*arguments(*xs)), shapes, positive)


OPS = {
    **{n: row(n) for n in "gammaln gamma digamma erfcx".split()},
    **{n: row(n, positive=False) for n in "ndtr log_ndtr expit i0 i1 i0e i1e".split()},
    **{n: row(n, lambda x: [x / 4]) for n in "erfinv erfcinv ndtri logit".split()},
    **{n: row(n, shapes=PAIR) for n in "betaln xlogy xlog1py gammainc gammaincc".split()},
    "polygamma": row("polygamma", lambda x: [2, x]),
    "betainc": row("betainc", lambda a, x: [a, 1.5, x / 4], PAIR),
}
