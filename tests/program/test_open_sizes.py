"""Which sizes a trace leaves open: by axis, by declared range, and through the library's functions."""

import pickle

import numpy as np
import pytest
import safetensors
import scipy.special

import treadle as td
from tests.support.helpers import close, normal, reference, same
from tests.support.op_table import OPS
from treadle import nn
from treadle.ir.shapes.shape_env import RangedName, ShapeEnv
from treadle.ir.shapes.sizes import UserSize, terms_of


def masked_sum(x, mask, scale=None):
    return (x * mask[..., None]).sum(1) * (1 if scale is None else scale)


def reloaded(program, path):
    program.dump(path / "program")
    return td.load_program(path / "program")


@pytest.mark.parametrize("dynamic", [{0: (0, 1), "mask": (0, 1)}, {"x": [-3, -2], 1: (0, -1), "scale": 0}])
@pytest.mark.parametrize("by_name", [False, True])
def test_only_the_listed_axes_are_open(dynamic, by_name):
    f = pickle.loads(pickle.dumps(td.jit(masked_sum, dynamic=dynamic)))
    for shape, traces in [((2, 5, 3), 1), ((1, 1, 3), 1), ((7, 9, 3), 1), ((7, 9, 4), 2), ((2, 2, 3), 2)]:
        x, mask = normal(*shape), normal(*shape[:2])
        close(f(mask=mask, x=x) if by_name else f(x, mask), masked_sum(x, mask))
        assert f.cache_info().traces == traces


def test_open_axes_of_trees_and_refs(tmp_path):
    def step(mode, batch, total):
        total[...] = total + batch["x"].sum(1) * batch["weight"] + batch["y"][0]

    f = td.jit(step, static_argnums=0, dynamic={"batch": 0, 2: 0})
    for n in (2, 5):
        batch, total = {"x": normal(n, 3), "weight": 2.0, "y": (normal(n),)}, td.Ref(td.ones(n))
        f("train", batch, total)
        close(total, 1 + 2 * batch["x"].sum(1) + batch["y"][0])
    assert f.cache_info().traces == 1
    assert "float32[n0, 3]" in repr(reloaded(f.trace("train", batch, total), tmp_path))


@pytest.mark.parametrize(
    ("dynamic", "error", "complaint"),
    [
        ((0, 1), TypeError, "or a dict"),
        ({0.5: 0}, TypeError, "position or name"),
        ({0: True}, TypeError, "an axis or a tuple"),
        ({0: 1.5}, TypeError, "needs an integer"),
        ({"masks": 0}, ValueError, "no such parameter"),
        ({3: 0}, ValueError, "no such parameter"),
        ({"mask": 2}, td.ShapeError, r"axis 2 of argument 'mask'.*\(2, 3\)"),
        ({"scale": 0}, td.ShapeError, "is static"),
    ],
)
def test_bad_dynamic_axes(dynamic, error, complaint):
    with pytest.raises(error, match=complaint):
        td.jit(masked_sum, static_argnames="scale", dynamic=dynamic)(td.ones((2, 3, 4)), td.ones((2, 3)), 2)


def test_the_warning_says_to_list_an_axis():
    f = td.jit(lambda x: x + 1, dynamic={0: 0})
    with pytest.warns(td.RetraceWarning, match="list it in dynamic"):
        for n in range(1, 9):
            f(td.ones((2, n)))


def decode(past, new):
    keys = td.concat([past, new], 1)
    mixed = nn.softmax(new @ keys.mT + td.arange(past.shape[1], keys.shape[1])[:, None]) @ keys
    return mixed, keys[:, -4:], past[:, 1::2] * 2, past[:, ::-1].sum(1), past.prod(1)


@pytest.mark.parametrize("example", [None, 6, 0])
@pytest.mark.parametrize("transform", [lambda f: f, lambda f: td.grad(lambda *xs: sum(y.sum() for y in f(*xs)))])
def test_a_range_that_includes_zero(example, transform, tmp_path):
    function = transform(decode)
    f, past = td.jit(function), RangedName("past", example, low=0, high=12)
    program = f.trace(td.ShapeDtype(("batch", past, 3), td.float64), td.ShapeDtype(("batch", 2, 3), td.float64))
    loaded = reloaded(program, tmp_path)
    for batch, length in [(2, 0), (1, 1), (3, 12)]:
        xs = normal(batch, length, 3, dtype=float), normal(batch, 2, 3, dtype=float)
        with reference():
            expected = td.tree.map(np.asarray, function(*map(td.asarray, xs)))
        for callee in (f, loaded):
            td.tree.map(close, callee(*xs), expected)
    assert f.cache_info().traces == 1
    with pytest.raises(td.ShapeError, match="12 - past >= 0"):
        loaded(np.ones((1, 13, 3)), np.ones((1, 2, 3)))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_of_any_length(step):
    ends = [None, 0, 2, -2, 6, -6]
    for index in [slice(start, stop, step) for start in ends for stop in ends]:
        f = td.jit(lambda x, index=index: x[index], dynamic=True)
        program = f.trace(td.ShapeDtype((RangedName("n", 4, low=0),), td.int32))
        g = td.jit(lambda x, index=index: x[index], dynamic=True)
        with reference():
            for x in (np.arange(n, dtype=np.int32) for n in (4, 0, 1, 7, 13)):
                same(program(x), x[index])
                same(g(x), x[index])


def test_a_dump_has_the_oldest_version_that_holds_it(tmp_path):
    for function, version in [(lambda x: x[::2], "1"), (lambda x: x[:9], "2")]:
        loaded = reloaded(td.jit(function, dynamic=True).trace(td.ones(5)), tmp_path)
        with safetensors.safe_open(tmp_path / "program", "numpy") as file:
            assert file.metadata()["treadle.version"] == version
        for x in (normal(2), normal(20)):
            same(loaded(x), function(x))


TABLE = normal(8, 2, dtype=float)
IMAGES, MATRICES = [(2, 3, 9, 10), (1, 2, 12, 7), (3, 1, 6, 17)], [(6, 7), (9, 4), (12, 12)]
SERVED_BY_ONE_TRACE = {
    "interpolate by a factor": (lambda x: nn.interpolate(x, scale_factor=(1.5, 1 / 3), mode="bicubic"), IMAGES),
    "interpolate to a size": (lambda x: nn.interpolate(x[..., ::2], x.shape[2:], None, "bilinear", True), IMAGES),
    "nearest": (lambda x: nn.interpolate(nn.interpolate(x, scale_factor=0.3), x.shape[2:]), IMAGES),
    "ceil_mode": (lambda x: nn.avg_pool2d(nn.max_pool2d(x, 2, ceil_mode=True), 3, 3, 1, ceil_mode=True), IMAGES),
    "adaptive": (lambda x: nn.adaptive_avg_pool2d(x, (None, 1)), IMAGES),
    "instance_norm": (nn.instance_norm, IMAGES),
    "prod": (lambda x: td.prod(x.at[0, 0].set(0), 0), MATRICES),
    "searchsorted": (lambda x: x * td.searchsorted(td.sort(x[0]), x, "right"), MATRICES),
    "svdvals": (td.linalg.svdvals, MATRICES),
    "diagonal": (td.diagonal, MATRICES),
    "slices": (lambda x: x[:10, -8:].sum() + td.asarray(TABLE)[: x.shape[0]].sum(), MATRICES),
    "sizes as arguments": (
        lambda x: td.roll(td.repeat(td.tril(x, x.shape[0] - 3), x.shape[0], 1), x.shape[0] // 2, 0),
        MATRICES,
    ),
    "top_k": (lambda x: td.top_k(x, x.shape[1] // 2)[0] * td.arange(0.0, x.shape[0])[:, None], MATRICES),
    "fft": (lambda x: td.fft.fft(x, 2 * x.shape[1]).real * td.fft.fftfreq(x.shape[0])[:, None], MATRICES),
    "unique": (lambda x: td.unique(x, size=x.shape[0]), MATRICES),
    "einsum": (lambda x: td.einsum("ij,kj->ik", x, x), [(3, 4), (1, 1)]),
    "rejoined": (lambda x: x + td.concat([x[::2], x[1::2]]), MATRICES),
}


@pytest.mark.parametrize("name", SERVED_BY_ONE_TRACE)
def test_one_trace_serves(name):
    function, shapes = SERVED_BY_ONE_TRACE[name]
    both = td.value_and_grad(lambda x: td.sin(function(x)).sum())
    f = td.jit(both, dynamic=True)
    for x in (normal(*shape, dtype=float) for shape in shapes):
        with reference():
            expected = td.tree.map(np.asarray, both(td.asarray(x)))
        td.tree.map(lambda a, b: close(a, b, 1e-9), f(x), expected)
    assert f.cache_info().traces == 1


#: Rows that take an array apart in Python, and so need the number of results.
NEEDS_AN_INT = {"unstack"}


@pytest.mark.parametrize("name", [name for name in OPS if name not in NEEDS_AN_INT])
def test_no_op_pins_a_size_or_asks_as_the_user(name, monkeypatch):
    """Under `guards=False`, a question about a `UserSize` would leave no guard."""
    questions, remembers = [], ShapeEnv._remembers
    monkeypatch.setattr(ShapeEnv, "pin", lambda _, size: pytest.fail(f"{terms_of(size)} is pinned"))
    monkeypatch.setattr(
        ShapeEnv, "_remembers", lambda self, size: questions.append(type(size)) or remembers(self, size)
    )

    def both(*xs):
        value, pullback = td.vjp(OPS[name].function, *xs)
        return pullback(value * 1.0)

    td.jit(both, dynamic=True).trace(*map(np.ones, OPS[name].shapes))
    assert UserSize not in questions


def test_without_guards_the_library_still_guards_its_own_questions():
    f = td.jit(lambda x: nn.adaptive_avg_pool1d(x, 2) * len(x), dynamic=True, guards=False)
    close(f(td.ones((1, 4))), np.ones((1, 2)))
    close(f(td.ones((3, 6))), np.ones((3, 2)))
    with pytest.raises(td.ShapeError, match="keeps its first trace"):
        f(td.ones((1, 5)))


def test_the_library_prints_and_hashes_sizes_with_no_guard():
    inner = td.jit(lambda x, shape: x.reshape(shape), static_argnums=1)
    f = td.jit(lambda x: (repr(x), inner(x, x.shape[::-1]))[1], dynamic=True)
    assert [f(td.ones(shape)).shape for shape in [(2, 3), (4, 5)]] == [(3, 2), (5, 4)]
    assert f.cache_info().traces == 1


def test_sizes_stay_small_through_many_strides():
    def shuffled(x):
        for _ in range(30):
            x = td.concat([x[::2], x[1::2]])
        return x

    def unet(x, depth=12):
        y = nn.interpolate(unet(nn.max_pool1d(x, 2), depth - 1), scale_factor=2) if depth else x
        gap = x.shape[2] - y.shape[2]
        return x + td.pad(y, ((0, 0), (0, 0), (gap // 2, gap - gap // 2)))

    for function, shape in [(shuffled, (101,)), (unet, (1, 1, 5001))]:
        program = td.jit(function, dynamic=True).trace(td.ones(shape))
        assert max(len(str(size)) for node in program.graph.nodes() for size in node.shape) < 40
        x = normal(*shape[:-1], shape[-1] + 1)
        with reference():
            close(program(x), function(td.asarray(x)))


def test_attention_leaves_equal_numbers_of_heads_open():
    attend = td.jit(td.nn.attention, dynamic=True)
    for shape in ((2, 3, 5, 4), (3, 6, 7, 8)):
        q, k, v = (normal(*shape, seed=seed) for seed in range(3))
        close(attend(q, k, v), scipy.special.softmax(q @ k.mT / shape[3] ** 0.5, -1) @ v)
    assert attend.cache_info().traces == 1


def test_a_size_that_is_pinned_after_a_stride_has_divided_it():
    def strided(x, y):
        z = nn.conv1d(x[None, None, y.shape[0] :], td.ones((1, 1, 1)), stride=2)
        return z.reshape(z.shape[-1], 1) * len(x)

    function, x = td.jit(strided, dynamic=True), normal(12)
    for start in (3, 4):
        close(function(x, normal(start)), x[start::2, None] * 12)


def test_a_maximum_that_is_decided_after_two_strides_have_divided_it():
    def loss(x, y):
        z = nn.conv1d(x.T[None], td.ones((2, 2, 3)) / 4, stride=3, padding=1)[0].T[-y.shape[0] :]
        z = nn.conv1d(z.T[None], td.ones((2, 2, 3)) / 4, stride=2, padding=1)[0].T
        return td.sin(z @ y.T @ y).sum()

    function = td.jit(td.grad(loss), dynamic=True)
    for rows in (3, 1):
        x, y = td.asarray(normal(40_000, 2)), td.asarray(normal(rows, 2))
        with reference():
            expected = td.grad(loss)(x, y).numpy()
        close(function(x, y), expected, 1e-4)


def test_grouped_attention_serves_any_heads_in_the_same_ratio():
    f = td.jit(nn.attention, dynamic=True)
    for heads, groups in [(4, 2), (6, 3), (2, 1), (6, 2)]:
        q, k = normal(2, heads, 5, 3), normal(2, groups, 7, 3)
        repeated = np.repeat(k, heads // groups, 1)
        weights = np.exp(q @ repeated.swapaxes(-1, -2) / 3**0.5)
        close(f(q, k, k), weights / weights.sum(-1, keepdims=True) @ repeated, 1e-4)
    assert f.cache_info().traces == 2


@pytest.mark.parametrize("view", [lambda x: x.reshape(-1), lambda x: x[::2], lambda x: x[1:]])
def test_an_inner_jit_takes_any_expression_of_the_outer_sizes(view):
    inner = td.jit(lambda y: y * y.shape[0])
    function = td.jit(lambda x: inner(view(x)), dynamic=True)
    for x in normal(4, 3), normal(7, 5):
        close(function(x), view(x) * len(view(x)))
    assert function.cache_info().traces == 1
