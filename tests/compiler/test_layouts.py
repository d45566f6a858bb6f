"""Work on transposed arrays, short rows and overlapping windows, against NumPy and the reference backend."""

import itertools

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, reference, same
from treadle.compiler.stages.nest import Nest


def nests(function, *arguments):
    schedule = td.jit(function).trace(*arguments)._executable.plan().schedule
    return [stage for stage in schedule.stages if isinstance(stage, Nest)]


def channels_last(layer):
    return lambda x: td.moveaxis(layer(td.moveaxis(x, -1, 1)), 1, -1)


def with_gradient(function):
    def both(x):
        y, pullback = td.vjp(function, x)
        return y, *pullback(td.sin(y))

    return both


EXPRESSIONS = {
    "a chain": lambda xp, x: xp.exp(x) * x - xp.max(x, -1, keepdims=True),
    "merged axes": lambda xp, x: xp.sum(xp.sin(x).reshape(x.shape[0], -1) ** 2, 1),
    "split and merged": lambda xp, x: (y := x.reshape(2, -1, x.shape[-1])) - xp.mean(y, 1, keepdims=True),
    "a reshape across it": lambda xp, x: xp.cos(xp.cos(x).reshape(5, -1)),
    "slices": lambda xp, x: xp.tanh(x)[1:, ::-1, ::2] * 2,
    "a slice of merged axes": lambda xp, x: xp.tanh(x.reshape(-1, x.shape[-1]))[3:-2] * 2,
    "padding": lambda xp, x: xp.pad(x * x, ((1, 0), (0, 2), (1, 1)), constant_values=3),
    "concatenation": lambda xp, x: xp.concatenate([x * 2, xp.abs(x), x[:, :1]], 1),
    "stacking": lambda xp, x: xp.stack([x * 2, x + 1], 2) * 3,
    "a broadcast": lambda xp, x: xp.cumsum(xp.broadcast_to(xp.sin(x)[:, :, None], (*x.shape[:2], 3, x.shape[2])), 2),
    "two layouts": lambda xp, x: xp.sin(x) * xp.sin(x).reshape(x.shape[::-1]).T,
    "a smaller operand": lambda xp, x: (x + x[0].sum(0)) * x[..., :1],
}


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
@pytest.mark.parametrize("axes", list(itertools.permutations(range(3)))[1:])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_work_on_a_transposed_array_is_that_of_numpy(expression, axes, dynamic):
    compiled = td.jit(lambda x: expression(td, x.transpose(axes)), dynamic=dynamic)
    for x in (normal(4, 10, 18), normal(20, 2, 6)):
        close(compiled(x), expression(np, x.transpose(axes)))


LAYERS = {
    "batch_norm": lambda x: td.nn.batch_norm(x, None, None, training=True),
    "group_norm": lambda x: td.nn.group_norm(x, 4),
    "instance_norm": td.nn.instance_norm,
    "max_pool": lambda x: td.nn.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda x: td.nn.avg_pool2d(x, 3, 2, 1),
    "even avg_pool": lambda x: td.nn.avg_pool2d(x, 2),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("shape", [(3, 12, 10, 40), (1, 9, 7, 12), (2, 6, 6, 256)])
def test_channels_last_images_are_never_transposed(layer, shape):
    function, x = with_gradient(channels_last(layer)), normal(*shape)
    with reference():
        expected = function(td.asarray(x, td.float64))
        td.eval(expected)
    for found, wanted in zip(td.jit(function)(x), expected, strict=True):
        close(found, wanted, 1e-4)
    for nest in nests(function, x):
        if np.prod(nest.extents) >= x.size // 4 and not nest.walk.along_reduction:
            images = [at for tensor, at in nest.accesses if tensor.size >= x.size // 4]
            assert not nest.walk.is_tiled
            assert {at.strides[nest.walk.vector_axis] for at in images} <= {1}


def test_an_operand_of_another_layout_keeps_the_result_in_its_own():
    x, y = normal(200, 300), normal(300, 200)

    def function(x, y):
        z = td.exp(x.T + y)
        return z * y, z.sum(1)

    assert sum(nest.walk.is_tiled for nest in nests(function, x, y)) == 1


@pytest.mark.parametrize("dtype", [td.bfloat16, td.float16, td.int8, td.uint16, td.bool])
@pytest.mark.parametrize("shape", [(64, 64), (37, 101), (9, 8)])
def test_narrow_elements_are_transposed_in_tiles(dtype, shape):
    x = td.asarray((normal(*shape) * 20).round().clip(0)).astype(dtype)
    same(td.jit(lambda x: x.T)(x), np.asarray(x).T)
    assert [nest.walk.is_tiled for nest in nests(lambda x: x.T, x)] == [True]


@pytest.mark.parametrize("members", [2, 3, 10, 16, 48, 70])
@pytest.mark.parametrize("pixels", [3, 8, 200])
@pytest.mark.parametrize("dynamic", [False, True])
def test_short_groups_are_reduced_by_channel_first(members, pixels, dynamic):
    x, shift = normal(2, pixels, 7, members), normal(2, 1, 7, 1)

    def function(x, shift):
        return (x - shift).sum((1, 3)), (x * shift).max((1, 3)), x * shift

    for found, expected in zip(td.jit(function, dynamic=dynamic)(x, shift), function(x, shift), strict=True):
        close(found, expected)
    if pixels >= 8 and members in (3, 10):
        large = [nest for nest in nests(function, x, shift) if np.prod(nest.extents) >= x.size]
        assert {nest.extents[nest.walk.vector_axis] for nest in large} == {7 * members}


@pytest.mark.parametrize(("taps", "stride", "dilation"), [*itertools.product((1, 2, 3, 5, 9), (1, 2, 3), (1, 2))])
@pytest.mark.parametrize(("length", "crop"), [(6, 0), (7, 1), (40, 2)])
def test_overlapping_windows_are_added_up(taps, stride, dilation, length, crop):
    x, w = normal(2, 3, length), normal(3, 5, taps)
    whole = np.zeros((2, 5, (length - 1) * stride + (taps - 1) * dilation + 1))
    for position, tap in np.ndindex(length, taps):
        whole[:, :, position * stride + tap * dilation] += x[:, :, position] @ w[:, :, tap]
    found = td.jit(lambda x, w: td.nn.conv_transpose1d(x, w, None, stride, crop, dilation=dilation))(x, w)
    close(found, whole[:, :, crop : whole.shape[2] - crop])


def test_padding_within_a_row_does_not_keep_a_stage_from_its_kernel():
    x = normal(64, 100, 32)

    def function(x):
        y = td.pad(td.exp(x), ((0, 0), (1, 1), (0, 0)))
        return y[:, 2:] + y[:, 1:-1] * y[:, :-2]

    y = np.pad(np.exp(x), ((0, 0), (1, 1), (0, 0)))
    close(td.jit(function)(x), y[:, 2:] + y[:, 1:-1] * y[:, :-2])
    assert td.jit(function).trace(x).explain().startswith("1 kernel,")


@pytest.mark.parametrize("width", [8, 96])
def test_a_bag_of_rows_is_summed_a_row_at_a_time(width):
    table, ids = normal(500, width), np.random.default_rng(0).integers(500, size=(30, 64))

    def function(table, ids):
        return table[ids].sum(1)

    close(td.jit(function)(table, ids), function(table, ids))
    assert not any(nest.walk.along_reduction for nest in nests(function, table, ids))


@pytest.mark.parametrize("cuts", [[5], [2, 4, 9], [4, 4, 8]])
@pytest.mark.parametrize("dtype", [td.float32, td.bfloat16])
def test_the_gradient_of_a_split_is_a_concatenation(cuts, dtype):
    x = td.asarray(normal(3, 12).round(), dtype)

    def loss(x):
        return sum((part * part).sum() * -(number + 1) for number, part in enumerate(td.split(x, cuts, 1)))

    factors = -2 * (1 + np.searchsorted(cuts, np.arange(12), "right"))
    found = np.asarray(td.jit(td.grad(loss))(x), np.float32)
    same(found, np.asarray(x, np.float32) * factors.astype(np.float32))
    assert not np.signbit(found[found == 0]).any()
    assert "pad" not in {node.op.name for node in td.jit(td.grad(loss)).trace(x).optimized_graph.nodes()}
