"""Checkpoints that are split among several .safetensors files, with a JSON index of which holds each tensor."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from treadle.storage.array_bytes import FormatError

_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")
_INDEX_START = re.compile(rb'\s*\{.*"(weight_map|total_size)"', re.DOTALL)


class Shards(NamedTuple):
    #: Each file, and the tensors that it is said to hold.
    files: dict[Path, list[str]]
    metadata: dict[str, Any]


def is_index(path: str, start: bytes) -> bool:
    return path.endswith(".index.json") or bool(_INDEX_START.match(start))


def read_index(path: Path) -> Shards:
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"It is truncated or damaged: its index is not valid JSON ({error}).") from None
    if not (isinstance(index, dict) and isinstance(places := index.get("weight_map"), dict) and places):
        raise FormatError("It is meant as the index of a sharded checkpoint, but has no weight_map of tensors.")
    files: dict[Path, list[str]] = {}
    for name, file in places.items():
        if not isinstance(file, str) or Path(file).name != file or not (path.parent / file).is_file():
            raise FormatError(f"Its index puts {name!r} in {file!r}, which is not a file in the same folder.")
        files.setdefault(path.parent / file, []).append(name)
    return Shards(files, index["metadata"] if isinstance(index.get("metadata"), dict) else {})


def checkpoint_in(folder: Path) -> Path | Shards:
    """The one checkpoint in a folder: its index, or its only .safetensors file, or a whole series of shards."""
    indexes, files = (sorted(folder.glob(f"[!.]*.safetensors{ending}")) for ending in (".index.json", ""))
    if len(found := indexes or files) == 1 and not _SHARD.fullmatch(found[0].name):
        return found[0]
    if not found:
        raise IsADirectoryError(f"Cannot load {str(folder)!r}. It is a folder with no .safetensors file.")
    parts = [_SHARD.fullmatch(file.name) for file in found]
    if len(series := {part and (part[1], int(part[3])) for part in parts}) > 1 or not (only := series.pop()):
        raise FormatError(f"It holds several checkpoints. Name one of {', '.join(file.name for file in found)}.")
    if len(files) != only[1]:
        raise FormatError(f"It has {len(files)} of the {only[1]} shards of {only[0]!r}.")
    return Shards({file: [] for file in files}, {})
