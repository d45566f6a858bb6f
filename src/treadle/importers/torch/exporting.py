"""`from_torch`: from a PyTorch module, by way of `torch.export`, to a `TorchModule`."""

from __future__ import annotations

import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from types import CodeType
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree

import treadle as td
from treadle import nn
from treadle.core.warning import warn
from treadle.importers.common import Input, Unsupported, refuse_if_any
from treadle.importers.torch.gradients import own_backwards, with_explicit_gradients
from treadle.importers.torch.module import Constant, Forward, TorchModule
from treadle.importers.torch.steps import Use
from treadle.importers.torch.translation import DTYPES, further_decompositions, lacks, rule_key, whole
from treadle.ir.scope import here

#: The layers that hold a weight which is used in just this way: as that operand of that op.
_LAYERS = {("linear", 1): nn.Linear, ("embedding", 0): nn.Embedding}


def imported(source: Any, args: Any, kwargs: dict[str, Any] | None, dynamic_shapes: Any) -> TorchModule:
    forwards: dict[bool | None, Forward]
    if isinstance(source, ExportedProgram):
        program, forwards = source, {None: _forward(source)}
    elif isinstance(source, torch.nn.Module):
        args, kwargs = _pytree.tree_map(
            _as_tensor, (tuple(args) if isinstance(args, list | tuple) else (args,), kwargs)
        )
        program = _exported(source, args, kwargs, dynamic_shapes)
        forwards = {source.training: _forward(program)}
        if not _depends_on_mode(source):
            forwards = {None: forwards[source.training]}
        elif other := _in_other_mode(source, args, kwargs, dynamic_shapes):
            forwards[not source.training] = other
    else:
        raise TypeError(
            f"from_torch needs a torch.nn.Module or an ExportedProgram, but got {type(source).__name__}.{here()}"
        )
    if names := own_backwards(program.graph_module):
        warn(f"torch.export drops the `backward` of {', '.join(names)}, so gradients are those of the `forward`.")
    module = TorchModule(forwards)
    _add_state(module, program, list(forwards.values()))
    return module.train(source.training if source is not program else False)


def _exported(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    with torch.inference_mode(False), torch.enable_grad():  # or else the module's own modes leave no mark
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)


def _as_tensor(value: Any) -> Any:
    return (
        torch.from_dlpack(td.asarray(value), copy=True)
        if hasattr(value, "__dlpack__") and not torch.is_tensor(value)
        else value
    )


def _depends_on_mode(module: torch.nn.Module) -> bool:
    """Whether any of its own code looks at `training`, other than to drop nothing."""
    seen = set[Any]()

    def reads(function: Any) -> bool:
        """It may do so under a decorator, in an inner function, or in a global one that it calls."""
        if not inspect.isfunction(function) or function in seen:
            return False
        seen.add(function)
        names = _names(function.__code__)
        called = (getattr(function, "__wrapped__", None), *map(function.__globals__.get, names))
        return "training" in names or any(map(reads, called))

    def looks(layer: torch.nn.Module) -> bool:
        members = (member for kind in type(layer).__mro__[:-2] for member in vars(kind).values())
        is_idle = getattr(layer, "p", None) == 0 and "Dropout" in type(layer).__name__
        return not is_idle and any(map(reads, members))

    return any(map(looks, module.modules()))


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _in_other_mode(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Forward | None:
    modes = {layer: layer.training for layer in module.modules()}
    try:
        with warnings.catch_warnings(action="ignore"):
            module.train(not module.training)
            return _forward(_exported(module, args, kwargs, dynamic_shapes))
    except Exception:  # which is reported only if that mode is ever used
        return None
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def _forward(program: ExportedProgram) -> Forward:
    table = torch.export.default_decompositions()
    for op in [op for op in table.keys() if rule_key(op)]:  # noqa: SIM118
        del table[op]
    table.update({op: function for op, function in further_decompositions().items() if not rule_key(op)})
    # The warnings are PyTorch's about itself.
    with (
        warnings.catch_warnings(action="ignore", category=FutureWarning),
        with_explicit_gradients(program.graph_module),
    ):
        program = program.run_decompositions(table)
    graph, signature = program.graph_module, program.graph_signature
    calls = (node for part in graph.modules() for node in part.graph.nodes if node.op == "call_function")
    missing = {reason: node.name for node in reversed(list(calls)) if (reason := lacks(node))}
    refuse_if_any("from_torch", missing)

    sources: list[Any] = []
    for spec, node in zip(signature.input_specs, graph.graph.find_nodes(op="placeholder")):
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            sources.append(spec.target)
        elif spec.kind is InputKind.CONSTANT_TENSOR:
            sources.append(_copied(program.constants[spec.target]))
        elif spec.kind is InputKind.USER_INPUT:
            sources.append(_input(node))
        else:
            raise Unsupported(f"from_torch cannot take {node.name!r}, which is a {spec.kind.name.lower()}.{here()}")
    targets = [None if spec.kind is OutputKind.USER_OUTPUT else spec.target for spec in signature.output_specs]
    if mutated := [spec.target for spec in signature.output_specs if spec.kind is OutputKind.USER_INPUT_MUTATION]:
        raise Unsupported(f"from_torch cannot write to the input {mutated[0]!r}, since arrays are values.{here()}")
    names, keywords = (
        program.module_call_graph[0].signature.forward_arg_names,
        program.call_spec.in_spec.child(1).context,
    )
    arguments = [*program.call_spec.in_spec.child(0).children(), *program.call_spec.in_spec.child(1).children()]
    numbers = count()
    return Forward(
        whole(graph),
        sources,
        targets,
        {
            name: _described(spec, numbers)
            for name, spec in zip(names or [*map(str, range(len(arguments) - len(keywords))), *keywords], arguments)
        },
        _described(program.call_spec.out_spec, count()),
        {
            str(size): (int(bounds.lower), float(bounds.upper))
            for size, bounds in program.range_constraints.items()
            if str(size).startswith("s") and size.is_symbol
        },
    )


def _input(node: torch.fx.Node) -> Input | Constant:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return Constant(node.name, None if isinstance(value, torch.SymInt) else (value,))
    return Input(node.name, DTYPES[value.dtype], tuple(x if isinstance(x, int) else str(x) for x in value.shape))


def _described(spec: Any, numbers: Iterator[int]) -> Any:
    """A tree, as a dump describes one. A record, such as the output of a Hugging Face model, keeps its fields."""
    if spec.is_leaf():
        return next(numbers)
    children = [_described(child, numbers) for child in spec.children()]
    keys = getattr(spec.context, "_fields", spec.context)
    if not (
        isinstance(keys, list | tuple) and len(keys) == len(children) and all(type(key) in (str, int) for key in keys)
    ):
        return {"list" if spec.type is list else "tuple": children}
    items = [list(pair) for pair in zip(keys, children)]
    is_plain = spec.type.__module__ in ("builtins", "collections") and not hasattr(spec.context, "_fields")
    return {"dict": items} if is_plain else {"record": [spec.type.__name__, items]}


def _copied(tensor: torch.Tensor) -> td.Array:
    return td.from_dlpack(tensor.detach(), copy=True)


def _uses(forwards: list[Forward]) -> dict[str, set[tuple[str, int]]]:
    """For each parameter and buffer, the ops that take it, and as which operand."""
    uses = defaultdict[str, set[tuple[str, int]]](set)
    for forward in forwards:
        names = {own: source for own, source in zip(forward.steps.inputs, forward.sources) if isinstance(source, str)}
        calls = [(step.op, (*step.args, *step.kwargs.values())) for step in forward.steps.steps]
        for op, arguments in (*calls, ("output", forward.steps.outputs)):
            for position, argument in enumerate(arguments):
                for use in argument if isinstance(argument, tuple) else [argument]:
                    if isinstance(use, Use) and use.name in names:
                        uses[names[use.name]].add((op, position))
    return uses


def _add_state(module: TorchModule, program: ExportedProgram, forwards: list[Forward]) -> None:
    """Give the module the parameters and buffers, in a tree of their names. Ties are kept."""
    parameters, unsaved = set(program.graph_signature.parameters), set(program.graph_signature.non_persistent_buffers)
    tensors, uses = program.state_dict | {name: program.constants[name] for name in unsaved}, _uses(forwards)
    ties = defaultdict[Any, list[str]](list)
    for name, tensor in tensors.items():
        ties[tensor.data_ptr() or name, tensor.shape, tensor.stride(), tensor.dtype].append(name)
    states = {}
    for names in ties.values():
        tensor, is_parameter = tensors[names[0]], not parameters.isdisjoint(names)
        ref = nn.Parameter(_copied(tensor), tensor.requires_grad) if is_parameter else td.Ref(_copied(tensor))
        kinds = {_LAYERS.get(use) for name in names for use in uses[name]}
        is_layer = is_parameter and tensor.ndim == 2 and kinds and None not in kinds
        kind = (nn.Linear if nn.Linear in kinds else nn.Embedding) if is_layer else None
        states.update({name: (ref, kind if name.endswith(".weight") else None) for name in names})
    for name in tensors:
        module.place(name, *states[name], is_saved=name not in unsaved)
