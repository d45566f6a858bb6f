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
