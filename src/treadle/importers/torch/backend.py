"""The backend that `torch.compile(model, backend="treadle")` finds through an entry point.

AOTAutograd makes the graphs of both passes free of mutation, and writes mutated inputs and buffers back itself.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd

import treadle as td
from treadle.importers.common import Unsupported
from treadle.importers.torch.partition import partitioned
from treadle.importers.torch.saving import split_passes
from treadle.importers.torch.translation import decompositions, lacks, name_of

_OPTIONS = inspect.signature(td.jit).parameters.keys() - {"function", "static_argnums", "static_argnames"}
#: What has been warned of in this process.
_lacking: set[str] = set()


def backend(
    module: fx.GraphModule, inputs: list[Any], *, options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """The `options` go to `td.jit`. A `mode` is Inductor's concern."""
    if unknown := sorted((options or {}).keys() - _OPTIONS):
        raise TypeError(f"The treadle backend takes the options {sorted(_OPTIONS)}, but got {unknown}.")
    compiler = partial(_Compiled, options=options or {})
    return aot_autograd(
        fw_compiler=compiler, bw_compiler=compiler, partition_fn=split_passes, decompositions=decompositions()
    )(module, inputs)


class _Compiled:
    """One pass. Some operands are refused only when a rule sees them, and then the graph is divided again."""

    def __init__(self, module: fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> None:
        self._module, self._options, self._left = module, options, set[str]()
        self._boxed_call = True  # of the instance, for PyTorch's wrappers to copy
        for node in module.graph.nodes:
            if node.op == "call_function" and (reason := lacks(node) or _depends_on_values(node)):
                self._leave(node, reason)
        self._function = partitioned(module, self._left, options)

    def __call__(self, inputs: list[Any]) -> Any:
        while True:
            try:
                results = self._function(*inputs)
            except Unsupported as error:
                name = vars(error)["step"].name
                node = next((node for node in self._module.graph.nodes if node.name == name), None)
                if node is None or name in self._left:
                    raise
                self._leave(node, f"{name_of(node.target)} with {error}")
                self._function = partitioned(self._module, self._left, self._options)
            else:
                inputs.clear()
                return results

    def _leave(self, node: fx.Node, reason: str) -> None:
        self._left.add(node.name)
        op, is_size = (
            name_of(node.target),
            isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool),
        )
        if op not in _lacking and not (is_size or op == "operator.getitem"):
            _lacking.add(op)
            warnings.warn(f"Treadle lacks {reason}, so that op runs in PyTorch.", stacklevel=2)


def _depends_on_values(node: fx.Node) -> str | None:
    """A size or a number that depends on values must be known before the next program can run."""
    return f"{name_of(node.target)} in compiled code" if node.meta.get("unbacked_bindings") else None
