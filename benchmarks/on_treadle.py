"""The workloads on Treadle."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from workloads import (
    ADAMW,
    CHAIN_ROUNDS,
    HEADS,
    LAYERS,
    STENCIL_STEPS,
    all_pairs,
    cnn,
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


def cnn_gradient(*inputs):
    features = _cnn(lambda x: td.nn.batch_norm(x, None, None, training=True))
    run = _evaluated(td.jit(td.value_and_grad(lambda *inputs: td.square(features(*inputs)).mean())), *inputs)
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


def resnet(images):
    td.random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        td.jit(ResNet18(1000).eval()).trace(images).dump(path := f"{folder}/model", optimize_for_inference=True)
        program = td.load_program(path)
        if not VARIANT:
            return _evaluated(program, images)
        import onnxruntime

        program.export_onnx(path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
        session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {session.get_inputs()[0].name: images})[0]
