"""The module that `from_onnx` gives."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import onnx

import treadle as td
from treadle import nn
from treadle.importers.common import Input, Rounding, Unsupported, refuse_if_any
from treadle.importers.onnx.graphs import Graph, free_names
from treadle.importers.onnx.parsing import Parser, needed_names
from treadle.importers.onnx.reading import opsets_of, read_model
from treadle.importers.onnx.stages import Stage
from treadle.importers.onnx.values import as_array, dtype_for, is_known
from treadle.ir.dtypes import is_float
from treadle.ir.scope import current, here
from treadle.nn.quantization import Matrix
from treadle.storage.array_bytes import FormatError

#: The float operands that no gradient should move.
_FROZEN = {"BatchNormalization": (3, 4), "QuantizeLinear": (1,), "DequantizeLinear": (1,)}
#: A float initializer that a rule needs as numbers, such as the scales of Resize, is no parameter if it is this small.
_FEW = 8


def imported(source: Any) -> OnnxModule:
    try:
        model, folder = read_model(source)
        parser = Parser(model.functions, folder)
        graph = parser.graph(model.graph, opsets_of(model), {})
        inputs = [_input(x, parser.missing) for x in model.graph.input if x.name in graph.inputs]
        _require_defined(graph)
    except FormatError as error:
        name = "this model" if isinstance(source, onnx.ModelProto) else repr(str(source))
        raise ValueError(f"Cannot load {name}. {error}{here()}") from None
    refuse_if_any("from_onnx", parser.missing)
    return OnnxModule(graph, inputs)


def _input(proto: onnx.ValueInfoProto, missing: dict[str, str]) -> Input | str:
    """A sequence or an optional has only its name."""
    if not proto.type.HasField("tensor_type"):
        return proto.name
    tensor = proto.type.tensor_type
    sizes = (
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None for x in tensor.shape.dim
    )
    try:
        return Input(proto.name, dtype_for(tensor.elem_type), tuple(sizes) if tensor.HasField("shape") else None)
    except Unsupported as error:
        missing.setdefault(str(error), proto.name)
        return proto.name


def _require_defined(graph: Graph) -> None:
    defined = {"", *graph.inputs, *graph.constants, *(name for step in graph.steps for name in step.outputs)}
    uses = [(f"the node {step.name!r}", (*step.inputs, *free_names(step))) for step in graph.steps]
    for user, names in (*uses, ("an output", graph.outputs)):
        if undefined := [name for name in names if name not in defined]:
            raise FormatError(f"It is damaged: {user} needs {undefined[0]!r}, which nothing defines.")


class OnnxModule(nn.Module):
    """Its parameters and buffers have the names of the initializers, and its `inputs` say what it takes."""

    activation_bits: int | None = None  # which `nn.quantize` sets

    def __init__(self, graph: Graph, inputs: list[Input | str]) -> None:
        self._model = model = _Model(graph, inputs)
        uses, needed = model.uses(), needed_names(graph.steps, graph.inputs)
        for name, value in list(graph.constants.items()):
            is_weight = is_float(td.float32 if value.dtype == td.bfloat16 else value.dtype) and value.ndim > 0
            if is_known(value) and not (is_weight and (name not in needed or value.size > _FEW)):
                continue
            is_frozen = any(position in _FROZEN.get(op, ()) for op, position, _ in uses[name])
            # A name that a module has a use for gets a prefix.
            model.state[name] = own = f"onnx::{name}" if hasattr(self, name) or not name.strip() else name
            vars(self)[own] = (nn.Parameter if is_weight and not is_frozen else td.Ref)(graph.constants.pop(name))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model, names = self._model, self._model.graph.inputs
        given = dict(zip(names, args)) | kwargs
        if len(args) + len(kwargs) != len(names) or given.keys() != set(names):
            raise TypeError(f"The model takes {list(names)}, but got {len(args)} in order and {list(kwargs)}.{here()}")
        inputs = [
            x.checked(given[x.name]) if isinstance(x, Input) else td.tree.map(td.asarray, given[x])
            for x in model.inputs
        ]
        is_traced = current.get().trace is not None
        results = as_array(model.graph.run(self._weights(), *inputs)) if is_traced else _compiled(self)(*inputs)
        return results[0] if len(results) == 1 else tuple(results)

    def _weights(self) -> dict[str, Any]:
        return {name: self._read(own) for name, own in self._model.state.items()}

    def _read(self, name: str) -> Any:
        member = getattr(self, name)
        return Rounding(member, self.activation_bits) if isinstance(member, td.QuantizedArray) else member[...]

    def _matrices(self) -> Iterator[Matrix]:
        """For `nn.quantize`: the parameters that are only ever the weights of a product, or a table of embeddings."""
        uses = self._model.uses()
        for name, own in self._model.state.items():
            turns = {_is_transposed(*use) for use in uses[name]}
            weight = getattr(self, own)
            if (
                len(turns) == 1
                and None not in turns
                and isinstance(weight, nn.Parameter | td.QuantizedArray)
                and weight.ndim == 2
            ):
                yield Matrix(own, own, weight, "transposed" if True in turns else None)


#: Not among a module's attributes, so that a copy has programs of its own, which read its own refs.
_stages = weakref.WeakKeyDictionary[OnnxModule, Stage]()


def _compiled(module: OnnxModule) -> Stage:
    if module not in _stages:
        model, proxy = module._model, weakref.proxy(module)
        open_axes = {
            x.name: {axis: size for axis, size in enumerate(x.shape) if not isinstance(size, int)}
            for x in model.inputs
            if isinstance(x, Input) and x.shape is not None
        }
        _stages[module] = Stage(model.graph, open_axes, lambda: proxy._weights())
    return _stages[module]


def _is_transposed(op: str, position: int, attributes: dict[str, Any]) -> bool | None:
    """Whether a weight that is used in this way is `(in, out)`, or None if a quantised one would not do."""
    if position == 1 and op in ("MatMul", "Gemm"):
        return not attributes.get("transB", 0)
    return False if (op, position, attributes.get("axis", 0)) == ("Gather", 0, 0) else None


class _Model:
    """Kept apart from the module's own attributes, which every trace would look through."""

    def __init__(self, graph: Graph, inputs: list[Input | str]) -> None:
        self.graph, self.inputs = graph, inputs
        #: For each initializer that is a ref, the module's name for it.
        self.state: dict[str, str] = {}

    def uses(self) -> dict[str, list[tuple[str, int, dict[str, Any]]]]:
        found: dict[str, list[Any]] = defaultdict(list, {name: [("", 0, {})] for name in self.graph.outputs})
        for step in self.graph.steps:
            for position, name in enumerate((*step.inputs, *free_names(step))):
                found[name].append(("" if step.body else step.op, position, step.attributes))
        return found
