"""`treadle demo`."""

from __future__ import annotations

import io
import os
import sys
from pathlib import Path

import numpy as np

import treadle as td


def demo(text: Path | None, encoding: str | None, steps: int, sample: int, seed: int, device: str) -> None:
    """Train a small GPT on a text, and let it write some more. Under mpiexec, the ranks train together."""
    from treadle.demo import training  # which the other commands should not wait for
    from treadle.demo.model import GPT, Config

    if steps < 1 or min(sample, seed) < 0:
        raise ValueError("--steps must be at least 1, and --sample and --seed at least 0.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the terminal may lack some of the text's characters
    group = td.distributed.init()
    if group.rank > 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    td.set_default_device(getattr(td, device))

    characters = _read(text, encoding, training.SHORTEST_TEXT).encode("utf-32-le", "replace")
    alphabet, tokens = np.unique(np.frombuffer(characters, "<u4"), return_inverse=True)
    seen, held_out = training.split_text(tokens.astype(np.int32))
    td.random.seed(seed)
    model = GPT(Config(len(alphabet), training.CONTEXT))
    size = sum(parameter.size for parameter in model.parameters().values())
    print(f"{len(tokens):,} characters, {len(alphabet)} distinct; a model of {size:,} parameters", flush=True)

    speed = training.train(model, seen, steps, seed)
    if group.rank > 0:
        return
    loss = training.held_out_loss(model, held_out)
    print(f"Held-out loss: {loss:.3f} nats per character (guessing gives {np.log(len(alphabet)):.3f})")
    print(f"Speed: {speed:,.0f} tokens per second" + (f" on {group.size} ranks" if group.size > 1 else ""))
    written = training.sample(model, held_out[0, : training.CONTEXT], sample)
    print("Sample:\n" + "".join(chr(alphabet[token]) for token in written))


def _read(path: Path | None, encoding: str | None, shortest: int) -> str:
    from treadle.demo.corpus import TextError, python_manual, read_text

    if path is None:
        print("Text: Python's own manual (pydoc_data.topics)")
        return python_manual()
    text, encoding = read_text(path, encoding)
    if len(text) < shortest:
        raise TextError(f"{path} is too short: it has {len(text)} characters, and {shortest} are needed.")
    print(f"Text: {path}, read as {encoding}")
    return text
