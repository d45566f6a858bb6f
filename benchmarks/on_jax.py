"""The workloads on JAX: jitted with donation, except for those that measure eager code."""

from functools import partial

import jax
import jax.numpy as jnp
from workloads import ADAMW, CHAIN_ROUNDS, HEADS, LAYERS, cnn, oscillators, rnn


def _evaluated(function, *inputs):
    arrays = jax.tree.map(jnp.asarray, inputs)
    return lambda: function(*arrays).block_until_ready()


def matmul(a, b):
    return _evaluated(jax.jit(jnp.matmul), a, b)


def elementwise(x, b):
    return _evaluated(jax.jit(lambda x, b: jnp.tanh(x * 0.5 + b) * jnp.exp(-x * x) + x), x, b)


def lazy_row_sum(x, y):
    return _evaluated(lambda x, y: (jnp.exp(-abs(x)) * y + x * x - 0.5 * y).sum(-1), x, y)


def lazy_chain(x, y):
    def chain(x, y):
        for _ in range(CHAIN_ROUNDS):
            x = (x * 0.5 + y) * 0.25 - y
        return x

    return _evaluated(chain, x, y)


def scan_oscillators(*inputs):
    return _evaluated(jax.jit(jax.grad(oscillators(jnp, jax.lax.scan))), *inputs)


def scan_rnn(*inputs):
    return _evaluated(jax.jit(jax.grad(rnn(jnp, jax.lax.scan))), *inputs)


def cached_call(x, y):
    return _evaluated(jax.jit(lambda x, y: x * y + 1), x, y)


def _gpt_loss(weights, windows):
    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    batch, length = windows[:, 1:].shape
    # With the tokens along one axis, and attention written out, XLA's CPU backend is at its fastest.
    x = (weights["tokens.weight"][windows[:, :-1]] + weights["positions.weight"]).reshape(batch * length, -1)
    for block in (f"blocks.{layer}" for layer in range(LAYERS)):
        qkv = linear(norm(x, f"{block}.attention_norm"), f"{block}.qkv")
        q, k, v = qkv.reshape(batch, length, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        scores = jnp.where(jnp.tri(length, dtype=bool), q @ k.mT * q.shape[-1] ** -0.5, -jnp.inf)
        x = x + linear((jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape), f"{block}.mix")
        x = x + linear(jax.nn.gelu(linear(norm(x, f"{block}.mlp_norm"), f"{block}.up")), f"{block}.down")
    scores = jax.nn.log_softmax(norm(x, "norm") @ weights["head.weight"].T)
    return -jnp.take_along_axis(scores, windows[:, 1:].reshape(-1, 1), -1).mean()


def gpt_step(weights, windows):
    (first, second), rate = ADAMW["betas"], ADAMW["lr"]

    @partial(jax.jit, donate_argnums=0)
    def step(state, windows):
        weights, means, squares, count = state
        loss, grads = jax.value_and_grad(_gpt_loss)(weights, windows)
        count += 1
        means = jax.tree.map(lambda m, g: first * m + (1 - first) * g, means, grads)
        squares = jax.tree.map(lambda v, g: second * v + (1 - second) * g * g, squares, grads)

        def update(w, m, v):
            change = m / (1 - first**count) / (jnp.sqrt(v / (1 - second**count)) + ADAMW["eps"])
            return w * (1 - rate * ADAMW["weight_decay"]) - rate * change

        return (jax.tree.map(update, weights, means, squares), means, squares, count), loss

    state = [
        *(jax.tree.map(make, weights) for make in (jnp.array, jnp.zeros_like, jnp.zeros_like)),
        jnp.zeros(()),
    ]
    windows = jnp.asarray(windows)

    def run():
        state[:], loss = step(tuple(state), windows)
        return loss.block_until_ready()

    return run


def _cnn(norm, filters, images):
    """With the channels last and the filters as HWIO, which XLA prefers."""

    def conv(x, w, stride):
        last = jax.lax.conv_general_dilated(
            x.transpose(0, 2, 3, 1), w, (stride, stride), [(1, 1)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return last.transpose(0, 3, 1, 2)

    return cnn(conv, norm, jax.nn.relu), [jnp.asarray(w.transpose(2, 3, 1, 0)) for w in filters], jnp.asarray(images)


def cnn_inference(*inputs):
    features, *inputs = _cnn(lambda x: x, *inputs)
    return _evaluated(jax.jit(features), *inputs)


def cnn_gradient(*inputs):
    def norm(x):
        x = x - x.mean((0, 2, 3), keepdims=True)
        return x * jax.lax.rsqrt((x * x).mean((0, 2, 3), keepdims=True) + 1e-5)

    features, *inputs = _cnn(norm, *inputs)
    gradient = jax.jit(jax.grad(lambda *inputs: jnp.square(features(*inputs)).mean()))
    return lambda: jax.block_until_ready(gradient(*inputs))[-1].transpose(3, 2, 0, 1)
