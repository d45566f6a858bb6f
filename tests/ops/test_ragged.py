"""`ragged_dot`, and the mixture of experts that it is for."""

from itertools import pairwise

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, reference, same


def groups_of(sizes):
    return [slice(*ends) for ends in pairwise([0, *np.cumsum(sizes)])]


def by_groups(x, w, sizes):
    result = np.zeros((len(x), w.shape[2]), x.dtype)
    for rows, matrix in zip(groups_of(sizes), w, strict=True):
        result[rows] = x[rows] @ matrix
    return result


def with_gradients(x, w, sizes, cotangent):
    value, pullback = td.vjp(lambda x, w: td.ragged_dot(x, w, sizes), x, w)
    return value, *pullback(cotangent)


def expected_with_gradients(x, w, sizes, cotangent):
    of_weights = np.array([x[rows].T @ cotangent[rows] for rows in groups_of(sizes)]).reshape(w.shape)
    return by_groups(x, w, sizes), by_groups(cotangent, w.mT, sizes), of_weights


def case(rows, sizes, inner=5, columns=7):
    return normal(rows, inner), normal(len(sizes), inner, columns), np.array(sizes, np.int32), normal(rows, columns)


def agree(found, operands):
    for actual, wanted in zip(found, expected_with_gradients(*operands), strict=True):
        close(actual, wanted)


@pytest.mark.any_device
@pytest.mark.parametrize("sizes", [[10, 10, 10, 10], [0, 40, 0, 0], [1, 0, 7, 13], [0, 0, 0, 0], [0, 0, 0, 1]])
def test_values_and_gradients(sizes, mode):
    operands = case(40, sizes)
    agree(mode(with_gradients)(*operands), operands)


@pytest.mark.parametrize("shape", [(0, [0, 0]), (3, []), (3, [1, 2], 0), (3, [1, 2], 5, 0), (1, [1]), (2, [0, 1] * 2)])
def test_empty_and_tiny_operands(shape):
    agree(with_gradients(*case(*shape)), case(*shape))
    with reference():
        agree(with_gradients(*case(*shape)), case(*shape))


@pytest.mark.any_device
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_no_group_meets_the_values_of_another(bad):
    x, w, _, cotangent = operands = case(20, [3, 0, 6, 5])
    w[1] = w[2] = x[3:9] = cotangent[3:9] = x[14:] = cotangent[14:] = bad
    with np.errstate(invalid="ignore"):
        agree(with_gradients(*operands), operands)


@pytest.mark.parametrize("dtype", [td.bool, td.int8, td.int64, td.float16, td.bfloat16, td.complex64], ids=str)
def test_other_dtypes(dtype):
    x, w = (normal(*shape).round() * (1 + 2j if dtype.kind == "c" else 1) for shape in [(9, 4), (2, 4, 3)])
    x, w = x.astype(dtype), w.astype(dtype)
    same(td.ragged_dot(x, w, [3, 5]), by_groups(x, w, [3, 5]))


def test_a_narrow_gradient_is_rounded_once():
    x, w = td.ones((3000, 2), td.bfloat16), td.ones((1, 2, 2), td.bfloat16)
    same(td.grad(lambda w: td.ragged_dot(x, w, [2048]).sum())(w), np.full((1, 2, 2), 2048, td.bfloat16))


def test_derivatives_of_any_order_are_ragged_products():
    x, w, sizes, _ = (a.astype(np.float64) if a.ndim > 1 else a for a in case(6, [2, 0, 3], 2, 3))
    owners = np.array([[1, 0, 0]] * 2 + [[0, 0, 1]] * 3 + [[0, 0, 0]], np.float64)

    def third(product):
        def squared(function):
            return td.grad(lambda operands: sum(td.sin(y).sum() for y in td.tree.leaves(function(operands))))

        second = squared(squared(lambda operands: product(*operands)))
        return lambda x, w: td.jvp(second, [(x, w)], [(td.cos(x), td.cos(w))])[1]

    ragged = td.jit(third(lambda x, w: td.ragged_dot(x, w, sizes)))
    assert {"ragged_dot", "ragged_outer"} == {
        node.op_type for node in ragged.trace(x, w).graph.nodes() if node.dtype.kind == "V"
    }
    with reference():
        dense = third(lambda x, w: td.einsum("mg,mk,gkn->mn", owners, x, w))(x, w)
        td.tree.map(lambda a, b: close(a, b, 1e-11), ragged(x, w), dense)


def test_each_lane_has_its_own_groups():
    x, w, _, cotangent = case(12, [0, 0, 0])
    sizes = np.array([[4, 4, 4], [0, 1, 7], [12, 0, 0]])
    found = td.vmap(with_gradients, (None, None, 0, None))(x, w, sizes, cotangent)
    for lane, own in enumerate(sizes):
        agree([y[lane] for y in found], (x, w, own, cotangent))


@pytest.mark.any_device
def test_one_trace_serves_every_size():
    dynamic = td.jit(with_gradients, dynamic=True)
    for shape in [(40, [9, 0, 30], 5, 7), (3, [1, 0, 0, 1, 1], 8, 6), (300, [250, 50], 9, 11), (1, [1], 6, 5)]:
        agree(dynamic(*case(*shape)), case(*shape))
    assert dynamic.cache_info().traces == 1


def test_memory_does_not_grow_with_rows_times_groups():
    operands = case(4096, [64] * 64, 32, 32)
    results = sum(y.nbytes for y in expected_with_gradients(*operands))
    assert td.jit(with_gradients).trace(*operands).peak_memory < sum(x.nbytes for x in operands) + 1.5 * results


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([5, -1, 2], "from 0 to the number of rows, but got -1"),
        ([0, 7, 0], "from 0 to the number of rows, but got 7"),
        ([3, 3, 1], "their sum reaches 7"),
        ([2**63 - 1, 2**63 - 1, 2], "ragged_dot needs group sizes"),
        (np.array([2**64 - 1, 0, 0], np.uint64), "from 0 to the number of rows"),
    ],
)
def test_bad_sizes_raise_and_name_the_line(sizes, message, mode):
    x, w = normal(6, 5), normal(3, 5, 7)
    with pytest.raises(ValueError, match=rf"(?s){message}.*test_ragged\.py"):
        mode(lambda sizes: td.ragged_dot(x, w, sizes))(np.array(sizes)).tolist()


def test_small_integers_do_not_wrap():
    x, w, sizes, _ = case(300, [100, 100, 100])
    close(td.ragged_dot(x, w, sizes.astype(np.int8)), by_groups(x, w, sizes))


def test_bad_operands():
    x, w, sizes, _ = case(6, [1, 2])
    for operands in [(x[0], w, sizes), (x, w[0], sizes), (x, w.mT, sizes), (x, w, [1, 2, 3]), (x, w, 3)]:
        with pytest.raises(td.ShapeError, match=r"(?s)weights of \(groups, k, n\).*test_ragged\.py"):
            td.ragged_dot(*operands)
    with pytest.raises(td.DTypeError, match="ragged_dot needs integers"):
        td.ragged_dot(x, w, [1.0, 2.0])


def experts(x, router, up, down, count):
    gates, chosen = td.top_k(x @ router, 2)
    order = td.argsort(chosen.ravel())
    sizes, tokens = count(chosen.ravel(), router.shape[1]), order // 2
    y = td.ragged_dot(td.tanh(td.ragged_dot(x[tokens], up, sizes)), down, sizes)
    return td.segment_sum(y * td.nn.softmax(gates).ravel()[order, None], tokens, x.shape[0])


def dense_experts(x, router, up, down):
    logits = x @ router
    gates = np.where(logits >= np.sort(logits)[:, -2:-1], np.exp(logits), 0)
    return np.einsum("te,etd->td", gates / gates.sum(1, keepdims=True), np.tanh(x @ up) @ down)


@pytest.mark.parametrize(
    ("count", "dynamic"),
    [
        (lambda ids, size: td.bincount(ids, size=size), False),
        (lambda ids, size: td.bincount(ids, size=size), True),
        (lambda ids, size: td.segment_sum(td.ones_like(ids), ids, size), True),
    ],
)
def test_a_mixture_of_experts_that_drops_no_token(count, dynamic):
    step = td.jit(td.value_and_grad(lambda operands: td.sin(experts(*operands, count)).sum()), dynamic=dynamic)
    for tokens, groups in [(50, 8), (3, 8), (131, 11)] if dynamic else [(50, 8)]:
        shapes = [(tokens, 6), (6, groups), (groups, 6, 9), (groups, 9, 6)]
        operands = [normal(*shape, dtype=np.float64) for shape in shapes]
        loss, gradients = step(operands)
        close(loss, np.sin(dense_experts(*operands)).sum(), 1e-12)
        for n, gradient in enumerate(gradients):
            nudge = 1e-6 * normal(*shapes[n], dtype=np.float64, seed=1)
            ahead, behind = (
                np.sin(dense_experts(*operands[:n], operands[n] + change, *operands[n + 1 :])).sum()
                for change in (nudge, -nudge)
            )
            close((gradient.numpy() * nudge).sum(), (ahead - behind) / 2, 1e-6)
    assert step.cache_info().traces == 1
