"""Chat with a model of the Llama family: Llama, SmolLM2 or Qwen2."""

import argparse
import itertools
import operator
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import sampling
from llama import Cache, Llama
from llama_files import DEFAULT_MODEL, load_config, load_model
from lora import attach_adapters
from pretrained import InputError, run
from templates import Template
from tokenizers.decoders import DecodeStream

import treadle as td

#: The fewest and the most tokens of a prompt that are read in one call. One compilation suits all such calls.
LEAST_CHUNK, CHUNK = 16, 256
DEFAULT_CONTEXT = 4096


class Decoder:
    """Continues a batch of prompts, of any lengths. One program reads prompts, and another writes a token for each."""

    def __init__(self, model: Llama, batch: int, context: int, *options: object, dtype: object = td.float16) -> None:
        """The `options` are those of `sampling.choose`, and `dtype` is the caches'."""
        caches = [Cache(model.config, batch, context + LEAST_CHUNK, dtype) for _ in model.layers]
        self.context = context
        #: The tokens that each row has in the caches.
        self.known: list[list[int]] = [[] for _ in range(batch)]

        @td.jit(dynamic={0: 1})
        def read(tokens: td.Array, starts: td.Array) -> None:
            model.features(tokens, caches, starts)

        @td.jit
        def step(tokens: td.Array, starts: td.Array) -> td.Array:
            logits = model(tokens[:, None], caches, starts)[:, 0]
            return td.vmap(lambda row: sampling.choose(row, *options or (0,)))(logits)

        self.read, self.step = read, step

    def write(self, prompts: list[list[int]]) -> Iterator[list[int]]:
        """Each row's next token, until the context is full. What the last prompts shared with these is not read again.

        Short rows are padded. Their padding lies past the end of what they know, and is overwritten before it is seen.
        """
        longest, wanted = max(map(len, prompts)), [prompt[:-1] for prompt in prompts]
        shared = min(map(_shared_length, wanted, self.known))
        self.known = [row[:shared] for row in wanted]
        padded = np.array([row + [0] * (longest + LEAST_CHUNK - len(row)) for row in wanted], np.int32)
        for start in range(shared, longest - 1, CHUNK):
            count = min(max(longest - 1 - start, LEAST_CHUNK), CHUNK)
            self.read(padded[:, start : start + count], np.full(len(prompts), start, np.int32))
        self.known, tokens = wanted, [prompt[-1] for prompt in prompts]
        for _ in range(self.context - longest):
            chosen = self.step(np.int32(tokens), np.int32([len(row) for row in self.known])).tolist()
            for row, token in zip(self.known, tokens):
                row.append(token)
            yield (tokens := chosen)


def _shared_length(first: list[int], second: list[int]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))


def prompt_for(template: Template, messages: list[dict[str, str]], context: int) -> list[int]:
    prompt = template.encode(messages)
    if len(prompt) >= context:
        raise InputError(
            f"The prompt is too long by {len(prompt) - context + 1:,} tokens: it has {len(prompt):,} with its "
            f"template, and the context of {context:,} (--context) needs room for a reply."
        )
    return prompt


def reply(decoder: Decoder, template: Template, prompt: list[int], most: int) -> str:
    """Print a reply as it is written, and then its speed."""
    stream, text, times = DecodeStream(skip_special_tokens=True), "", [time.perf_counter()]
    for (token,) in itertools.islice(decoder.write([prompt]), most):
        times.append(time.perf_counter())
        if token in template.ends:
            break
        text += (piece := stream.step(template.tokenizer, token) or "")
        print(piece, end="", flush=True)
    print(flush=True)
    speed = f", then {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens a second" if len(times) > 2 else ""
    is_full = token not in template.ends and len(prompt) + len(times) > decoder.context
    print(
        f"[the first token after {times[1] - times[0]:.2f} s{speed}{'; the context is full' * is_full}]",
        file=sys.stderr,
    )
    return text


def questions() -> Iterator[str]:
    """The lines of standard input that are not blank."""
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", help="one message to answer (default: each line of input, in turn)")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a hub name, a folder or a .gguf file (default: %(default)s)"
    )
    parser.add_argument("--bits", type=int, choices=(32, 16, 8, 4), help="the weights' width (default: the file's)")
    parser.add_argument("--adapters", type=Path, metavar="FILE", help="adapters that finetune.py saved")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--context", type=int, help=f"the most tokens in all (default: up to {DEFAULT_CONTEXT})")
    sampling.add_options(parser, tokens=512)
    arguments = parser.parse_args()
    options, config = sampling.checked_options(arguments), load_config(arguments.model)
    most = config.max_position_embeddings
    context = min(DEFAULT_CONTEXT, most) if arguments.context is None else arguments.context
    if not 2 <= context <= most:
        raise InputError(f"--context must be from 2 to the model's {most:,} positions.")
    if arguments.prompt is not None and not arguments.prompt.strip():
        raise InputError("The prompt is empty.")

    template = Template(arguments.model, config.vocab_size)
    messages = [{"role": "system", "content": arguments.system}] if arguments.system else []
    if arguments.prompt:  # before the wait for the weights
        prompt_for(template, [*messages, {"role": "user", "content": arguments.prompt}], context)
    model = load_model(arguments.model, arguments.bits)
    if arguments.adapters:
        attach_adapters(model, arguments.adapters)
    td.random.seed(arguments.seed)
    decoder = Decoder(model, 1, context, *options, dtype=td.float32 if arguments.bits == 32 else td.float16)
    for question in [arguments.prompt] if arguments.prompt else questions():
        messages.append({"role": "user", "content": question})
        text = reply(decoder, template, prompt_for(template, messages, context), arguments.tokens)
        messages.append({"role": "assistant", "content": text})


if __name__ == "__main__":
    run(main)
