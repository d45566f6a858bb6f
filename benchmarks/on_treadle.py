"""The workloads on Treadle."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from models import Library, instance
from science import Dialect
from workloads import (
    ADAMW,
    CHAIN_ROUNDS,
    HEADS,
    LAYERS,
    STENCIL_STEPS,
    all_pairs,
    cnn,
    cotangent_of,
    ghost_clipping,
    mlp,
    oscillators,
    relaxed,
    rnn,
)

import treadle as td

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import tiled_kernels
from resnet import ResNet18

from treadle.demo.model import GPT, Config

VARIANT = os.environ.get("BENCHMARK_FRAMEWORK", "").partition(".")[2]


def to_numpy(x):
    return np.asarray(x.astype(td.float32) if x.dtype in (td.float16, td.bfloat16) else x)


def _evaluated(function, *inputs):
    arrays = td.tree.map(td.asarray, inputs)

    def run():
        result = function(*arrays)
        td.eval(result)
        return result

    return run


def matmul(a, b):
    return _evaluated(td.jit(td.matmul), a, b)


def elementwise(x, b):
    return _evaluated(td.jit(lambda x, b: td.tanh(x * 0.5 + b) * td.exp(-x * x) + x), x, b)


def lazy_row_sum(x, y):
    return _evaluated(lambda x, y: (td.exp(-abs(x)) * y + x * x - 0.5 * y).sum(-1), x, y)


def lazy_chain(x, y):
    def chain(x, y):
        for _ in range(CHAIN_ROUNDS):
            x = (x * 0.5 + y) * 0.25 - y
        return x

    return _evaluated(chain, x, y)


def scan_oscillators(*inputs):
    return _evaluated(td.jit(td.grad(oscillators(td, td.scan))), *inputs)


def scan_rnn(*inputs):
    return _evaluated(td.jit(td.grad(rnn(td, td.scan))), *inputs)


def cached_call(x, y):
    return _evaluated(td.jit(lambda x, y: x * y + 1), x, y)


def _gpt(weights, windows):
    vocabulary, width = weights["tokens.weight"].shape
    model = GPT(Config(vocabulary, windows.shape[1] - 1, width, HEADS, LAYERS))
    model.load_state_dict(weights)
    return model


def gpt_dynamic(weights, windows):
    return _evaluated(td.jit(_gpt(weights, windows), dynamic=not VARIANT), windows[:, :-1])


def gpt_profiling(weights, windows):
    return _evaluated(td.jit(_gpt(weights, windows), profiling=not VARIANT), windows[:, :-1])


def gpt_step(weights, windows):
    model = _gpt(weights, windows)
    optimizer = td.optim.AdamW(model.parameters(), **ADAMW)

    @td.jit
    def step(windows):
        loss, grads = td.nn.value_and_grad(model, model.loss)(windows)
        optimizer.step(grads)
        return loss

    return _evaluated(step, windows)


def _cnn(norm):
    return cnn(lambda x, w, stride: td.nn.conv2d(x, w, None, stride, 1), norm, td.nn.relu)


def cnn_inference(*inputs):
    return _evaluated(td.jit(_cnn(lambda x: x)), *inputs)


def cnn_gradient(*inputs, **options):
    features = _cnn(lambda x: td.nn.batch_norm(x, None, None, training=True))
    run = _evaluated(td.jit(td.value_and_grad(lambda *inputs: td.square(features(*inputs)).mean()), **options), *inputs)
    return lambda: run()[1][-1]


def add_one_kernel(x):
    def body(x_ref, o_ref):
        o_ref[...] = x_ref[...] + 1

    function = td.kernel.call(body, td.ShapeDtype((2,), td.int32), grid=2)
    for _ in range(x.ndim - 1):
        function = td.vmap(function)
    return _evaluated(function, x)


def tiled_matmul(a, b):
    return _evaluated(td.jit(lambda a, b: td.nn.relu(a @ b)) if VARIANT else tiled_kernels.matmul, a, b)


def flash_attention(*inputs):
    return _evaluated(tiled_kernels.flash_attention, *inputs)


def attention(*inputs):
    return _evaluated(td.jit(td.nn.attention), *inputs)


def dynamic_attention(*inputs):
    """Traced by a shorter sequence, as when a server's first request is short."""
    function = td.jit(td.nn.attention, dynamic=dict.fromkeys(range(3), 2))
    function.trace(*(x[:, :, :200] for x in inputs))
    return _evaluated(function, *inputs)


def attention_gradient(*inputs):
    causal = partial(td.nn.attention, causal=True)
    run = _evaluated(td.jit(lambda q, k, v, g: td.vjp(causal, q, k, v)[1](g)), *inputs)
    return lambda: run()[1]


def softmax(x):
    return _evaluated(td.jit(td.nn.softmax), x)


def layer_norm_backward(*inputs):
    run = _evaluated(td.jit(lambda x, w, b, g: td.vjp(td.nn.layer_norm, x, w, b)[1](g)), *inputs)
    return lambda: run()[0]


def _mlp_loss(weights, x, labels):
    return td.nn.cross_entropy(mlp(td.nn.relu, weights, x), labels)


def mlp_step(weights, *batch):
    parameters = {str(n): td.nn.Parameter(w) for n, w in enumerate(weights)}
    optimizer = td.optim.Adam(parameters, lr=1e-3)

    @td.jit
    def step(*batch):
        loss, grads = td.value_and_grad(_mlp_loss)(list(parameters.values()), *batch)
        optimizer.step(dict(zip(parameters, grads)))
        return loss

    return _evaluated(step, *batch)


def clipped_gradients(*inputs):
    def mean_gradient(weights, x, labels):
        grads = td.vmap(td.grad(_mlp_loss), (None, 0, 0))(weights, x[:, None], labels[:, None])
        norms = td.sqrt(sum((g * g).reshape(len(x), -1).sum(1) for g in grads))
        scales = td.minimum(1 / norms, 1)
        return [(g * scales.reshape(-1, *[1] * (g.ndim - 1))).mean(0) for g in grads]

    def first(function):
        run = _evaluated(td.jit(function), *inputs)
        return lambda: run()[0]

    ghost = ghost_clipping(td, td.grad, td.nn.relu, td.nn.cross_entropy)
    return {"vmap": first(mean_gradient), "ghost norms": first(ghost)}


def forces(*inputs):
    return _evaluated(td.jit(all_pairs(td)), *inputs)


def stencil(u):
    return _evaluated(
        td.jit(lambda u: td.fori_loop(0, STENCIL_STEPS, lambda _, u: u.at[1:-1, 1:-1].set(relaxed(u)), u)), u
    )


def depthwise(*inputs):
    return _evaluated(td.jit(lambda x, w: td.nn.conv2d(x, w, padding=1, groups=len(w))), *inputs)


def bfloat16_linear(x, w):
    return _evaluated(td.jit(td.nn.linear), x, td.asarray(w, td.bfloat16))


def _dumped(model, images, options):
    with tempfile.TemporaryDirectory() as folder:
        traced = td.jit(model.eval(), **{} if VARIANT else options).trace(images)
        traced.dump(path := f"{folder}/model", optimize_for_inference=True)
        program = td.load_program(path)
        if not VARIANT:
            return _evaluated(program, images)
        import onnxruntime

        program.export_onnx(path)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
        session = onnxruntime.InferenceSession(path, settings)
    return lambda: session.run(None, {session.get_inputs()[0].name: images})[0]


def resnet(images, **options):
    td.random.seed(0)
    return _dumped(ResNet18(1000), images, options)


def dumped(build, images, **options):
    return _dumped(instance(LIBRARY, build), images, options)


class Experts(td.nn.Module):
    def __init__(self, up, down):
        self.up, self.down = td.nn.Parameter(up), td.nn.Parameter(down)

    def forward(self, x, chosen, gates):
        order, sizes = chosen.ravel().argsort(), td.bincount(chosen.ravel(), size=self.up.shape[0])
        tokens = order // chosen.shape[1]
        y = td.ragged_dot(td.nn.gelu(td.ragged_dot(x[tokens], self.up, sizes)), self.down, sizes)
        return td.segment_sum(y * gates.ravel()[order, None], tokens, x.shape[0])


def _window_attention(_, window):
    return partial(td.nn.attention, causal=True, window=window)


LIBRARY = Library(td, td.nn, td.nn, td.nn.attention, _window_attention, td.top_k, Experts, lambda module: module)


def _converted(x, dtype):
    array = td.asarray(x, dtype if x.dtype.kind == "f" else None)
    td.eval(array)
    return array


def _prepared(build, inputs, dtype="float32"):
    return instance(LIBRARY, build).to(dtype), [_converted(x, dtype) for x in inputs]


def forward(build, *inputs, dtype="float32", **options):
    model, arrays = _prepared(build, inputs, dtype)
    return _evaluated(td.jit(model.eval(), **options), *arrays)


def gradient(build, *inputs, dtype="float32", **options):
    """The output, then the gradients of the float inputs, which come first, and then those of the parameters."""
    model, arrays = _prepared(build, inputs, dtype)
    floats, parameters = sum(x.dtype.kind == "f" for x in inputs), [p for _, p in sorted(model.named_parameters())]

    def function(cotangent, *arrays):
        output, pullback = td.vjp(
            lambda *leaves: model(*leaves[:floats], *arrays[floats:]), *arrays[:floats], *parameters
        )
        return output, *pullback(cotangent)

    cotangent = _converted(cotangent_of(model(*arrays).shape), dtype)
    return _evaluated(td.jit(function, **options), cotangent, *arrays)


def step(build, loss, optimizer, options, *inputs):
    model, arrays = _prepared(build, inputs)
    optimizer = getattr(td.optim, optimizer)(model.parameters(), **options)

    @td.jit
    def update(*arrays):
        value, grads = td.nn.value_and_grad(model, lambda: getattr(td.nn, loss)(model(*arrays[:-1]), arrays[-1]))()
        optimizer.step(grads)
        return value

    return _evaluated(update, *arrays)


DIALECT = Dialect(
    td,
    SimpleNamespace(**vars(td.linalg) | {"cholesky": lambda a, lower: td.linalg.cholesky(a, upper=not lower)}),
    td.fft,
    td.special,
    td.scan,
    lambda u, values: u.at[1:-1, 1:-1].set(values),
    lambda x, index, values: x.at[index].add(values),
    td.segment_sum,
    td.while_loop,
    td.grad,
    td.vmap,
)


def program(function, *inputs):
    td.set_default_dtype(td.float64)
    return _evaluated(td.jit(partial(function, DIALECT)), *inputs)
