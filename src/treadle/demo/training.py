"""Train a character-level GPT on a text, and let it write some more. Under mpiexec, the ranks train together."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from corpus import TextError, python_manual, read_text
from gpt import GPT, Config
from tqdm import tqdm

import treadle as td

#: The windows of each rank, in each step.
BATCH = 32
CONTEXT = 64
#: Every tenth piece of the text is held out, and each must hold a window.
SHORTEST_TEXT = 10 * (CONTEXT + 1)


def split_text(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tokens to train on, and windows from all over the text that are left out of them."""
    pieces = np.array_split(tokens, 10 * max(1, min(10, len(tokens) // (10 * SHORTEST_TEXT))))
    window = CONTEXT + 1
    held_out = [piece[: len(piece) // window * window].reshape(-1, window) for piece in pieces[9::10]]
    return np.concatenate([piece for n, piece in enumerate(pieces) if n % 10 != 9]), np.concatenate(held_out)


def make_step(model: GPT, steps: int) -> Callable[[np.ndarray], td.Array]:
    """Forward, backward, averaging over the ranks, clipping and AdamW, as one compiled call."""
    warmup, peak = max(steps // 20, 1), 4e-3
    rising, falling = td.optim.linear_schedule(0, peak, warmup), td.optim.cosine_decay(peak, steps, peak / 50)
    optimizer = td.optim.AdamW(
        model.parameters(),
        td.optim.join_schedules([rising, falling], [warmup]),
        (0.9, 0.99),
        weight_decay=0.1,
    )

    @td.jit
    def step(windows: td.Array) -> td.Array:
        loss, grads = td.nn.value_and_grad(model, model.loss)(windows)
        loss, grads = td.distributed.average_gradients((loss, grads))
        optimizer.step(td.optim.clip_grad_norm(grads, 1.0)[0])
        return loss

    return step


def train(model: GPT, tokens: np.ndarray, steps: int, seed: int) -> float:
    """Returns the tokens per second of all ranks, leaving out the first step, which compiles."""
    group = td.distributed.init()
    model.load_state_dict(td.distributed.broadcast(model.state_dict()))
    step, rng = make_step(model, steps), np.random.default_rng(seed)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, CONTEXT + 1)
    times = [time.perf_counter()]
    with tqdm(range(steps), desc="training", unit="step", disable=group.rank > 0) as progress:
        for _ in progress:
            chosen = rng.integers(len(windows), size=(group.size, BATCH))  # the same on every rank
            loss = step(windows[chosen[group.rank]])
            progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            times.append(time.perf_counter())
    return group.size * BATCH * CONTEXT / float(np.mean(np.diff(times[1:] if steps > 1 else times)))


def held_out_loss(model: GPT, windows: np.ndarray) -> float:
    windows = windows[:: 1 + len(windows) // 2048]
    loss = td.jit(model.loss)
    batches = np.split(windows, range(BATCH, len(windows), BATCH))
    return sum(loss(batch).item() * len(batch) for batch in batches) / len(windows)


def sample(model: GPT, prompt: np.ndarray, length: int, temperature: float = 0.7) -> list[int]:
    @td.jit
    def advance(context: td.Array) -> td.Array:
        token = td.random.categorical(model(context[None])[0, -1] / temperature)
        return td.concatenate([context[1:], token[None].astype(context.dtype)])

    context, written = td.asarray(prompt), []
    for _ in range(length):
        context = advance(context)
        written.append(context[-1].item())
    return written


def load_text(arguments: argparse.Namespace) -> str:
    if arguments.text is None:
        print("Text: Python's own manual (pydoc_data.topics)")
        return python_manual()
    text, encoding = read_text(arguments.text, arguments.encoding)
    if len(text) < SHORTEST_TEXT:
        raise TextError(
            f"{arguments.text} is too short: it has {len(text)} characters, and {SHORTEST_TEXT} are needed."
        )
    print(f"Text: {arguments.text}, read as {encoding}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="the text to learn (default: Python's manual)")
    parser.add_argument("--encoding", help="the file's encoding (default: detect it)")
    parser.add_argument("--steps", type=int, default=1000, help="training steps (default: %(default)s)")
    parser.add_argument("--sample", type=int, default=400, help="characters to write afterwards (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.seed < 0:
        parser.error("--steps must be at least 1, and --seed at least 0")
    sys.stdout.reconfigure(errors="replace")  # the terminal may lack some of the text's characters
    try:
        group = td.distributed.init()
        if group.rank > 0:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        td.set_default_device(getattr(td, arguments.device))
        text = load_text(arguments)
    except (TextError, RuntimeError, ImportError) as error:
        sys.exit(f"error: {error}")

    alphabet, tokens = np.unique(np.frombuffer(text.encode("utf-32-le", "replace"), "<u4"), return_inverse=True)
    training, held_out = split_text(tokens.astype(np.int32))
    td.random.seed(arguments.seed)
    model = GPT(Config(len(alphabet), CONTEXT))
    size = sum(parameter.size for parameter in model.parameters().values())
    print(f"{len(text):,} characters, {len(alphabet)} distinct; a model of {size:,} parameters", flush=True)

    speed = train(model, training, arguments.steps, arguments.seed)
    if group.rank > 0:
        return
    loss = held_out_loss(model, held_out)
    print(f"Held-out loss: {loss:.3f} nats per character (guessing gives {np.log(len(alphabet)):.3f})")
    print(f"Speed: {speed:,.0f} tokens per second" + (f" on {group.size} ranks" if group.size > 1 else ""))
    print("Sample:\n" + "".join(map(chr, alphabet[sample(model, held_out[0, :CONTEXT], arguments.sample)])))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
