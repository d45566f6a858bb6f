"""The text to train on."""

import re
import unicodedata
from pathlib import Path

import chardet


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
    encoding = encoding or chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True)["encoding"]
    if encoding is None:
        raise TextError(f"{path} does not look like text. If it is, name its encoding with --encoding.")
    try:
        text = data.decode(encoding)
    except LookupError:
        raise TextError(f"--encoding needs the name of a text encoding, such as utf-8, but got {encoding}.") from None
    except UnicodeError as error:
        raise TextError(f"{path} is not valid {encoding} ({error}). Name its encoding with --encoding.") from None
    text = re.sub("\r+\n|[\r\x85\u2028]", "\n", text.replace("\ufeff", "").rstrip("\x1a\x00"))
    if not text.strip():
        raise TextError(f"{path} is empty.")
    return unicodedata.normalize("NFC", text), encoding
