"""Rotary position embeddings."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal
from treadle import nn

X = normal(2, 3, 5, 8)
DIVISORS = 1e4 ** (np.arange(4) / 4)


def turned(x, positions, divisors=DIVISORS):
    """`positions` is `(seq,)` or `(batch, seq)`."""
    x = x.astype(np.float64)
    z = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * positions[..., None, :, None] / divisors)
    return np.concatenate([z.real, z.imag], -1)


@pytest.mark.any_device
@pytest.mark.parametrize("offset", [0, 10**7 + 1, 2**31 + 5, np.array([3, 10**6])], ids=str)
def test_offsets_are_accurate_however_large(offset, mode):
    actual = mode(nn.RoPE(8))(X, offset)
    close(actual, turned(X, np.asarray(offset)[..., None] + np.arange(5)), 3e-7)


def test_positions_and_frequencies():
    positions, freqs = np.array([[4, 0, 0, 9, 2], [1, 2, 3, 4, 5]]), np.array([1, 3, 9, np.inf])
    close(nn.rope(X, positions=positions, offset=2, scale=0.1), turned(X, (positions + 2) / 10), 3e-7)
    close(nn.rope(X, positions=positions[0], freqs=freqs), turned(X, positions[0], freqs), 3e-7)
    narrow = nn.RoPE(8, base=16)(X.astype(td.bfloat16), 999)
    assert narrow.dtype == td.bfloat16
    close(narrow, turned(X.astype(td.bfloat16), 999 + np.arange(5), 2 ** np.arange(4)), 2**-8)


def test_one_trace_serves_every_length_and_offset():
    jitted = td.jit(lambda x, offset: nn.rope(x, offset=offset), dynamic=True)
    for length, offset in [(5, 0), (1, 5), (3, 6)]:
        close(jitted(X[:, :, :length], offset), turned(X[:, :, :length], offset + np.arange(length)), 3e-7)
    assert jitted.cache_info().traces == 1


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X[0, 0, 0], {}, "needs an input"),
        (X[..., :7], {}, "even number"),
        (X, {"dims": 10}, "from 2 to 8"),
        (X, {"offset": [1, 2, 3]}, "one offset"),
        (X[0, 0], {"offset": [1] * 5}, "one offset"),
        (X, {"positions": [1]}, "needs positions"),
        (X, {"base": 0}, "above 0"),
        (X, {"base": 2, "freqs": DIVISORS}, "either base or freqs"),
        (X, {"freqs": [1.0]}, "one for each pair"),
    ],
)
def test_bad_arguments(x, options, message):
    with pytest.raises(ValueError, match=rf"{message}.*test_rotary.py"):
        nn.rope(x, **options)


@pytest.mark.peer
def test_beside_llama():
    import torch
    from transformers.models.llama import modeling_llama as llama

    config = llama.LlamaConfig(hidden_size=24, num_attention_heads=3)
    x, positions = torch.tensor(X), torch.arange(10).reshape(2, 5)
    expected, _ = llama.apply_rotary_pos_emb(x, x, *llama.LlamaRotaryEmbedding(config)(x, positions))
    close(nn.rope(X, offset=[0, 5]), expected, 1e-6)
