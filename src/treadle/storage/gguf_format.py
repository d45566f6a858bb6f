"""llama.cpp's GGUF format. The `gguf` package parses the header, and decodes the types that Treadle lacks.

Tensors are streamed into their own memory a few rows at a time, so that the file is never resident beside them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType

from treadle.ir import dtypes
from treadle.ir.dtypes import DType, little_endian
from treadle.ir.graph.node import NDArray
from treadle.primitives.quantized import Layout
from treadle.storage.array_bytes import Allocate, FormatError, read_elements

_PLAIN = {
    TensorType.F64: dtypes.float64,
    TensorType.F32: dtypes.float32,
    TensorType.F16: dtypes.float16,
    TensorType.BF16: dtypes.bfloat16,
    **{TensorType[f"I{8 * size}"]: dtype for size, dtype in dtypes.SIGNED.items()},
}
#: The types whose block is a float16 scale and the codes of 32 weights, by their bits.
_QUANTIZED = {TensorType.Q8_0: 8, TensorType.Q4_0: 4}
#: How much is rearranged at a time, which stays in the cache meanwhile.
_CHUNK_BYTES = 1 << 18


class Quantized(NamedTuple):
    layout: Layout
    codes: NDArray
    scales: NDArray


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: TensorType
    start: int
    row_bytes: int


class _Header(gguf.GGUFReader):
    """A reader that stops at the end of the file, and leaves the tensors alone, so that errors can name them.

    It also takes a list in one go, where the package would make several arrays of each word of a vocabulary.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray:
        if self.byte_order == "S":
            raise FormatError("It is big-endian. Convert it with gguf-convert-endian.")
        dtype = np.dtype(dtype)
        if int(offset) + int(count) * dtype.itemsize > len(self.data):
            raise FormatError(f"It is truncated or damaged: its header goes past its {len(self.data):,} bytes.")
        return np.ndarray(int(count), dtype, self.data, int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[ValueType]]:
        if raw_type != ValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = ValueType(self._get(orig_offs, "u4")[0]), int(self._get(orig_offs + 4, "u8")[0])
        end, types = orig_offs + 12, [ValueType.ARRAY, kind]
        if kind == ValueType.ARRAY:  # which the package would flatten
            lists = []
            for _ in range(count):
                size, *field = self._get_field_parts(end, kind)
                end += size
                lists.append(gguf.ReaderField(end, "", *field).contents())
            return end - orig_offs, [np.fromiter(lists, object)], [0], types
        if kind != ValueType.STRING:
            numbers = self._get(end, self.gguf_scalar_to_np[kind], count)
            return 12 + numbers.nbytes, [numbers], [0], types
        content, words = self.data.data, list[memoryview]()
        while len(words) < count and end <= len(content):
            start, end = end + 8, end + 8 + int.from_bytes(content[end : end + 8], "little")
            words.append(content[start:end])
        self._get(end, "u1", 0)
        return end - orig_offs, words, list(range(count)), types

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.entries = fields


def _header(file: IO[bytes]) -> _Header:
    try:
        return _Header(file)  # type: ignore[arg-type]
    except FormatError:
        raise
    except (ValueError, KeyError, RecursionError) as error:
        raise FormatError(f"It is damaged, or of an unknown version of GGUF ({error}).") from None


def read_gguf_metadata(file: IO[bytes]) -> dict[str, Any]:
    metadata = {}
    for name, field in _header(file).fields.items():
        try:
            metadata[name] = field.contents()
        except UnicodeDecodeError as error:
            raise FormatError(f"It is damaged: {name!r} is not UTF-8 ({error.reason}).") from None
    return {name: value for name, value in metadata.items() if not name.startswith("GGUF.")}


def read_gguf(file: IO[bytes], allocate: Allocate) -> dict[str, NDArray | Quantized]:
    tensors, arrays = _tensors(_header(file)), dict[str, NDArray | Quantized]()
    for tensor in tensors:
        file.seek(tensor.start)
        if dtype := _PLAIN.get(tensor.type):
            arrays[tensor.name] = array = allocate(tensor.shape, dtype)
            read_elements(file, array, little_endian(dtype))
        else:
            arrays[tensor.name] = (_quantized if tensor.type in _QUANTIZED else _decoded)(file, tensor, allocate)
    return arrays


def _tensors(header: _Header) -> list[_Tensor]:
    """Every tensor's place, checked before any is read."""
    tensors: dict[str, _Tensor] = {}
    for name, (*_, sizes, code, offset) in ((entry.name, entry.parts) for entry in header.entries):
        if name in tensors:
            raise FormatError(f"It is damaged: it has two tensors named {name!r}.")
        if int(code[0]) not in gguf.GGML_QUANT_SIZES:
            raise FormatError(f"It holds {name!r} as the unknown type {code[0]}. A newer gguf package may know it.")
        kind, shape, start = TensorType(code[0]), tuple(sizes.tolist()[::-1]), int(header.data_offset) + int(offset[0])
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        blocks, rest = divmod(math.prod(shape[-1:]), block)
        if rest:
            raise FormatError(f"It is damaged: {name!r} has the shape {shape}, but {kind.name} has blocks of {block}.")
        if (end := start + math.prod(shape[:-1]) * blocks * block_bytes) > len(header.data):
            raise FormatError(f"It is truncated: {name!r} ends at byte {end:,}, but it has {len(header.data):,}.")
        if math.prod(filter(None, shape)) >> 56:
            raise FormatError(f"It is damaged: {name!r} has the shape {shape}.")
        tensors[name] = _Tensor(name, shape, kind, start, blocks * block_bytes)
    return list(tensors.values())


def _rows(file: IO[bytes], tensor: _Tensor, count: int, multiple: int) -> Iterator[tuple[int, NDArray]]:
    """The next `count` rows as bytes, a chunk at a time, each with the number of its first row."""
    step = multiple * (_CHUNK_BYTES // (multiple * tensor.row_bytes + 1) + 1)
    for first in range(0, count if tensor.row_bytes else 0, step):
        chunk = np.empty((min(step, count - first), tensor.row_bytes), np.uint8)
        read_elements(file, chunk, dtypes.uint8)
        yield first, chunk


def _decoded(file: IO[bytes], tensor: _Tensor, allocate: Allocate) -> NDArray:
    array, count = allocate(tensor.shape, dtypes.float32), math.prod(tensor.shape[:-1])
    try:
        for first, chunk in _rows(file, tensor, count, 1):
            array.reshape(count, -1)[first : first + len(chunk)] = gguf.dequantize(chunk, tensor.type)
    except NotImplementedError:
        raise FormatError(f"It holds {tensor.name!r} as {tensor.type.name}, which gguf cannot decode.") from None
    return array


def _quantized(file: IO[bytes], tensor: _Tensor, allocate: Allocate) -> Quantized:
    layout, stack = Layout(_QUANTIZED[tensor.type], 32, tensor.shape[-2:], dtypes.float32), tensor.shape[:-2]
    codes = allocate((*stack, *layout.codes_shape), dtypes.uint32)
    scales = allocate((*stack, *layout.scales_shape), dtypes.float16)
    for matrix in np.ndindex(stack if codes.size else 0):
        for first, chunk in _rows(file, tensor, layout.rows, layout.panel_rows):
            rows = np.pad(chunk, ((0, -len(chunk) % layout.panel_rows), (0, 0)))
            blocks = rows.reshape(-1, layout.panel_rows, layout.scales_shape[1], 2 + 4 * layout.bits)
            panels = (*matrix, slice(first // layout.panel_rows, first // layout.panel_rows + len(blocks)))
            scales[panels] = _joined(blocks[..., :2], dtypes.float16).mT
            codes[panels] = _joined(_in_word_order(blocks[..., 2:], layout.bits), dtypes.uint32).mT
    if not np.isfinite(scales).all():
        raise FormatError(f"It is damaged: {tensor.name!r} holds NaN or infinity.")
    return Quantized(layout, codes, scales)


def _in_word_order(codes: NDArray, bits: int) -> NDArray:
    """A block's bytes as Treadle's. Q8_0's are signed. Q4_0's hold the first 16 codes below, and the others above."""
    if bits == 8:
        return codes ^ 128
    halves = np.concatenate([codes & 15, codes >> 4], -1).view("<u4")
    return (halves[..., ::2] | halves[..., 1::2] << 4).astype("<u4").view(np.uint8)


def _joined(blocks: NDArray, dtype: DType) -> NDArray:
    """The bytes of each row's blocks as one row of `dtype`."""
    return np.ascontiguousarray(blocks).reshape(*blocks.shape[:2], -1).view(little_endian(dtype))
