"""Continue a text with a pretrained GPT-2."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

from gpt2 import DEFAULT_MODEL, GPT2, Cache, load_config, load_model, load_tokenizer
from lora import merge_adapters
from pretrained import InputError, run
from sampling import add_options, checked_options, choose
from tokenizers.decoders import DecodeStream

import treadle as td


class Writer:
    """Continues prompts up to a total length. `step` compiles once for a prompt's length, and once for one token."""

    def __init__(
        self, model: GPT2, length: int, temperature: float = 0.0, top_k: int | None = None, top_p: float = 1.0
    ) -> None:
        self.length = length
        caches = [Cache(model.config, length) for _ in model.h]
        self.position = position = td.Ref(0)

        @td.jit
        def step(tokens: td.Array) -> td.Array:
            logits = model.next_logits(tokens, caches, position[...])
            position[...] += tokens.size
            return choose(logits, temperature, top_k, top_p)[None].astype(tokens.dtype)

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
    add_options(parser, tokens=100)
    arguments = parser.parse_args()
    options = checked_options(arguments)

    config = load_config(arguments.model)
    tokenizer = load_tokenizer(arguments.model, config)
    text = arguments.prompt.encode(errors="replace").decode()  # an argument may hold stray bytes
    prompt = tokenizer.encode(text).ids
    if not prompt:
        raise InputError("The prompt is empty.")
    if (excess := len(prompt) + arguments.tokens - config.n_positions) > 0:
        raise InputError(
            f"The prompt is too long: its {len(prompt)} tokens and {arguments.tokens} new ones (--tokens) "
            f"exceed the model's {config.n_positions} positions by {excess}."
        )
    model = load_model(arguments.model)
    if arguments.adapters:
        merge_adapters(model, arguments.adapters)

    td.random.seed(arguments.seed)
    written = Writer(model, len(prompt) + arguments.tokens, *options).write(prompt)
    decoder = DecodeStream(skip_special_tokens=False)  # which holds back a character until it is whole
    print(text, end="", flush=True)
    for token in itertools.takewhile(lambda token: token != config.eos_token_id, written):
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    run(main)
