"""Every op's value, derivatives and batching rule, from the table."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, reference, same
from tests.support.op_table import OPS
from treadle.ir.graph.verify import verify

every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
every_smooth_op = pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.smooth])
STEP = 1e-6
#: The longer operands change a quotient in these, or an axis that the row itself fixes.
FIXES_SIZES = ["reshape", "roll"]


def operands(op, seed=0, dtype=np.float64, lanes=()):
    rng = np.random.default_rng(seed)
    draw = (lambda shape: rng.uniform(0.5, 3, shape)) if op.positive else rng.standard_normal
    return [draw((*lanes, *shape)).astype(dtype) for shape in op.shapes]


def slope(function, xs, directions):
    ahead, behind = ([x + sign * STEP * d for x, d in zip(xs, directions)] for sign in (1, -1))
    return (np.asarray(function(*ahead)) - np.asarray(function(*behind))) / (2 * STEP)


@every_op
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_value(op, dtype, tolerance, mode):
    xs = operands(op, dtype=dtype)
    actual, expected = mode(op.function)(*map(td.asarray, xs)), op.oracle(*(x.astype(np.float64) for x in xs))
    close(actual, expected, tolerance)
    assert actual.dtype == (dtype if op.smooth else expected.dtype)


@every_op
def test_value_on_the_reference_backend(op):
    xs = operands(op)
    with reference():
        close(op.function(*map(td.asarray, xs)), op.oracle(*xs), 1e-14)


@every_smooth_op
def test_both_modes_match_finite_differences(name):
    op = OPS[name]
    xs, directions = operands(op), operands(op, seed=1)
    expected = slope(op.oracle, xs, directions)
    close(td.jvp(op.function, xs, directions)[1], expected, 1e-7)

    weights = np.random.default_rng(2).standard_normal(expected.shape)
    gradients = td.vjp(op.function, *xs)[1](weights)
    along = sum((gradient.numpy() * d).sum() for gradient, d in zip(gradients, directions, strict=True))
    assert along == pytest.approx((weights * expected).sum(), abs=1e-6 * np.abs(expected).sum())


@every_smooth_op
@pytest.mark.slow
def test_second_derivatives_match_finite_differences(name):
    op = OPS[name]
    xs, directions = operands(op), operands(op, seed=1)
    first = td.grad(lambda *xs: td.sin(op.function(*xs)).sum())
    close(td.jvp(first, xs, directions)[1], slope(first, xs, directions), 1e-5)


@every_op
@pytest.mark.slow
def test_batching_each_operand_and_all(op):
    shared, stacks, count = operands(op), operands(op, lanes=(3,)), len(op.shapes)
    for mapped in {*((n,) for n in range(count)), tuple(range(count))}:
        xs = [np.moveaxis(stacks[n], 0, -1) if n in mapped else td.asarray(shared[n]) for n in range(count)]
        actual = td.vmap(op.function, [-1 if n in mapped else None for n in range(count)])(*xs)
        lanes = [op.oracle(*(stacks[n][i] if n in mapped else shared[n] for n in range(count))) for i in range(3)]
        close(actual, np.stack(lanes), 1e-13)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.slow
def test_dynamic_sizes(name):
    """One trace serves any number of lanes. Where the other sizes change, a guard must notice any that it fixed."""
    op = OPS[name]

    def both(*xs):
        value, pullback = td.vjp(td.vmap(op.function), *xs)
        return value, pullback(td.sin(value * 1.0))

    dynamic = td.jit(both, dynamic=True)
    longer = op._replace(shapes=[[size + 4 * (size in (19, 5)) for size in shape] for shape in op.shapes])
    for number, (variant, lanes) in enumerate([(op, 1), (op, 3), (longer, 2)]):
        xs = operands(variant, lanes=(lanes,))
        try:
            with reference():
                expected = td.tree.map(np.asarray, both(*xs))
        except (ValueError, IndexError):
            assert variant is longer
            continue
        td.tree.map(lambda a, b: close(a, b, 1e-9), dynamic(*xs), expected)
        assert dynamic.cache_info().traces == 1 or (number == 2 and name in FIXES_SIZES)


@every_op
def test_graphs_verify(op):
    def transformed(*xs):
        value, pullback = td.vjp(td.vmap(op.function), *xs)
        return pullback(value)

    program = td.jit(transformed).trace(*operands(op, lanes=(2,)))
    verify(program.graph)
    verify(program.optimized_graph)
    assert [node.shape for node in program.optimized_graph.outputs] == [(2, *shape) for shape in op.shapes]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.any_device
def test_integer_arithmetic_never_traps(dtype):
    info = np.iinfo(dtype)
    values = np.array([v for v in (info.min, -7, -1, 0, 1, 2, 7, 33, info.max) if v >= info.min], dtype)
    x, y = np.meshgrid(values, values)
    names = "add subtract multiply floor_divide remainder maximum less bitwise_and bitwise_or bitwise_xor"
    for name in [*names.split(), "bitwise_left_shift", "bitwise_right_shift"]:
        with np.errstate(all="ignore"):
            same(getattr(td, name)(x, y), getattr(np, name)(x, y))
    same(td.pow(x, np.maximum(y, 0)), np.power(x, np.maximum(y, 0)))


@pytest.mark.parametrize("name", ["add", "divide", "floor_divide", "remainder", "maximum", "minimum", "logaddexp"])
@pytest.mark.any_device
def test_special_floats(name, mode):
    x, y = np.meshgrid(*[np.array([np.nan, -np.inf, -6, -0.1, 0, 0.1, 1, 6, np.inf], np.float32)] * 2)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x, y)
        if name == "floor_divide":  # as the array API standard has it
            expected = np.where(np.isinf(x) | np.isinf(y), x / y, expected)
    np.testing.assert_allclose(mode(getattr(td, name))(x, y), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [td.float16, td.bfloat16, td.float32, td.float64])
def test_nextafter(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype if dtype.itemsize == 2 else td.bfloat16)
    with np.errstate(all="ignore"):
        for toward in np.array([np.inf, -np.inf, -0.0, np.nan], dtype):
            actual, expected = td.nextafter(x.astype(dtype), td.asarray(toward)), np.nextafter(x.astype(dtype), toward)
            same(actual.numpy().astype(float), expected.astype(float))


def test_creation():
    same(td.zeros((2, 0)), np.zeros((2, 0), np.float32))
    same(td.full(3, 7), np.full(3, 7, np.int32))
    same(td.ones_like(np.zeros(2, np.uint8)), np.ones(2, np.uint8))
    same(td.arange(9, -3, -4), np.arange(9, -3, -4, np.int32))
    same(td.arange(0, 1, 0.1, td.float64), np.arange(0, 1, 0.1))
    same(td.linspace(-1, 0.3, 7, dtype=td.float64), np.linspace(-1, 0.3, 7))
    same(td.eye(2, 4, k=1), np.eye(2, 4, 1, np.float32))
    same(td.asarray([[td.asarray(1.0), 2], [3, 4]]), np.array([[1, 2], [3, 4]], np.float32))
    same(td.asarray(np.arange(6, dtype=">i2").reshape(2, 3).T), np.arange(6, dtype=np.int16).reshape(2, 3).T)
