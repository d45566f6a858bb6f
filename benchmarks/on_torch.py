"""The workloads on PyTorch, eagerly or through `torch.compile`, with its fused kernels where it has them."""

import os
from itertools import pairwise

import torch
import torch.nn.functional as F
from models import Library, instance
from torch import nn
from workloads import (
    ADAMW,
    CHAIN_ROUNDS,
    HEADS,
    LAYERS,
    STENCIL_STEPS,
    all_pairs,
    all_pairs_by_coordinate,
    cnn,
    cotangent_of,
    ghost_clipping,
    mlp,
    relaxed,
)

COMPILES = os.environ.get("BENCHMARK_FRAMEWORK") == "torch.compile"


def to_numpy(x):
    return (x.float() if x.is_floating_point() and x.itemsize < 4 else x).detach().numpy()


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


def _training(optimizer, loss_of):
    def run():
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        optimizer.step()
        return loss.detach()

    return run


def gpt_step(weights, windows):
    weights = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    windows, loss_of = torch.tensor(windows).long(), _compiled(_gpt_loss)
    return _training(torch.optim.AdamW(weights.values(), **ADAMW, fused=True), lambda: loss_of(weights, windows))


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


flash_attention = dynamic_attention = attention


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
    loss_of = _compiled(_mlp_loss)
    return _training(torch.optim.Adam(weights, 1e-3, fused=True), lambda: loss_of(weights, *batch))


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


def bfloat16_linear(x, w):
    x, wide = torch.tensor(x), torch.tensor(w)
    narrow = wide.bfloat16()
    return {"bfloat16": lambda: F.linear(x.bfloat16(), narrow), "float32 copy": lambda: F.linear(x, wide)}


class Experts(nn.Module):
    """Each expert has parameters of its own, so that no gradient is copied into a stack."""

    def __init__(self, up, down):
        super().__init__()
        self.up, self.down = (nn.ParameterList(map(torch.tensor, stack)) for stack in (up, down))

    def forward(self, x, chosen, gates):
        order, sizes = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=len(self.up))
        tokens = order // chosen.shape[1]
        groups = x.index_select(0, tokens).split(sizes.tolist())
        y = torch.cat([F.gelu(group @ up) @ down for group, up, down in zip(groups, self.up, self.down)])
        return torch.zeros_like(x).index_add_(0, tokens, y * gates.flatten()[order, None])


def _attention(q, k, v, mask, causal):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def _window_attention(length, window):
    band = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    return lambda q, k, v: _attention(q, k, v, band, False)


def _filters_channels_last(module):
    return module.to(memory_format=torch.channels_last)


LIBRARY = Library(torch, nn, F, _attention, _window_attention, torch.topk, Experts, _filters_channels_last)


def _converted(x, dtypes):
    """Floats are converted to each dtype in turn."""
    for dtype in dtypes if isinstance(x, nn.Module) or x.is_floating_point() else ():
        x = x.to(getattr(torch, dtype))
    return x


def _prepared(build, inputs, dtypes=(), channels_last=True):
    model = _converted(instance(LIBRARY, build), dtypes)
    tensors = [_converted(torch.tensor(x), dtypes) for x in inputs]
    if channels_last and any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        _filters_channels_last(model)
        tensors[0] = tensors[0].contiguous(memory_format=torch.channels_last)
    return model, tensors


def _fold_batch_norms(model):
    for layers in [each for each in model.modules() if isinstance(each, nn.Sequential)]:
        for n, (conv, norm) in enumerate(pairwise(list(layers))):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                layers[n], layers[n + 1] = nn.utils.fuse_conv_bn_eval(conv, norm), nn.Identity()


def forward(build, *inputs, **options):
    model, tensors = _prepared(build, inputs, **options)
    _fold_batch_norms(model.eval())
    return torch.inference_mode()(lambda: model(*tensors))


dumped = forward


def gradient(build, *inputs, dtypes=(), **options):
    model, tensors = _prepared(build, inputs, dtypes, **options)
    leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    leaves += [parameter for _, parameter in sorted(model.named_parameters())]
    output = model(*tensors).detach()
    cotangent = torch.empty_like(output).copy_(_converted(torch.tensor(cotangent_of(output.shape)), dtypes))

    def run():
        output = model(*tensors)
        return output, *torch.autograd.grad(output, leaves, cotangent)

    return run


def step(build, loss, optimizer, options, *inputs):
    model, (*tensors, target) = _prepared(build, inputs)
    is_dense = not any(getattr(layer, "sparse", False) for layer in model.modules())
    optimizer = getattr(torch.optim, optimizer)(model.parameters(), **options, **{"fused": True} if is_dense else {})
    return _training(optimizer, lambda: getattr(F, loss)(model(*tensors), target))
