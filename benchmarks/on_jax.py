"""The workloads on JAX: jitted with donation, except for those that measure eager code."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from science import Dialect
from workloads import (
    ADAMW,
    CHAIN_ROUNDS,
    HEADS,
    JITTED,
    LAYERS,
    STENCIL_STEPS,
    all_pairs,
    all_pairs_by_coordinate,
    cnn,
    ghost_clipping,
    mlp,
    oscillators,
    pull,
    relaxed,
    rnn,
)

to_numpy = np.asarray


def _evaluated(function, *inputs):
    arrays = jax.tree.map(jnp.asarray, inputs)
    return lambda: function(*arrays).block_until_ready()


def _first(function, *inputs):
    """For a function with several results, the first of which is checked."""
    arrays = jax.tree.map(jnp.asarray, inputs)
    return lambda: jax.block_until_ready(function(*arrays))[0]


def matmul(a, b):
    jax.config.update("jax_enable_x64", a.itemsize == 8)
    return _evaluated(jax.jit(jnp.matmul), a, b)


def elementwise(x, b):
    return _evaluated(jax.jit(lambda x, b: jnp.tanh(x * 0.5 + b) * jnp.exp(-x * x) + x), x, b)


def lazy_row_sum(x, y):
    def row_sum(x, y):
        return (jnp.exp(-abs(x)) * y + x * x - 0.5 * y).sum(-1)

    return _evaluated(jax.jit(row_sum) if os.environ["BENCHMARK_FRAMEWORK"] == JITTED else row_sum, x, y)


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
    return _adam_step(_gpt_loss, weights, [windows], **ADAMW)


def _adam_step(loss_of, weights, batch, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0):
    first, second = betas

    @partial(jax.jit, donate_argnums=0)
    def step(state, *batch):
        weights, means, squares, count = state
        loss, grads = jax.value_and_grad(loss_of)(weights, *batch)
        count += 1
        means = jax.tree.map(lambda m, g: first * m + (1 - first) * g, means, grads)
        squares = jax.tree.map(lambda v, g: second * v + (1 - second) * g * g, squares, grads)

        def update(w, m, v):
            change = m / (1 - first**count) / (jnp.sqrt(v / (1 - second**count)) + eps)
            return w * (1 - lr * weight_decay) - lr * change

        return (jax.tree.map(update, weights, means, squares), means, squares, count), loss

    state = [
        *(jax.tree.map(make, weights) for make in (jnp.array, jnp.zeros_like, jnp.zeros_like)),
        jnp.zeros(()),
    ]
    batch = list(map(jnp.asarray, batch))

    def run():
        state[:], loss = step(tuple(state), *batch)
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


def softmax(x):
    return _evaluated(jax.jit(jax.nn.softmax), x)


def layer_norm_backward(*inputs):
    def norm(x, w, b):
        x = x - x.mean(-1, keepdims=True)
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w + b

    return _first(jax.jit(lambda x, w, b, g: jax.vjp(norm, x, w, b)[1](g)), *inputs)


def _cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def _mlp_loss(weights, x, labels):
    return _cross_entropy(mlp(jax.nn.relu, weights, x), labels)


def mlp_step(weights, *batch):
    return _adam_step(_mlp_loss, weights, batch, 1e-3)


def clipped_gradients(*inputs):
    def mean_gradient(weights, x, labels):
        grads = jax.vmap(jax.grad(_mlp_loss), (None, 0, 0))(weights, x[:, None], labels[:, None])
        norms = jnp.sqrt(sum((g * g).reshape(len(x), -1).sum(1) for g in grads))
        scales = jnp.minimum(1 / norms, 1)
        return [(g * scales.reshape(-1, *[1] * (g.ndim - 1))).mean(0) for g in grads]

    idioms = {"vmap": mean_gradient, "ghost norms": ghost_clipping(jnp, jax.grad, jax.nn.relu, _cross_entropy)}
    return {name: _first(jax.jit(function), *inputs) for name, function in idioms.items()}


def forces(*inputs):
    def in_blocks(points, masses):
        coordinates = list(points.T)

        def on_one(point):
            apart = [c - own for c, own in zip(coordinates, point)]
            return jnp.stack([force.sum() for force in pull(jnp, apart, masses)])

        return jax.lax.map(on_one, points, batch_size=32)

    def by_source(points, masses):
        coordinates = list(points.T)

        def add_one(totals, source):
            point, mass = source
            apart = [own - c for c, own in zip(coordinates, point)]
            return [total + force for total, force in zip(totals, pull(jnp, apart, mass))], None

        return jnp.stack(jax.lax.scan(add_one, [jnp.zeros_like(masses)] * 3, (points, masses))[0], 1)

    idioms = {
        "broadcast": all_pairs(jnp),
        "per coordinate": all_pairs_by_coordinate(jnp),
        "blocks": in_blocks,
        "scan": by_source,
    }
    return {name: _evaluated(jax.jit(function), *inputs) for name, function in idioms.items()}


def _with_inside(u, values):
    """XLA runs this several times as fast as an update of a slice."""
    return jnp.concatenate([u[:1], jnp.concatenate([u[1:-1, :1], values, u[1:-1, -1:]], 1), u[-1:]])


def stencil(u):
    inside = np.pad(np.ones_like(u[2:, 2:], bool), 1)

    def looped(step):
        return _evaluated(jax.jit(lambda u: jax.lax.fori_loop(0, STENCIL_STEPS, lambda _, u: step(u), u)), u)

    return {
        "update": looped(lambda u: u.at[1:-1, 1:-1].set(relaxed(u))),
        "mask": looped(lambda u: jnp.where(inside, jnp.pad(relaxed(u), 1), u)),
        "concatenate": looped(lambda u: _with_inside(u, relaxed(u))),
    }


def depthwise(x, w):
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": len(w)}
    function = jax.jit(lambda x, w: jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", **options))
    run = _evaluated(function, x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0))
    return lambda: np.asarray(run()).transpose(0, 3, 1, 2)


def program(function, *inputs):
    jax.config.update("jax_enable_x64", True)
    on = Dialect(
        jnp,
        jax.scipy.linalg,
        jnp.fft,
        jax.scipy.special,
        jax.lax.scan,
        _with_inside,
        lambda x, index, values: x.at[index].add(values),
        jax.ops.segment_sum,
        jax.lax.while_loop,
        jax.grad,
        jax.vmap,
    )
    compiled, arrays = jax.jit(partial(function, on)), list(map(jnp.asarray, inputs))
    return lambda: jax.block_until_ready(compiled(*arrays))
