"""`dtype=` in products, and `autocast`."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, reference, same
from tests.support.onnx_runs import exported
from treadle import nn

A, B = normal(6, 40), normal(40, 5)
WITH_DTYPE = {
    "matmul": td.matmul,
    "dot": td.dot,
    "einsum": lambda a, b, **options: td.einsum("ij,jk", a, b, **options),
}
PRODUCTS = WITH_DTYPE | {
    "@": lambda a, b: a @ td.asarray(b),
    "tensordot": lambda a, b: td.tensordot(a, b, 1),
    "inner": lambda a, b: td.inner(a, b.T),
    "vecdot": lambda a, b: td.vecdot(a[:, None], b.T),
    "linear": lambda a, b: nn.linear(a, b.T),
    "conv1d": lambda a, b: nn.conv1d(a[..., None], b.T[..., None])[..., 0],
    "conv_transpose1d": lambda a, b: nn.conv_transpose1d(a[..., None], b[..., None])[..., 0],
}


def rounded(x, dtype=td.bfloat16):
    return np.asarray(x).astype(dtype).astype(np.float64)


def narrow_product(a, b, dtype=td.bfloat16):
    return (rounded(a, dtype) @ rounded(b, dtype)).astype(dtype)


@pytest.mark.any_device
@pytest.mark.parametrize("product", WITH_DTYPE.values(), ids=WITH_DTYPE)
def test_a_wider_dtype_accumulates_and_is_returned(product, mode):
    a, b = (np.clip(60 * x, -128, 127).astype(np.int8) for x in (A, B))
    for left in (a, a.view(np.uint8)):
        same(mode(lambda a, b: product(a, b, dtype=td.int32))(left, b), left.astype(np.int32) @ b.astype(np.int32))
    wide = mode(lambda a, b: product(a, b, dtype=td.float32))(A.astype(td.bfloat16), B.astype(td.bfloat16))
    assert wide.dtype == td.float32
    close(wide, rounded(A) @ rounded(B), 1e-6)


def test_a_wider_dtype_under_transforms_and_in_onnx():
    def product(a, b):
        return td.matmul(a, b, dtype=td.float32)

    a, b = A.astype(td.float16), B.astype(td.float16)
    expected = a.astype(float) @ b.astype(float)
    close(td.jit(td.vmap(product, (0, None)), dynamic=True)(a, b), expected, 1e-6)
    close(td.jvp(lambda a: product(a, b), (a,), (a,))[1], expected, 1e-6)
    close(exported(product, a, b)[0], expected, 1e-6)
    same(td.grad(lambda a: product(a, b).sum())(a), np.tile(b.astype(float).sum(1), (6, 1)).astype(td.float16))
    same(td.einsum("i->", np.full(3, 100, np.int8), dtype=td.int32), np.int32(300))


@pytest.mark.parametrize("product", WITH_DTYPE.values(), ids=WITH_DTYPE)
@pytest.mark.parametrize(
    "pair", ["float32 bfloat16", "float16 bfloat16", "float32 int32", "int32 float32", "int8 uint32"]
)
def test_a_dtype_that_would_lose_something_is_refused(product, pair):
    own, dtype = pair.split()
    with pytest.raises(td.DTypeError, match=rf"holds every {own}, but got {dtype}.*test_precision.py"):
        product(td.ones((2, 2), own), td.ones((2, 2), own), dtype=dtype)


@pytest.mark.any_device
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.parametrize("dtype", [td.bfloat16, td.float16], ids=str)
def test_autocast_rounds_the_operands_and_the_result(product, dtype, mode):
    with td.autocast(dtype):
        actual = mode(product)(A, B)
    same(actual, narrow_product(A, B, dtype))


def test_autocast_of_attention_and_biases():
    q, k, v = (normal(1, 2, 5, 8, seed=seed) for seed in range(3))
    with td.autocast():
        mixed, biased = nn.attention(q, k, v), nn.linear(A, B.T, B[0])
        convolved = nn.conv1d(A[..., None], B.T[..., None], B[0])
    weights = np.exp(rounded(q) @ rounded(k).swapaxes(2, 3) / 8**0.5)
    same(mixed, (weights / weights.sum(-1, keepdims=True) @ rounded(v)).astype(td.bfloat16))
    same(biased, narrow_product(A, B) + B[0].astype(td.bfloat16))
    same(convolved[..., 0], (rounded(A) @ rounded(B) + rounded(B[0])).astype(td.bfloat16))


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell"])
def test_autocast_of_recurrent_layers(name):
    td.random.seed(0)
    layer = getattr(nn, name)(40, 8)
    wide = td.tree.leaves(layer(A))[0]
    with td.autocast():
        narrow = td.tree.leaves(layer(A))[0]
    assert narrow.dtype == (td.float32 if "Cell" in name else td.bfloat16)
    close(narrow, wide, 0.03)
    assert (rounded(narrow) != rounded(wide)).any()


SQUARE = A[:, :6] + 3 * np.eye(6, dtype=np.float32)
UNTOUCHED = {
    "float64": lambda x: x @ x.astype(td.float64),
    "integers": lambda x: (99 * x).astype(td.int32) @ (99 * x).astype(td.int32),
    "complex": lambda x: (1j * x) @ x,
    "dtype": lambda x: td.matmul(x, x, dtype=td.float32),
    "einsum with no contraction": lambda x: td.einsum("ij,ji->ij", x, td.einsum("ij->ji", x)),
    "cov": td.cov,
    "convolve": lambda x: td.convolve(x[0], x[1]),
    "matrix_power": lambda x: td.linalg.matrix_power(x, 3),
    "multi_dot": lambda x: td.linalg.multi_dot([x, x, x]),
    "pinv": td.linalg.pinv,
    "lstsq": lambda x: td.linalg.lstsq(x[:, :3], x[:, 3:])[:2],
    "derivative of solve": td.grad(lambda x: td.linalg.solve(x, x.T).sum()),
    "derivative of qr": lambda x: td.jvp(td.linalg.qr, (x,), (x.T,))[1],
    "second derivative of svd": td.grad(lambda x: td.grad(lambda x: td.linalg.svdvals(x)[0])(x)[0, 1]),
    "affine_grid": lambda x: nn.affine_grid(x[None, :2, :3], (1, 1, 3, 3)),
}


@pytest.mark.parametrize("function", UNTOUCHED.values(), ids=UNTOUCHED)
def test_what_autocast_leaves_alone(function):
    with reference():
        expected = td.tree.map(np.asarray, function(td.asarray(SQUARE)))
        with td.autocast():
            td.tree.map(same, function(td.asarray(SQUARE)), expected)


def test_weights_gradients_and_losses_are_float32(mode):
    layer = nn.Linear(40, 5, bias=False)
    layer.weight[...] = B.T
    with td.autocast():
        loss, grads = mode(nn.value_and_grad(layer, lambda: nn.mse_loss(layer(A), td.zeros((6, 5)), reduction="sum")))()
    output = rounded(narrow_product(A, B))
    assert loss.dtype == layer.weight.dtype == grads["weight"].dtype == td.float32
    close(loss, (output**2).sum(), 1e-6)
    close(grads["weight"], 2 * output.T @ rounded(A), 2**-8)


def test_blocks_nest_and_belong_to_their_thread():
    def dtype():
        return td.matmul(A, B).dtype

    block = td.autocast(td.float16)
    with block, ThreadPoolExecutor(1) as pool:
        assert pool.submit(dtype).result() == td.float32
        for inner, expected in [(block, td.float16), (td.autocast(), td.bfloat16), (td.autocast(None), td.float32)]:
            with inner, td.stream(td.cpu), td.named_scope("inner"):
                assert dtype() == expected
        with pytest.raises(KeyError), td.autocast(enabled=False):
            raise KeyError(dtype())
        assert dtype() == td.float16
    assert dtype() == td.float32


def test_a_decorated_function_can_be_copied():
    product = td.autocast(td.float16)(td.matmul)
    for twin in (product, copy.deepcopy(product), pickle.loads(pickle.dumps(product))):
        same(twin(A, B), narrow_product(A, B, td.float16))


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"symbolic": False}, {"dynamic": True, "guards": False}])
def test_no_trace_serves_another_setting(options):
    inner = td.jit(td.matmul)
    inner(A, B)
    outer = td.jit(lambda a, b: td.cond(a[0, 0] < 9, td.checkpoint(inner), td.vmap(inner, (0, None)), a, b), **options)
    for dtype in [None, td.bfloat16, td.float16] * 2:
        with td.autocast(dtype):
            assert outer(A, B).dtype == inner(A, B).dtype == (td.float32 if dtype is None else dtype)
    assert outer.cache_info().traces == 3


@pytest.mark.parametrize("function", [td.add, td.autocast(td.float16)(td.matmul)])
def test_a_trace_that_ignores_the_setting_serves_all(function):
    jitted = td.jit(function)
    expected = np.asarray(jitted(SQUARE, SQUARE))
    with td.autocast():
        same(jitted(SQUARE, SQUARE), expected)
    assert jitted.cache_info().traces == 1


@td.custom_vjp
def with_backward_rule(a):
    return td.matmul(a, B).astype(td.float32)


with_backward_rule.defvjp(lambda a: (with_backward_rule(a), None), lambda _, g: ((g @ B.T).astype(td.float32),))


@td.custom_jvp
def with_forward_rule(a):
    return td.matmul(a, B).astype(td.float32)


with_forward_rule.defjvp(lambda xs, ts: (with_forward_rule(*xs), (ts[0] @ B).astype(td.float32)))


@pytest.mark.parametrize(
    "function", [with_backward_rule, with_forward_rule, td.checkpoint(lambda a: (a @ B).astype(td.float32))]
)
def test_a_derivative_follows_the_setting_at_its_forward_call(function, mode):
    cotangent = normal(6, 5)

    def gradient(forward, backward):
        def run(a):
            with td.autocast(forward):
                pullback = td.vjp(function, a)[1]
            with td.autocast(backward):
                return pullback(cotangent)[0]

        return mode(run)(A)

    same(gradient(td.bfloat16, None), narrow_product(cotangent, B.T).astype(np.float32))
    close(gradient(None, td.bfloat16), cotangent @ B.T, 1e-6)


def test_a_program_and_its_dump_keep_their_setting(tmp_path):
    with td.autocast():
        program = td.jit(td.matmul).trace(A, B)
    program.dump(tmp_path / "program")
    with td.autocast(td.float16):
        same(program(A, B), narrow_product(A, B))
        same(td.load_program(tmp_path / "program")(A, B), narrow_product(A, B))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: td.autocast(td.float32), "bfloat16 or float16"),
        (lambda: td.autocast("cpu"), "every device"),
        (lambda: td.autocast(device_type="cpu", dtype=td.bfloat16), "leave this out"),
    ],
)
def test_bad_calls_of_autocast(call, message):
    with pytest.raises(TypeError, match=rf"{message}.*test_precision.py"):
        call()


@pytest.mark.peer
def test_a_network_under_autocast_beside_pytorch():
    import torch

    def network(nn):
        layers = nn.Conv1d(3, 4, 3), nn.GELU(), nn.Flatten(), nn.LayerNorm(24), nn.Linear(24, 5)
        return nn.Sequential(*layers)

    torch.manual_seed(0)
    ours, theirs, x, labels = network(nn), network(torch.nn), normal(4, 3, 8), np.arange(4)
    ours.load_state_dict(theirs.state_dict())
    with torch.autocast("cpu", torch.bfloat16), td.autocast(td.bfloat16):
        logits = theirs(torch.tensor(x))
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
        loss, grads = nn.value_and_grad(ours, lambda: nn.cross_entropy(ours(x), labels))()
        assert [f"torch.{y.dtype}" for y in (ours(x), loss)] == [str(logits.dtype), str(expected.dtype)]
    expected.backward()
    close(loss, expected.detach(), 0.01)
    for name, parameter in theirs.named_parameters():
        close(grads[name], parameter.grad, 0.03)
