import copy
import pickle

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import normal, same
from tests.support.quantized import random_weights

#: Half a step, and the rounding of the scale.
BOUNDS = {8: 1.005 / 254, 4: 1.005 / 14}

pytestmark = pytest.mark.parametrize("bits", [8, 4])


def assert_within_bound(q, w):
    w = np.asarray(w, np.float64)
    shape = (*w.shape[:-1], w.shape[-1] // q.group_size, q.group_size)
    errors, peaks = abs(np.asarray(td.dequantize(q), np.float64) - w).reshape(shape), abs(w).reshape(shape).max(-1)
    rounding = float(td.finfo(q.dtype).eps) / 2
    assert (errors.max(-1) <= peaks * (BOUNDS[q.bits] + rounding)).all()


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("shape", "group_size"), [((37, 96), 32), ((3, 64), 64), ((64,), 16), ((2, 17, 30), 10), ((0, 32), 32), ((4, 0), 8)]
)
def test_each_weight_moves_by_half_a_step_at_most(bits, shape, group_size):
    w = normal(*shape)
    q = td.quantize(w, bits=bits, group_size=group_size)
    assert (q.shape, q.dtype, q.bits, q.group_size, q.ndim, q.size) == (
        shape,
        w.dtype,
        bits,
        group_size,
        w.ndim,
        w.size,
    )
    assert_within_bound(q, w)


def test_rows_of_any_magnitude_keep_their_precision(bits):
    w = normal(16, 64) * np.float32(10.0 ** np.linspace(-33, 37, 16))[:, None]
    w[3] = 0
    assert_within_bound(td.quantize(w, bits=bits), w)


@pytest.mark.parametrize("dtype", [td.float16, td.bfloat16, td.float32, td.float64], ids=str)
def test_the_dtype_is_kept_and_its_largest_value_stays_finite(bits, dtype):
    w = normal(4, 32).astype(dtype)
    q = td.quantize(w, bits=bits)
    assert q.dtype == td.dequantize(q).dtype == dtype
    assert_within_bound(q, w)
    w[0, 0] = largest = min(td.finfo(dtype).max, td.finfo(td.float32).max)
    assert 0.85 * float(largest) < td.dequantize(td.quantize(w, bits=bits))[0, 0].item() <= float(largest)


def test_whole_numbers_that_fit_are_exact(bits):
    low, high = (-127, 127) if bits == 8 else (-8, 7)
    w = np.random.default_rng(0).integers(low, high + 1, (20, 32)).astype(np.float32)
    w[:, 0] = low
    same(td.dequantize(td.quantize(w, bits=bits)), w)


def test_it_loses_no_more_than_llama_cpp_does(bits):
    import gguf

    w, kind = normal(64, 256), gguf.GGMLQuantizationType[f"Q{bits}_0"]
    ours, theirs = td.dequantize(td.quantize(w, bits=bits)).numpy(), gguf.dequantize(gguf.quantize(w, kind), kind)
    assert np.square(ours - w).mean() < np.square(theirs - w).mean() * (1.05 if bits == 8 else 0.95)


def test_the_layout_is_the_documented_one(bits):
    q, values = random_weights(37, 64, bits)
    same(td.dequantize(q), values.astype(np.float32))
    assert td.quantize(normal(48, 64), bits=bits).nbytes == 48 * 64 * (bits + 0.5) / 8


def test_it_is_a_tree(bits):
    w = normal(3, 18, 32)
    q, values = td.quantize(w, bits=bits), np.stack([td.dequantize(td.quantize(x, bits=bits)) for x in w])
    assert (
        len(td.tree.leaves(q)) == 2 and repr(q) == f"QuantizedArray((3, 18, 32), float32, bits={bits}, group_size=32)"
    )
    for same_again in (td.jit(lambda q: q), td.jit(lambda q: q, dynamic=True), copy.deepcopy):
        same(td.dequantize(same_again(q)), values)
    same(td.dequantize(pickle.loads(pickle.dumps(q))), values)
    same(td.vmap(td.dequantize)(q), values)
    same(td.dequantize(td.jit(td.vmap(lambda x: td.quantize(x, bits=bits)))(w)), values)
    same(td.scan(lambda _, layer: (None, td.dequantize(layer)), None, q)[1], values)
    same(td.dequantize(w), w)
    same(td.grad(lambda w: td.dequantize(td.quantize(w, bits=bits)).sum() + w.sum())(w), np.ones_like(w))


def test_bad_input(bits):
    w = normal(4, 48)
    with pytest.raises(td.ShapeError, match=r"group_size=32, but w has the shape \(4, 48\)"):
        td.quantize(w, bits=bits)
    with pytest.raises(td.ShapeError, match=r"shape \(\)"):
        td.quantize(1.0, bits=bits)
    with pytest.raises(ValueError, match="bits to be 8 or 4"):
        td.quantize(w, bits=bits + 1, group_size=16)
    with pytest.raises(ValueError, match="group_size of at least 1"):
        td.quantize(w, bits=bits, group_size=0)
    with pytest.raises(td.DTypeError, match="quantize"):
        td.quantize(w.astype(int), bits=bits, group_size=16)
    q = td.quantize(w, bits=bits, group_size=16)
    for misuse in (td.sum, np.asarray, lambda q: td.ones(4) @ q):
        with pytest.raises(td.DTypeError, match="dequantize"):
            misuse(q)
    with pytest.raises(AttributeError, match="dequantize"):
        _ = q.T
    stack = normal(2, 32, 32)  # with as many panels as matrices
    for call in (
        lambda: td.vmap(td.dequantize)(q),
        lambda: td.vmap(td.dequantize, 1)(td.quantize(stack)),
        lambda: td.vmap(lambda x, q: td.dequantize(q), (0, -3))(stack, td.quantize(stack)),
        lambda: td.vmap(td.quantize, out_axes=1)(stack),
    ):
        with pytest.raises(td.AxisError, match="only the axes before the last two"):
            call()
    with pytest.raises(td.ShapeError, match="only the axes before the last two"):
        td.scan(lambda _, row: (None, td.dequantize(row)), None, q)
    with pytest.raises(ValueError, match=r"shape=\(3, 48\).*shape=\(4, 48\)"):
        td.jit(td.dequantize).trace(q)(td.quantize(w[:3], bits=bits, group_size=16))
    with pytest.raises(td.ShapeError, match="no dtype"):
        td.dequantize(td.tree.map(lambda x: x.astype(td.float32), q))


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
def test_weights_that_are_not_finite_are_refused(bits, bad, mode):
    w = normal(20, 32, dtype=np.float64)
    w[19, 5] = bad
    with pytest.raises(ValueError, match="w holds NaN or infinity"):
        td.eval(mode(lambda w: td.quantize(w, bits=bits))(w))
