"""Repeating, joining, diagonals and contractions."""

import numpy as np

import treadle as td
from tests.support.op_table.row import Op, both, named

CUBE = (4, 3, 5)
MODES = ("edge", "reflect", "symmetric", "wrap")


def einsum(subscripts, *shapes):
    return both(lambda xp, *xs: xp.einsum(subscripts, *xs), *shapes)


OPS = {
    "linspace": both(lambda xp, x, y: xp.linspace(x, y, 4), (3,), (2, 1)),
    "logspace": both(lambda xp, x, y: xp.logspace(x, y, 4, base=2, endpoint=False), (2,), (1,)),
    "meshgrid": both(lambda xp, x, y: xp.stack(xp.meshgrid(x, y)), (3,), (4,)),
    "tile": both(lambda xp, x: xp.tile(x, (2, 1, 3)), (3, 4)),
    "roll": both(lambda xp, x: xp.roll(xp.roll(x, (1, -7), (0, 2)), 4), CUBE),
    **{f"pad, {mode}": both(lambda xp, x, mode=mode: xp.pad(x, ((1, 0), (2, 9)), mode), (3, 4)) for mode in MODES},
    "rot90": both(lambda xp, x: xp.rot90(x, 3, (2, 0)), CUBE),
    "hstack and vstack": both(lambda xp, x, y: xp.vstack([xp.hstack([x, y]), xp.append(y, x)]), (3,), (2,)),
    "column_stack": both(lambda xp, x, y: xp.column_stack([x, y]), (3,), (3, 2)),
    "array_split": both(lambda xp, x: xp.array_split(xp.atleast_2d(xp.ravel(xp.copy(x))), 5, 1)[2]),
    "diag": both(lambda xp, x: xp.diag(xp.diag(x, 1), -2), (3, 5)),
    "diagonal": both(lambda xp, x: xp.diagonal(x, -1, 2, 0), CUBE),
    "trace": named("trace", CUBE),
    "inner": named("inner", (2, 5), CUBE),
    "kron": named("kron", (2, 3), (2, 1, 2)),
    "tensordot": both(lambda xp, x, y: xp.tensordot(x, y, ((2, 0), (0, -1))), CUBE, (5, 2, 4)),
    "ragged_dot": Op(
        lambda x, w: td.ragged_dot(x, w, [4, 0, 9]),
        lambda x, w: np.concatenate([x[:4] @ w[0], x[4:13] @ w[2], np.zeros((len(x) - 13, 2))]),
        ((19, 5), (3, 5, 2)),
    ),
    "einsum, batched": einsum("...ij,k...j->ki...", (2, 1, 3, 4), (5, 2, 4)),
    "einsum, repeated": einsum("iji,j", (3, 2, 3), (2,)),
    "einsum, three operands": einsum("ab,cd,bc->da", (2, 3), (4, 5), (3, 4)),
}
