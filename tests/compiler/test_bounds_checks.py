"""Range analysis, and the index checks that it removes."""

import operator

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, reference, same
from treadle.compiler.passes.intervals import is_integral
from treadle.compiler.passes.ranges import Ranges
from treadle.rewrites.interpreter import Interpreter

N = 12
X = normal(N)


def optimized(function, *args, **options):
    return td.jit(function, **options).trace(*args).optimized_graph


def op_types(graph):
    return [node.op_type for node in graph.nodes()]


def summed(term, low, high):
    return lambda x: td.fori_loop(low, high, lambda i, total: total + term(x, i), np.float32(0))


@pytest.mark.parametrize(
    "index",
    [
        lambda i: i,
        lambda i: i + 1,
        lambda i: N - 2 - i,
        lambda i: (i * 7 - 30) % N,
        lambda i: i * i // 10,
        lambda i: (i * 77) & 7,
        lambda i: (i >> 1) | 1,
        lambda i: (i // 4) << 2,
        lambda i: abs(i - 5),
    ],
)
def test_an_index_made_of_a_counter_is_neither_checked_nor_wrapped(index):
    function = summed(lambda x, i: x[index(i)], 0, N - 1)
    assert not {"in_range", "select"} & set(op_types(optimized(function, X)))
    close(td.jit(function)(X), sum(X[index(i)] for i in range(N - 1)))


def test_an_index_that_may_be_negative_still_wraps():
    function = summed(lambda x, i: x[i - 3] * i, 0, N)
    assert not optimized(function, X).can_fail
    close(td.jit(function)(X), sum(X[i - 3] * i for i in range(N)))


@pytest.mark.parametrize(
    ("index", "culprit"),
    [
        (lambda i: i + 1, N),
        (lambda i: -2 - i, -N - 1),
        (lambda i: (i + 1) % (N + 1), N),
        (lambda i: td.minimum(i.astype(np.int8) * 12, 3), -124),  # the product wraps around
        (lambda i: td.minimum(i * 2**28, 3), -(2**31)),
        (lambda i: td.maximum((i - 1).astype(np.uint8), 0), 255),
        (lambda i: td.where(i < N, 0, td.arange(N)[i + 1]), N),  # though the result is never chosen
    ],
)
def test_a_check_that_can_fail_does_so_at_its_line(index, culprit):
    function = summed(lambda x, i: x[index(i)], 0, N)
    with pytest.raises(
        IndexError, match=rf"(?s)Index {culprit} is out of range.*test_bounds_checks.py:\d+"
    ) as compiled:
        float(td.jit(function)(X))
    with reference(), pytest.raises(IndexError) as interpreted:
        float(td.jit(function)(X))
    assert str(compiled.value) == str(interpreted.value)


def test_edit_distance_cell_by_cell():
    def distance(a, b, loop, minimum, store, table):
        def cell(i, j, d):
            changed = d[i - 1, j - 1] + (a[i - 1] != b[j - 1])
            return store(d, i, j, minimum(minimum(d[i - 1, j], d[i, j - 1]) + 1, changed))

        return loop(1, len(a) + 1, lambda i, d: loop(1, len(b) + 1, lambda j, d: cell(i, j, d), d), table)

    def python_loop(low, high, body, carry):
        for i in range(low, high):
            carry = body(i, carry)
        return carry

    def assign(d, i, j, value):
        d[i, j] = value
        return d

    def traced(a, b, table):
        return distance(a, b, td.fori_loop, td.minimum, lambda d, i, j, value: d.at[i, j].set(value), table)

    a, b = (np.array(list(word), np.int32) for word in (b"kitten", b"sitting"))
    table = np.add.outer(np.arange(7), np.arange(8)).astype(np.int32)
    assert not {"in_range", "select"} & set(op_types(optimized(traced, a, b, table)))
    same(td.jit(traced)(a, b, table), distance(a, b, python_loop, min, assign, table.copy()))


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x, k: xp.take_along_axis(x, xp.argsort(x, axis=1), axis=1),
        lambda xp, x, k: x[xp.arange(5), xp.argmax(x, axis=1)],
        lambda xp, x, k: x[xp.argmin(x[:, 0])],
        lambda xp, x, k: x[xp.clip(k, 0, 4)],
        lambda xp, x, k: x[xp.argsort(x[:, 0])[k % 5]],
        lambda xp, x, k: x[:, xp.cumsum(k > 0)],
        lambda xp, x, k: x[xp.where((k >= 0) & (k < 5), k, 0)],
        lambda xp, x, k: x[xp.concatenate([xp.arange(4, 0, -2), k & 3])],
    ],
)
def test_positions_that_are_bounded_by_construction(function):
    x, k = normal(5, 7), np.array([-9, 0, 3, 100, 4], np.int32)
    assert not optimized(lambda x, k: function(td, x, k), x, k).can_fail
    same(td.jit(lambda x, k: function(td, x, k))(x, k), function(np, x, k))


def test_only_the_labels_are_checked():
    graph = optimized(lambda x, labels: x[td.arange(len(x)), labels], normal(5, 7), np.zeros(5, np.int32))
    assert op_types(graph).count("in_range") == op_types(graph).count("select") == 1


def test_the_condition_of_a_loop_or_a_branch_bounds_a_counter():
    def until_large(x):
        return td.while_loop(lambda s: (s[0] < N) & (s[1] < 99), lambda s: (s[0] + 1, s[1] + x[s[0]]), (0, 0.0))[1]

    guarded = summed(lambda x, i: td.cond(i < N - 1, lambda: x[i + 1], lambda: x[0]), 0, N)
    for function in (until_large, guarded):
        assert not optimized(function, X).can_fail
        close(td.jit(function)(X), X.sum())


def test_a_triangular_loop_is_bounded_by_the_one_around_it():
    function = summed(lambda x, i: summed(lambda x, j: x[j] * x[i], 0, i + 1)(x), 0, N)
    assert not optimized(function, X).can_fail
    close(td.jit(function)(X), np.tril(np.outer(X, X)).sum())


def test_a_cursor_that_only_sometimes_advances():
    def compacted(x):
        return td.scan(lambda s, v: ((s[0] + (v > 0), s[1].at[s[0]].set(v)), None), (0, x), x)[0][1]

    assert not optimized(compacted, X).can_fail
    same(td.jit(compacted)(X)[: (X > 0).sum()], X[X > 0])


def test_bounds_may_be_dynamic_sizes():
    def function(x, reach):
        n = x.shape[0]
        return summed(lambda x, i: x[i + reach] * x[i * 3 % n], 0, n - 1)(x) + x[td.arange(n)].sum()

    assert not optimized(lambda x: function(x, 1), X, dynamic=True).can_fail
    safe, unsafe = (td.jit(lambda x, reach=reach: function(x, reach), dynamic=True) for reach in (1, 2))
    for x in (X, normal(31), normal(2)):
        close(safe(x), sum(x[i + 1] * x[i * 3 % len(x)] for i in range(len(x) - 1)) + x.sum())
        with pytest.raises(IndexError, match=f"Index {len(x)} is out"):
            float(unsafe(x))


def test_a_dynamic_slice_keeps_its_clamp_and_an_invariant_read_is_hoisted():
    def function(x, k):
        return td.fori_loop(0, 3, lambda i, total: total + x[td.ds(4 * i, 4)] * td.exp(x[k % N]), td.zeros(4))

    graph = optimized(function, X, np.int32(-1))
    assert not graph.can_fail
    assert op_types(graph).count("clamp") == 1
    assert "exp" in [node.op_type for node in graph.body]
    close(td.jit(function)(X, np.int32(-1)), X.reshape(3, 4).sum(0) * np.exp(X[-1]))


_BINARY = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, td.minimum, td.maximum),
    *(operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift),
]
_COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge]


def random_integers(rng, values, size, depth):
    """Some random integer scalars made of these, by arithmetic, choices and loops."""
    values = list(values)

    def pick(items):
        return items[rng.integers(len(items))]

    def operand(dtype):
        return td.asarray(pick([*values, size % 100, *rng.integers(0, 9, 3).tolist()])).astype(dtype)

    def condition():
        simple = pick(_COMPARISONS)(x, operand(x.dtype))
        return pick([simple, ~simple, simple & (y >= 0), simple | (y > 3)])

    for _ in range(5):
        x = pick(values)
        y, kind, seed = operand(x.dtype), rng.integers(12 if depth else 9), rng.integers(2**32)

        def inner(*xs, seed=seed, dtype=x.dtype):
            return random_integers(np.random.default_rng(seed), [*values[-2:], *xs], size, depth - 1)[-1].astype(dtype)

        if kind < 5:
            made = pick(_BINARY)(x, y)
        elif kind == 5:
            made = pick([abs, operator.neg, td.positive])(x.astype(pick([np.int8, np.uint8, np.int32, np.int64])))
        elif kind < 8:
            made = td.where(condition(), pick(_BINARY)(x, y), y)
        elif kind == 8:
            made = pick([td.sum, td.max, td.min, td.argmax])(td.cumsum(td.arange(size) - x))
        elif kind == 9:
            made = td.cond(condition(), inner, lambda x, y: y, x, y)
        else:
            step = pick([lambda i, c: inner(i, c), lambda i, c: c - inner(i), lambda i, c: td.where(i > 1, c + 3, c)])
            made = td.fori_loop(pick([0, 2, -3]), size if kind == 10 else (y % 5).astype(np.int32), step, x)
        values.append(made)
    return values


class _Auditor(Interpreter):
    """Holds each value, in every step of every loop, against its interval."""

    def __init__(self, ranges):
        super().__init__(atomic=False)
        self.ranges, pending = {}, [ranges]
        while pending:
            found = pending.pop()
            self.ranges |= dict.fromkeys(found.graph.body, found)
            pending += [inner for bodies in found.inner.values() for inner in bodies]

    def value(self, node, operands):
        value = super().value(node, operands)
        if is_integral(node) and value.size:
            low, high = self.ranges[node][node]
            assert low <= int(value.min()) <= int(value.max()) <= high, node
        return value


@pytest.mark.parametrize("seed", range(60))
def test_random_integers_stay_in_their_intervals(seed):
    def function(x):
        return random_integers(np.random.default_rng(seed), [x[0], x[1] % 7, x[2] & 3], 5, depth=2)

    graph = optimized(function, np.zeros(3, np.int32))
    auditor = _Auditor(Ranges(graph))
    for x in ([0, 0, 0], [-(2**31), 6, 3], [2**31 - 1, 3, 1], [-1, 1, 2], [5, 6, 0]):
        auditor(graph, [np.array(x, np.int32)])


@pytest.mark.parametrize("seed", range(15))
def test_random_indices_give_what_the_reference_does(seed):
    def function(x, k):
        values = random_integers(np.random.default_rng(seed), [k % 7, k & 3], x.shape[0], depth=1)
        return x[values[-1]] + x[values[-2]]

    def outcome(size):
        try:
            return float(program(normal(size), np.int32(seed + size)))
        except IndexError:
            return "out of range"

    program = td.jit(function, dynamic=True)
    compiled = [outcome(size) for size in (9, 2, 30)]
    with reference():
        assert [outcome(size) for size in (9, 2, 30)] == compiled


def test_a_quotient_of_sizes_may_be_far_larger_than_a_size():
    def wrapped(x):
        n = x.shape[0]
        return x[td.minimum(td.asarray(n**4 // 2, td.int64) * 4096, 0) + td.arange(n)]

    n = 9000
    assert 2**63 < n**4 // 2 * 4096 < 2**64 - n  # so the product is negative
    with pytest.raises(IndexError):
        td.jit(wrapped, dynamic=True)(normal(n)).numpy()
