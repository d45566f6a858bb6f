"""Names from NumPy, PyTorch, JAX and MLX that Treadle lacks, and what to write here. None of them is an alias."""

from __future__ import annotations


def _each(advice: dict[str, str]) -> dict[str, str]:
    return {name: text for names, text in advice.items() for name in names.split()}


GRADIENTS = (
    "Gradients come from transforming a function: `loss, grads = td.nn.value_and_grad(model, loss_fn)(x, y)` and "
    "then `optimizer.step(grads)`, or td.grad(f)(x)."
)
_NOTHING_TO_ZERO = "Gradients are returned and never accumulate, so leave this call out."
_BY_MASK = "Use td.where(mask, value, x)."
_BY_INDEX = "Use x[index], x.at[index].set(value), x.at[index].add(value) or td.take_along_axis(x, index, axis)."

#: Advice for the names missing from `td` and each namespace in it.
NAMESPACE = _each(
    {
        "tensor as_tensor from_numpy FloatTensor LongTensor": "Use td.asarray(value).",
        "Tensor ndarray": "The class is td.Array, and td.asarray(value) makes one.",
        "Variable": "Use td.nn.Parameter for a weight, and td.Ref for other state.",
        "numpy core": "NumPy's functions are at the top level, as in td.sum(x).",
        "lax": "Its functions are at the top level, as in td.scan and td.cond.",
        "functional": "The functions are in td.nn itself, as in td.nn.relu(x).",
        "losses": "The losses are in td.nn itself, as in td.nn.cross_entropy.",
        "optimizers": "They are in td.optim.",
        "tree_util tree_map tree_leaves tree_flatten": "Use td.tree.map, td.tree.leaves and td.tree.flatten.",
        "randn randn_like standard_normal": "Use td.random.normal(shape).",
        "rand rand_like random": "Use td.random.uniform(shape).",
        "integers": "Use td.random.randint(shape, low, high).",
        "randperm shuffle": "Use td.random.permutation(x), which gives a new array.",
        "multinomial": "Use td.random.categorical(logits), or td.random.choice(count, shape, p=weights).",
        "manual_seed": "Use td.random.seed(n).",
        "PRNGKey default_rng RandomState Generator": "Make a key with td.random.key(seed), and pass it as key=.",
        "autograd": GRADIENTS,
        "no_grad inference_mode set_grad_enabled": (
            "Nothing is differentiated outside td.grad and its kin, so leave this out. Inside, use td.stop_gradient(x)."
        ),
        "amp": "Use td.autocast(td.bfloat16).",
        "GradScaler": "bfloat16 needs no loss scaling. For float16, multiply the loss and divide the gradients.",
        "compile": "Use td.jit(function).",
        "remat": "Use td.checkpoint(function).",
        "ShapeDtypeStruct": "Use td.ShapeDtype(shape, dtype).",
        "block_until_ready": "Use td.eval(x).",
        "debug": "Use td.debug_print(fmt, *arrays).",
        "cuda device devices device_put": (
            "The devices are td.cpu and td.gpu. See td.is_available(td.gpu) and x.to_device(td.gpu)."
        ),
        "float half double": "The floats are td.float16, td.bfloat16, td.float32 and td.float64.",
        "int long": "The usual integers are td.int32 and td.int64.",
        "bool_": "Use td.bool.",
        "cat": "Use td.concat(arrays, axis).",
        "chunk": "Use td.split(x, count, axis).",
        "clamp": "Use td.clip(x, min, max).",
        "flatten": "Use x.flatten(start_axis).",
        "unsqueeze": "Use td.expand_dims(x, axis).",
        "permute": "Use td.transpose(x, axes).",
        "mm bmm": "Use x @ y.",
        "topk": "Use td.top_k(x, k).",
        "gather scatter index_select": _BY_INDEX,
        "masked_fill": _BY_MASK,
        "bitcast_convert_type": "Use td.bitcast(x, dtype).",
        "scipy": "See td.special, td.linalg and td.fft.",
        "config enable_x64": "For float64 by default, use td.set_default_dtype(td.float64).",
        "hann_window hamming_window": "Use td.hanning(n) or td.hamming(n), which are symmetric.",
        "Dense": "Use td.nn.Linear(in_features, out_features).",
        "Conv": "Use td.nn.Conv1d, Conv2d or Conv3d, which take the channels on axis 1.",
        "BatchNorm": "Use td.nn.BatchNorm1d, BatchNorm2d or BatchNorm3d.",
        "ParameterList ParameterDict": "Use a plain list or dict. A module finds the parameters in it.",
        "scaled_dot_product_attention dot_product_attention": "Use td.nn.attention(q, k, v).",
        "utils clip_grad_norm_": "To clip, write `grads, norm = td.optim.clip_grad_norm(grads, max_norm)`.",
        "lr_scheduler": "Give the optimiser a schedule, as in lr=td.optim.cosine_decay(init, steps).",
        "adam adamw sgd": "Use td.optim.Adam, AdamW or SGD, as in td.optim.Adam(model.parameters(), lr=0.001).",
    }
)

#: More for `td.special` alone, where these names are SciPy's.
SPECIAL = _each(
    {
        "beta": "Use td.exp(td.special.betaln(a, b)), for positive a and b.",
        "psi": "Use td.special.digamma(x).",
        "loggamma": "Use td.special.gammaln(x), for a real, positive x.",
        "log_expit": "Use -td.nn.softplus(-x).",
    }
)

#: Advice for the attributes missing from an array or a ref, `x`. A name that is a function here needs no entry.
ARRAY = _each(
    {
        "backward grad grad_fn requires_grad requires_grad_ retain_grad": GRADIENTS,
        "detach": "Use td.stop_gradient(x). To read the value, x.numpy() is enough.",
        "data value get set assign": "x stands for its value. To change a parameter or a ref, write x[...] = value.",
        "view_as": "Use x.reshape(shape).",
        "clone": "Use x.copy().",
        "contiguous": "The compiler chooses the layout, so leave this call out.",
        "cpu cuda": "Use x.to_device(td.cpu) or x.to_device(td.gpu). x.numpy() works on either.",
        "to": "Use x.astype(dtype) or x.to_device(device).",
        "float double half bfloat16 long int bool type type_as": "Use x.astype(dtype), as in x.astype(td.float32).",
        "dim": "Use x.ndim.",
        "values indices": "max and min give only the values. For their positions, use argmax and argmin.",
        "numel": "Use x.size.",
        "t": "Use x.T.",
        "expand expand_as": "Use td.broadcast_to(x, shape).",
        "repeat_interleave": "Use x.repeat(count, axis). PyTorch's repeat is td.tile(x, counts).",
        "split": "Use td.split(x, count, axis), which takes the number of parts and not their size.",
        "sort": "Use td.sort(x), which gives a new array.",
        "eq ne lt le gt ge sub mul div": "Use the operator, as in x == y or x * y.",
        "fill fill_ zero_ copy_ add_ sub_ mul_ div_": "Assign instead, as in x[...] = value or x += value.",
        "normal_ uniform_": "Use td.nn.init, as in td.nn.init.normal_(x).",
        "masked_fill_": _BY_MASK,
        "scatter_ scatter_add_ index_add_": _BY_INDEX,
        "block_until_ready": "Use td.eval(x).",
    }
) | {
    name: NAMESPACE[name]
    for name in (
        *("chunk", "clamp", "unsqueeze", "permute", "mm", "bmm", "topk"),
        *("gather", "scatter", "index_select", "masked_fill"),
    )
}

MODULE = _each(
    {
        "zero_grad": _NOTHING_TO_ZERO,
        "cpu cuda": "Use model.to(td.cpu) or model.to(td.gpu).",
        "float double half bfloat16 set_dtype": "Use model.to(dtype), as in model.to(td.float16).",
        "freeze unfreeze": "Use model.requires_grad_(False), or True.",
        "trainable_parameters": "Use model.parameters(), each of which has requires_grad.",
        "named_buffers": "Use model.buffers().items().",
        "register_backward_hook register_full_backward_hook": "Apply a td.custom_vjp function in a forward hook.",
        "init": "A module makes its weights when it is made. They are in model.parameters().",
        "update load_weights": "Use model.load_state_dict(state), where td.load(path) may give the state.",
        "save_weights": "Use td.save(path, model.state_dict()).",
    }
)

OPTIMIZER = _each(
    {
        "zero_grad": _NOTHING_TO_ZERO,
        "update apply_gradients": "Use optimizer.step(grads), which writes the parameters in place.",
        "init": "An optimiser makes its state when it is made.",
        "state": "Use optimizer.state_dict().",
        "learning_rate": "Use optimizer.lr.",
    }
)

#: Keywords, each with the names that it may have here.
RENAMED_OPTIONS = {
    "dim": ("axis", "axes"),
    "dims": ("axis", "axes"),
    "keepdim": ("keepdims",),
    "start_dim": ("start_axis",),
    "end_dim": ("end_axis",),
    "in_dims": ("in_axes",),
    "out_dims": ("out_axes",),
    "size": ("shape",),
    "minval": ("low",),
    "maxval": ("high",),
    "num": ("n",),
    "steps": ("num",),
    "a_min": ("min",),
    "a_max": ("max",),
    "diagonal": ("k",),
    "unbiased": ("correction",),
    "learning_rate": ("lr",),
    "is_causal": ("causal",),
    "attn_mask": ("mask",),
}

#: Keywords that have no counterpart.
OPTIONS = _each(
    {
        "out": "Nothing writes into an argument, so use the result.",
        "requires_grad": "Any float array can be differentiated, by td.grad. For a weight, use td.nn.Parameter(value).",
        "device_type": "autocast holds on every device, so leave this out.",
        "generator": "Pass key=td.random.key(seed).",
        "loc scale": "Shift and scale the result instead.",
    }
)

#: Advice for the required arguments that the same function in another library does without.
REQUIRED = {"grads": GRADIENTS}
