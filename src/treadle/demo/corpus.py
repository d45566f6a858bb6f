"""The text to train on."""

import codecs
import re
import unicodedata
from pathlib import Path

import charset_normalizer

# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]
_CONTROLS = re.compile("[\x00-\x08\x0e-\x1f]")


class TextError(Exception):
    """The text cannot be used. The message says why."""


def python_manual() -> str:
    """Python's own help topics. They repeat paragraphs, which would leak into the held-out text."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph.strip("\n") for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(filter(None, dict.fromkeys(paragraphs)))


def read_text(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """A file's text, with plain line ends and composed accents, and the encoding that it was read in."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TextError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = encoding or _detect_encoding(data)
    if encoding is None:
        raise TextError(f"{path} does not look like text. If it is, name its encoding with --encoding.")
    try:
        text = data.decode(encoding)
    except LookupError:
        raise TextError(f"{encoding} is not the name of a text encoding.") from None
    except UnicodeError as error:
        raise TextError(f"{path} is not valid {encoding} ({error}). Name its encoding with --encoding.") from None
    text = re.sub("\r+\n|[\r\x85\u2028]", "\n", text.replace("\ufeff", "").rstrip("\x1a\x00"))
    if not text.strip():
        raise TextError(f"{path} is empty.")
    if len(_CONTROLS.findall(text)) > len(text) // 50:
        raise TextError(f"{path} does not look like text. If it is, name its encoding with --encoding.")
    return unicodedata.normalize("NFC", text), encoding


def _detect_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if data.count(0) <= len(data) // 100 and _decodes(data, "utf-8"):
        return "utf-8"
    if _is_western(data):
        return "cp1252"
    guess = charset_normalizer.from_bytes(data).best()
    return None if guess is None else guess.encoding


def _decodes(data: bytes, encoding: str) -> bool:
    try:
        data.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True


def _is_western(data: bytes) -> bool:
    """Whether accents stand singly among ASCII letters, where a detector can only toss a coin."""
    runs = re.findall(rb"[\x80-\xff]+", data)
    return 0 not in data and _decodes(data, "cp1252") and sum(map(len, runs)) < min(1.5 * len(runs), len(data) / 8)
