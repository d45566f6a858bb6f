"""A whole program as a model: its arguments, its state and its results."""

from __future__ import annotations

from functools import reduce
from operator import add

import numpy as np
import onnx
from onnx import helper

from treadle import random
from treadle.compiler.capabilities import Capabilities
from treadle.compiler.passes.algorithms import choose_algorithms
from treadle.core.array import wrap
from treadle.core.cells import effect_token
from treadle.export.onnx.builder import Builder, described
from treadle.export.onnx.complex_parts import with_complex_split
from treadle.export.onnx.fourier import with_plain_transforms
from treadle.export.onnx.interface import argument_names, read_sizes, result_names
from treadle.export.onnx.rules.checks import following
from treadle.export.onnx.tensors import Tensor
from treadle.export.onnx.translation import has_rule, require_exportable, translate
from treadle.ir.dtypes import accumulator, is_complex
from treadle.ir.graph.graph import Graph
from treadle.ir.graph.node import NDArray, Node
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import product
from treadle.ir.trace import Cell
from treadle.program.parameters import Held
from treadle.program.program import Program

#: The operator set, and the later one for a model that needs `BitCast`.
_OPSET, _OPSET_WITH_BITS = 18, 26
_MAX_BYTES = 2**31 - 1


def serialized(program: Program) -> bytes:
    name, builder = program._traced.name, Builder()
    chosen = choose_algorithms(program.optimized_graph, Capabilities(), keeps=has_rule)
    require_exportable(name, chosen)
    graph = _main_graph(builder, program, with_complex_split(with_plain_transforms(chosen)))
    opset = _OPSET_WITH_BITS if "BitCast" in builder.operators else _OPSET
    if opset > onnx.defs.onnx_opset_version():
        raise ImportError(
            f"{name} needs operator set {opset}, which onnx {onnx.__version__} lacks. Upgrade it.{here()}"
        )
    model = helper.make_model_gen_version(
        graph, opset_imports=[helper.make_opsetid("", opset)], producer_name="treadle"
    )
    content = model.SerializeToString()
    onnx.checker.check_model(content, full_check=True)
    return content


def _main_graph(builder: Builder, program: Program, graph: Graph) -> onnx.GraphProto:
    traced, closure = program._traced, program._closure
    held = program._held()
    passed = len(graph.inputs) - len(held)
    _require_small(traced.name, graph.inputs[passed:])

    # A pinned trace has no inputs for the refs that were passed. It has captured them.
    wanted = [*argument_names(traced.form)[:passed], *map(_name_of, held)]
    names = [builder.unique(name) for name in wanted]
    builder.initializers.update(zip(names[passed:], map(_value_of, held)))
    first_cell = len(graph.inputs) - len(closure.needs)
    written = dict(zip(closure.written, range(closure.result_count, len(graph.outputs))))
    tokens = [output for cell, output in written.items() if closure.cells[cell] is effect_token]
    state = {first_cell + cell: output for cell, output in written.items() if _is_state(closure.cells[cell])}
    results = dict(enumerate(result_names(traced.result_structure)))
    results |= {output: f"{names[position]}.new" for position, output in state.items()}
    results = {output: builder.unique(name) for output, name in results.items()}
    if not results:
        raise ValueError(f"export_onnx needs a result or a written ref, but {traced.name} has neither.{here()}")

    inputs = [Tensor(builder, name, x.dtype) for name, x in zip(names, graph.inputs)]
    conditions = traced.shape_env.conditions() if traced.shape_env else []
    alarms = read_sizes(builder, inputs, [x.shape for x in graph.inputs], conditions)
    builder.label = "inputs"
    values = translate(builder, graph, [x.converted(accumulator(x.dtype)) for x in inputs])
    builder.label = "outputs"
    alarms += [values[output] for output in tokens]
    token = reduce(add, alarms) if alarms else None
    for output, name in results.items():
        value = values[output] if token is None else following(values[output], token)
        builder.renamed(value.converted(graph.outputs[output].dtype), name)
    return builder.close(
        traced.name,
        [described(names[n], graph.inputs[n].type, names_sizes=True) for n in sorted({*range(passed), *state})],
        [described(name, graph.outputs[output].type, names_sizes=True) for output, name in results.items()],
    )


def _is_state(cell: Cell) -> bool:
    """Whether its value matters to the next call."""
    return cell is not effect_token and cell.original is None


def _name_of(held: Held) -> str:
    """A captured input's name. The random state is the only one of the library's cells that a caller must know."""
    return held.name or ("random_state" if held.cell is random._state._cell else "internal")


def _value_of(held: Held) -> NDArray:
    if held.cell is effect_token:
        return np.zeros((), effect_token.type.dtype)
    value = wrap(held.value).numpy()
    return np.stack([value.real, value.imag], -1) if is_complex(held.value.dtype) else value


def _require_small(name: str, parameters: tuple[Node, ...]) -> None:
    total = sum(product(x.shape) * x.dtype.itemsize for x in parameters)
    if total > _MAX_BYTES:
        raise ValueError(
            f"An ONNX file holds less than 2 GiB, but the parameters of {name} take {total} bytes. "
            f"Pass the largest as arguments.{here()}"
        )
