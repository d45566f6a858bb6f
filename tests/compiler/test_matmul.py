import itertools

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, same


def whole(*shape, dtype=np.float32):
    """Small whole numbers, whose products and sums are exact in any order."""
    return np.round(normal(*shape) * 2).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("transposed", list(itertools.product([False, True], repeat=2)))
def test_every_ragged_edge(dtype, transposed):
    sizes = itertools.product([1, 2, 7, 13, 15], [1, 3, 16, 17, 47, 64, 65, 100], [1, 2, 17, 33])
    for m, n, k in [*sizes, (271, 530, 515), (600, 9, 1030), (5, 1100, 300)]:
        a, b = whole(m, k, dtype=dtype), whole(k, n, dtype=dtype)
        left, right = (td.asarray(x.T.copy()).T if t else td.asarray(x) for x, t in zip((a, b), transposed))
        same(left @ right, a @ b)


@pytest.mark.parametrize(
    "expression",
    [
        lambda a, b: a[::2, ::-1, 1::3] @ b[1::2, 2::3, ::-2],
        lambda a, b: a.transpose(1, 0, 2) @ b.transpose(2, 1, 0),
        lambda a, b: a[:, None] @ b[None, :2],
        lambda a, b: a[0] @ b,
        lambda a, b: a.swapaxes(0, 1).reshape(-1, 36) @ b[0],
        lambda a, b: a.swapaxes(0, 1).reshape(40, -1) @ b.reshape(-1, 40),
        lambda a, b: (a @ b).mT,
        lambda a, b: (a[:, :1] + 0 * a) @ b[..., :1],
    ],
)
def test_views_as_operands(expression, mode):
    a, b = whole(6, 40, 36), whole(6, 36, 40)
    same(mode(expression)(td.asarray(a), td.asarray(b)), expression(a, b))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.bool_, np.float16])
def test_other_dtypes(dtype):
    a, b = whole(5, 40, dtype=dtype), whole(40, 3, dtype=dtype)
    same(td.matmul(a, b), a @ b)


def test_narrow_floats_accumulate_in_float32():
    assert (td.ones((2, 4096), td.bfloat16) @ td.ones((4096, 2), td.bfloat16)).tolist() == [[4096] * 2] * 2


def test_nan_stays_in_its_row_and_column():
    a, b = whole(7, 19), whole(19, 21)
    a[6, 18], b[0, 20] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        same(td.matmul(a, b), (a[..., None] * b).sum(1))


def test_bias_and_activation_fuse_into_the_product():
    layer = td.jit(lambda x, w, b: td.nn.relu(x @ w.T + b))
    x, w, b = normal(700, 90), normal(130, 90), normal(130)
    assert layer.trace(x, w, b).explain().count("\nkernel ") == 1
    assert layer.trace(x, w, b).peak_memory == 700 * 130 * 4
    close(layer(x, w, b), np.maximum(x @ w.T + b, 0))
