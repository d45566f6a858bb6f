import threading

import numpy as np
import pytest
import scipy.special
import scipy.stats

import treadle as td
from tests.support.helpers import reference, same

KEY = np.array([0, 42], np.uint32)


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # the known-answer vectors of Random123, for threefry2x32 with 20 rounds
        ([0, 0], 0, [0x6B200159, 0x99BA4EFE]),
        ([0xFFFFFFFF, 0xFFFFFFFF], 2**64 - 1, [0x1CB996FC, 0xBB002BE7]),
        ([0x13198A2E, 0x03707344], 0x243F6A88_85A308D3, [0xC4923A9C, 0x483DF7A0]),
    ],
)
def test_threefry_matches_the_published_vectors(key, counter, expected):
    key = np.array(key, np.uint32)
    assert td.random.fold_in(key, counter).tolist() == expected
    with reference():
        assert td.random.fold_in(key, counter).tolist() == expected


@pytest.mark.parametrize("dtype", [td.float32, td.float64])
def test_continuous_distributions(dtype):
    uniform, normal = (
        td.random.uniform(50_000, -2, 3, key=KEY, dtype=dtype),
        td.random.normal(50_000, key=KEY, dtype=dtype),
    )
    assert scipy.stats.kstest(uniform.numpy(), scipy.stats.uniform(-2, 5).cdf).pvalue > 0.001
    assert scipy.stats.kstest(normal.numpy(), scipy.stats.norm.cdf).pvalue > 0.001


def test_discrete_distributions():
    logits, count = np.array([0.0, 1, -1, 0.5], np.float32), 40_000
    for draws, probabilities in [
        (td.random.randint(count, -2, 3, key=KEY) + 2, np.full(5, 0.2)),
        (td.random.bernoulli(count, 0.3, key=KEY), np.array([0.7, 0.3])),
        (
            td.random.categorical(td.broadcast_to(logits, (count, 4)), key=KEY),
            scipy.special.softmax(logits.astype(float)),
        ),
    ]:
        assert scipy.stats.chisquare(np.bincount(draws.numpy()), count * probabilities).pvalue > 0.001


def test_the_global_state_gives_the_same_draws_compiled_or_not():
    def draws(function):
        td.random.seed(3)
        return np.stack([function().numpy() for _ in range(3)])

    lazy = draws(lambda: td.random.uniform(4))
    same(draws(td.jit(lambda: td.random.uniform(4))), lazy)
    assert len(np.unique(lazy)) == lazy.size
    state, expected = td.random.get_state(), td.random.bits(4).numpy()
    td.random.set_state(state)
    same(td.random.bits(4), expected)


def test_a_jitted_draw_advances_in_a_new_thread():
    draw, values = td.jit(lambda: td.random.uniform(())), []
    thread = threading.Thread(target=lambda: values.extend([draw().item(), draw().item()]))
    thread.start()
    thread.join()
    assert len(set(values)) == 2


@pytest.mark.parametrize(
    ("name", "distribution"),
    [("exponential", "expon"), ("gumbel", "gumbel_r"), *((name, name) for name in ("laplace", "logistic", "cauchy"))],
)
def test_distributions_by_their_quantiles(name, distribution):
    draws = getattr(td.random, name)(50_000, key=KEY)
    assert draws.dtype == td.float32
    assert scipy.stats.kstest(draws.numpy(), distribution).pvalue > 0.001


def test_truncated_normal_is_the_exact_quantile_of_a_uniform_draw():
    low, high = np.array([(-2, 2), (-np.inf, np.inf), (0, np.inf), (3.9, 4.1), (-60, -50), (8, np.inf), (1, 1.001)]).T
    draws = td.random.truncated_normal((2000, 7), low, high, key=KEY, dtype=td.float64)
    chances = td.random.uniform((2000, 7), key=KEY, dtype=td.float64).numpy()
    np.testing.assert_allclose(draws, scipy.stats.truncnorm.ppf(chances, low, high), rtol=0, atol=1e-10)
    assert td.isnan(td.random.truncated_normal((), td.ones(()), 0)).item()
    with pytest.raises(ValueError, match="low <= high"):
        td.random.truncated_normal(3, 1, 0)


def test_randint_is_unbiased_over_a_span_near_the_size_of_a_word():
    draws = td.random.randint(30_000, 0, 3 * 2**62, key=KEY, dtype=td.uint64).numpy()
    for classes in (draws >> 62, draws % 3):
        assert scipy.stats.chisquare(np.bincount(classes.astype(int), minlength=3)).pvalue > 0.001
    assert set(td.random.randint(200, -2, 2, key=KEY, dtype=td.int64).tolist()) == {-2, -1, 0, 1}


def many(draw, count=12_000):
    return td.vmap(draw)(td.random.split(KEY, count)).numpy()


def test_every_permutation_is_as_likely():
    _, counts = np.unique(many(lambda key: td.random.permutation(4, key=key)), axis=0, return_counts=True)
    assert len(counts) == 24
    assert scipy.stats.chisquare(counts).pvalue > 0.001


def test_a_long_permutation_keeps_no_trace_of_the_order():
    count = 400_000
    order = td.random.permutation(count, key=KEY).numpy()
    same(np.sort(order), np.arange(count, dtype=np.int32))
    assert abs((np.diff(order) > 0).sum() - count / 2) < 4 * np.sqrt(count / 12)  # ties would add ascents
    assert len(np.unique(td.random.bits(count, key=KEY, dtype=td.uint64))) == count


def test_permutation_and_choice_take_slices(mode):
    x = np.arange(10).reshape(2, 5)
    same(mode(lambda: td.random.permutation(x, -1, key=KEY))(), x[:, td.random.permutation(5, key=KEY).numpy()])
    chosen = mode(lambda: td.random.choice(x, (2, 2), False, axis=1))().numpy()
    assert (chosen.shape, len(np.unique(chosen)), set((chosen[1] - chosen[0]).flat)) == ((2, 2, 2), 8, {5})
    assert td.random.permutation(0).shape == (0,)


def test_choice_follows_its_weights():
    p = np.array([0, 1, 2, 0, 5, 0]) / 8
    counts = np.bincount(td.random.choice(6, 20_000, p=3 * p, key=KEY).numpy(), minlength=6)
    assert scipy.stats.chisquare(counts[p > 0], 20_000 * p[p > 0]).pvalue > 0.001
    assert scipy.stats.chisquare(np.bincount(td.random.choice(5, 20_000, key=KEY).numpy(), minlength=5)).pvalue > 0.001
    pairs, counts = np.unique(many(lambda key: td.random.choice(6, 2, False, p, key=key)), axis=0, return_counts=True)
    expected = [12_000 * p[first] * p[second] / (1 - p[first]) for first, second in pairs]
    assert scipy.stats.chisquare(counts, expected).pvalue > 0.001


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": 4, "replace": False}, "cannot draw 4 from 3"),
        ({"p": [1, 2]}, "each of 3 items"),
        ({"p": [1, -1, 1]}, "none negative"),
        ({"p": [1, np.nan, 1]}, "finite weights"),
        ({"p": [0, 0, 0]}, "at least 1 above 0"),
        ({"shape": 2, "replace": False, "p": [0, 1, 0]}, "at least 2 above 0"),
    ],
)
def test_choice_refuses_what_it_cannot_draw(options, message, mode):
    with pytest.raises(ValueError, match=message):
        mode(lambda: td.random.choice(3, key=KEY, **options))().tolist()


def test_bernoulli_uses_more_than_24_bits():
    words = td.random.bits(4, key=KEY, dtype=td.uint64).numpy() / 2.0**64
    assert td.random.bernoulli(p=words + 1e-15, key=KEY).all()
    assert not td.random.bernoulli(p=words - 1e-15, key=KEY).any()
    assert td.random.bernoulli(p=[-1, 0, np.nan, 1, 2, np.inf], key=KEY).tolist() == [False] * 3 + [True] * 3


def test_tails_where_the_top_24_bits_are_all_alike():
    first_word = td.vmap(lambda seed: td.random.bits((), key=td.random.key(seed), dtype=td.uint64))
    assert (first_word(td.asarray([14620119, 219431357])) >> 40).tolist() == [0, 2**24 - 1]
    low, high = td.random.key(14620119), td.random.key(219431357)
    assert not td.random.bernoulli(p=1e-12, key=low)
    assert td.nn.dropout(1.0, 1e-12, key=low) == 1
    assert not td.random.bernoulli(p=1 - 2.0**-25, key=high)
    assert abs(td.random.normal(key=high)) > np.sqrt(-2 * np.log(2.0**-24))


@pytest.mark.parametrize("name", ["uniform", "truncated_normal", "randint"])
def test_parameters_give_a_draw_its_shape(name):
    draw, low, high = getattr(td.random, name), [[0], [1]], [2, 3, 4]
    assert draw((), low, high, key=KEY).tolist() == draw((2, 3), low, high, key=KEY).tolist()
    with pytest.raises(td.ShapeError, match=rf"{name} needs parameters that broadcast to the shape \(3,\)"):
        draw(3, low, high)
