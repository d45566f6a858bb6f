"""The workloads on PyTorch, eagerly or through `torch.compile`, with its fused kernels where it has them."""

import os

import torch
import torch.nn.functional as F
from workloads import (
    ADAMW,
    CHAIN_ROUNDS,
    HEADS,
    LAYERS,
    STENCIL_STEPS,
    all_pairs,
    all_pairs_by_coordinate,
    cnn,
    ghost_clipping,
    mlp,
    relaxed,
)

COMPILES = os.environ["BENCHMARK_FRAMEWORK"] == "torch.compile"


def _compiled(function):
    return torch.compile(function) if COMPILES else function


def _evaluated(function, *inputs):
    tensors, function = [torch.from_numpy(x).clone() for x in inputs], _compiled(function)
    return lambda: function(*tensors)


def matmul(a, b):
    return _evaluated(lambda a, b: a @ b, a, b)


def elementwise(x, b):
    return _evaluated(lambda x, b: torch.tanh(x * 0.5 + b) * torch.exp(-x * x) + x, x, b)


def lazy_row_sum(x, y):
    return _evaluated(lambda x, y: (torch.exp(-abs(x)) * y + x * x - 0.5 * y).sum(-1), x, y)


def lazy_chain(x, y):
    def chain(x, y):
        for _ in range(CHAIN_ROUNDS):
            x = (x * 0.5 + y) * 0.25 - y
        return x

    return _evaluated(chain, x, y)


def cached_call(x, y):
    return _evaluated(lambda x, y: x * y + 1, x, y)


def _gpt_loss(weights, windows):
    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    x = F.embedding(windows[:, :-1], weights["tokens.weight"]) + weights["positions.weight"]
    for block in (f"blocks.{layer}" for layer in range(LAYERS)):
        qkv = linear(norm(x, f"{block}.attention_norm"), f"{block}.qkv")
        q, k, v = qkv.view(*x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(mixed.transpose(1, 2).reshape(x.shape), f"{block}.mix")
        hidden = F.gelu(linear(norm(x, f"{block}.mlp_norm"), f"{block}.up"), approximate="tanh")
        x = x + linear(hidden, f"{block}.down")
    logits = F.linear(norm(x, "norm"), weights["head.weight"])
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def gpt_step(weights, windows):
    weights = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    windows, loss_of = torch.from_numpy(windows).long(), _compiled(_gpt_loss)
    optimizer = torch.optim.AdamW(weights.values(), **ADAMW, fused=True)

    def run():
        optimizer.zero_grad()
        loss = loss_of(weights, windows)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return run


def _channels_last(x):
    return torch.from_numpy(x).contiguous(memory_format=torch.channels_last)


def _cnn(norm):
    return _compiled(cnn(lambda x, w, stride: F.conv2d(x, w, None, stride, 1), norm, torch.relu_))


def cnn_inference(filters, images):
    features, filters, images = _cnn(lambda x: x), list(map(_channels_last, filters)), _channels_last(images)
    return torch.inference_mode()(lambda: features(filters, images))


def cnn_gradient(filters, images):
    features = _cnn(lambda x: F.batch_norm(x, None, None, training=True))
    filters, images = [_channels_last(w).requires_grad_() for w in filters], _channels_last(images)
    return lambda: torch.autograd.grad(features(filters, images).square().mean(), filters)[-1]


def attention(*inputs):
    return _evaluated(F.scaled_dot_product_attention, *inputs)


flash_attention = attention


def attention_gradient(*inputs):
    *operands, cotangent = (torch.tensor(x, requires_grad=True) for x in inputs)

    def run():
        return torch.autograd.grad(F.scaled_dot_product_attention(*operands, is_causal=True), operands, cotangent)[1]

    return run


def softmax(x):
    return _evaluated(lambda x: x.softmax(-1), x)


def layer_norm_backward(*inputs):
    def backward(x, w, b, g):
        return torch.func.vjp(lambda x, w, b: F.layer_norm(x, w.shape, w, b), x, w, b)[1](g)

    run = _evaluated(backward, *inputs)
    return lambda: run()[0]


def _mlp_loss(weights, x, labels):
    return F.cross_entropy(mlp(torch.relu, weights, x), labels)


def mlp_step(weights, x, labels):
    weights, batch = (
        [torch.tensor(w, requires_grad=True) for w in weights],
        (torch.tensor(x), torch.tensor(labels).long()),
    )
    optimizer, loss_of = torch.optim.Adam(weights, 1e-3, fused=True), _compiled(_mlp_loss)

    def run():
        optimizer.zero_grad()
        (loss := loss_of(weights, *batch)).backward()
        optimizer.step()
        return loss.detach()

    return run


def clipped_gradients(weights, x, labels):
    def mean_gradient(weights, x, labels):
        grads = torch.func.vmap(torch.func.grad(_mlp_loss), (None, 0, 0))(weights, x[:, None], labels[:, None])
        norms = torch.sqrt(sum((g * g).reshape(len(x), -1).sum(1) for g in grads))
        scales = (1 / norms).clamp(max=1)
        return [(g * scales.reshape(-1, *[1] * (g.ndim - 1))).mean(0) for g in grads]

    def first(function):
        run = _evaluated(lambda x, labels, *weights: function(weights, x, labels), x, labels.astype("int64"), *weights)
        return lambda: run()[0]

    ghost = ghost_clipping(torch, torch.func.grad, torch.relu, F.cross_entropy)
    return {"vmap": first(mean_gradient), "ghost norms": first(ghost)}


def forces(*inputs):
    by_coordinate = all_pairs_by_coordinate(torch)
    return {
        "broadcast": _evaluated(all_pairs(torch), *inputs),
        "per coordinate": _evaluated(by_coordinate, inputs[0].T.copy().T, inputs[1]),  # each one contiguous
    }


def stencil(u):
    def in_place(u):
        u = u.clone()
        for _ in range(STENCIL_STEPS):
            u[1:-1, 1:-1] = relaxed(u)
        return u

    @_compiled
    def step(source, target):
        target[1:-1, 1:-1] = relaxed(source)

    def eager_step(source, target):
        inner = torch.add(source[1:-1, 1:-1], source[:-2, 1:-1], out=target[1:-1, 1:-1])
        inner.add_(source[2:, 1:-1]).add_(source[1:-1, :-2]).add_(source[1:-1, 2:]).mul_(0.2)

    def two_buffers(step):
        source, target = torch.tensor(u), torch.tensor(u)
        for _ in range(STENCIL_STEPS):
            step(source, target)
            source, target = target, source
        return source

    return {"in place": _evaluated(in_place, u), "two buffers": lambda: two_buffers(step if COMPILES else eager_step)}


def depthwise(x, w):
    x, w = _channels_last(x), _channels_last(w)
    return lambda: F.conv2d(x, w, padding=1, groups=len(w))
