"""Loading a model of the Llama family from the hub, a folder or a GGUF file, with its weights in any width."""

import re
from typing import Any

import numpy as np
from llama import Config, Llama
from pretrained import InputError, fetch_weights, is_gguf, read_arrays, read_config, set_weights

import treadle as td
from treadle import nn

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = ("llama", "qwen2")
#: The variants that config.json can ask for, each with the value that llama.py implements.
_IMPLEMENTED = {
    "hidden_act": "silu",
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
}
#: GGUF's names for the entries of config.json, and for the parts of a tensor's name.
_GGUF_ENTRIES = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "context_length": "max_position_embeddings",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
_GGUF_NAMES = {
    "token_embd": "embed_tokens",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    **{f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "output")},
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "output_norm": "norm",
    "output": "lm_head",
}


def load_config(source: str) -> Config:
    entries = _from_gguf(read_config(source)) if is_gguf(source) else read_config(source)
    if entries.get("model_type") not in FAMILIES:
        raise InputError(f"{source} is not of the Llama family: its model_type is {entries.get('model_type')!r}.")
    for name, value in _IMPLEMENTED.items():
        if entries.get(name, value) != value:
            raise InputError(f"{source} has {name}={entries[name]!r}, but only {value!r} is implemented.")
    try:
        entries = {name: value for name, value in entries.items() if value is not None}
        entries.setdefault("num_key_value_heads", entries["num_attention_heads"])
        entries.setdefault("head_dim", entries["hidden_size"] // entries["num_attention_heads"])
        sizes = [entries[name] for name in Config._fields[:8]]
        config = Config(*sizes, float(entries["rms_norm_eps"]), _rope_divisors(source, entries))
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"The configuration of {source} lacks an entry, or has a bad one: {error}.") from None
    is_positive = all(isinstance(size, int) and size > 0 for size in sizes)
    if not is_positive or config.num_attention_heads % config.num_key_value_heads or config.head_dim % 2:
        raise InputError(f"{source} has impossible sizes: {dict(zip(Config._fields, sizes))}.")
    return config._replace(rope_interleaved=is_gguf(source) and entries["model_type"] == "llama")


def _from_gguf(metadata: dict[str, Any]) -> dict[str, Any]:
    family = metadata.get("general.architecture")
    own = {name.removeprefix(f"{family}."): value for name, value in metadata.items()}
    entries = {name: own.get(key) for key, name in _GGUF_ENTRIES.items()}
    kind = own.get("rope.scaling.type", "none").replace("none", "default")
    return entries | {
        "model_type": family,
        "vocab_size": len(metadata.get("tokenizer.ggml.tokens", ())) or own.get("vocab_size"),
        "rope_scaling": {"rope_type": kind, "factor": own.get("rope.scaling.factor")},
    }


def _rope_divisors(source: str, entries: dict[str, Any]) -> tuple[float, ...]:
    rope = entries | entries.get("rope_scaling", {}) | entries.get("rope_parameters", {})
    kind, pairs = rope.get("rope_type", rope.get("type", "default")), entries["head_dim"] // 2
    divisors = float(rope.get("rope_theta", 1e4)) ** (np.arange(pairs) / pairs)
    if kind == "linear":
        divisors *= rope["factor"]
    elif kind == "llama3":  # which slows only the pairs that made few turns in the original context
        turns = rope["original_max_position_embeddings"] / (2 * np.pi * divisors)
        divisors /= np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    elif kind != "default":
        raise InputError(f"{source} has the rope_type {kind!r}, but only 'linear' and 'llama3' are implemented.")
    return tuple(divisors.tolist())


def load_model(source: str, bits: int | None = None, activation_bits: int | None = 8) -> Llama:
    """With no `bits`, the matrices stay as the file has them. Those that are quantised round their inputs too."""
    config, rename = load_config(source), _gguf_name if is_gguf(source) else lambda name: name.removeprefix("model.")
    weights = {rename(name): array for name, array in read_arrays(fetch_weights(source)).items()}
    weights = {name: array for name, array in weights.items() if not name.endswith(".inv_freq")}
    if (factors := weights.pop("rope_freqs.weight", None)) is not None:
        config = config._replace(rope_divisors=tuple((factors.numpy() * config.rope_divisors).tolist()))
    for name in weights:
        weights[name] = _converted(name, weights[name], bits)
    model = Llama(config)
    is_tied = "lm_head.weight" not in weights and "embed_tokens.weight" in weights
    if is_tied and (is_gguf(source) or read_config(source).get("tie_word_embeddings", True)):
        weights["lm_head.weight"] = weights["embed_tokens.weight"]
    _make_room(model, weights, activation_bits)
    if is_tied:
        model.lm_head.weight = model.embed_tokens.weight
    set_weights(model, weights, source)
    td.clear_cache()  # of the memory that the wider weights had
    return model.eval()


def _gguf_name(name: str) -> str:
    return re.sub(r"\w+", lambda part: _GGUF_NAMES.get(part[0], part[0]), name)


def _converted(name: str, weight: td.Array | td.QuantizedArray, bits: int | None) -> td.Array | td.QuantizedArray:
    """One weight in the width that is asked for. The vocabulary's matrices lose most at 4 bits, and so keep 8."""
    if isinstance(weight, td.Array) and not td.isfinite(weight).all():
        raise InputError(f"The weight {name} holds NaN or infinity.")
    if bits == 4 and name.startswith(("embed_tokens", "lm_head")):
        bits = 8
    if weight.ndim != 2 or bits in (None, getattr(weight, "bits", 8 * weight.dtype.itemsize)):
        return weight
    wide = td.dequantize(weight).astype(td.float32)
    if bits >= 16:
        td.eval(weight := wide.astype(td.float16 if bits == 16 else td.float32))
        return weight
    if weight.shape[1] % 32:
        raise InputError(f"--bits {bits} needs rows that are multiples of 32, but {name} has the shape {weight.shape}.")
    return td.quantize(wide, bits=bits)


def _make_room(model: Llama, weights: dict[str, Any], activation_bits: int | None) -> None:
    """Give the layers matrices of the weights' own kinds, and biases where the weights have them."""
    for name, layer in model.named_modules():
        weight = weights.get(f"{name}.weight")
        if isinstance(layer, nn.Linear | nn.Embedding) and weight is not None and weight.shape == layer.weight.shape:
            is_quantized = isinstance(weight, td.QuantizedArray)
            layer.weight = weight if is_quantized else nn.Parameter(weight)
            layer.activation_bits = activation_bits if is_quantized else None
        if isinstance(layer, nn.Linear) and f"{name}.bias" in weights:
            layer.bias = nn.Parameter(td.zeros(layer.out_features))
