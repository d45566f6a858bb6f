"""What `dtype=` does, arguments that are None or infinite, and the name in which a dtype is refused."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, same
from treadle import nn

MATRIX = np.array([[1.5, 2.75], [-4.5, 3.25]], np.float32)


@pytest.mark.parametrize("name", ["mean", "sum", "prod", "cumsum", "cumprod", "trace"])
def test_totals_take_their_dtype(name):
    for dtype in (np.bool_, np.int16, np.int64, np.float16, np.float64, np.complex64):
        same(getattr(td, name)(MATRIX, dtype=dtype), getattr(np, name)(MATRIX, dtype=dtype))
    for numbers, dtype in (([[0.1, 0.2], [0.3, 0.7]], np.float64), ([[2**40, 1], [2, 3]], np.int64)):
        close(getattr(td, name)(numbers, dtype=dtype), getattr(np, name)(numbers, dtype=dtype), 1e-15)


def test_an_integer_mean_is_exact():
    same(td.mean([1.5, 2.75], dtype=td.int16), np.int16(1))
    same(td.mean(td.full(100_001, 30_001), dtype=td.int16), np.int16(30_001))
    same(td.mean(MATRIX, 0, dtype=td.int32, where=MATRIX > 0), np.mean(MATRIX, 0, np.int32, where=MATRIX > 0))


def test_none_is_the_default_dtype():
    for name in "bits uniform normal truncated_normal exponential gumbel laplace logistic cauchy randint".split():
        draw, key, bounds = getattr(td.random, name), td.random.key(1), (0, 9) * (name == "randint")
        same(draw(3, *bounds, key=key, dtype=None), draw(3, *bounds, key=key).numpy())
        same(draw(None, *bounds, key=key), draw((), *bounds, key=key).numpy())
    assert nn.one_hot([1], dtype=None).dtype == td.int32
    assert nn.Transformer.generate_square_subsequent_mask(2, dtype=None).dtype == td.float32


@pytest.mark.parametrize(("given", "expected"), [(None, td.float32), (td.float16, td.float16)])
def test_layers_take_their_dtype(given, expected):
    layers = [(nn.Linear, 2, 2), (nn.Embedding, 2, 2), (nn.PReLU, 1, 0), (nn.Conv1d, 1, 1, 1), (nn.LSTM, 2, 2)]
    layers += [(nn.BatchNorm1d, 2), (nn.GroupNorm, 1, 2), (nn.RMSNorm, 2), (nn.Transformer, 2, 1, 1, 1, 2)]
    for layer, *sizes in layers:
        assert {weight.dtype for weight in layer(*sizes, dtype=given).parameters().values()} == {expected}


@pytest.mark.parametrize(
    "call",
    [
        lambda xp: xp.take_along_axis(MATRIX, np.array([3, 0, -2]), axis=None),
        lambda xp: xp.arange(0, 10, np.inf),
        lambda xp: xp.arange(3, -10, -np.inf),
        lambda xp: xp.arange(0, 10, -np.inf),
        lambda xp: xp.arange(2, 2, np.inf),
        lambda xp: xp.arange(0, 1e-320, 1e300),
        lambda xp: xp.arange(1, 5, None),
        lambda xp: xp.logspace(0, 2, 3, base=[2, 3, 4]),
        lambda xp: xp.logspace([[0], [1]], 2, 4, base=np.array([2.0, 3.0])),
        lambda xp: xp.linalg.vector_norm(MATRIX, ord=None),
        lambda xp: xp.linalg.matrix_norm(MATRIX, ord=None),
    ],
)
def test_odd_arguments_are_as_in_numpy(call):
    close(call(td), call(np))


def test_complex_numbers_are_refused_in_the_name_of_the_function():
    z = td.ones(2, td.complex64)
    unary = [td.signbit, td.ptp, td.nanmax, td.nanmin, td.floor, td.random.categorical, nn.relu, nn.relu6, nn.elu]
    unary += [nn.leaky_relu, nn.softplus, nn.logsigmoid, nn.gelu, nn.mish, nn.hardsigmoid, nn.hardswish]
    binary = [td.logaddexp, td.maximum, td.minimum, td.greater, td.less_equal, td.divmod, td.clip]
    calls = [(f, [z]) for f in unary] + [(f, [z, z]) for f in binary]
    for function, arguments in [*calls, (td.random.bernoulli, [2, z]), (td.random.uniform, [2, 0, 1j])]:
        with pytest.raises(td.DTypeError, match=rf"^{function.__name__} needs .*complex64\. Use .*real"):
            function(*arguments)


def test_other_kinds_are_refused_in_the_name_of_the_function():
    flags, floats = td.ones(3, td.bool), td.ones(3)
    calls = [(td.ptp, flags), (td.negative, flags), (td.bitwise_invert, floats), (nn.one_hot, floats * 1j)]
    calls += [(f, flags, flags) for f in (td.cross, td.subtract, td.divmod)] + [(td.bitwise_and, floats, floats)]
    for function, *arguments in calls:
        with pytest.raises(td.DTypeError, match=rf"^{function.__name__} needs .*integer"):
            function(*arguments)
