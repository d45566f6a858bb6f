"""Choosing a language model's next token, and the options that say how."""

import argparse

from pretrained import InputError

import treadle as td


def choose(logits: td.Array, temperature: float, top_k: int | None = None, top_p: float = 1.0) -> td.Array:
    """The likeliest token at temperature 0, and otherwise a draw.

    That is from the `top_k` likeliest, and of those from the fewest whose probabilities add up to `top_p`.
    """
    if temperature == 0:
        return logits.argmax()
    if top_k is not None and top_k < logits.size:
        best, tokens = td.top_k(logits, top_k)
        return tokens[choose(best, temperature, None, top_p)]
    scores = (logits - logits.max()) / temperature
    if top_p < 1:
        ordered = td.sort(scores, descending=True)
        shares = td.nn.softmax(ordered)
        least = td.where(td.cumsum(shares) - shares < top_p, ordered, 0).min()
        scores = td.where(scores >= least, scores, -td.inf)
    return td.random.categorical(scores)


def add_options(parser: argparse.ArgumentParser, tokens: int) -> None:
    parser.add_argument("--tokens", type=int, default=tokens, help="the most tokens to write (default: %(default)s)")
    parser.add_argument("--temperature", type=float, help="0 is greedy (default: 0, or 1 with --top-k or --top-p)")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens (default: all)")
    parser.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P")
    parser.add_argument("--seed", type=int, default=0)


def checked_options(arguments: argparse.Namespace) -> tuple[float, int | None, float]:
    """The last arguments of `choose`."""
    temperature, top_k, top_p = arguments.temperature, arguments.top_k, arguments.top_p
    if temperature is None:
        temperature = 0.0 if top_k is None and top_p is None else 1.0
    if arguments.tokens < 1 or (top_k is not None and top_k < 1):
        raise InputError("--tokens and --top-k must be at least 1.")
    if not (temperature == 0 or 1e-6 <= temperature <= 1e6) or not 0 <= arguments.seed < 2**32:
        raise InputError("--temperature must be 0 or from 1e-6 to 1e6, and --seed from 0 to 2**32 - 1.")
    if top_p is not None and not 1e-6 <= top_p <= 1:
        raise InputError("--top-p must be from 1e-6 to 1.")
    return temperature, top_k, top_p or 1.0
