"""GPT-2's greedy decoding on Treadle and on `transformers`, in tokens per second. The arithmetic is in float32.

Each has a process of its own and a key-value cache. They take turns, each stopped while the other runs.
A turn writes the same tokens after the same prompt, and is timed from its first token to its last.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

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
    "treadle": on_treadle,
    "transformers": on_transformers,
    "bfloat16 weights": partial(on_treadle, weights="bfloat16"),
}


def serve(write: Write) -> None:
    """In the child: report the speed and the tokens of a turn for each line of input."""
    for _ in sys.stdin:
        tokens, times = zip(*((token, time.perf_counter()) for token in write()))
        print(json.dumps([(len(tokens) - 1) / (times[-1] - times[0]), tokens]), file=sys.__stdout__, flush=True)


class Contestant:
    def __init__(self, framework: str, threads: int, cleanup: ExitStack) -> None:
        environment = os.environ | dict.fromkeys(("TREADLE_NUM_THREADS", "OMP_NUM_THREADS"), str(threads))
        # Without these, PyTorch returns large buffers to the system and faults them in again on each call.
        environment |= dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 30))
        environment["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        command = [sys.executable, __file__, *sys.argv[1:], "--child", framework]
        self.framework = framework
        self.process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        cleanup.enter_context(self.process)
        cleanup.callback(self.process.kill)
        self.take_turn()  # which loads and compiles

    def take_turn(self) -> float:
        self.process.send_signal(signal.SIGCONT)
        self.process.stdin.write(b"\n")
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{self.framework} failed.")
        self.process.send_signal(signal.SIGSTOP)
        speed, self.tokens = json.loads(line)
        return speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=100, help="how many tokens a turn writes")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5, help="how many turns each framework gets")
    parser.add_argument("--child", choices=FRAMEWORKS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.tokens < 2 or arguments.threads < 1 or arguments.turns < 1:
        parser.error("--tokens must be at least 2, and --threads and --turns at least 1")
    if arguments.child:
        sys.stdout = sys.stderr
        serve(FRAMEWORKS[arguments.child](arguments.model, arguments.tokens))
        return
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    with ExitStack() as cleanup:
        ours, peer, _ = entered = [Contestant(framework, arguments.threads, cleanup) for framework in FRAMEWORKS]
        turns = [[contestant.take_turn() for contestant in entered] for _ in range(arguments.turns)]

    print(f"{arguments.model}, decoding {arguments.tokens} tokens")
    medians = []
    for framework, speeds in zip(FRAMEWORKS, zip(*turns)):
        medians.append(statistics.median(speeds))
        print(f"  {framework:16} {medians[-1]:5.1f} tokens per second (from {min(speeds):.1f} to {max(speeds):.1f})")
    print(f"  Treadle is {medians[0] / medians[1]:.2f}x as fast")
    if ours.tokens != peer.tokens:
        sys.exit("  THE TOKENS DIFFER")


if __name__ == "__main__":
    main()
