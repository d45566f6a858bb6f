"""Which keys a query sees, on the edges of flash attention's tiles and by the other algorithms."""

import numpy as np
import pytest

import treadle as td
from tests.fuzz.machines import MACHINES, compiled_for
from tests.nn.test_attention import with_cotangents
from tests.support.helpers import close, normal, reference
from treadle import nn

pytestmark = pytest.mark.any_device


def operands(queries, keys, width=9, heads=(4, 2), dtype=float):
    shapes = (heads[0], queries, width), (heads[1], keys, width), (heads[1], keys, 21), (heads[0], queries, 21)
    return [normal(2, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def visible(queries, keys, causal=False, window=None, key_lengths=None):
    lengths = np.reshape(keys if key_lengths is None else key_lengths, (-1, 1, 1, 1))
    ahead = np.arange(keys) - (np.arange(queries)[:, None] + lengths - queries)
    before, after = window if isinstance(window, tuple) else [(window or 10**6) - 1] * 2
    return (np.arange(keys) < lengths) & (ahead <= (0 if causal else after)) & (-ahead <= before)


def expected(q, k, v, g, seen, bias=0.0):
    """The result, and the cotangents of q, k and v."""
    group, scale = q.shape[1] // k.shape[1], q.shape[-1] ** -0.5
    q, k, v, g = (x.astype(float) for x in (q, k.repeat(group, 1), v.repeat(group, 1), g))
    scores = np.where(seen, q @ k.mT * scale + bias, -np.inf)
    terms = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights = terms / np.maximum(terms.sum(-1, keepdims=True), 1)
    slopes = weights * (g @ v.mT - (weights * (g @ v.mT)).sum(-1, keepdims=True)) * scale
    shared = (x.reshape(2, -1, group, *x.shape[2:]).sum(2) for x in (slopes.mT @ q, weights.mT @ g))
    return weights @ v, slopes @ k, *shared


def agree(found, wanted, tolerance=1e-12):
    for actual, value in zip(found, wanted, strict=True):
        np.testing.assert_allclose(actual, value, rtol=0, atol=tolerance)


OPTIONS = [
    {},
    {"causal": True},
    {"window": 7},
    {"window": (20, 3), "key_lengths": np.array([40, 0])},
    {"causal": True, "window": 19, "key_lengths": np.array([41, 13], np.uint8)},
    {"causal": True, "key_lengths": np.array(30)},
]


@pytest.mark.parametrize("machine", [None, MACHINES[2], MACHINES[4]], ids=["host", "tiny", "wide"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_results_and_gradients(options, machine):
    for sizes in (53, 41), (1, 300), (3, 41, 40), (210, 270, 5, (1, 1)):
        q, k, v, g = operands(*sizes)
        wanted = expected(q, k, v, g, visible(*sizes[:2], **options))
        with compiled_for(machine):
            found = with_cotangents(lambda *xs: nn.attention(*xs, **options))(g, q, k, v)
            td.eval(found)
        agree(found, wanted)


@pytest.mark.parametrize("options", OPTIONS[2:], ids=str)
def test_the_decomposition_sees_the_same_keys(options):
    q, k, v, g = operands(23, 41)
    with reference():
        found = with_cotangents(lambda *xs: nn.attention(*xs, **options))(g, q, k, v)
        agree(found, expected(q, k, v, g, visible(23, 41, **options)))


@pytest.mark.parametrize("as_floats", [False, True])
def test_keys_that_a_mask_hides_are_skipped_rightly(as_floats):
    q, k, v, g = operands(150, 400)
    seen = visible(150, 400, window=(100, 30)) & (normal(2, 1, 150, 400) > -1)
    seen[:, :, 5] = False
    mask = np.where(seen, 0.0, -np.inf) if as_floats else seen
    agree(td.jit(with_cotangents(lambda *xs: nn.attention(*xs, mask)))(g, q, k, v), expected(q, k, v, g, seen))


def test_a_row_that_is_all_masked_by_a_large_number_has_equal_weights():
    q, k, v, g = operands(20, 30, dtype=np.float32)
    bias = np.zeros((20, 30), np.float32)
    bias[4] = -1e30
    found = td.jit(with_cotangents(lambda *xs: nn.attention(*xs, bias)))(g, q, k, v)
    agree(found, expected(q, k, v, g, True, bias), 1e-5)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("dtype", [td.float32, td.bfloat16, td.float16])
def test_a_cache_may_be_narrow_and_hold_anything_past_its_length(dtype, queries):
    q, k, v, g = operands(queries, 300, 64, dtype=np.float32)
    k, v, lengths = k.astype(dtype), v.astype(dtype), np.array([281, 50])
    wanted = expected(q, k, v, g, visible(queries, 300, True, key_lengths=lengths))[0]
    for x in k, v:
        x[0, :, 281:], x[1, :, 50:] = np.nan, np.inf
    step = td.jit(lambda ks, vs, layer, n: nn.attention(q, ks[layer], vs[layer], causal=True, key_lengths=n))
    close(step(np.stack([k[::-1], k]), np.stack([v[::-1], v]), 1, lengths), wanted)


@pytest.mark.parametrize("dtype", [td.float16, td.float32], ids=str)
@pytest.mark.parametrize("options", [{}, {"window": 300}], ids=str)
def test_a_lone_query_in_a_long_cache_has_a_length_for_each_row(dtype, options):
    """Its keys are cut into parts, of which some are empty. One program serves every length."""
    q, k, v, g = operands(1, 1500, 40, (3, 1), np.float32)
    k, v = k.astype(dtype), v.astype(dtype)
    f = td.jit(lambda n, *xs: with_cotangents(lambda *xs: nn.attention(*xs, key_lengths=n, **options))(*xs)[:2])
    for lengths in np.array([[0, 1500], [1, 129], [128, 777]]):
        wanted = expected(q, k, v, g, visible(1, 1500, key_lengths=lengths, **options))[:2]
        is_filled = np.arange(1500)[:, None] < lengths.reshape(2, 1, 1, 1)
        agree(f(lengths, g, q, *(np.where(is_filled, x, dtype.type("nan")) for x in (k, v))), wanted, 2e-6)
    assert f.cache_info().compiles == 1


def test_heads_that_are_cut_from_the_features_are_not_copied():
    def block(x):
        q, k, v = x.reshape(2, 50, 3, 4, 8).transpose(2, 0, 3, 1, 4)
        return nn.attention(q, k, v, causal=True).transpose(0, 2, 1, 3).reshape(2, 50, 32)

    x = normal(2, 50, 96, dtype=float)
    q, k, v = x.reshape(2, 50, 3, 4, 8).transpose(2, 0, 3, 1, 4)
    close(td.jit(block)(x), expected(q, k, v, v, visible(50, 50, True))[0].transpose(0, 2, 1, 3).reshape(2, 50, 32))
    if td.default_device() == td.cpu:
        assert "copies that remain: 0" in td.jit(block).trace(x).explain()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"key_lengths": 5}, ValueError),
        ({"key_lengths": [1, -1]}, ValueError),
        ({"key_lengths": [1, 2, 3]}, td.ShapeError),
        ({"key_lengths": 1.5}, td.DTypeError),
        ({"window": 0}, ValueError),
        ({"window": (1, -1)}, ValueError),
        ({"window": (1, 2, 3)}, ValueError),
        ({"window": 2.5}, TypeError),
    ],
    ids=str,
)
def test_bad_options_name_the_line(options, error):
    with pytest.raises(error, match=r"attention.*test_flash_attention\.py"):
        td.eval(nn.attention(*operands(3, 4)[:3], **options))
