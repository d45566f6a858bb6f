"""GPT-2's greedy decoding on Treadle and on `transformers`, in tokens per second. The arithmetic is in float32.

Each has a process of its own and a key-value cache. They take turns, each stopped while the other runs.
A turn writes the same tokens after the same prompt, and is timed from its first token to its last.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from contest import Child, parser_for, positive, publish, serve, set_up_machine
from report import table

PROMPT = "The loom was worked by a treadle, and the weaver"

Write = Callable[[], Iterator[int]]


def on_treadle(source: str, count: int, weights: str = "float32") -> Write:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from generate import Writer
    from gpt2 import load_model, load_tokenizer

    model = load_model(source).to(weights)
    model.wpe.to("float32")  # to which all that follows is promoted
    prompt = load_tokenizer(source, model.config).encode(PROMPT).ids
    writer = Writer(model, len(prompt) + count)
    return lambda: writer.write(prompt)


def on_transformers(source: str, count: int) -> Write:
    """A bare loop, which saves the overhead of `generate`."""
    import torch
    from transformers import AutoTokenizer, DynamicCache, GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(source, dtype=torch.float32).eval()
    prompt = AutoTokenizer.from_pretrained(source)(PROMPT, return_tensors="pt").input_ids

    @torch.inference_mode()
    def write() -> Iterator[int]:
        tokens, cache = prompt, DynamicCache(config=model.config)
        for _ in range(count):
            tokens = model(tokens, cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)
            yield tokens.item()

    return write


FRAMEWORKS = {
    "Treadle": on_treadle,
    "`transformers`": on_transformers,
    "Treadle, with bfloat16 weights": partial(on_treadle, weights="bfloat16"),
}


class Server:
    def __init__(self, framework: str) -> None:
        self.framework = framework

    def load(self, source: str, count: int) -> None:
        self.write = FRAMEWORKS[self.framework](source, count)
        self.take_turn()  # which compiles

    def take_turn(self) -> tuple[float, tuple[int, ...]]:
        """The speed, and the tokens."""
        tokens, times = zip(*((token, time.perf_counter()) for token in self.write()))
        return (len(tokens) - 1) / (times[-1] - times[0]), tokens


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--tokens", type=positive, default=100, help="how many tokens a turn writes")
    parser.add_argument("--turns", type=positive, default=5, help="how many turns each framework gets")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("--tokens must be at least 2")
    if arguments.child:
        serve(Server(arguments.child))
        return
    set_up_machine(arguments.threads, arguments.avx2)
    with ExitStack() as cleanup:
        children = [Child(__file__, framework, arguments.threads, cleanup) for framework in FRAMEWORKS]
        for child in children:
            child.call("load", arguments.model, arguments.tokens)
        turns = [[child.call("take_turn") for child in children] for _ in range(arguments.turns)]
    (_, ours), (_, theirs), _ = turns[-1]
    if ours != theirs:
        sys.exit("THE TOKENS DIFFER")
    speeds = [f"{statistics.median(speed for speed, _ in own):.0f}" for own in zip(*turns)]
    publish(__file__, table(["GPT-2", *FRAMEWORKS], [["tokens a second", *speeds]]), not sys.argv[1:])


if __name__ == "__main__":
    main()
