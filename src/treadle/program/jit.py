"""`jit`: tracing a function once for each signature."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from treadle import tree
from treadle.compiler.sublinear import SublinearMemoryConfig
from treadle.core.array import Array
from treadle.core.at_once import Shortcut
from treadle.core.executables import Owner
from treadle.core.requests import synchronize
from treadle.core.residence import stream_for
from treadle.core.warning import warn
from treadle.ir.dtypes import default_float
from treadle.ir.graph.node import Node
from treadle.ir.memo import Memo
from treadle.ir.scope import current, here, line_of, user_source
from treadle.ir.trace import Cell
from treadle.ops.arguments import as_ints, as_position
from treadle.program.dynamic_axes import as_dynamic, split_keys
from treadle.program.options import JitOptions
from treadle.program.profile import Profile
from treadle.program.program import CallSite, GuardError, Program, record_chosen
from treadle.program.signature import Arguments, ShapeDtype, Static, both_spellings
from treadle.program.tracing import adopt_escaped, trace
from treadle.runtime.profiler import Profiler
from treadle.storage.atomic import PathLike
from treadle.transforms import python_flow
from treadle.transforms.debugging import jit_is_off
from treadle.transforms.transformed import Transformed

_MAX_SIGNATURES = 256
_MAX_VARIANTS = 16
#: How many traces it takes to suspect that the user does not mean to have so many.
_SUSPICIOUS_TRACES = 8
#: A call that keeps coming and has no shortcut is tried for one this often.
_REPEATS = 64
#: The attributes of a jitted function that `_start_untraced` sets, and which a copy does without.
_OF_TRACES = (
    "_calls",
    "_dynamic",
    "_hits",
    "_kept",
    "_latest",
    "_latest_arguments",
    "_latest_call",
    "_latest_match",
    "_owner",
    "_repeats",
    "_shortcut",
    "_traces",
    "_turn",
)


class RetraceWarning(UserWarning):
    """A jitted function keeps being traced again."""


class CacheInfo(NamedTuple):
    """How many calls found a trace, how many traces were made, and how many were compiled."""

    hits: int
    traces: int
    compiles: int


class Jitted(Transformed):
    """A function that is traced on its first call with each signature, and compiled when it first runs."""

    __slots__ = ("_options", "_static_names", "_static_numbers", *_OF_TRACES)

    def __init__(
        self, function: Callable[..., Any], numbers: Sequence[int], names: Sequence[str], options: JitOptions
    ) -> None:
        super().__init__("jit", function)
        self._options = options
        self._static_numbers, self._static_names = both_spellings(function, numbers, names, "static")
        if isinstance(options.dynamic, tuple):  # so that a misspelt name is refused at once
            both_spellings(function, *split_keys(dict(options.dynamic)), role="dynamic")
        self._start_untraced()

    def _start_untraced(self) -> None:
        options = self._options
        #: For each signature, the traces that have served it, each under other settings or values.
        self._calls: Memo[Hashable, list[tuple[Program, CallSite]]] = Memo(_MAX_SIGNATURES)
        #: For each form of the arguments, the traces that may serve other sizes.
        self._dynamic: Memo[Hashable, list[Program]] = Memo(_MAX_SIGNATURES)
        self._latest: Program | None = None
        self._latest_arguments = ""
        self._latest_match: tuple[object, Sequence[tuple[Program, CallSite]]] = None, ()
        #: Serialises the calls that read values, or else each would find that another had changed them.
        self._turn = nullcontext() if options.symbolic else threading.RLock()
        #: The latest call that went the usual way, how often it has come again, and a quicker way for such a one.
        self._latest_call: CallSite | None = None
        self._shortcut: tuple[Shortcut | None, Any] = None, None
        self._repeats = self._hits = self._traces = self._kept = 0
        self._owner = Owner(Profiler() if options.profiling else None, options.sublinear_memory_config)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if jit_is_off.get():
            return self._in_python(*self._marked(args, kwargs))
        shortcut, program = self._shortcut
        if shortcut and not kwargs and (results := shortcut(args)):
            self._hits += 1
            self._latest = program
            return results[0] if program._structure.kind is None else tree.unflatten(program._structure, results)
        # Plain arrays whose signature has been seen need none of the general work.
        nodes = []
        key: list[Any] = [default_float()]
        for x in args:
            if type(x) is not Array or (node := x._node).scope.trace is not None:
                break
            nodes.append(node)
            key.append((node.shape, node.dtype, x._weak))
        else:
            for program, call in () if kwargs else self._calls.get(tuple(key)) or self._matched(key, nodes):
                if call.predicate is None and (program._is_unconditional or program._holds()):
                    self._hits += 1
                    self._latest = program
                    self._repeats = self._repeats + 1 if call is self._latest_call else 0
                    self._latest_call = call
                    if self._repeats % _REPEATS == 2:
                        self._shortcut = program._shortcut(call, args), program
                    return program._record(call, nodes, (), user_source())
        arguments = Arguments(*self._marked(args, kwargs))
        with self._turn:
            return record_chosen(lambda: self._program(arguments), arguments)

    def _in_python(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def unmarked(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = tree.map(lambda x: x.value if isinstance(x, Static) else x, (args, kwargs))
            return self._function(*args, **kwargs)

        return python_flow.called("jit", unmarked, args, kwargs)

    def _matched(self, key: list[Any], nodes: Sequence[Node]) -> Sequence[tuple[Program, CallSite]]:
        """The fast path for plain arrays: the call of the only dynamic trace so far, if that serves these sizes."""
        latest_key, found = self._latest_match
        if key != latest_key:
            family = key[0], *[(len(shape), dtype, weak) for shape, dtype, weak in key[1:]]
            programs = self._dynamic.get(family, [])
            if len(programs) != 1 or not (call := programs[0]._matched([node.shape for node in nodes], nodes)):
                return ()
            self._latest_match = _, found = key, ((programs[0], call),)
        return found

    def __getstate__(self) -> dict[str, Any]:
        """The state without the traces, since a copied method has other refs."""
        return {name: x for name, x in super().__getstate__().items() if name not in _OF_TRACES}

    def _restore(self, parts: dict[str, Any]) -> None:
        super()._restore(parts)
        self._start_untraced()

    def trace(self, *args: Any, **kwargs: Any) -> Program:
        """The program for these arguments, which may be `ShapeDtype`s. The program is not run."""
        arguments = Arguments(*self._marked(args, kwargs), describes=True)
        program, _ = self._program(arguments)
        place = stream_for([*arguments.nodes, *(cell.root.value for cell in arguments.cells)])
        program._device = place.device if place else None
        return program

    def cache_info(self) -> CacheInfo:
        """The counts of `hits`, `traces` and `compiles` so far."""
        return CacheInfo(self._hits, self._traces, self._owner.compiles)

    def _marked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not (self._static_numbers or self._static_names):
            return args, kwargs
        numbers = {number + len(args) if number < 0 else number for number in self._static_numbers}
        return (
            tuple([Static(value) if number in numbers else value for number, value in enumerate(args)]),
            {name: Static(value) if name in self._static_names else value for name, value in kwargs.items()},
        )

    def _program(self, arguments: Arguments, pinned: bool = False) -> tuple[Program, CallSite]:
        identities = tuple(arguments.cells) if pinned else ()
        key = (arguments.key, *identities) if pinned else arguments.key
        found = self._served(self._calls.get(key, ()), arguments) or self._added(key, arguments, identities, pinned)
        if arguments.cells and found[0]._needs_pinning(arguments):
            return self._program(arguments, pinned=True)
        if not _is_ephemeral(found[0]):
            self._latest = found[0]
        return found

    def _added(
        self, key: Hashable, arguments: Arguments, identities: tuple[Cell, ...], pinned: bool
    ) -> tuple[Program, CallSite]:
        """Find or trace the call for a new signature, and cache it unless the only dynamic trace is as quick."""
        family = (*arguments.family, *identities)
        reused, reason = self._among_dynamic(programs := self._dynamic.get(family, ()), arguments)
        if reused and len(programs) == 1:
            return reused
        kept = self._kept
        program, _ = found = reused or self._traced(arguments, pinned)
        if _is_ephemeral(program):
            return found
        if self._kept != kept and (rival := self._served(self._calls.get(key, ()), arguments)):
            return rival  # which another thread traced meanwhile
        if not arguments.open_sizes:
            self._calls.store(key, [found, *self._calls.get(key, ())][:_MAX_VARIANTS])
        if program._traced.shape_env and program not in self._dynamic.get(family, ()):
            self._dynamic.store(family, [program, *self._dynamic.get(family, ())][:_MAX_VARIANTS])
        if not reused:
            self._note(arguments, reason)
        return found

    def _served(
        self, known: Iterable[tuple[Program, CallSite]], arguments: Arguments
    ) -> tuple[Program, CallSite] | None:
        for program, call in known:
            if program._holds() and program._admits(call, arguments.nodes, arguments.cells):
                self._hits += 1
                return program, call
        return None

    def _among_dynamic(
        self, programs: Sequence[Program], arguments: Arguments
    ) -> tuple[tuple[Program, CallSite] | None, str | None]:
        """A trace that serves these sizes, or else why the latest does not."""
        if arguments.open_sizes:
            return None, None
        calls = [(program, program._call_for(arguments)) for program in programs if program._holds()]
        found = self._served([(program, call) for program, call in calls if isinstance(call, CallSite)], arguments)
        reason = next((call for _, call in calls if isinstance(call, str)), None)
        if reason and not found and not self._options.guards:
            raise GuardError(f"{self!r} keeps its first trace, which cannot take ({arguments}): {reason}.{here()}")
        return found, reason

    def _traced(self, arguments: Arguments, pinned: bool) -> tuple[Program, CallSite]:
        traced = trace(self._function, arguments, self._options, pinned)
        self._traces += 1
        if adopt_escaped(traced, arguments):  # state that is made on first use is outside state now
            traced = trace(self._function, arguments, self._options, pinned)
            self._traces += 1
        traced = replace(traced, closure=replace(traced.closure, escaped=None))
        program = Program(traced, self._owner)
        is_named = any(not size.shape_env for size in arguments.open_sizes)
        # A trace with no names of its own is in its arguments' sizes, which may be those of an outer trace.
        is_as_traced = is_named or (arguments.open_sizes and not traced.shape_env)
        call = program._template if is_as_traced else program._call_for(arguments)
        assert isinstance(call, CallSite), call
        return program, call

    def _note(self, arguments: Arguments, reason: str | None) -> None:
        earlier, self._latest_arguments = self._latest_arguments, str(arguments)
        self._kept += 1
        if self._kept == _SUSPICIOUS_TRACES:
            dynamic = self._options.dynamic
            if reason:
                advice = "If that axis varies, list it in dynamic. Otherwise " if isinstance(dynamic, tuple) else ""
                cause = f"the sizes broke a guard: {reason}. {advice}Python forced a size, by a comparison or by range"
            elif earlier != self._latest_arguments:
                advice = ". For changing shapes, try dynamic=True, or list the axes that vary, as in dynamic={0: (0,)}"
                cause = f"the arguments changed from ({earlier}) to ({arguments}){'' if dynamic else advice}"
            else:
                cause = "a value that Python read has changed, or a module's mode or attributes"
            message = f"{self!r} has been traced {self._kept} times. The last retrace was because {cause}."
            code, _ = source = user_source()
            warnings.warn_explicit(message, RetraceWarning, code.co_filename, line_of(source))

    def dump(self, path: PathLike, optimize_for_inference: bool = False) -> None:
        """`Program.dump`, of the trace that the latest call, or `trace`, used."""
        if self._latest is None:
            raise ValueError(f"{self!r} has no trace to dump. Call it, or its trace method, first.")
        if not self._latest._holds():
            warn(
                f"{self!r} dumps the trace of its latest call, but a module's mode or attributes have changed since, "
                "or autocast has. To dump it as it is now, call it again first, or dump what its trace method gives."
            )
        self._latest.dump(path, optimize_for_inference)

    def get_profile(self) -> Profile:
        """What each kernel has cost so far, once the work in hand is done. It needs `profiling=True`."""
        if self._owner.profiler is None:
            raise ValueError(f"{self!r} keeps no profile. Make it with profiling=True.")
        synchronize()
        return Profile(self._owner.profiler.report())


def _is_ephemeral(program: Program) -> bool:
    """Whether the program captured a value of an enclosing transform, which the next call will not share."""
    trace = current.get().trace
    if trace is None:
        return False
    if trace.shape_env:
        return True
    *_, outermost = trace.ancestry()
    closure = program._closure
    return any(map(outermost.owns, closure.captures)) or any(c.serial > outermost.start for c in program._captured)


def eval_shape(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The `ShapeDtype` of each of the function's results, with nothing computed. Arguments may be `ShapeDtype`s too."""
    traced = jit(function).trace(*args, **kwargs)._traced
    outputs = traced.closure.graph.outputs[: traced.closure.result_count]

    def described(size: Any) -> Any:
        return str(size) if traced.shape_env and str(size).isidentifier() else size

    return tree.unflatten(traced.result_structure, [ShapeDtype([*map(described, x.shape)], x.dtype) for x in outputs])


def jit(
    function: Callable[..., Any] | None = None,
    /,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    *,
    symbolic: bool = True,
    dynamic: bool | Mapping[Any, int | Sequence[int]] = False,
    guards: bool = True,
    opt_level: int = 0,
    profiling: bool = False,
    sublinear_memory_config: SublinearMemoryConfig | None = None,
) -> Any:
    """Compile a function into one native call. Use it as `jit(f)`, `@jit` or `@jit(...)`.

    The function is traced once for each combination of shapes, dtypes, static arguments and default
    dtype. Python numbers are traced like arrays. A captured `Ref` is read on each call, and anything else
    that is captured is fixed when the function is traced.

    - `symbolic=False` computes as it traces, so that Python may read values.
    - `dynamic=True` makes one trace for all sizes. `dynamic={0: (0, 1), "mask": 1}` leaves open only those axes
      of those arguments, and the code is specialised to the other sizes.
    - `guards=False` keeps a trace even where Python would have seen other sizes or values.
    - `opt_level=1` allows algebra that assumes finite, non-zero values, and Winograd's convolution.
    - `profiling=True` times each kernel, for `get_profile`.
    - `sublinear_memory_config` computes values again instead of keeping them.
    """
    numbers = as_ints("static_argnums", static_argnums, as_position)
    names = (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames)
    options = JitOptions(symbolic, as_dynamic(dynamic), guards, opt_level, profiling, sublinear_memory_config)
    if function is None:
        return functools.partial(Jitted, numbers=numbers, names=names, options=options)
    return Jitted(function, numbers, names, options)
