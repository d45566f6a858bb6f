"""`jit`: tracing a function once for each signature."""

from __future__ import annotations

import copy
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, NamedTuple, overload

from treadle.core.array import Array
from treadle.core.submission import compile_counters
from treadle.ir.errors import TraceError
from treadle.ir.memo import Memo
from treadle.ir.node import Node
from treadle.ir.scope import current, user_source
from treadle.ir.trace import Cell, usable
from treadle.ops.arguments import as_ints
from treadle.program.program import Program
from treadle.program.signature import Arguments, Static
from treadle.transforms.leaves import name_of, require_callable

_MOST_SIGNATURES = 256
_MOST_VARIANTS = 8


class CacheInfo(NamedTuple):
    hits: int
    traces: int
    compiles: int


class Jitted:
    """A function that is traced on its first call with each signature, and compiled when it first runs."""

    def __init__(self, function: Callable[..., Any], numbers: Sequence[int], names: Sequence[str]) -> None:
        require_callable("jit", function)
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._static_numbers, self._static_names = _static_parameters(function, numbers, names)
        #: For each signature, a trace for each state of the settings that it read.
        self._programs: Memo[Hashable, list[Program]] = Memo(_MOST_SIGNATURES)
        self._hits = 0
        self._counts: Counter[str] = Counter()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Plain arrays whose signature has been seen need none of the general work.
        nodes, key = [], []
        for x in args:
            if type(x) is not Array or (node := x._node).scope.trace is not None:
                break
            nodes.append(node)
            key.append((node.shape, node.dtype, x._weak))
        else:
            for program in () if kwargs else self._programs.get(tuple(key), ()):
                if not program._closure.guards or program._holds():
                    self._hits += 1
                    return program._record(nodes, (), user_source())
        arguments = Arguments(*self._marked(args, kwargs))
        return self._program(arguments)._record(arguments.nodes, arguments.cells, user_source())

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Jitted:
        """With no traces, since a copied method has other refs to capture."""
        return Jitted(copy.deepcopy(self._function, memo), list(self._static_numbers), list(self._static_names))

    def trace(self, *args: Any, **kwargs: Any) -> Program:
        """The program for these arguments, which may be `ShapeDtype`s. Nothing is computed."""
        return self._program(Arguments(*self._marked(args, kwargs), describes=True))

    def cache_info(self) -> CacheInfo:
        """How many calls found a trace, how many traces were made, and how many were compiled."""
        return CacheInfo(self._hits, self._counts["traces"], self._counts["compiles"])

    def _marked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not (self._static_numbers or self._static_names):
            return args, kwargs
        numbers = {number + len(args) if number < 0 else number for number in self._static_numbers}
        return (
            tuple([Static(value) if number in numbers else value for number, value in enumerate(args)]),
            {name: Static(value) if name in self._static_names else value for name, value in kwargs.items()},
        )

    def _program(self, arguments: Arguments, pinned: bool = False) -> Program:
        key = (arguments.key, *arguments.cells) if pinned else arguments.key
        for program in self._programs.get(key, ()):
            if program._holds():
                self._hits += 1
                break
        else:
            program = Program(self._function, arguments, pinned)
            self._counts["traces"] += 1
            if _adopt(program._closure.escaped):  # state that is made on first use is outside state now
                program = Program(self._function, arguments, pinned)
                self._counts["traces"] += 1
            program._closure.escaped.clear()
            compile_counters[program._closure.graph] = self._counts
            if not _is_ephemeral(program):
                self._programs.store(key, [program, *self._programs.get(key, ())][:_MOST_VARIANTS])
        if arguments.cells and program._aliases(arguments):
            return self._program(arguments, pinned=True)
        return program

    def __repr__(self) -> str:
        return f"<jit({name_of(self._function)})>"


def _adopt(escaped: dict[Cell, Node]) -> bool:
    """Give escaped refs their first values again, if there are any and none of those was traced."""
    try:
        values = list(map(usable, escaped.values()))
    except TraceError:
        return False
    for cell, value in zip(escaped, values):
        cell.value = value
    return bool(values)


def _is_ephemeral(program: Program) -> bool:
    """Whether it captured something of a transform around it, which the next call will not share."""
    trace = current.get().trace
    if trace is None:
        return False
    *_, outermost = trace.ancestry()
    closure = program._closure
    return any(map(outermost.owns, closure.captures)) or any(c.serial > outermost.start for c in program._captured)


def _static_parameters(
    function: Callable[..., Any], numbers: Sequence[int], names: Sequence[str]
) -> tuple[set[int], set[str]]:
    """A static parameter is static whether it is passed by position or by name."""
    try:
        parameters = list(inspect.signature(function).parameters.values()) if numbers or names else []
    except (TypeError, ValueError):
        return set(numbers), set(names)
    kinds = {parameter.kind for parameter in parameters}
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    unknown: list[object] = []
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        unknown += [number for number in numbers if not -len(positional) <= number < len(positional)]
        numbers = [number % max(len(positional), 1) for number in numbers]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        unknown += set(names) - {parameter.name for parameter in parameters}
    if unknown:
        raise ValueError(f"jit was told that {unknown[0]!r} is static, but {name_of(function)} has no such parameter.")
    pairs = [(number, name) for number, name in enumerate(positional) if number in numbers or name in names]
    return {*numbers, *(number for number, _ in pairs)}, {*names, *(name for _, name in pairs)}


@overload
def jit(
    function: Callable[..., Any],
    /,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Jitted: ...
@overload
def jit(
    *, static_argnums: int | Sequence[int] = (), static_argnames: str | Sequence[str] = ()
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    function: Callable[..., Any] | None = None,
    /,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Any:
    """Compile a function into one native call. Use it as `jit(f)`, `@jit` or `@jit(...)`.

    The function is traced once for each combination of shapes, dtypes and static arguments. Python
    numbers are traced like arrays. A captured `Ref` is read on each call, and anything else that is
    captured is fixed when the function is traced.
    """
    numbers = as_ints("static_argnums", static_argnums)
    names = (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames)
    if function is None:
        return lambda decorated: Jitted(decorated, numbers, names)
    return Jitted(function, numbers, names)
