import threading

import numpy as np
import pytest
import scipy.special
import scipy.stats
from helpers import reference, same

import treadle as td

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
