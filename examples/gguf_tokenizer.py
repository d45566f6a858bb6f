"""A `tokenizers.Tokenizer` from the vocabulary in a GGUF file's metadata."""

from typing import Any

from pretrained import InputError
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
#: How Llama 3 and Qwen2 cut a text into words. They differ in how many digits they keep together.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,%d}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DIGITS = {"qwen2": 1, "llama-bpe": 3, "llama3": 3}


def gguf_tokenizer(source: str, metadata: dict[str, Any]) -> Tokenizer:
    entries = {name.removeprefix("tokenizer.ggml."): value for name, value in metadata.items()}
    build = {"gpt2": _byte_level, "llama": _sentencepiece}.get(entries.get("model"))
    if build is None or not entries.get("tokens"):
        raise InputError(f"{source} has no vocabulary of a known kind: its tokenizer is {entries.get('model')!r}.")
    tokenizer = build(source, entries, {token: number for number, token in enumerate(entries["tokens"])})
    kinds = zip(entries["tokens"], entries.get("token_type", ()))
    added = [(token, kind != _USER_DEFINED) for token, kind in kinds if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)]
    tokenizer.add_tokens([AddedToken(token, special=is_special, normalized=False) for token, is_special in added])
    return tokenizer


def _byte_level(source: str, entries: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    kind, merges = entries.get("pre", "gpt-2"), [tuple(pair.split(" ")) for pair in entries.get("merges") or ()]
    if kind in _DIGITS:
        splits = [pre_tokenizers.Split(Regex(_WORDS % _DIGITS[kind]), "isolated")]
    elif kind in ("smollm", "gpt-2"):
        splits = [pre_tokenizers.Digits(individual_digits=True)] * (kind == "smollm")
    else:
        raise InputError(f"{source} cuts text into words as {kind!r} does, which is not implemented.")
    try:
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=kind.startswith("llama")))
    except Exception as error:  # it raises nothing narrower
        raise InputError(f"The vocabulary of {source} is damaged: {error}.") from None
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in _DIGITS)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, as_bytes]), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(source: str, entries: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    """Any two pieces may merge if they make a third, and the one with the best score does so first."""
    scores = dict(zip(entries["tokens"], entries.get("scores", ())))
    cuts = ((token[:n], token[n:]) for token in sorted(scores, key=scores.get, reverse=True) for n in range(len(token)))
    merges = [pair for pair in cuts if all(part and part in vocabulary for part in pair)]
    tokenizer, is_prefixed = (
        Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True)),
        entries.get("add_space_prefix", True),
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * is_prefixed + [normalizers.Replace(" ", _SPACE)]
    )
    steps = [
        decoders.Replace(_SPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", int(is_prefixed)),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
