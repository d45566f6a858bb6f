"""Reading a model and its tensors, and refusing a damaged one."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper, version_converter

import treadle as td
from treadle.importers.common import refuse_if_any
from treadle.importers.onnx.values import MAX_KNOWN, dtype_for
from treadle.ir.dtypes import little_endian
from treadle.ir.graph import limits
from treadle.ir.scope import here
from treadle.storage.array_bytes import FormatError, read_elements
from treadle.storage.diagnosis import START_BYTES, diagnosis
from treadle.storage.files import Memory, as_path

#: The rules take ops as they are from this opset on. The `onnx` package converts older models to it.
MIN_OPSET = 13
#: The domain of the ops that keep their old meaning.
OWN_DOMAIN = "treadle"


def read_model(source: Any) -> tuple[onnx.ModelProto, Path | None]:
    """The model without its external data, and the folder that holds that."""
    if isinstance(source, onnx.ModelProto):
        return _converted(source), None
    if not isinstance(source, str | bytes | os.PathLike):
        raise TypeError(f"from_onnx needs a path or an onnx.ModelProto, but got {type(source).__name__}.{here()}")
    path = Path(as_path("from_onnx", source))
    content = path.read_bytes()
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.HasField("graph") and model.opset_import):
        cause = diagnosis(content[:START_BYTES])
        is_unknown = "ONNX model" in cause or ".safetensors, .npy" in cause
        raise FormatError("It is truncated or damaged, or is not an ONNX model." if is_unknown else cause)
    return _converted(model), path.parent


def domain_of(entry: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    """The default domain has two spellings, of which this gives the empty one."""
    return "" if entry.domain == "ai.onnx" else entry.domain


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def _converted(model: onnx.ModelProto) -> onnx.ModelProto:
    _require_finite(model)
    opset = opsets_of(model).get("", MIN_OPSET)
    if opset > onnx.defs.onnx_opset_version():
        raise FormatError(f"It has the opset {opset}, which is newer than the onnx package. Upgrade that.")
    if opset >= MIN_OPSET:
        return model
    if opset < 9 and (scan := next((node for node in model.graph.node if node.op_type == "Scan"), None)):
        refuse_if_any("from_onnx", {"Scan of opset 8, whose batch axis the converter drops": scan.name})
    model = copy.copy(model)
    model.opset_import.add(domain=OWN_DOMAIN, version=1)
    for node in model.graph.node:  # the converter would put reshapes around it, which hide attention from the compiler
        if (node.domain, node.op_type) == ("", "Softmax"):
            node.domain = OWN_DOMAIN
    try:
        converted = version_converter.convert_version(model, MIN_OPSET)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise FormatError(f"Its opset {opset} cannot be converted to {MIN_OPSET}: {error}") from None
    converted.functions.extend(model.functions if not converted.functions else ())
    return converted


def _require_finite(model: onnx.ModelProto) -> None:
    """Refuse functions that call themselves, or would expand to too many nodes, before any is expanded."""
    functions = {(x.domain, x.name, x.overload): x for x in model.functions}
    sizes: dict[tuple[str, str, str], float] = {}

    def size_of(nodes: Iterable[onnx.NodeProto], depth: int) -> float:
        total = 0.0
        for node in nodes:
            if (key := (node.domain, node.op_type, node.overload)) in functions and key not in sizes:
                sizes[key] = size_of(functions[key].node, depth + 1) if depth < limits.MAX_DEPTH else math.inf
            graphs = (x.g for x in node.attribute if x.type == x.GRAPH)
            total += sizes.get(key, 1) + sum(size_of(graph.node, depth + 1) for graph in graphs)
        return total

    if functions and size_of(model.graph.node, 0) > limits.MAX_NODES:
        raise FormatError("It is damaged: its functions are cyclic, or expand without end.")


def read_tensor(tensor: onnx.TensorProto, folder: Path | None) -> Any:
    """A small tensor is known, and any other is an array."""
    dtype, shape = dtype_for(tensor.data_type), tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise FormatError(f"It is damaged: {tensor.name!r} has the shape {shape}.")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        array = _external(tensor, folder)
        return np.array(array) if array.size <= MAX_KNOWN else array
    try:
        values = numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise FormatError(
            f"It is damaged: the data of {tensor.name!r} does not fit its shape {shape} ({error})."
        ) from None
    return values.astype(dtype) if values.size <= MAX_KNOWN else td.asarray(values, dtype)


def _external(tensor: onnx.TensorProto, folder: Path | None) -> td.Array:
    entries, name = {entry.key: entry.value for entry in tensor.external_data}, tensor.name
    location, offset = entries.get("location", ""), entries.get("offset", "0")
    if folder is None:
        raise FormatError(f"The data of {name!r} is in {location!r}. Pass the model's path, or load that data first.")
    path = Path(os.path.normpath(folder.absolute() / location))
    # A hub's cache links each file to a store of its own, so a link may lead to where the model's file leads too.
    if not path.is_relative_to(os.path.normpath(folder.absolute())) or not _stays_inside(path, folder):
        raise FormatError(f"The data of {name!r} is in {location!r}, which is outside the model's folder.")
    dtype, shape = dtype_for(tensor.data_type), tuple(tensor.dims)
    nbytes = math.prod(shape) * dtype.itemsize
    if not path.is_file():
        raise FormatError(f"The data of {name!r} is in {location!r}, which is missing.")
    if (
        not offset.isdecimal()
        or entries.get("length", str(nbytes)) != str(nbytes)
        or int(offset) + nbytes > path.stat().st_size
    ):
        raise FormatError(f"It is truncated or damaged: {location!r} does not hold the {nbytes:,} bytes of {name!r}.")
    memory = Memory()
    with path.open("rb") as file:
        file.seek(int(offset))
        read_elements(file, array := memory.allocate(shape, dtype), little_endian(dtype))
    return memory.adopt(array)


def _stays_inside(path: Path, folder: Path) -> bool:
    homes = {folder.resolve(), *(file.resolve().parent for file in folder.glob("*.onnx") if file.is_symlink())}
    return any(path.resolve().is_relative_to(home) for home in homes)
