"""Fine-tune GPT-2 or a model of the Llama family on a text with LoRA, and save the adapters."""

import argparse
import math
import os
from pathlib import Path

import gpt2
import llama_files
import numpy as np
from lora import add_adapters
from pretrained import InputError, is_gguf, read_config, run
from templates import load_tokenizer
from tqdm import tqdm

import treadle as td
from treadle import nn
from treadle.demo.corpus import TextError, read_text

BATCH = 4
CONTEXT = 64
HELD_OUT_WINDOWS = 16  # at most


def split_text(tokens: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Windows to train on, and separate ones from the end of the text, which take about a tenth of it."""
    held_out = window * min(max(len(tokens) // (10 * window), 1), HELD_OUT_WINDOWS)
    return np.lib.stride_tricks.sliding_window_view(tokens[:-held_out], window), tokens[-held_out:].reshape(-1, window)


def loss(model: nn.Module, windows: td.Array) -> td.Array:
    """The mean cross-entropy of predicting each token of each window from those before it."""
    return nn.cross_entropy(model(windows[:, :-1]), windows[:, 1:], axis=-1)


def train(model: nn.Module, adapters: dict[str, nn.Parameter], windows: np.ndarray, steps: int, rate: float) -> None:
    optimizer = td.optim.AdamW(adapters, td.optim.cosine_decay(rate, steps, rate / 10))

    @td.jit
    def step(batch: td.Array) -> td.Array:
        value, grads = nn.value_and_grad(model, loss)(model, batch)
        optimizer.step(td.optim.clip_grad_norm(grads, 1.0)[0])
        return value

    with tqdm(range(steps), desc="training", unit="step") as progress:
        for _ in progress:
            value = step(windows[td.random.randint(BATCH, 0, len(windows)).numpy()])
            progress.set_postfix_str(f"loss {value:.3f}", refresh=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the file to learn")
    parser.add_argument("--encoding", help="the file's encoding (default: detect it)")
    parser.add_argument("--model", help="a hub name, a folder or a .gguf file (default: GPT-2, or with --bits SmolLM2)")
    parser.add_argument("--bits", type=int, choices=(32, 16, 8, 4), help="the width of a Llama's frozen weights")
    parser.add_argument("--output", type=Path, default="adapters.safetensors", help="(default: %(default)s)")
    parser.add_argument("--steps", type=int, default=100, help="training steps (default: %(default)s)")
    parser.add_argument("--rank", type=int, default=8, help="the adapters' rank (default: %(default)s)")
    parser.add_argument("--learning-rate", type=float, default=3e-3, help="(default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    output = arguments.output
    if not all(0 < value < math.inf for value in (arguments.steps, arguments.rank, arguments.learning_rate)):
        raise InputError("--steps, --rank and --learning-rate must be positive.")
    if not 0 <= arguments.seed < 2**32:
        raise InputError("--seed must be from 0 to 2**32 - 1.")
    if output.suffix != ".safetensors" or output.is_dir() or not os.access(f"{output.parent}/", os.W_OK):
        raise InputError(f"--output must be a .safetensors file in a folder that you can write to, but is {output}.")
    try:
        text, _ = read_text(arguments.text, arguments.encoding)
    except TextError as error:
        raise InputError(str(error)) from None

    source = arguments.model or (llama_files if arguments.bits else gpt2).DEFAULT_MODEL
    is_llama = bool(arguments.bits) or is_gguf(source) or read_config(source).get("model_type") in llama_files.FAMILIES
    config = (llama_files if is_llama else gpt2).load_config(source)
    tokens = np.array(load_tokenizer(source, config.vocab_size).encode(text).ids, np.int32)
    window = min(CONTEXT, config.max_position_embeddings if is_llama else config.n_positions) + 1
    if len(tokens) < 2 * window:
        raise InputError(f"{arguments.text} is too short: it has {len(tokens)} tokens, and {2 * window} are needed.")
    training, held_out = split_text(tokens, window)
    model = llama_files.load_model(source, arguments.bits) if is_llama else gpt2.load_model(source)
    td.random.seed(arguments.seed)
    adapters = add_adapters(model, arguments.rank)
    size = sum(parameter.size for parameter in adapters.values())
    print(f"{len(tokens):,} tokens; adapters of {size:,} parameters", flush=True)

    evaluate = td.jit(lambda: loss(model, td.asarray(held_out)))
    before = evaluate().item()
    train(model, adapters, training, arguments.steps, arguments.learning_rate)
    after = evaluate().item()
    if not math.isfinite(after):
        raise InputError("Training diverged, so nothing was saved. Try a lower --learning-rate.")
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after (nats per token)")
    try:
        td.save(output, adapters)
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}.") from None
    print(f"Saved {output}")


if __name__ == "__main__":
    run(main)
