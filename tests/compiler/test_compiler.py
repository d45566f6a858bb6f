import re

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, same
from treadle.backends import load_backend
from treadle.compiler.memory.arena import pack
from treadle.ir.errors import GraphError
from treadle.ir.graph.graph import Graph, build_graph
from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import Type, edges_lock
from treadle.ir.graph.verify import verify
from treadle.ir.interrupts import atomically
from treadle.ir.shapes.sizes import at_most, common_factor, exact_quotient, resolve, symbol
from treadle.primitives import arithmetic, elementwise, reductions, transcendental, views
from treadle.primitives.matmul import times_matrix
from treadle.runtime import stream as streams
from treadle.runtime.backend import Options
from treadle.runtime.buffer import Buffer


def op_types(function, *args):
    graph = td.jit(function).trace(*args).optimized_graph
    return [node.op_type for node in graph.nodes() if node.inputs]


def test_simplification_merges_folds_and_drops():
    def function(x):
        td.exp(x)
        return (td.sin(x) * 1).T.T.reshape(-1).reshape(3, 4) + td.sin(x) * (td.ones((3, 4)) + 1)

    assert op_types(function, normal(3, 4)) == ["sin", "mul", "add"]


def test_simplification_keeps_ieee_semantics():
    x = np.array([0.0, -0.0, np.nan, np.inf, 1e-9, 70000], np.float32)
    expressions = [lambda x: x / x, lambda x: x * 0, lambda x: x - x, lambda x: x + 0, lambda x: (x + 1) - 1]
    for expression in [*expressions, lambda x: x.astype(np.float16).astype(np.float32)]:
        with np.errstate(all="ignore"):
            expected, actual = expression(x), td.jit(expression)(x).numpy()
        same(actual, expected)
        same(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: td.tanh(x * 2 + x[0]) * td.exp(-x),
        lambda x: td.pad(x.T, 1)[1:, ::2].reshape(-1, 1) + 1,
        td.nn.softmax,
        td.nn.layer_norm,
        td.grad(lambda x: td.sin(td.nn.layer_norm(x)).sum()),
    ],
)
def test_one_pass_over_memory(function):
    assert re.match(r"1 kernel,.*\n.* of which 0 are temporaries", td.jit(function).trace(normal(512, 256)).explain())


def test_a_reduction_joins_an_earlier_kernel_that_reads_its_operand_only_later():
    def function(x, g):
        centred = x - x.mean(1, keepdims=True)
        peaks = centred.max(1, keepdims=True)
        return g.sum(1), (g * peaks).max(1)

    x, g, compiled = normal(2048, 256), normal(2048, 256) + 1, td.jit(function)
    assert compiled.trace(x, g).explain().startswith("1 kernel,")
    for ours, expected in zip(compiled(x, g), function(x, g), strict=True):
        close(ours, expected)


def test_temporaries_share_the_arena():
    def chain(x):
        for _ in range(12):
            x = td.tanh(x @ x)
        return x

    x, function = td.asarray(normal(256, 256) / 16), td.jit(chain)
    td.reset_peak_memory()
    before = td.get_active_memory()
    td.eval(function(x))
    assert td.get_peak_memory() - before <= 4 * x.nbytes


def test_arena_never_overlaps_what_is_alive_together():
    rng = np.random.default_rng(0)
    items = [(n, int(rng.integers(1, 5000)), *sorted(rng.integers(0, 40, 2).tolist())) for n in range(200)]
    offsets, total = pack(items)
    for step in range(40):
        spans = sorted((offsets[n], offsets[n] + size) for n, size, first, last in items if first <= step <= last)
        assert all(end <= start for (_, end), (start, _) in zip(spans, [*spans[1:], (total, 0)]))


def test_repeated_stencil_does_not_grow_exponentially():
    def smooth(xp, u):
        for _ in range(30):
            u = xp.pad((u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * 0.25, 1)
        return u

    u = normal(40, 50)
    close(td.jit(lambda u: smooth(td, u))(u), smooth(np, u))


def test_results_do_not_depend_on_the_thread_count():
    x, w = td.asarray(normal(1500, 700)), td.asarray(normal(700, 333))
    runs = []
    for threads in (1, 5, 2):
        td.set_num_threads(threads)
        runs.append([y.numpy() for y in (x.sum(), x.sum(0), td.nn.softmax(x @ w), x.T @ x, x[0] @ w)])
    for run in runs[1:]:
        for actual, expected in zip(run, runs[0]):
            same(actual, expected)


def test_long_sums_stay_accurate_along_any_axis():
    x = np.full((1_000_003, 3), 0.1, np.float32)
    for array, axis in ((x, 0), (x.T.copy(), 1), (x, None)):
        close(td.sum(array, axis), array.sum(axis, np.float64), 1e-6)


def test_sizes_prove_only_what_holds():
    n, m = symbol("n"), symbol("m")
    assert (n + 1) * (n - 1) == n * n - 1
    assert exact_quotient(n * n * m - m, n + 1) == n * m - m
    assert exact_quotient(n + 1, n) is None
    assert at_most(n + m - 1, n * m)
    assert not at_most(2, n)
    assert common_factor(6 * n * m, 4 * n) == 2 * n
    assert resolve((n + 63) // 64 * m, {"n": 65, "m": 3}) == 6


def test_one_graph_with_named_sizes_runs_at_any_size_on_the_same_kernels():
    batch, length = symbol("batch"), symbol("length")

    def body(inputs):
        x, w = inputs
        y = transcendental.tanh(times_matrix(x, w))
        y = arithmetic.sub(y, reductions.reduce_max(y, [2]))
        y = views.reshape(views.transpose(y, (1, 0, 2)), (length * batch, 8))
        return [reductions.reduce_sum(elementwise.add(y, y), [0])]

    graph = build_graph([Type((batch, length, 5), td.float32), Type((5, 8), td.float32)], body)
    backend, linked = load_backend("cpu"), set()
    for sizes in ((1, 1), (3, 7), (40, 130)):
        executable = backend.compile(graph, Options(sizes=dict(zip(("batch", "length"), sizes))))
        linked.add(backend.linker.linked)
        x, w = normal(*sizes, 5), normal(5, 8)
        with edges_lock:
            buffers = [Buffer.copy_of(array, td.float32) for array in (x, w)]
            job, (result,), writes = streams.prepare(td.default_stream(), executable, buffers, None)
            atomically(writes)
        streams.wait(job)
        y = np.tanh(x.astype(np.float64) @ w)
        close(result.view((8,), td.float32), 2 * (y - y.max(2, keepdims=True)).sum((0, 1)))
    assert len(linked) == 1


def test_verifier_refuses_broken_graphs():
    x, stray = placeholder((2,), td.float32), placeholder((2,), td.float32)
    y = elementwise.add(x, stray)
    with pytest.raises(GraphError, match="not an input"):
        verify(Graph([x], [y]))
    y.shape = (3,)
    with pytest.raises(GraphError, match=r"should have the type float32\[2\]"):
        verify(Graph([x, stray], [y]))
    stray.shape = (5,)
    with pytest.raises(GraphError, match="malformed"):
        verify(Graph([x, stray], [y]))


def test_printer_gives_one_line_a_node():
    def foo(x):
        return td.sin(x).reshape(1, 2)

    lines = str(td.jit(foo).trace(td.ShapeDtype((2,), td.float32)).graph).splitlines()
    assert lines[1].startswith('%1: float32[2] = sin(%0)  op_type="sin" op_name="jit(foo)/sin"')
    assert lines[2].startswith("%2: float32[1, 2] = reshape(%1, shape=(1, 2))")
    assert lines[3:] == ["return %2"]


@pytest.mark.parametrize("steps", [0, 1, 2, 5])
@pytest.mark.parametrize(
    "inside", [np.s_[1:-1, 1:-1, 1:-1], np.s_[:, 2:, :], np.s_[:-1, :, :-2], np.s_[::-1, 1:], np.s_[1:, :, ::2]]
)
def test_a_stencil_goes_to_and_fro(steps, inside):
    """With a second large carry that trades places with the first, and a small one."""

    def step(xp, u, v, total):
        new = 0.5 * (u[inside] + u[::-1, ::-1][inside]) + v[inside]
        if xp is np:
            (changed := u.copy())[inside] = new
        return changed if xp is np else u.at[inside].set(new), u, total + u[1, 2, :3]

    start = expected = normal(20, 30, 41), normal(20, 30, 41, seed=1), np.zeros(3, np.float32)
    for _ in range(steps):
        expected = step(np, *expected)
    for options in ({}, {"dynamic": True}):
        loop = td.jit(lambda n, start: td.fori_loop(0, n, lambda _, state: step(td, *state), start), **options)
        td.tree.map(same, loop(steps, start), expected)


def test_a_stencil_copies_only_its_border():
    program = td.jit(lambda u: u.at[1:-1, 1:-1].set(u[2:, 1:-1] + u[:-2, 1:-1])).trace(td.ones((500, 500)))
    copied = re.findall(r"([\d,]+) bytes: ", program.explain())
    assert sum(int(size.replace(",", "")) for size in copied) == 4 * (500**2 - 498**2)
