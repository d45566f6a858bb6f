"""The float64 mode: what it governs, where it holds, and that nothing is reused across it."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, same
from tests.support.op_table import OPS
from treadle import nn
from treadle.rewrites.composite import decomposed

in_float64 = td.default_dtype(td.float64)
SINGLE = {td.float32, td.complex64}


@pytest.fixture
def float64_everywhere():
    td.set_default_dtype(td.float64)
    yield
    td.set_default_dtype(td.float32)


def dtypes_in(function, *args):
    """Those of every node that the function records, and of those that its composites stand for."""
    graph = td.jit(function).trace(*args).graph
    return {node.dtype for node in decomposed(graph, lambda node: False).nodes()}


def result_dtypes(function, *args):
    """Those of the floating and complex results."""
    return [node.dtype for node in td.jit(function).trace(*args).graph.outputs if node.dtype.kind in "fc"]


def with_pullback(function):
    def both(*xs):
        value, pullback = td.vjp(function, *xs)
        return value, pullback(value)

    return both


def test_python_floats_and_new_arrays_lose_nothing(float64_everywhere, mode):
    x = np.array([0.1, 1 / 3])
    shifted, placed = mode(lambda x: (x + td.log(2 * td.pi), td.zeros(3).at[0].set(x[0])))(td.asarray(x))
    close(shifted, x + math.log(2 * math.pi), 3e-16)
    same(placed, np.array([0.1, 0, 0]))
    same(mode(lambda a, z: a * z)(0.1, 1j), np.complex128(0.1j))
    same(mode(td.grad(lambda a: a * a))(0.1), np.float64(0.2))
    same(mode(lambda: td.fori_loop(0, 3, lambda _, total: total + 0.1, 0.0))(), np.float64(0.1 + 0.1 + 0.1))


WHOLE = np.array([[2, 1], [1, 3]], np.int16)
DRAWS = ("uniform", "normal", "exponential", "gumbel", "laplace", "logistic", "cauchy", "truncated_normal")
#: Calls in which no operand is an array of floats.
DEFAULTED = {
    "filled": lambda: (td.zeros(2), td.ones(2), td.empty(2), td.full(2, 0.1), td.full(2, 1j), td.eye(2), td.tri(2)),
    "ranges": lambda: (td.arange(0, 1, 0.1), td.linspace(0, 1), td.logspace(0, 1), td.hanning(3), td.fft.fftfreq(3)),
    "lists": lambda: (td.asarray([0.1, 1]), td.asarray([1j]), td.asarray([]), td.Ref(0.1), nn.Parameter([0.1])),
    "types": lambda: (td.zeros(2, float), td.zeros(2, complex), td.asarray(WHOLE).astype(float)),
    "promotion": lambda: (
        td.asarray(WHOLE) / 2,
        td.asarray(WHOLE) * 1j,
        td.where(WHOLE > 1, 0.1, 0),
        td.pow(WHOLE, 0.5),
    ),
    "control flow": lambda: (td.cond(td.asarray(True), lambda: 0.1, lambda: 0.2), td.vmap(lambda n: n / 3)(WHOLE)),
    "statistics": lambda: (td.quantile(WHOLE, 0.1), td.cov(WHOLE), td.interp(1, [0, 3], [1, 2])),
    "mask": lambda: nn.Transformer.generate_square_subsequent_mask(2),
    "draws": lambda: [getattr(td.random, name)(2) for name in DRAWS],
}


@pytest.mark.parametrize("call", DEFAULTED.values(), ids=DEFAULTED)
def test_what_no_array_decides_follows_the_default(call):
    assert set() < set(result_dtypes(call)) <= SINGLE
    with in_float64:
        assert set(result_dtypes(call)) <= {td.float64, td.complex128}
        assert not dtypes_in(call) & SINGLE


#: These rows hold float32 data of their own. Nearest-neighbour resizing rounds positions as PyTorch does.
HAVE_SINGLES = {"digitize", "histogram of weights", "interp", "interpolate"}
#: These rows hold a list of floats, which counts as an array of the default dtype.
HAVE_LISTS = {"gradient"}


@pytest.mark.parametrize("name", OPS)
def test_every_op_in_float64_mode(name):
    """Nothing is single unless an operand is, and then the results are as they are without the mode."""
    op = OPS[name]
    doubles, singles, integers = ([td.ShapeDtype(s, d) for s in op.shapes] for d in (td.float64, td.float32, td.int16))
    usual = result_dtypes(op.function, *singles)
    try:
        td.jit(op.function).trace(*integers)
    except td.DTypeError:
        integers = doubles
    with in_float64:
        found = dtypes_in(with_pullback(op.function), *doubles) | dtypes_in(op.function, *integers)
        assert name in HAVE_SINGLES or not found & SINGLE
        assert name in HAVE_LISTS or result_dtypes(op.function, *singles) == usual


SEQUENCE, IMAGE, VOLUME = (2, 4, 4), (2, 4, 4, 4), (2, 4, 4, 4, 4)
#: For each layer that has weights: its arguments, and the shapes of its inputs.
LAYERS = {
    **{
        f"{kind}{rank}d": (args, [shape])
        for kind, args in {"Conv": (4, 2, 3), "ConvTranspose": (4, 2, 3), "BatchNorm": (4,)}.items()
        for rank, shape in enumerate((SEQUENCE, IMAGE, VOLUME), 1)
    },
    **{f"InstanceNorm{n}d": ((4, 1e-5, 0.1, True, True), [x]) for n, x in enumerate((SEQUENCE, IMAGE, VOLUME), 1)},
    **dict.fromkeys(("Linear", "RNNCell", "GRUCell", "LSTMCell"), ((4, 2), [(2, 4)])),
    **dict.fromkeys(("RNN", "GRU", "LSTM", "TransformerEncoderLayer"), ((4, 2), [SEQUENCE])),
    **dict.fromkeys(("LayerNorm", "RMSNorm", "PReLU"), ((4,), [SEQUENCE])),
    **dict.fromkeys(("Embedding", "EmbeddingBag"), ((4, 2), [])),
    "GroupNorm": ((2, 4), [IMAGE]),
    "MultiheadAttention": ((4, 2), [SEQUENCE] * 3),
    "TransformerDecoderLayer": ((4, 2), [SEQUENCE] * 2),
    "Transformer": ((4, 2, 1, 1, 8), [SEQUENCE] * 2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_in_float64_mode(name):
    args, shapes = LAYERS[name]

    def run(layer, dtype):
        return tree_sum(layer(*([td.ones(shape, dtype) for shape in shapes] or [WHOLE])))

    single = getattr(nn, name)(*args)
    with in_float64:
        double = getattr(nn, name)(*args)
        assert not dtypes_in(nn.value_and_grad(double, lambda: run(double, None))) & SINGLE
        assert result_dtypes(lambda: run(single, td.float32))[0] is td.float32


def tree_sum(results):
    return sum(x.sum() for x in td.tree.leaves(results))


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "SparseAdam"])
def test_every_optimizer_in_float64_mode(name, float64_everywhere):
    model = nn.Linear(2, 2)
    optimizer = getattr(td.optim, name)(model.parameters(), lr=lambda step: 0.1 / (1 + step))

    def step():
        optimizer.step(td.optim.clip_grad_norm(nn.value_and_grad(model, lambda: model(WHOLE).sum())()[1], 1.0)[0])

    assert not dtypes_in(step) & SINGLE


def test_questions_about_dtypes():
    with in_float64:
        assert td.get_default_dtype() is td.result_type(td.int8, 1.0) is td.finfo(float).dtype is td.float64
        defaults = td.__array_namespace_info__().default_dtypes()
        assert list(defaults.values()) == [td.float64, td.complex128, td.int32, td.int64]
        assert (td.ones(1, td.float16) * 0.1).dtype is td.float16
        assert (td.ones(1, td.float32) * 1j).dtype is td.complex64
    assert td.get_default_dtype() is td.float32


def test_a_block_holds_in_its_own_thread_and_the_setting_in_all(float64_everywhere):
    with ThreadPoolExecutor(1) as pool, td.default_dtype("float32"):
        assert pool.submit(td.get_default_dtype).result() is td.float64
        with td.named_scope("a"), td.stream(td.cpu), td.autocast():
            assert td.get_default_dtype() is td.float32
        with pytest.raises(ZeroDivisionError), copy.deepcopy(in_float64):
            assert in_float64(td.get_default_dtype)() is td.float64
            raise ZeroDivisionError
        assert td.get_default_dtype() is td.float32


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"guards": False}, {"symbolic": False}], ids=str)
@pytest.mark.parametrize("by_name", [False, True])
def test_a_function_is_traced_once_for_each_default(options, by_name):
    function, x = td.jit(lambda x: x / 3, **options), td.arange(3)
    for dtype in [td.float32, td.float32, td.float64, td.float64, td.float32, td.float64]:
        with td.default_dtype(dtype):
            same(function(x=x) if by_name else function(x), np.arange(3, dtype=dtype) / 3)
    assert function.cache_info().traces == 2


def test_a_block_inside_a_trace_reaches_the_functions_that_it_calls():
    third = td.jit(lambda: 1 / 3)
    outer = td.jit(lambda: (third(), in_float64(third)(), third()))
    assert [x.dtype for x in outer()] == [td.float32, td.float64, td.float32]


def test_another_thread_cannot_change_the_default_of_a_trace(float64_everywhere):
    def interrupted():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(td.set_default_dtype, td.float32).result()
        return td.ones(())

    assert td.jit(interrupted)().dtype is td.float64


def test_a_program_and_its_dump_keep_their_default(tmp_path):
    function = td.jit(lambda scale: scale * td.arange(2) + td.log(2))
    for traced, called in [(td.float64, td.float32), (td.float32, td.float64)]:
        with td.default_dtype(traced):
            program = function.trace(0.1)
        with td.default_dtype(called):
            program.dump(tmp_path / "f")
            for result in (program(0.1), td.load_program(tmp_path / "f")(0.1)):
                assert result.dtype is traced
                close(result, np.log(2) + np.array([0, 0.1]), np.finfo(traced).eps * 2)


@td.custom_vjp
def by_backward_rule(x):
    return x


@td.custom_jvp
def by_forward_rule(x):
    return x


by_backward_rule.defvjp(lambda x: (x, None), lambda _, g: (g * td.asarray(0.1),))
by_forward_rule.defjvp(lambda xs, ts: (xs[0], ts[0] * td.asarray(0.1)))


@pytest.mark.parametrize("function", [by_backward_rule, by_forward_rule, td.checkpoint(lambda x: x * td.asarray(0.1))])
@pytest.mark.parametrize(("forward", "backward"), [(td.float64, td.float32), (td.float32, td.float64)])
def test_a_derivative_follows_the_default_of_the_forward_call(function, forward, backward, mode):
    with td.default_dtype(forward):
        _, pullback = td.vjp(mode(function), np.ones(1))
    with td.default_dtype(backward):
        assert pullback(np.ones(1))[0].item() == float(forward.type(0.1))


@pytest.mark.parametrize("choose", [td.set_default_dtype, td.default_dtype])
@pytest.mark.parametrize("dtype", [td.float16, td.int32, td.complex128, None, float])
def test_only_two_dtypes_can_be_the_default(choose, dtype):
    with pytest.raises(td.DTypeError, match=r"needs td.float32 or td.float64, but got .*test_default_dtype\.py"):
        choose(dtype)


def test_the_default_cannot_be_set_inside_a_transform():
    with pytest.raises(td.TraceError, match=r"inside jit.*with td.default_dtype\(td.float64\)"):
        td.jit(lambda: td.set_default_dtype(td.float64))()
    assert td.get_default_dtype() is td.float32


def test_jit_traces_with_the_default_in_its_key(float64_everywhere):
    class Meddler:
        """Hashing it, which comes between the key and the trace, lets another thread change the default."""

        def __hash__(self):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(td.set_default_dtype, td.float32).result()
            return 0

    function, meddler = td.jit(lambda _: td.zeros(1), static_argnums=0), Meddler()
    for dtype in (td.float64, td.float64, td.float32):
        td.set_default_dtype(dtype)
        assert function(meddler).dtype == dtype
