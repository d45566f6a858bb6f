"""Convolutions at sizes that reach the tiled, threaded code, against the reference backend."""

import re

import numpy as np
import pytest

import treadle as td
from tests.fuzz.machines import MACHINES, compiled_for
from tests.support.helpers import assert_agree, close, normal, on_threads, reference, same
from tests.support.op_table.convolutions import convolved, transposed
from treadle.nn.convolution import conv1d, conv2d, conv3d, conv_transpose2d


def random_case(seed):
    rng = np.random.default_rng(seed)
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 5]))
    taps, stride, dilation = (rng.integers(1, high, rank).tolist() for high in (5, 4, 3))
    padding = rng.integers(0, 5, (rank, 2)).tolist()
    space = [
        max(1, d * (k - 1) + 1 - sum(p)) + int(rng.integers(40 // rank**2)) for k, d, p in zip(taps, dilation, padding)
    ]
    images, inputs, outputs = (int(rng.choice(sizes)) for sizes in ([1, 2, 17], [1, 3, 20], [1, 2, 70]))
    x, w = normal(images, groups * inputs, *space), normal(groups * outputs, inputs, *taps)
    return lambda x, w: (conv1d, conv2d, conv3d)[rank - 1](x, w, None, stride, padding, dilation, groups), x, w


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_random_geometry(seed):
    """The gradients of a bilinear function each give it back when paired with their argument."""
    function, x, w = random_case(seed)
    with reference():
        expected = function(x, w).numpy()
    weights, dx, dw = normal(*expected.shape, seed=1), normal(*x.shape, seed=2), normal(*w.shape, seed=3)
    y, (gx, gw) = td.jit(lambda x, w: ((pair := td.vjp(function, x, w))[0], pair[1](weights)))(x, w)
    close(y, expected)
    with reference():
        for gradient, direction, moved in ((gx, dx, function(dx, w)), (gw, dw, function(x, dw))):
            terms = moved.numpy().astype(float) * weights
            paired = (gradient.numpy().astype(float) * direction).sum()
            assert paired == pytest.approx(terms.sum(), abs=1e-5 * np.linalg.norm(terms) + 1e-9)


@pytest.mark.parametrize(("length", "taps", "padding"), [(9, 5, 3), (2, 3, 1)])
@pytest.mark.parametrize("finish", [td.nn.softmax, lambda y: y.prod(-1), lambda y: td.cumsum(y, -1), td.sort])
def test_axes_that_are_1_only_by_the_guards(length, taps, padding, finish):
    """With an open number of taps, those are the counts of phases, and the length of a result that is one long."""
    x, w = normal(2, 2, 3, length), normal(2, 3, 1, taps, seed=1)
    function = td.vmap(td.grad(lambda x, w: td.sin(finish(conv1d(x, w, None, 2, padding, 1, 3))).sum(), (0, 1)))
    with reference():
        expected = td.tree.map(np.asarray, function(x, w))
    td.tree.map(close, td.jit(function, dynamic={1: 3})(x, w), expected)


def block(x, w):
    y = conv2d(x, w, padding=1)
    y = td.nn.relu((y - y.mean((0, 2, 3), keepdims=True)) / y.std((0, 2, 3), keepdims=True))
    y = conv2d(td.concatenate([y[:, :8], td.pad(y[:, 8:, 1:], ((0, 0), (0, 0), (0, 1), (0, 0)))], 1), w, padding="same")
    return conv_transpose2d((y + x).reshape(*x.shape[:2], 5, 2, 5, 2).max((3, 5)), w, stride=2)


def test_a_network_keeps_its_channels_last(mode):
    x, w = normal(18, 24, 10, 10, dtype=np.float64), normal(24, 24, 3, 3, dtype=np.float64)
    both = td.value_and_grad(lambda x, w: td.square(block(x, w)).sum(), (0, 1))
    with reference():
        expected = td.tree.map(np.asarray, both(x, w))
    td.tree.map(lambda a, b: close(a, b, 1e-11), mode(both)(x, w), expected)


def test_windows_are_never_copied():
    x, w = td.asarray(normal(8, 32, 64, 64)), td.asarray(normal(32, 32, 5, 5))
    td.reset_peak_memory()
    before = td.get_active_memory()
    td.eval(td.jit(td.grad(lambda x, w: td.square(conv2d(x, w, padding=2)).sum(), (0, 1)))(x, w))
    assert td.get_peak_memory() - before < 6 * x.nbytes


@pytest.mark.parametrize(("stride", "dilation", "taps"), [(1, 1, 3), (2, 1, 3), (3, 2, 2), (3, 1, 5), (3, 1, 2)])
@pytest.mark.parametrize("infinite", ["x", "w"])
def test_an_infinity_reaches_only_where_its_products_land(stride, dilation, taps, infinite):
    x, w = normal(1, 2, 4, 5), normal(2, 3, taps, taps)
    (x if infinite == "x" else w)[0, 1, 0, -1] = np.inf
    expected = np.zeros((1, 3, *((n - 1) * stride + (taps - 1) * dilation + 1 for n in x.shape[2:])))
    for i, j, u, v in np.ndindex(4, 5, taps, taps):
        expected[0, :, i * stride + u * dilation, j * stride + v * dilation] += x[0, :, i, j] @ w[:, :, u, v]
    close(conv_transpose2d(x, w, stride=stride, dilation=dilation), expected.astype(np.float32))
    if infinite == "x":
        _, pullback = td.vjp(lambda images: conv2d(images, w, None, stride, 0, dilation), td.zeros(expected.shape))
        close(pullback(td.asarray(x))[0], expected.astype(np.float32))


def test_other_dtypes_and_empty_operands():
    geometry = (1,), [(1, 1)], (1,), 1
    x, w = np.arange(12).reshape(1, 2, 6), np.arange(12).reshape(2, 2, 3) - 4
    for scale in (1, 1j):
        same(conv1d(x * scale, w, padding=1), convolved(x * scale, w, *geometry))
    y = conv1d(td.ones((1, 1024, 3), td.bfloat16), td.ones((2, 1024, 3), td.bfloat16))
    assert (y.dtype, y.tolist()) == (td.bfloat16, [[[3072], [3072]]])
    assert conv1d(td.ones((0, 2, 6)), td.ones((4, 2, 3))).numpy().shape == (0, 4, 4)
    assert conv1d(td.ones((0, 6)), td.ones((1, 0, 3)), td.ones(1)).tolist() == [[1, 1, 1, 1]]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"w": (4, 2, 3, 3)}, "needs 2 input channels"),
        ({"w": (4, 1, 3, 3), "groups": 3}, "multiple of the groups"),
        ({"w": (4, 3, 3)}, "4 axes"),
        ({"dilation": 4}, "spans 9 elements"),
        ({"stride": 0}, "stride of at least 1"),
        ({"padding": -1}, "padding of at least 0"),
        ({"padding": (1, 2, 3)}, "padding for 2 axes"),
        ({"padding": "same", "stride": 2}, "no stride"),
        ({"bias": np.ones(3)}, "bias of shape"),
    ],
)
def test_mistakes(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        conv2d(td.ones((1, 3, 8, 8)), **options | {"w": td.ones(options.get("w", (4, 3, 3, 3)))})


@pytest.mark.parametrize("inputs", [1, 2])
def test_one_filter_to_a_group_on_long_rows(inputs):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 5 * inputs, 6, 37)), rng.standard_normal((5, inputs, 3, 2))
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 2), (2, 3))
    expected = np.einsum("ngiyxuv,giuv->ngyx", patches.reshape(2, 5, inputs, *patches.shape[2:]), w)
    np.testing.assert_allclose(td.nn.conv2d(td.asarray(x), td.asarray(w), padding=1, groups=5), expected, atol=1e-12)


def both_ways(function, cotangent):
    return lambda x, w: ((pair := td.vjp(function, x, w))[0], *pair[1](td.asarray(cotangent)))


def agrees_with_the_reference(function, x, w, tolerance=1e-12, **options):
    """Gives the compiler's account of the result and both gradients."""
    with reference():
        cotangent = normal(*function(td.asarray(x), td.asarray(w)).shape, dtype=x.dtype, seed=1)
        expected = list(map(np.asarray, both_ways(function, cotangent)(x, w)))
    compiled = td.jit(both_ways(function, cotangent), **options)
    for actual, value in zip(compiled(x, w), expected):
        np.testing.assert_allclose(actual, value, rtol=0, atol=tolerance * abs(value).max())
    return compiled.trace(x, w).explain()


@pytest.mark.parametrize("seed", range(16))
def test_direct_convolution(seed):
    rng = np.random.default_rng(seed)
    taps, stride, dilation = (rng.integers(1, high, 2).tolist() for high in (6, 4, 3))
    padding, (groups, inputs, outputs) = rng.integers(0, 5, (2, 2)).tolist(), [(19, 1, 1), (2, 3, 1)][seed % 4 == 3]
    x = normal(2, *(9 + int(rng.integers(6, 30)) * s for s in stride), groups * inputs, dtype=float)
    w, is_planar = normal(groups * outputs, inputs, *taps, dtype=float), seed % 2

    def function(x, w):
        return conv2d(x if is_planar else td.moveaxis(x, -1, 1), w, None, stride, padding, dilation, groups)

    with compiled_for(MACHINES[seed % len(MACHINES)]):
        account = agrees_with_the_reference(function, np.moveaxis(x, -1, 1).copy() if is_planar else x, w)
    assert account.count("direct_conv [") >= 2


def test_a_depthwise_convolution_makes_no_padded_copy():
    x, w = normal(2, 32, 40, 40), normal(32, 1, 3, 3)
    assert td.jit(lambda x, w: conv2d(x, w, padding=1, groups=32)).trace(x, w).peak_memory == x.nbytes


@pytest.mark.parametrize("layout", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_an_infinity_reaches_only_the_taps_that_meet_it(layout):
    x, w = normal(1, 16, 11, 19), normal(16, 1, 3, 3)
    x[0, 0, -1, -1] = np.inf
    slope = td.grad(
        lambda w: conv2d(td.asarray(x.transpose(layout).copy()).transpose(np.argsort(layout)), w, groups=16).sum()
    )
    assert np.argwhere(~np.isfinite(slope(w))).tolist() == [[0, 0, 2, 2]]


@pytest.mark.parametrize(
    ("shape", "filters", "padding"),
    [((3, 40, 37, 30), 50, 1), ((1, 70, 9, 10), 65, ((0, 2), (3, 0))), ((16, 64, 8, 8), 32, 1)],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-6), (np.float64, 1e-14)])
def test_winograd_is_for_opt_level_1(shape, filters, padding, dtype, tolerance):
    x, w = normal(*shape, dtype=dtype), normal(filters, shape[1], 3, 3, dtype=dtype)

    def function(x, w):
        return conv2d(x, w, padding=padding)

    account = agrees_with_the_reference(function, x, w, tolerance, opt_level=1)
    assert len(re.findall(r"matmul \[(\d+, )?(16|36), ", account)) == 3  # a GEMM for each position in a tile
    assert "winograd [" not in td.jit(function).trace(x, w).explain()


def test_winograd_with_kept_weights_at_dynamic_sizes_and_from_a_dump(tmp_path):
    w = td.asarray(normal(48, 40, 3, 3))
    function = td.jit(lambda x: conv2d(x, w, padding=1), opt_level=1, dynamic={0: (0, 2, 3)})
    function.trace(normal(2, 40, 30, 33)).dump(tmp_path / "conv.safetensors")
    for compiled in function, td.load_program(tmp_path / "conv.safetensors"):
        for x in normal(2, 40, 30, 33), normal(3, 40, 5, 18):
            np.testing.assert_allclose(compiled(x), conv2d(x, w, padding=1), rtol=0, atol=5e-4)


def test_planes_that_nothing_reads_are_not_given_room_for_a_block_only():
    """Recomputation leaves the first copy of these unread, and a block of tiles is spread over all the planes."""
    x, w = normal(2, 41, 13, 18), normal(48, 41, 3, 3) / 20
    convolve = td.jit(lambda x, w: conv2d(x, w, padding=2), opt_level=1)
    gradient = td.grad(lambda x, w: td.sin(convolve(x, w)).sum(), (0, 1))

    def function(x, w):
        return td.jvp(gradient, (x, w), (td.cos(x), td.cos(w) / 20))

    with reference():
        expected = td.tree.map(np.asarray, function(x, w))
    with on_threads(3):
        found = td.jit(function, sublinear_memory_config=td.SublinearMemoryConfig())(x, w)
        td.tree.map(lambda a, b: assert_agree(a.numpy(), b, 1e-4, ""), found, expected)


@pytest.mark.parametrize(("taps", "padding", "channels"), [(3, 1, 6), (3, 0, 6), (1, 0, 6), (3, 1, 5)])
def test_bfloat16_operands_in_pairs(taps, padding, channels):
    x, w = np.round(normal(2, channels, 9, 7)), np.round(normal(20, channels, taps, taps))
    with compiled_for(MACHINES[4]):
        y = td.jit(lambda x, w: conv2d(x, w, padding=padding))(x.astype(td.bfloat16), w.astype(td.bfloat16))
    same(y.astype(td.float32), convolved(x, w, (1, 1), [(padding, padding)] * 2, (1, 1), 1).astype(np.float32))


@pytest.mark.parametrize("shape", [(3, 6, 17, 19), (1, 20, 300), (2, 4, 15, 17)])
@pytest.mark.parametrize(("groups", "outputs"), [(1, 1), (1, 70), (2, 3), (1, 400)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_pointwise_convolution_mixes_planes(shape, groups, outputs, dynamic):
    images, inputs, *space = shape
    x, w = normal(*shape), normal(groups * outputs, inputs // groups, *[1] * len(space), seed=1)
    weights, layer = normal(images, groups * outputs, *space, seed=2), (conv1d, conv2d)[len(space) - 1]

    def function(x, w, weights):
        y, pullback = td.vjp(lambda x, w: layer(x, w, groups=groups), x, w)
        return y, *pullback(weights)

    planes, cotangents = (z.reshape(images, groups, -1, np.prod(space)).astype(float) for z in (x, weights))
    filters = w.reshape(groups, outputs, -1).astype(float)
    expected = filters @ planes, filters.mT @ cotangents, (cotangents @ planes.mT).sum(0)
    for found, wanted in zip(td.jit(function, dynamic=dynamic)(x, w, weights), expected, strict=True):
        close(found, wanted.reshape(found.shape))


@pytest.mark.parametrize("machine", MACHINES[2:])
def test_large_planes_with_few_filters_are_prefetched(machine):
    x, w = normal(3, 24, 71, 80), normal(12, 24, 3, 3, seed=1)
    with compiled_for(machine):
        found = td.jit(lambda x, w: conv2d(x, w, stride=2, padding=1))(x, w)
    close(found, convolved(x, w, (2, 2), ((1, 1), (1, 1)), (1, 1), 1))


def test_filters_that_match_the_groups_only_by_the_guards_on_dynamic_taps():
    gradient = td.vmap(td.grad(lambda x, w: td.sin(conv2d(x, w, stride=2, padding=3)).sum()))
    x, w = normal(2, 1, 1, 2, 1), normal(2, 17, 1, 5, 5)
    with reference():
        expected = gradient(x, w).numpy()
    close(td.jit(gradient, dynamic={0: (0, 3), 1: (0, 1, 3, 4)})(x, w), expected)


@pytest.mark.parametrize(("space", "taps"), [((300,), 3), ((300,), 4), ((17, 19), 3), ((17, 19), 4), ((7, 6, 8), 3)])
@pytest.mark.parametrize(("groups", "outputs"), [(1, 7), (1, 8), (2, 17), (8, 1)])
@pytest.mark.parametrize("dynamic", [False, {0: (0, 2)}])
def test_a_transposed_convolution_adds_up_by_planes_or_by_pixels(space, taps, groups, outputs, dynamic):
    rank = len(space)
    x, w = normal(2, 8, *space), normal(8, outputs, *[taps] * rank, seed=1)
    layer = td.jit(lambda x, w: getattr(td.nn, f"conv_transpose{rank}d")(x, w, None, 2, 1, 1, groups), dynamic=dynamic)
    expected = transposed(*map(np.float64, (x, w)), [2] * rank, [(1, 1)] * rank, [1] * rank, groups, [1] * rank)
    close(layer(x, w), expected.astype(np.float32))
    assert layer(x[:0], w).shape == (0, *expected.shape[1:])
