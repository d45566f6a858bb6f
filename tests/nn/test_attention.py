"""Attention as one node: its algorithms, its transforms, and recognising it where it is written by hand."""

import numpy as np
import pytest
import scipy.special

import treadle as td
from tests.fuzz.machines import compiled_for
from tests.support.helpers import close, normal, reference, same
from treadle import nn
from treadle.compiler.capabilities import Capabilities
from treadle.compiler.machine import Machine
from treadle.compiler.passes.algorithms import choose_algorithms

MACHINES = {"whole": Machine(), "bands": Machine(gemm_rows=9), "blocks": Machine(gemm_rows=2, max_kept_elements=0)}


@pytest.fixture(params=MACHINES)
def tiling(request):
    with compiled_for(MACHINES[request.param]):
        yield


def ops_of(graph):
    return [node.op_type for node in graph.nodes()]


def chosen_ops(function, *arguments, machine=MACHINES["whole"], keeps=lambda node: False):
    return ops_of(choose_algorithms(td.jit(function).trace(*arguments).optimized_graph, Capabilities(machine), keeps))


def operands(queries=37, keys=45):
    shapes = (4, queries, 5), (2, keys, 5), (2, keys, 3), (4, queries, 3)
    return [normal(2, *shape, dtype=float, seed=seed) for seed, shape in enumerate(shapes)]


def expected(q, k, v, g, bias=0.0, causal=False, kept=1.0):
    """The result, and the cotangents of q, k, v and the scores."""
    (queries, keys), k, v = (q.shape[2], k.shape[2]), k.repeat(2, 1), v.repeat(2, 1)
    visible = np.tri(queries, keys, keys - queries if causal else keys)
    weights = scipy.special.softmax(np.where(visible, q @ k.mT / np.sqrt(5) + bias, -np.inf), -1)
    pulled = g @ v.mT * kept
    pulled = weights * (pulled - (weights * pulled).sum(-1, keepdims=True))
    grouped = (x.reshape(2, 2, 2, keys, -1).sum(2) for x in (pulled.mT @ q / np.sqrt(5), (weights * kept).mT @ g))
    return (weights * kept) @ v, pulled @ k / np.sqrt(5), *grouped, pulled


def with_cotangents(function):
    def both(g, *xs):
        result, pullback = td.vjp(function, *xs)
        return result, *pullback(td.asarray(g))

    return both


def test_a_query_that_sees_no_key_gives_zeros():
    q, k, v = (normal(1, 1, 2, 4, seed=seed) for seed in range(3))
    keep = np.array([[False, True], [False, False]])
    for mask in (keep, np.where(keep, 0, -np.inf).astype(np.float32)):
        close(nn.attention(q, k, v, mask)[0, 0], [v[0, 0, 1], np.zeros(4)])
        assert np.isfinite(td.grad(lambda q, mask=mask: nn.attention(q, k, v, mask).sum())(q)).all()


@pytest.mark.parametrize(("causal", "mask_shape"), [(True, (2, 1, 37, 45)), (False, (45,)), (True, (37, 1))])
def test_each_tiling_gives_the_result_and_its_gradients(tiling, mode, causal, mask_shape):
    (q, k, v, g), bias = operands(), normal(*mask_shape, dtype=float)
    *wanted, of_scores = expected(q, k, v, g, bias, causal)
    broadcast_axes = tuple(axis for axis, size in enumerate((1,) * (4 - bias.ndim) + mask_shape) if size == 1)
    wanted.append(of_scores.sum(broadcast_axes).reshape(mask_shape))
    found = mode(with_cotangents(lambda *xs: nn.attention(*xs, causal)))(g, q, k, v, bias)
    td.eval(found)
    for actual, value in zip(found, wanted, strict=True):
        np.testing.assert_allclose(actual, value, rtol=0, atol=1e-12)  # a bias for each query has a slope of 0


def test_dropout_draws_as_the_layer_does_however_it_is_tiled(tiling):
    q, k, v, g = operands()
    td.random.seed(3)
    kept = nn.dropout(td.ones((2, 4, 37, 45), td.float64), 0.3).numpy()
    td.random.seed(3)
    found = td.jit(with_cotangents(lambda *xs: nn.attention(*xs, causal=True, dropout_p=0.3)))(g, q, k, v)
    for actual, value in zip(found, expected(q, k, v, g, causal=True, kept=kept)):
        close(actual, value, 1e-12)


def test_each_lane_drops_its_own_weights():
    q, k, v, _ = operands(3, 4)
    td.random.seed(3)
    kept = td.vmap(lambda x: nn.dropout(x, 0.3))(td.ones((2, 2, 4, 3, 4), td.float64)).numpy()
    td.random.seed(3)
    found = td.vmap(lambda *xs: nn.attention(*xs, dropout_p=0.3))(*(np.stack([x, x]) for x in (q, k, v)))
    close(found, [expected(q, k, v, q[..., :3], kept=lane)[0] for lane in kept], 1e-12)


def test_one_trace_serves_any_length(tiling):
    both = td.jit(with_cotangents(lambda *xs: nn.attention(*xs, causal=True)), dynamic=True)
    for sizes in (37, 45), (8, 19), (7, 9):
        q, k, v, g = operands(*sizes)
        for actual, value in zip(both(g, q, k, v), expected(q, k, v, g, causal=True)):
            close(actual, value, 1e-12)
    assert both.cache_info().traces == 1


@pytest.mark.parametrize("in_axes", [(0, 0, 0, 0, None), (0, None, None, None, None), (None, 0, None, None, 0)])
def test_batches_of_gradients(tiling, in_axes):
    q, k, v, g = operands(17, 19)
    lanes = [[x * (1 + n * (axis == 0)) for x, axis in zip((g, q, k, v, k[0, 0, :, 0]), in_axes)] for n in range(2)]
    arguments = [np.stack(xs) if axis == 0 else xs[0] for xs, axis in zip(zip(*lanes), in_axes)]
    found = td.jit(td.vmap(with_cotangents(nn.attention), in_axes))(*arguments)
    for n, (g, q, k, v, bias) in enumerate(lanes):
        *wanted, of_scores = expected(q, k, v, g, bias)
        for actual, value in zip(found, (*wanted, of_scores.sum((0, 1, 2)))):
            close(actual[n], value, 1e-12)


def test_higher_derivatives(tiling):
    q, k, v, g = operands(17, 19)
    t, step = normal(*q.shape, dtype=float, seed=9), 1e-6
    ahead, behind = (expected(q + sign * step * t, k, v, g, causal=True) for sign in (1, -1))

    def both(q):
        return with_cotangents(lambda q: nn.attention(q, k, v, causal=True))(g, q)

    for actual, high, low in zip(td.jit(lambda q: td.jvp(both, (q,), (t,))[1])(q), ahead, behind):
        close(actual, (high - low) / (2 * step), 1e-7)
    close(td.jit(td.grad(lambda q: (both(q)[1] * t).sum()))(q), (ahead[1] - behind[1]) / (2 * step), 1e-7)


def test_a_scale_can_be_learned():
    q, k, v, g = operands(3, 4)
    slope = td.grad(lambda scale: (nn.attention(q, k, v, scale=scale) * g).sum())(np.array(5**-0.5))
    close(slope, (expected(q, k, v, g)[-1] * (q @ k.repeat(2, 1).mT)).sum(), 1e-12)


@pytest.mark.parametrize("dynamic", [False, True])
def test_long_attention_takes_linear_memory(dynamic):
    def causal(*xs):
        return nn.attention(*xs, causal=True, dropout_p=0.1).sum()

    for function in td.grad(causal, (0, 1, 2)), lambda *xs: td.jvp(causal, xs, xs):
        types = ([td.ShapeDtype((1, 4, n, 64), td.float32)] * 3 for n in (16384, 32768))
        short, long = (td.jit(function, dynamic=dynamic).trace(*xs).peak_memory for xs in types)
        assert long < 2.2 * short < 4 * 16384**2 * 4


def test_both_passes_stay_whole_and_are_stored_whole(tmp_path):
    q, k, v, g = operands(3, 4)
    both = td.jit(with_cotangents(nn.attention))
    both.trace(g, q, k, v).dump(tmp_path / "both.safetensors")
    loaded = td.load_program(tmp_path / "both.safetensors")
    kept = ops_of(choose_algorithms(loaded.optimized_graph, Capabilities(), lambda node: True))
    assert (kept.count("attention"), kept.count("attention_backward"), kept.count("matmul")) == (1, 1, 0)
    for actual, value in zip(loaded(g, q, k, v), expected(q, k, v, g)):
        close(actual, value, 1e-12)


def test_short_attention_keeps_its_scores():
    q, k, v, g = operands()
    ops = chosen_ops(with_cotangents(nn.attention), g, q, k, v)
    assert (ops.count("matmul"), ops.count("exp")) == (6, 1)


VISIBLE = np.tri(17, 19, -1, bool)  # the first query sees nothing
PENALTY = np.where(VISIBLE, 0, -np.inf)
BY_HAND = {
    "scaled": lambda xp, softmax, q, k, v: softmax(q @ k.mT * 0.3 + PENALTY) @ v,
    "divided": lambda xp, softmax, q, k, v: softmax(PENALTY + q @ k.mT / np.sqrt(5)) @ v,
    "scaled queries": lambda xp, softmax, q, k, v: softmax((q * 0.3) @ k.mT) @ v,
    "where": lambda xp, softmax, q, k, v: softmax(xp.where(VISIBLE, 0.3 * (q @ k.mT), -np.inf)) @ v,
    "filled": lambda xp, softmax, q, k, v: softmax(xp.where(~VISIBLE, -1e9, q @ k.mT)) @ v,
    "capped": lambda xp, softmax, q, k, v: softmax(xp.tanh(q @ k.mT / 3) * 3) @ v,
    "rank 3": lambda xp, softmax, q, k, v: softmax(q[0] @ k[0].mT) @ v[0],
    "rank 2": lambda xp, softmax, q, k, v: softmax(q[0, 0] @ k[0, 0].T) @ v[0, 0],
    "einsum": lambda xp, softmax, q, k, v: xp.einsum("bhqk,bhkd->bqhd", softmax(xp.einsum("bhqd,bhkd->bhqk", q, k)), v),
}


def plain_operands():
    return [normal(2, 3, n, 5, dtype=float, seed=seed) for seed, n in enumerate((17, 19, 19))]


def numpy_softmax(x):
    with np.errstate(invalid="ignore"):
        return scipy.special.softmax(x, -1)


@pytest.mark.parametrize("name", BY_HAND)
def test_attention_by_hand_is_recognised_before_differentiation(name):
    def written(*xs):
        return BY_HAND[name](td, nn.softmax, *xs)

    xs = plain_operands()
    ops = ops_of(td.jit(td.value_and_grad(lambda *xs: written(*xs).sum(), (0, 1, 2))).trace(*xs).optimized_graph)
    assert (ops.count("attention"), ops.count("attention_backward"), ops.count("matmul")) == (1, 1, 0)
    close(td.jit(written)(*xs), BY_HAND[name](np, numpy_softmax, *xs), 1e-12)


def test_attention_by_hand_in_tiles(tiling):
    xs, t = plain_operands(), normal(2, 3, 19, 5, dtype=float, seed=9)
    q, k, v = xs
    close(td.jit(lambda *xs: BY_HAND["where"](td, nn.softmax, *xs))(*xs), BY_HAND["where"](np, numpy_softmax, *xs))
    ahead, behind = (BY_HAND["filled"](np, numpy_softmax, q, k + step * t, v).sum() for step in (1e-6, -1e-6))
    slope = td.grad(lambda k: BY_HAND["filled"](td, nn.softmax, q, k, v).sum())(k)
    close((slope * t).sum(), (ahead - behind) / 2e-6, 1e-7)


def test_attention_by_hand_rounds_as_it_is_written():
    q, k, v = (td.asarray(x, td.float32) for x in plain_operands())
    with reference():
        same(td.jit(lambda q: nn.softmax(q @ k.mT / 3) @ v)(q), (nn.softmax(q @ k.mT / 3) @ v).numpy())


def test_attention_in_pieces_is_recognised_by_the_compiler():
    def in_pieces(q, k, v):
        return td.jit(nn.softmax)(q @ k.mT * 0.3 + PENALTY) @ v

    xs = plain_operands()
    ops = chosen_ops(in_pieces, *xs, keeps=lambda node: True)
    assert "attention" in ops and "matmul" not in ops
    close(td.jit(in_pieces)(*xs), BY_HAND["scaled"](np, numpy_softmax, *xs), 1e-12)


@pytest.mark.parametrize("softmax", [nn.softmax, td.jit(nn.softmax)])
def test_weights_with_another_use_are_computed_once(softmax):
    def loss(q, k, v):
        weights = softmax(q @ k.mT * 0.3)
        return (weights @ v).sum(), weights

    for function in loss, td.value_and_grad(loss, has_aux=True):
        ops = chosen_ops(function, *plain_operands(), machine=MACHINES["blocks"], keeps=lambda node: True)
        assert ops.count("exp") == 1 and not {"attention", "attention_backward"}.intersection(ops)


def test_lazy_weights_that_are_kept_are_computed_with_the_result():
    q, k, v = plain_operands()

    def loss(q):
        weights = nn.softmax(q @ k.mT)
        return (weights @ v).sum(), weights

    (value, weights), _ = td.value_and_grad(loss, has_aux=True)(q)
    close(value, (numpy_softmax(q @ k.mT) @ v).sum(), 1e-12)
    assert weights._node.data is not None
    close(weights, numpy_softmax(q @ k.mT), 1e-12)


def test_what_only_resembles_attention_is_left_alone():
    q, k, v = plain_operands()
    assert "attention" not in chosen_ops(lambda q: nn.softmax(q @ k.mT, -2) @ v, q, keeps=lambda node: True)
    same(td.grad(lambda q: (td.stop_gradient(nn.softmax(q @ k.mT)) @ v).sum())(q), np.zeros_like(q))

    def looped(q, vs):
        weights = nn.softmax(q @ k.mT)
        return td.scan(lambda _, v: (None, weights @ v), None, vs)[1]

    assert "attention" not in chosen_ops(looped, q, np.stack([v, v]), keeps=lambda node: True)
