"""The module that `from_torch` gives. Nothing here needs PyTorch."""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple

import treadle as td
from treadle import nn
from treadle.core.warning import warn
from treadle.export import trees
from treadle.importers.common import Input, Rounding
from treadle.importers.torch.steps import Steps
from treadle.ir.scope import here


class Constant(NamedTuple):
    """An argument that is no tensor. Unless it may be any size, the graph was made for the one `value`."""

    name: str
    value: tuple[Any] | None

    def checked(self, value: Any) -> Any:
        if self.value and (hasattr(value, "shape") or value != self.value[0]):
            raise ValueError(
                f"The model was imported with {self.name}={self.value[0]!r}, but got {value!r}. "
                f"Leave it out, or import the model again.{here()}"
            )
        return value


class Forward(NamedTuple):
    """A graph, and how it meets a call."""

    steps: Steps
    #: For each input: the name of a parameter or a buffer, a constant array, or a leaf of the arguments.
    sources: list[Any]
    #: For each output: the name of the state that it replaces, or None for a leaf of the result.
    targets: list[str | None]
    #: The trees of the arguments and of the result, as `export/trees.py` describes them.
    arguments: dict[str, Any]
    result: Any
    #: The least and the most of each named size.
    ranges: dict[str, tuple[int, float]]

    def leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The checked leaves of a call's arguments. One that is a constant of the graph may be left out."""
        wanted = [source for source in self.sources if isinstance(source, Input | Constant)]
        given, found = dict(zip(self.arguments, args)), dict[int, Any]()
        if len(args) > len(self.arguments) or kwargs.keys() - (self.arguments.keys() - given.keys()):
            raise TypeError(f"The model takes {list(self.arguments)}, but got {len(args)} and {list(kwargs)}.{here()}")
        for name, value in (given | kwargs).items():
            _match(name, self.arguments[name], value, found)
        for number, source in enumerate(wanted):
            if number not in found and not (isinstance(source, Constant) and source.value):
                raise TypeError(f"The model takes {list(self.arguments)}, but {source.name!r} is missing.{here()}")
        leaves = [x.checked(found[n]) if n in found else x.value[0] for n, x in enumerate(wanted)]  # type: ignore[index, union-attr]
        sizes: dict[str, int] = {}
        for source, leaf in zip(wanted, leaves):
            for own, size in zip(source.shape or (), leaf.shape) if isinstance(source, Input) else ():
                if isinstance(own, str):
                    self._check_size(source.name, size, sizes.setdefault(own, size), *self.ranges.get(own, (0, None)))
        return leaves

    @staticmethod
    def _check_size(name: str, size: int, shared: int, least: int, most: float | None) -> None:
        """PyTorch says that an open size is at least 2, and yet runs the graph on 1."""
        if size != shared:
            raise td.ShapeError(f"The input {name!r} has a size of {size} where another has {shared}.{here()}")
        if (least > 2 and size < least) or (most is not None and most < 2**62 and size > int(most)):
            raise td.ShapeError(f"The input {name!r} has a size of {size}, outside {least} to {most:.0f}.{here()}")


def _match(name: str, description: Any, value: Any, found: dict[int, Any]) -> None:
    """Note the value's leaves under the numbers that the description has for them."""
    match description:
        case int():
            found[description] = value
            return
        case {"list": children} | {"tuple": children} if isinstance(value, list | tuple) and len(value) == len(
            children
        ):
            pairs = list(zip(children, value))
        case {"dict": items} | {"record": [_, items]} if (fields := _fields(value)).keys() == dict(items).keys():
            pairs = [(child, fields[key]) for key, child in items]
        case _:
            raise TypeError(f"The argument {name!r} is not nested as it was when the model was imported.{here()}")
    for child, item in pairs:
        _match(name, child, item, found)


def _fields(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else trees.record_fields(value) or {}  # type: ignore[attr-defined]


class TorchModule(nn.Module):
    """Its submodules only hold the state. Those whose weight can be quantised are a `Linear` or an `Embedding`."""

    def __init__(self, forwards: dict[bool | None, Forward]) -> None:
        """There is a graph for training and one for evaluation, or under None one for both."""
        self._graphs = _Graphs(forwards)

    def place(self, name: str, ref: td.Ref, kind: type[nn.Module] | None, is_saved: bool) -> None:
        *path, last = name.split(".")
        holder: nn.Module = self
        for part in path:
            if part not in vars(holder):
                _adopt(holder, part, Holder())
            holder = vars(holder)[part]
        vars(holder)[last] = ref
        holder._unsaved |= set() if is_saved else {last}
        if kind:
            holder.__class__ = kind
            sizes = ("out_features", "in_features") if kind is nn.Linear else ("num_embeddings", "embedding_dim")
            vars(holder).update(zip(sizes, ref.shape))
            vars(holder).setdefault("bias" if kind is nn.Linear else "padding_idx", None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._graphs.for_mode(self)
        leaves = iter(forward.leaves(args, kwargs))
        inputs = [
            self._read(x) if isinstance(x, str) else x if isinstance(x, td.Array) else next(leaves)
            for x in forward.sources
        ]
        results = []
        for target, value in zip(forward.targets, forward.steps(*inputs)):
            if target is None:
                results.append(value)
            else:
                self._member(target)[...] = td.stop_gradient(value)
        return td.tree.map(results.__getitem__, trees.decode(forward.result, len(results)))

    def _member(self, name: str) -> Any:
        return reduce(getattr, name.split("."), self)

    def _read(self, name: str) -> Any:
        member = self._member(name)
        if not isinstance(member, td.QuantizedArray):
            return member[...]
        return Rounding(member, getattr(self._member(name.rpartition(".")[0]), "activation_bits", None))


class Holder(nn.Module):
    """A submodule's state. The items of a list or a dict can be indexed, as they could be in PyTorch."""

    def __getitem__(self, key: int | str) -> Any:
        return getattr(self, str(key % len(list(self.children())) if isinstance(key, int) and key < 0 else key))


def _adopt(parent: nn.Module, name: str, child: nn.Module) -> None:
    vars(parent)[name], child._label = child, name


class _Graphs:
    """Kept apart from the module's own attributes, which every trace would look through."""

    def __init__(self, forwards: dict[bool | None, Forward]) -> None:
        self.forwards = forwards

    def for_mode(self, module: nn.Module) -> Forward:
        if None in self.forwards:
            return self.forwards[None]
        if module.training not in self.forwards:
            modes = ("evaluation", "training")[:: 1 if module.training else -1]
            warn(f"PyTorch could export this model only for {modes[0]}, so it runs that way in {modes[1]} mode too.")
        return self.forwards.get(module.training) or self.forwards[not module.training]
