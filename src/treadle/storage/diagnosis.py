"""Saying what a file is, when it is not one that Treadle reads."""

from __future__ import annotations

import re
from collections.abc import Sequence

#: How much of a file `diagnosis` looks at.
START_BYTES = 512

_CONVERT = "Read it with its own library, and save the arrays as .safetensors or .npz."


def _unread(kind: str) -> str:
    return f"It is {kind}, which Treadle does not read. {_CONVERT}"


def _packed(kind: str) -> str:
    return f"It is {kind}. Unpack it first."


_TORCH = (
    "It is a PyTorch checkpoint, which is a pickle. Treadle never unpickles: "
    "convert it with safetensors.torch.save_file."
)

#: How the files that are most often mistaken for weights begin. The first pattern that matches counts.
_SIGNATURES = {
    rb"\s*version https://git-lfs": "It is a Git LFS pointer, not the data. Fetch that with `git lfs pull`.",
    rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": _TORCH,
    rb"\x80[\x02-\x05]": "It is a pickle. Treadle never unpickles.",
    # Protocol buffers have no magic number, but begin with their first field, which here is a version.
    rb"\x08\x01\x12": _unread("a TensorFlow SavedModel"),
    rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": "It is an ONNX model. Read it with td.from_onnx.",
    rb"....ORTM": _unread("an ONNX Runtime model"),
    rb"....TFL3": _unread("a TensorFlow Lite model"),
    rb"....ET\d\d": _unread("an ExecuTorch program"),
    rb"GGUF": "It is a GGUF file, which holds weights and no program. Read it with td.load.",
    rb"lmgg|fmgg|tjgg": _unread("a GGML file"),
    rb"MATLAB \d": _unread("a MATLAB file"),
    rb"\x89HDF": _unread("an HDF5 file"),
    rb"CDF[\x01\x02\x05]": _unread("a NetCDF file"),
    rb"PAR1": _unread("a Parquet file"),
    rb"ARROW1": _unread("an Arrow file"),
    rb"SQLite format 3": _unread("an SQLite database"),
    rb"\x89PNG": _unread("a PNG image"),
    rb"\xff\xd8\xff": _unread("a JPEG image"),
    rb"RIFF....WAVE": _unread("a WAV file"),
    rb"[\x81-\x8f][\xa1-\xbf][\w/.]": _unread("a MessagePack file, such as a Flax checkpoint"),
    rb"\x7fELF": "It is an ELF file of native code, which is for a linker to read.",
    rb"\x1f\x8b": _packed("compressed with gzip"),
    rb"BZh[1-9]": _packed("compressed with bzip2"),
    rb"\xfd7zXZ": _packed("compressed with xz"),
    rb"\x28\xb5\x2f\xfd": _packed("compressed with Zstandard"),
    rb"7z\xbc\xaf": _packed("a 7z archive"),
    rb".{257}ustar": _packed("a tar archive"),
    rb"(\xef\xbb\xbf)?\s*<": "It is HTML or XML, perhaps the error page of a failed download.",
    rb'\s*\{.*"(weight_map|total_size)"': "It is the JSON index of a sharded checkpoint. Read it with td.load.",
    rb'(\xef\xbb\xbf)?\s*(\{\s*"|\[\s*[-\d"\[{])': _unread("JSON text"),
}
_TEXT = re.compile(rb"(\xef\xbb\xbf)?[\t\n\r -~]+")

#: The members that tell what a zip archive is.
_MEMBERS = {
    r".*/constants\.pkl": f"It is a TorchScript model, which is a pickle. Treadle never unpickles. {_CONVERT}",
    r".*/archive_format|.*serialized_exported_program\.json": _unread("a program that PyTorch exported"),
    r".*/data\.pkl": _TORCH,
    r"model\.weights\.(h5|npz)": _unread("a Keras model"),
}


def diagnosis(start: bytes) -> str:
    """Why a file that begins with these bytes cannot be read."""
    if len(start) <= 8:
        return f"It is truncated: it has only {len(start)} bytes." if start else "It is empty."
    for signature, cause in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            return cause
    if _TEXT.fullmatch(start):
        return f"It is text, and not a .safetensors, .npy or .npz file: it begins with {start[:16]!r}."
    return f"It is not a .safetensors, .npy or .npz file, or is damaged: it begins with {start[:16]!r}."


def zip_diagnosis(names: Sequence[str]) -> str | None:
    """Why a zip archive with these members cannot be read, or None if it is an .npz."""
    others = [name for name in names if not name.endswith(".npy")]
    for member, cause in _MEMBERS.items():
        if any(re.fullmatch(member, name) for name in others):
            return cause
    return f"It is a zip archive, but not an .npz: its member {others[0]!r} is not an array." if others else None
