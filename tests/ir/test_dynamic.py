"""One trace for all sizes, and the guards that keep it honest."""

import math

import numpy as np
import pytest
import scipy.special

import treadle as td
from tests.support.helpers import close, compiled_modules, normal, reference, same
from treadle.demo.model import GPT, Config

both_modes = pytest.mark.parametrize("symbolic", [True, False])


def counted(function, **options):
    """The jitted function, and a list that grows each time that Python runs it."""
    runs = []
    return td.jit(lambda *xs: (runs.append(1), function(*xs))[1], dynamic=True, **options), runs


@both_modes
def test_sizes_are_values(symbolic):
    f, runs = counted(lambda x: x.shape[0] * x.shape[1], symbolic=symbolic)
    assert [f(td.zeros(shape)).item() for shape in [(4, 3), (6, 4), (1, 1)]] == [12, 24, 1]
    assert (len(runs), f.cache_info()) == (1, (2, 1, 1))


@pytest.mark.parametrize(
    "expression",
    [
        lambda n: n / 2 + 1 / n + n**-0.5 + 0.5 * n - (2.5 - n) + n // 2.0,
        lambda n: (n + 1) // 2 * n - n % 3 + -n // 4 + n**2,
        lambda n: td.arange(1, n + 2, 2).sum() + td.full((n, 2), n).sum() + td.asarray([n, 1]).sum(),
        lambda n: td.linspace(0, 1, n + 1)[1] + td.eye(n).sum() + td.tri(n)[n - 1].sum(),
        lambda n: td.fori_loop(0, n, lambda i, total: total + i, 0),
    ],
)
def test_arithmetic_on_sizes(expression):
    f, runs = counted(lambda x: expression(x.shape[0]))
    for n in (3, 1, 8, 1001):
        close(f(td.zeros(n)), expression(n), 1e-6)
    assert len(runs) == 1


@both_modes
def test_an_example_of_one_is_not_pinned(symbolic):
    f, runs = counted(lambda x, y: x * y, symbolic=symbolic)
    assert f(td.ones(1), td.ones(1)).tolist() == [1]
    assert (f(td.arange(3.0), td.arange(3.0)).tolist(), len(runs)) == ([0, 1, 4], 1)
    assert (f(td.arange(3.0), td.full(1, 2.0)).tolist(), len(runs)) == ([0, 2, 4], 2)
    assert f(td.ones(0), td.ones(0)).tolist() == []
    with pytest.raises(td.ShapeError):
        f(td.ones(2), td.ones(3))


FUNCTIONS = {
    "slices": lambda x: x[1:, ::2] * x[:-1, ::-2] + x[-1, 0] + x[: x.shape[0] // 2].sum() + x[2:3, -2:].sum(),
    "reshapes": lambda x: x.T.reshape(-1, 2).sum(1) + x.reshape(2, x.shape[0] // 2, -1).max(0).flatten(),
    "joins": lambda x: td.pad(td.concatenate([x, x[:2]]), 1) @ td.stack([td.pad(x[0], 1)] * 2, 1),
    "writes": lambda x: x.at[1:-1, -1].add(x[2:, 0]).at[np.array([-1, 0])].set(2),
    "softmax": lambda x: td.nn.layer_norm(td.nn.softmax(x @ x.T / x.shape[1] ** 0.5)) + x.var(),
    "scan": lambda x: td.scan(lambda c, row: (td.sin(c + row), c), x[0], x, reverse=True)[1],
    "vmap": lambda x: td.vmap(td.grad(lambda row: td.sort(row).cumsum()[-2] * td.sin(row).mean()))(x),
    "nested jit": lambda x: td.jit(lambda y: y / y.shape[0], dynamic=True)(x) + td.jit(lambda y: y * x.shape[1])(1.0),
    "convolution": lambda x: td.nn.conv2d(x[None, None], normal(3, 1, 3, 3, dtype=float), stride=2, padding=1),
    "pooling": lambda x: td.nn.max_pool2d(td.nn.avg_pool2d(x[None], 2), 3, 2, 1),
    "host step": lambda x: td.linalg.solve(x @ x.T + td.eye(x.shape[0]), x),
    "random": lambda x: x * td.random.normal(x.shape, key=td.random.key(0), dtype=x.dtype),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_trace_and_one_compilation(name):
    function = td.value_and_grad(lambda x: td.sin(FUNCTIONS[name](x)).sum())
    f, runs = counted(function)
    for shape in [(6, 5), (4, 4), (38, 131), (300, 17)]:
        x = normal(*shape, dtype=np.float64)
        with reference():
            expected = td.tree.map(np.asarray, function(td.asarray(x)))
        td.tree.map(lambda a, b: close(a, b, 1e-8), f(x), expected)
    assert (len(runs), f.cache_info().compiles) == (1, 1)
    with reference():
        td.tree.map(lambda a, b: close(a, b, 1e-8), f(x), expected)


def test_a_model_trains_on_any_batch_and_length():
    def train(**options):
        td.random.seed(0)
        model = GPT(Config(11, 32, 16, 2, 2))
        optimizer = td.optim.SGD(model.parameters(), lr=0.1)

        @td.jit(**options)
        def step(tokens):
            loss, grads = td.nn.value_and_grad(model, model.loss)(tokens)
            optimizer.step(grads)
            return loss

        rng, losses = np.random.default_rng(0), []
        for shape in [(1, 9), (3, 33), (7, 2)]:
            losses.append((step(rng.integers(11, size=shape)).item(), compiled_modules()))
        return step, *zip(*losses)

    (step, losses, modules), (_, expected, _) = train(dynamic=True), train()
    close(losses, expected)
    assert (step.cache_info(), len(set(modules))) == ((2, 1, 1), 1)
    with pytest.raises(td.ShapeError):
        step(np.zeros((2, 34), np.int64))


def test_transforms_of_a_dynamic_function():
    f, runs = counted(lambda x: td.sin(x).mean())
    for n in (2, 5):
        x = normal(3, n)
        close(td.vmap(td.grad(f))(x), np.cos(x) / n)
        close(td.grad(f)(x[0]), np.cos(x[0]) / n)
    assert len(runs) == 1
    program = f.trace(td.ones(2))
    outer = td.jit(lambda x: td.grad(program)(td.concatenate([x, x])), dynamic=True)
    for n in (1, 4):
        close(outer(td.zeros(n)), np.full(2 * n, 0.5 / n))
    assert outer.cache_info().traces == 1


def test_long_dynamic_sums_stay_accurate():
    f = td.jit(lambda x: (x.sum(), x.sum(0)), dynamic=True)
    f(td.ones((2, 2)))
    assert td.tree.map(lambda x: x.tolist(), f(td.ones((2**25, 2)))) == (2**26, [2**25] * 2)


def test_named_sizes():
    table = td.asarray(normal(64, 3))
    f = td.jit(lambda x, y: td.nn.softmax(x + table[: x.shape[1]]) * y[:, None, None])
    program = f.trace(td.ShapeDtype(("batch", "length", 3), td.float32), td.ShapeDtype(("batch",), td.float32))
    assert "float32[batch, length, 3]" in repr(program)
    for batch, length in [(1, 1), (5, 64), (2, 7)]:
        x, y = normal(batch, length, 3), normal(batch)
        expected = scipy.special.softmax(x + table.numpy()[:length], -1) * y[:, None, None]
        close(program(x, y), expected)
        close(f(x, y), expected)
    assert f.cache_info()[1:] == (1, 1)
    for shapes, complaint in [([(2, 65, 3), 2], "length"), ([(2, 4, 3), 3], "batch"), ([(2, 4, 5), 2], "should be 3")]:
        with pytest.raises(td.ShapeError, match=complaint):
            program(*map(td.ones, shapes))
    with pytest.raises(td.TraceError, match="'n' is only a name"):
        td.jit(lambda x: sum(range(len(x)))).trace(td.ShapeDtype("n", td.int8))


FORCING = {
    "range": lambda x: sum(x[i] for i in range(x.shape[0])).sum(),
    "len": lambda x: x.sum() * len(x),
    "iteration": lambda x: sum(row.sum() for row in x),
    "math": lambda x: x.sum() / math.sqrt(x.shape[0]),
    "float": lambda x: x.sum() * int(x.shape[0] * 0.75) + td.arange(x.shape[0]).tolist()[-1],
    "numpy": lambda x: x.sum() * np.arange(x.shape[0]).sum(),
    "key": lambda x: x.sum() * {3: 1, 4: 2, 6: 3}[x.shape[0]],
}


@both_modes
@pytest.mark.parametrize("name", FORCING)
def test_a_forced_size_is_guarded(name, symbolic):
    f, runs = counted(FORCING[name], symbolic=symbolic)
    for shape, traces in [((3, 2), 1), ((3, 5), 1), ((4, 5), 2), ((3, 9), 2), ((6, 1), 3)]:
        close(f(x := normal(*shape)), FORCING[name](x))
        assert len(runs) == traces


@pytest.mark.parametrize(
    "question",
    [lambda n: n > 4, lambda n: n == 5, lambda n: n % 2 == 0, lambda n: 2.5 < n <= 6, lambda n: min(n, 4) == 4],
)
@pytest.mark.parametrize("first", [1, 4, 5, 8])
def test_a_comparison_is_guarded(question, first):
    f, runs = counted(lambda x: x.sum() if question(x.shape[0]) else -x.sum())
    for n in (first, *range(1, 30)):
        assert f(td.ones(n)).item() == (n if question(n) else -n)
    assert len(runs) <= 4


@both_modes
def test_without_guards_the_first_trace_stays(symbolic):
    f, runs = counted(lambda x: sum(x[i] for i in range(x.shape[0])), guards=False, symbolic=symbolic)
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    same(f(x[:3]), x[:3].sum(0))
    same(f(x), x[:3].sum(0))
    with pytest.raises(IndexError, match="keeps its first trace"):
        f(x[:2])
    assert len(runs) == 1


def test_refs_may_be_dynamic_and_indices_stay_checked():
    f, runs = counted(lambda ref, i: ref.__setitem__(i, ref.shape[0]))
    for n in (2, 5):
        f(ref := td.Ref(td.zeros(n)), n - 1)
        assert ref.tolist() == [0] * (n - 1) + [n]
    f(ref, 5)
    with pytest.raises(IndexError):
        td.eval(ref)
    assert len(runs) == 1


def test_a_size_cannot_leak():
    kept = []
    td.jit(lambda x: kept.append(x.shape[0]), dynamic=True)(td.ones(3))
    for use in (td.zeros, range, lambda n: td.ones(2) * n, lambda n: n > 2):
        with pytest.raises(td.TraceError, match="leaked"):
            use(kept[0])
    with pytest.raises(td.TraceError, match="leaked"):
        td.jit(lambda x: x.reshape(kept[0]), dynamic=True)(td.ones(3))


@pytest.mark.parametrize(
    "question",
    [
        lambda n: len(str(n)),
        lambda n: int(f"{n:03d}1"),
        lambda n: (n & 1) + (1 << n) + (n ^ n - 1) + ~n + n.bit_length() + round(n),
        lambda n: (np.zeros(2, np.float32) + n).itemsize,
    ],
)
def test_a_size_answers_as_an_int_does(question):
    f = td.jit(lambda x: x.sum() * question(x.shape[0]), dynamic=True)
    assert [f(td.ones(n)).item() for n in (3, 10)] == [n * question(n) for n in (3, 10)]


def test_a_size_repeats_a_list_as_an_int_would():
    f = td.jit(lambda x: (td.ones([2] * x.shape[0]), td.ones(x.shape[0] * (1,))), dynamic=True)
    for n in (3, 2):
        assert [y.shape for y in f(td.ones(n))] == [(2,) * n, (1,) * n]


def test_a_reshape_finds_its_minus_one_beside_a_dynamic_size():
    f, runs = counted(lambda x: x.reshape(x.shape[0], -1, 2))
    for x in (normal(3, 10), normal(5, 16), normal(4, 20)):
        same(f(x), x.reshape(len(x), -1, 2))
    assert len(runs) == 1
    with pytest.raises(td.ShapeError):
        f(normal(4, 7))
