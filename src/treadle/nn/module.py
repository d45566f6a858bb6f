"""Modules, and the refs that hold their state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from treadle.core import requests
from treadle.core.array import Array
from treadle.core.ref import Ref
from treadle.core.streams import as_stream
from treadle.ir.dtypes import is_float, is_inexact
from treadle.ir.errors import DTypeError, TraceError
from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import Node
from treadle.ir.scope import current, entered, here
from treadle.ir.trace import Cell, Setting, Trace, observers
from treadle.nn.hooks import Hook, HookHandle, Hooks, call_with_hooks
from treadle.nn.members import found_in, held, is_held, observe_contents
from treadle.nn.state import IncompatibleKeys, load_refs, other_scales, with_quantized, without_quantized
from treadle.ops import foreign
from treadle.ops.advice import attribute_advice
from treadle.ops.arguments import DTypeLike, as_dtype
from treadle.ops.conversion import asarray, astype
from treadle.ops.operators import is_array_like
from treadle.ops.quantization import QuantizedArray
from treadle.program.signature import Stateful
from treadle.runtime.stream import Device


class Parameter(Ref):
    """A ref that a module lists among its `parameters()`."""

    __slots__ = ("_requires_grad",)

    def __init__(self, value: Any, requires_grad: bool = True) -> None:
        super().__init__(value)
        self._requires_grad = Setting(requires_grad and is_inexact(self.dtype))

    @property
    def requires_grad(self) -> bool:
        """Whether `nn.value_and_grad` differentiates it. Changing this retraces what depends on it."""
        return self._requires_grad.read()

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self._requires_grad.write(bool(flag) and is_inexact(self.dtype))

    def requires_grad_(self, flag: bool = True) -> Self:
        """Set `requires_grad`, and give the parameter back."""
        self.requires_grad = flag
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.numpy(), self._requires_grad.value)

    def __copy__(self) -> Self:
        twin = super().__copy__()
        twin._requires_grad = Setting(self._requires_grad.value)
        return twin


class _Retired(Cell):
    """What the cell of a ref turns into when the ref gets another, so that no old program goes on using it."""

    __slots__ = ()

    def _read(self, trace: Trace | None) -> Node:
        raise TraceError(
            "This function was traced with a parameter or a buffer that Module.to has converted since. "
            f"Convert the module first, or apply td.jit again.{here()}"
        )


class Module(Stateful):
    """A layer or a network. Define `forward`, and keep parameters, refs and other modules as attributes.

    They are also found inside lists, tuples and dicts.
    """

    _training: Setting[bool]
    _revision: Setting[int]  # counts the changes of members, after which old traces are out of date
    _hook_chain: Hooks  # made with its first hook, so that the traces of other modules have no more to check
    _label: str  # its segment of an op's name
    _unsaved: frozenset[str] = frozenset()  # the buffers that a state leaves out
    _optional: ClassVar[tuple[str, ...]] = ()  # the refs that a state may lack

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, value in vars(cls).items():
            if isinstance(value, Module | Parameter):
                raise TypeError(
                    f"{cls.__name__}.{name} belongs to the class, and would be neither trained nor saved. "
                    f"Assign self.{name} in __init__.{here()}"
                )

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__} got arguments, but defines no __init__.{here()}")
        module = super().__new__(cls)  # here, so that a subclass need not call __init__
        object.__getattribute__(module, "__dict__").update(_training=Setting(True), _revision=Setting(0))
        module._label = cls.__name__
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if isinstance(value, QuantizedArray):
            value = held(value)
        if isinstance(old, Ref | QuantizedArray) and is_array_like(value) and not any(_members(name, value)):
            is_ref = isinstance(old, Ref)
            advice = f"`module.{name}[...] = value`" if is_ref else "an nn.Parameter or a QuantizedArray to it"
            raise TypeError(
                f"{name} is a {type(old).__name__}, and an array in its place would be neither trained nor saved. "
                f"To change its value, write {advice}.{here()}"
            )
        for path, member in _members(name, value):
            if isinstance(member, Module):
                member._label = path
        if value is not old and any(any(_members(name, side)) for side in (old, value)):
            self._revision.value += 1
        for observer in observers():
            observer.note_assignment(vars(self), name)
        super().__setattr__(name, value)

    if not TYPE_CHECKING:
        __getattr__ = attribute_advice(foreign.MODULE)

        def __getattribute__(self, name: str) -> Any:
            if (trace := current.get().trace) and trace.staging:
                _observe(object.__getattribute__(self, "__dict__"), name)
            return object.__getattribute__(self, name)

    def __copy__(self) -> Self:
        """A module with the same members, but a mode and options of its own."""
        twin = type(self).__new__(type(self))
        own = vars(self).items()
        vars(twin).update({name: Setting(x.value) if isinstance(x, Setting) else x for name, x in own})
        return twin

    def __setstate__(self, state: Any) -> None:
        """Restore a pickle. The first release kept some options, such as `p`, in a `Setting` named `_p`."""
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        for name, value in (attributes or {}).items():
            is_option = isinstance(value, Setting) and name not in _MACHINERY
            vars(self).update({name[1:]: value.value} if is_option else {name: value})
        for name, value in slots.items():
            setattr(self, name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._revision.value += 1

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes."""
        raise NotImplementedError(
            f"{type(self).__name__} was called, but has no forward. Define forward(self, x), or to apply "
            f"modules in turn, use nn.Sequential.{here()}"
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        attributes = object.__getattribute__(self, "__dict__")
        with entered(current.get().named(attributes["_label"])):
            if "_hook_chain" in attributes:
                return call_with_hooks(self, attributes["_hook_chain"], args, kwargs)
            return self.forward(*args, **kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call `hook(module, args)` before each `forward`. Unless it returns None, it gives new arguments.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and gives `(args, kwargs)`.
        """
        return self._add_hook(Hook(hook, is_pre=True, with_kwargs=with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call `hook(module, args, output)` after each `forward`. Unless it returns None, it gives a new output.

        With `with_kwargs` it is `hook(module, args, kwargs, output)`. The handle has `remove()`, and is a context too.
        """
        return self._add_hook(Hook(hook, is_pre=False, with_kwargs=with_kwargs), prepend)

    def _add_hook(self, hook: Hook, prepend: bool) -> HookHandle:
        if not callable(hook.function):
            raise TypeError(f"A hook must be a function, but got {type(hook.function).__name__}.{here()}")
        if "_hook_chain" not in vars(self):
            self._hook_chain = Setting(())
            self._revision.value += 1
        others = self._hook_chain.read()
        self._hook_chain.write((hook, *others) if prepend else (*others, hook))
        return HookHandle(self._hook_chain, hook)

    def _own_members(self) -> Iterator[tuple[str, Module | Ref]]:
        watchers = observers()
        for name, value in vars(self).items():
            members = list(_members(name, value))
            if watchers and isinstance(value, list | tuple | dict) and (members or not value):
                _observe(vars(self), name)  # a member may be put into it
            yield from members

    def _walk(self, prefix: str = "", above: tuple[Module, ...] = ()) -> Iterator[tuple[str, Module | Ref]]:
        """Every module and ref below this one, under each of its names. A module's refs come first."""
        for name, member in sorted(self._own_members(), key=lambda item: isinstance(item[1], Module)):
            if not any(member is ancestor for ancestor in (self, *above)):
                yield prefix + name, member
                if isinstance(member, Module):
                    yield from member._walk(f"{prefix}{name}.", (*above, self))

    def _refs(self) -> dict[str, Ref]:
        return {name: member for name, member in self._walk() if isinstance(member, Ref)}

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module, named "", and each one below it."""
        return iter([("", self), *_first_names(self._walk(), Module).items()])

    def modules(self) -> Iterator[Module]:
        """This module, and each one below it."""
        return (module for _, module in self.named_modules())

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly below this one."""
        return iter(_first_names(self._own_members(), Module).items())

    def children(self) -> Iterator[Module]:
        """The modules directly below this one, without their names."""
        return (module for _, module in self.named_children())

    def get_submodule(self, name: str) -> Module:
        """The module with this dotted name."""
        found = dict([("", self), *self._walk()]).get(name)
        if not isinstance(found, Module):
            raise AttributeError(f"{type(self).__name__} has no module named {name!r}.{here()}")
        return found

    def apply(self, function: Callable[[Module], Any]) -> Self:
        """Call a function on each module, children before their parents."""
        seen: set[int] = set()

        def visit(module: Module) -> None:
            if id(module) not in seen:
                seen.add(id(module))
                for child in module.children():
                    visit(child)
                function(module)

        visit(self)
        return self

    def parameters(self) -> dict[str, Parameter]:
        """The parameters by dotted name. A shared one appears once."""
        return _first_names(self._walk(), Parameter)

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """The items of `parameters()`."""
        return iter(self.parameters().items())

    def buffers(self) -> dict[str, Ref]:
        """The refs that are not parameters, by dotted name."""
        return {name: ref for name, ref in _first_names(self._walk(), Ref).items() if not isinstance(ref, Parameter)}

    def _register(self, name: str, member: Any) -> None:
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise ValueError(
                f"A member of {type(self).__name__} needs a name with no dot, which no method has, "
                f"but got {name!r}.{here()}"
            )
        setattr(self, name, member)

    def add_module(self, name: str, module: Any) -> None:
        """Keep a module under this name."""
        self._register(name, module)

    def register_parameter(self, name: str, parameter: Parameter | None) -> None:
        """Keep a parameter under this name."""
        if not isinstance(parameter, Parameter | None):
            raise TypeError(f"register_parameter needs an nn.Parameter, but got {type(parameter).__name__}.{here()}")
        self._register(name, parameter)

    def register_buffer(self, name: str, value: Any, persistent: bool = True) -> None:
        """Keep state that is not trained, as a `Ref`. It is in `state_dict` if it is persistent."""
        self._register(name, value if value is None or type(value) in (Ref, QuantizedArray) else Ref(value))
        names = {name, *(path for path, _ in _members(name, getattr(self, name)))}
        self._unsaved = self._unsaved - names if persistent else self._unsaved | names

    def _prefixes(self) -> list[tuple[str, Module]]:
        return [("", self), *((f"{path}.", module) for path, module in self._walk() if isinstance(module, Module))]

    def _dotted(self, own_names: Callable[[Module], Iterable[str]]) -> set[str]:
        """The full names of what each module picks among its own."""
        return {prefix + name for prefix, module in self._prefixes() for name in own_names(module)}

    def _quantized(self) -> dict[str, QuantizedArray]:
        """The quantised arrays whose parts are among its refs, under each of their names."""
        attributes = ((prefix + name, x) for prefix, module in self._prefixes() for name, x in vars(module).items())
        return {path: q for pair in attributes for path, q in found_in(*pair, (QuantizedArray,)) if is_held(q)}

    def _saved_refs(self) -> dict[str, Ref]:
        unsaved = self._dotted(lambda module: module._unsaved)
        return {name: ref for name, ref in self._refs().items() if name not in unsaved}

    def state_dict(self) -> dict[str, Any]:
        """The present value of each parameter, persistent buffer and `QuantizedArray`, under each of its names."""
        return with_quantized({name: ref[...] for name, ref in self._saved_refs().items()}, self._quantized())

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Write these values in place. If anything is wrong with them, nothing is written."""
        optional = self._dotted(lambda module: module._optional)
        refs = {name: ref for name, ref in self._saved_refs().items() if name not in optional or name in state}
        flat = without_quantized(state, quantized := self._quantized())
        passed_over = load_refs(type(self).__name__, refs, flat, strict)
        self._convert(list({refs[name]: asarray(flat[name]) for name in other_scales(refs, flat, quantized)}.items()))
        return passed_over

    def to(self, *targets: Any, device: Device | None = None, dtype: DTypeLike = None) -> Self:
        """Move the parameters and buffers to a device, or convert the floating-point ones to a dtype, or both.

        They stay the same objects, so ties hold and optimisers follow. A jitted function that uses the
        module is traced again. Anything else that was traced with the old values raises.
        """
        for target in targets:
            device, dtype = (target, dtype) if isinstance(target, Device) else (device, target)
        if isinstance(dtype, str) and dtype.startswith(("cpu", "cuda", "gpu")):
            raise TypeError(f"A device is td.cpu or td.gpu, but got {dtype!r}.{here()}")
        if dtype is not None and not is_float(dtype := as_dtype(dtype)):
            raise DTypeError(f"Module.to needs a floating-point dtype, but got {dtype}.{here()}")
        place = None if device is None else as_stream(device)
        quantized = self._quantized().values()
        converted, scales = [], {id(q._scales) for q in quantized}
        for ref in _first_names(self._walk(), Ref).values():
            wanted = dtype if dtype is not None and is_float(ref.dtype) and id(ref) not in scales else ref.dtype
            if wanted is not ref.dtype or device not in (None, ref.device):
                converted.append((ref, astype(ref, wanted, stream=place)))
        self._convert(converted)
        if dtype is not None and (stale := [q for q in quantized if q.dtype is not dtype]):
            self._revise()
            for q in stale:
                q._layout = q._layout._replace(dtype=dtype)
        return self

    def _revise(self) -> None:
        for module in self.modules():
            module._revision.value += 1

    def _convert(self, converted: list[tuple[Ref, Array]]) -> None:
        """Give these refs values of another dtype, or on another device."""
        if not converted:
            return
        if current.get().trace is not None:
            raise TraceError(f"Module.to cannot convert a module inside a transform. Call it beforehand.{here()}")
        requests.eval([value for _, value in converted])  # whatever fails does so before anything has changed
        self._revise()
        for ref, value in converted:
            old, ref._cell = ref._cell, Cell(value._node)
            old.__class__ = _Retired
            old.value = placeholder(*old.type)  # old traces hold the cell, and would keep its memory

    @property
    def training(self) -> bool:
        """Whether the module is in training mode. Changing this retraces what depends on it."""
        return self._training.read()

    @training.setter
    def training(self, mode: bool) -> None:
        self._training.write(bool(mode))

    def train(self, mode: bool = True) -> Self:
        """Put this module, and all below it, in training mode."""
        for _, module in self.named_modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Leave training mode."""
        return self.train(False)

    def requires_grad_(self, flag: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters().values():
            parameter.requires_grad = flag
        return self

    def __repr__(self) -> str:
        lines, quantized = [type(self).__name__], self._quantized()
        for name, member in self._walk():
            if (owner := name.rpartition(".")[0]) in quantized:
                lines += [f"{'  ' * owner.count('.')}  {owner}: {quantized[owner]}"] * name.endswith(".codes")
                continue
            shown = type(member).__name__ if isinstance(member, Module) else f"{member.dtype} {member._sizes}"
            lines.append(f"{'  ' * name.count('.')}  {name}: {shown}")
        return "\n".join(lines)


_MEMBERS = (Module, Ref)
#: Module's own private names, which no trace need follow.
_MACHINERY = frozenset(name for name in (*dir(Module), *Module.__annotations__) if name.startswith("_"))


def _members(name: str, value: Any) -> Iterator[tuple[str, Module | Ref]]:
    return found_in(name, value, _MEMBERS)


def _observe(attributes: dict[str, Any], name: str) -> None:
    """Make the traces in progress depend on the module's members, and on this attribute's value."""
    attributes["_revision"].read()
    if name not in _MACHINERY and not isinstance(value := attributes.get(name), _MEMBERS):
        for observer in observers():
            if observer.note_item(attributes, name):
                observe_contents(observer, value, _MEMBERS)


def _first_names(members: Iterable[tuple[str, Any]], kind: type) -> dict[str, Any]:
    """The distinct members of a kind, each under the first name that it has."""
    found: dict[int, tuple[str, Any]] = {}
    for name, member in members:
        if isinstance(member, kind):
            found.setdefault(id(member), (name, member))
    return dict(found.values())
