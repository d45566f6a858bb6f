"""The workloads on Treadle."""

import os
import sys
from pathlib import Path

from workloads import ADAMW, CHAIN_ROUNDS, HEADS, LAYERS, cnn, oscillators, rnn

import treadle as td

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import tiled_kernels
from gpt import GPT, Config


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


def gpt_step(weights, windows):
    vocabulary, width = weights["tokens.weight"].shape
    model = GPT(Config(vocabulary, windows.shape[1] - 1, width, HEADS, LAYERS))
    model.load_state_dict(weights)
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
    is_own = os.environ["BENCHMARK_FRAMEWORK"] == "treadle"
    return _evaluated(tiled_kernels.matmul if is_own else td.jit(lambda a, b: td.nn.relu(a @ b)), a, b)


def attention(*inputs):
    return _evaluated(tiled_kernels.flash_attention, *inputs)
