"""Training the GPT, judging it and letting it write. Under mpiexec, the ranks train together."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import treadle as td
from treadle.demo.model import GPT

Tokens = NDArray[np.int32]

#: The windows of each rank, in each step.
BATCH = 32
CONTEXT = 64
#: Every tenth piece of the text is held out, and each must hold a window.
SHORTEST_TEXT = 10 * (CONTEXT + 1)


def split_text(tokens: Tokens) -> tuple[Tokens, Tokens]:
    """The tokens to train on, and windows from all over the text that are left out of them."""
    pieces = np.array_split(tokens, 10 * max(1, min(10, len(tokens) // (10 * SHORTEST_TEXT))))
    window = CONTEXT + 1
    held_out = [piece[: len(piece) // window * window].reshape(-1, window) for piece in pieces[9::10]]
    return np.concatenate([piece for n, piece in enumerate(pieces) if n % 10 != 9]), np.concatenate(held_out)


def make_step(model: GPT, steps: int) -> Callable[[Tokens], td.Array]:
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


def train(model: GPT, tokens: Tokens, steps: int, seed: int) -> float:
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


def held_out_loss(model: GPT, windows: Tokens) -> float:
    windows = windows[:: 1 + len(windows) // 2048]
    loss = td.jit(model.loss)
    batches = np.split(windows, range(BATCH, len(windows), BATCH))
    return sum(loss(batch).item() * len(batch) for batch in batches) / len(windows)


def sample(model: GPT, prompt: Tokens, length: int, temperature: float = 0.7) -> list[int]:
    @td.jit
    def advance(context: td.Array) -> td.Array:
        token = td.random.categorical(model(context[None])[0, -1] / temperature)
        return td.concatenate([context[1:], token[None].astype(context.dtype)])

    context, written = td.asarray(prompt), []
    for _ in range(length):
        context = advance(context)
        written.append(context[-1].item())
    return written
