"""Continue a text with a pretrained GPT-2."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

from gpt2 import DEFAULT_MODEL, GPT2, Cache, load_config, load_model, load_tokenizer
from lora import merge_adapters
from pretrained import InputError, run
from tokenizers.decoders import DecodeStream

import treadle as td


def choose(logits: td.Array, temperature: float, top_k: int | None) -> td.Array:
    """The likeliest token at temperature 0, and otherwise a draw from the `top_k` likeliest, or from all."""
    if temperature == 0:
        return logits.argmax()
    if top_k is None or top_k >= logits.size:
        return td.random.categorical((logits - logits.max()) / temperature)
    best, tokens = td.top_k(logits, top_k)
    return tokens[choose(best, temperature, None)]


class Writer:
    """Continues prompts up to a total length. `step` compiles once for a prompt's length, and once for one token."""

    def __init__(self, model: GPT2, length: int, temperature: float = 0.0, top_k: int | None = None) -> None:
        self.length = length
        caches = [Cache(model.config, length) for _ in model.h]
        self.position = position = td.Ref(0)

        @td.jit
        def step(tokens: td.Array) -> td.Array:
            logits = model.next_logits(tokens, caches, position[...])
            position[...] += tokens.size
            return choose(logits, temperature, top_k)[None].astype(tokens.dtype)

        self.step = step

    def write(self, prompt: list[int]) -> Iterator[int]:
        self.position[...] = 0
        tokens = td.asarray(prompt)
        for _ in range(self.length - len(prompt)):
            tokens = self.step(tokens)
            yield tokens.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", help="the text to continue")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    parser.add_argument("--adapters", type=Path, metavar="FILE", help="adapters that finetune.py saved")
    parser.add_argument("--tokens", type=int, default=100, help="the most tokens to write (default: %(default)s)")
    parser.add_argument("--temperature", type=float, help="0 is greedy (default: 0, or 1 with --top-k)")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    top_k, temperature = arguments.top_k, arguments.temperature
    if temperature is None:
        temperature = 0.0 if top_k is None else 1.0
    if arguments.tokens < 1 or (top_k is not None and top_k < 1):
        raise InputError("--tokens and --top-k must be at least 1.")
    if not (temperature == 0 or 1e-6 <= temperature <= 1e6) or not 0 <= arguments.seed < 2**32:
        raise InputError("--temperature must be 0 or from 1e-6 to 1e6, and --seed from 0 to 2**32 - 1.")

    config = load_config(arguments.model)
    tokenizer = load_tokenizer(arguments.model, config)
    text = arguments.prompt.encode(errors="replace").decode()  # an argument may hold stray bytes
    prompt = tokenizer.encode(text).ids
    if not prompt:
        raise InputError("The prompt is empty.")
    if len(prompt) + arguments.tokens > config.n_positions:
        raise InputError(
            f"The prompt is too long: its {len(prompt)} tokens and {arguments.tokens} new ones (--tokens) "
            f"exceed the model's {config.n_positions} positions."
        )
    model = load_model(arguments.model)
    if arguments.adapters:
        merge_adapters(model, arguments.adapters)

    td.random.seed(arguments.seed)
    written = Writer(model, len(prompt) + arguments.tokens, temperature, top_k).write(prompt)
    decoder = DecodeStream(skip_special_tokens=False)  # which holds back a character until it is whole
    print(text, end="", flush=True)
    for token in itertools.takewhile(lambda token: token != config.eos_token_id, written):
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    run(main)
