"""From an FX graph of ATen ops to `Steps`, and the decompositions that lead to the ops that have rules."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

from treadle.importers.common import Unsupported
from treadle.importers.torch.layouts import hints, memory_order
from treadle.importers.torch.rules import RULES
from treadle.importers.torch.steps import Step, Steps, Use
from treadle.ir.dtypes import KIND, DType

DTYPES = {getattr(torch, dtype.name): dtype for dtype in KIND}
#: These options say nothing of a value.
_IGNORED = frozenset({"device", "layout", "memory_format", "non_blocking", "pin_memory"})

#: Ops that PyTorch can decompose into ops with rules, though its way to Core ATen leaves them alone.
_ALSO_DECOMPOSED = """_addmm_activation _batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward
native_batch_norm cauchy geometric log_normal dist ldexp narrow_copy unbind_copy rrelu_with_noise_backward"""


def name_of(target: Any) -> str:
    """Such as "aten.add.Tensor", "higher_order.cond" or "operator.mul"."""
    if isinstance(target, OpOverload):
        return str(target)
    if isinstance(target, HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return f"{(getattr(target, '__module__', None) or '').lstrip('_')}.{getattr(target, '__name__', target)}"


def rule_key(target: Any) -> str | None:
    """The key of the rule for this very overload, or else of that for all of an op's."""
    name = name_of(target).removeprefix("aten.")
    keys = (name, name.rpartition(".")[0]) if isinstance(target, OpOverload) else (name,)
    writes = isinstance(target, OpOverload) and target._schema.is_mutable
    return next((key for key in keys if key in RULES and not writes), None)


@cache
def decompositions() -> dict[Any, Any]:
    """PyTorch's own way to Core ATen, but for the ops that a rule keeps whole."""
    pairs = (*core_aten_decompositions().items(), *further_decompositions().items())
    return {op: function for op, function in pairs if rule_key(op) is None}


def further_decompositions() -> dict[Any, Any]:
    """What `decompositions` has beyond PyTorch's default table."""
    table = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED.split()])
    return {op: function for op, function in table.items() if not op._schema.is_mutable}


def translated(inputs: Sequence[fx.Node], nodes: Iterable[fx.Node], outputs: Sequence[Any]) -> Steps:
    steps = [step_for(node) for node in nodes if node.op == "call_function"]
    return Steps(tuple(node.name for node in inputs), tuple(steps), tuple(map(_plain, outputs)))


def whole(module: fx.GraphModule) -> Steps:
    graph = module.graph
    (outputs,) = graph.output_node().args
    listed = outputs if isinstance(outputs, list | tuple) else [outputs]
    return translated(graph.find_nodes(op="placeholder"), graph.nodes, listed)


def lacks(node: fx.Node) -> str | None:
    """What Treadle lacks to run a call, if anything."""
    try:
        step_for(node)
    except Unsupported as error:
        return str(error)
    return None


def step_for(node: fx.Node) -> Step:
    if (key := rule_key(node.target)) is None:
        raise Unsupported(name_of(node.target))
    rule, value = RULES[key], node.meta.get("val")
    try:
        for operand in node.all_input_nodes:
            _dtypes(operand.meta.get("val"))
        dtypes, args = _dtypes(value), tuple(map(_plain, node.args))
        kwargs = {name: _plain(x) for name, x in node.kwargs.items() if name not in _IGNORED}
        first = dtypes[0] if isinstance(dtypes, list) and dtypes else dtypes
        kwargs |= {name: _FILLED[name](node) for name in rule.keywords & _FILLED.keys()}
    except Unsupported as error:
        raise Unsupported(f"{name_of(node.target)} with {error}") from None
    if "dtype" in rule.keywords:
        kwargs["dtype"] = first
    if not _binds(rule.function, len(args), (*kwargs, *rule.keywords & {"key"})):
        raise Unsupported(f"{name_of(node.target)} with {len(args)} arguments and {sorted(kwargs)}")
    common = first if rule.promotes else None
    path = next(reversed(node.meta.get("nn_module_stack", {}).values()), [""])[0]
    return Step(node.name, key, args, kwargs, dtypes, common, path.removeprefix("L['self']").lstrip("."))


@cache
def _binds(function: Any, positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    except ValueError:  # a built-in function that has no signature
        return not keywords
    return True


def _common_dtype(node: fx.Node) -> DType:
    operands = (x.meta["val"] if isinstance(x, fx.Node) else x for x in node.args[:2])
    stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    return DTYPES[torch.result_type(*(stand_ins.get(type(x), x) for x in operands))]


def _order(node: fx.Node) -> tuple[int, ...]:
    """The order of the first operand's axes in memory, from the outermost."""
    x = node.args[0].meta["val"]
    for order in (range(x.ndim), memory_order(hints(x.stride()))):
        dense = accumulate((x.shape[axis] for axis in reversed(order)), operator.mul, initial=1)
        if all(is_known(x.shape[axis] == 1) or is_known(x.stride(axis) == n) for axis, n in zip(order[::-1], dense)):
            return tuple(order)
    raise Unsupported("an operand that has gaps or overlaps in memory")


def _offset(node: fx.Node) -> int:
    if not isinstance(offset := node.args[0].meta["val"].storage_offset(), int):
        raise Unsupported("an operand at a dynamic offset in memory")
    return offset


#: The keyword-only parameters of rules that are worked out from the node.
_FILLED = {"common": _common_dtype, "order": _order, "offset": _offset}


def _dtypes(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_dtypes, value))
    if not isinstance(value, torch.Tensor):
        return None
    if value.layout is not torch.strided or value.device.type != "cpu" or value.is_nested:
        raise Unsupported(f"a {value.layout} tensor on {value.device}")
    return _plain(value.dtype)


def _plain(argument: Any) -> Any:
    """An argument with nothing of PyTorch's in it."""
    if isinstance(argument, fx.Node):
        attribute = getattr(argument.graph.owning_module, argument.target, None) if argument.op == "get_attr" else None
        return whole(attribute) if isinstance(attribute, fx.GraphModule) else Use(argument.name)
    if isinstance(argument, list | tuple):
        return tuple(map(_plain, argument))
    if isinstance(argument, torch.dtype):
        if argument not in DTYPES:
            raise Unsupported(str(argument))
        return DTYPES[argument]
    if isinstance(argument, torch.device | torch.layout | torch.memory_format):
        return None
    if not isinstance(argument, int | float | complex | str | None):
        raise Unsupported(f"a {type(argument).__name__}")
    return argument
