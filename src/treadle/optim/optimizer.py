"""What all optimisers share: groups of parameters, learning rates, state and the compiled step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.core.array import Array, Operand, wrap
from treadle.core.ref import Ref
from treadle.core.warning import warn
from treadle.ir.dtypes import accumulator, float64, int64, is_complex
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.node import edges_lock
from treadle.ir.scope import current, here
from treadle.ir.trace import Cell, Setting
from treadle.nn.module import Parameter
from treadle.nn.state import StateKeyError, load_refs
from treadle.ops import elementwise as ops
from treadle.ops import foreign
from treadle.ops.advice import attribute_advice, explained
from treadle.ops.arguments import sizes_of
from treadle.ops.conversion import asarray
from treadle.ops.creation import zeros, zeros_like
from treadle.ops.shapes import stack
from treadle.optim.schedules import Schedule
from treadle.program.jit import jit
from treadle.program.signature import Stateful
from treadle.rewrites.sparsity import Compact, compacted

Parameters = Mapping[str, Ref] | Iterable[Mapping[str, Any]]


class _Rate:
    """A learning rate. A number lives in a ref, so that changing it needs no new trace."""

    def __init__(self, rate: float | Schedule) -> None:
        self.number = Ref(zeros((), float64))
        self.schedule: Setting[Schedule | None] = Setting(None)
        self.set(rate)

    def get(self) -> float | Schedule:
        return self.schedule.read() or float(self.number)

    def set(self, rate: Any) -> None:
        if not callable(rate):
            if not isinstance(rate, Operand) and not rate >= 0:
                raise ValueError(f"A learning rate cannot be negative, but got {rate}.{here()}")
            self.number[...] = rate
        self.schedule.write(rate if callable(rate) else None)

    def at(self, step: Array) -> Array:
        schedule = self.schedule.read()
        return asarray(self.number if schedule is None else schedule(step), float64)


class _Group(Mapping[str, Any]):
    """Parameters under "params", and the options that they share. Only "lr" can be assigned."""

    def __init__(self, members: Mapping[str, Ref], rate: _Rate, has_own_rate: bool, options: dict[str, Any]) -> None:
        self.members, self.rate, self.has_own_rate, self.options = dict(members), rate, has_own_rate, options

    def __iter__(self) -> Iterator[str]:
        return iter(("params", "lr", *self.options))

    def __len__(self) -> int:
        return 2 + len(self.options)

    def __getitem__(self, key: str) -> Any:
        return self.rate.get() if key == "lr" else dict(self.members) if key == "params" else self.options[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "lr":
            raise TypeError(f"{key} is fixed when the optimiser is made. Only lr can be changed.{here()}")
        self.rate.set(value)

    def __repr__(self) -> str:
        return repr({**self, "params": list(self.members)})


class _Entry(NamedTuple):
    parameter: Ref
    group: _Group
    state: dict[str, Ref]
    steps: Ref  # how many times it has been updated, which is fewer than the optimiser's if it was frozen


class Moment(NamedTuple):
    """What a rule knows of one parameter's step. `rate` and `step`, which counts from 1, are float64 scalars."""

    rate: Array
    step: Array
    state: dict[str, Ref]
    options: dict[str, Any]


def _components(x: Array) -> Array:
    """The real numbers that the rules work on: at least float32, and two for each complex number."""
    return stack([ops.real(x), ops.imag(x)]) if is_complex(x.dtype) else x.astype(accumulator(x.dtype))


def _compiled(reference: weakref.ref[Optimizer]) -> Callable[..., None]:
    """The jitted step. It holds the optimiser weakly, so that the state is freed as soon as that is dropped."""

    def update(grads: dict[str, Array], written: dict[str, list[Array]], cells: tuple[Cell, ...]) -> None:
        """A gradient in compact form has its background in `grads`, and its indices and rows in `written`.

        `cells` are those of the parameters, which `Module.to` replaces. They only choose the trace.
        """
        optimizer = reference()
        assert optimizer is not None
        for name, parts in written.items():
            compact = Compact(*(x._node for x in (grads[name], *parts)))
            grads[name] = wrap(compact.expanded(sizes_of(optimizer._entries[name].parameter)))
        optimizer._step(grads)

    return jit(update, static_argnames="cells", dynamic={"written": 0})


class Optimizer(Stateful):
    """The base of the optimisers, which update parameters in place.

    `params` is `model.parameters()`, or a list of groups. A group is a dict with such a mapping under
    "params", and any options in which it differs.
    """

    def __init__(self, params: Parameters, lr: float | Schedule, **defaults: Any) -> None:
        self._steps = Ref(zeros((), int64))
        self._groups: list[_Group] = []
        self._entries: dict[str, _Entry] = {}
        is_one_group = isinstance(params, Mapping) or not isinstance(params, Iterable)
        for group in [{"params": params}] if is_one_group else params:
            self._add_group(group, lr, defaults)
        if not self._entries:
            raise ValueError(
                f"{type(self).__name__} got no parameters. A module's are the td.nn.Parameter(value) and the layers "
                f"that its __init__ assigns to self. A plain array is not one.{here()}"
            )
        if len({entry.parameter._cell for entry in self._entries.values()}) < len(self._entries):
            raise ValueError(f"{type(self).__name__} got the same parameter under two names.{here()}")
        self._compiled_step = _compiled(weakref.ref(self))

    def __setattr__(self, name: str, value: Any) -> None:
        if any(name in group.options for group in vars(self).get("_groups", ())):
            raise AttributeError(f"{name} is fixed when the optimiser is made. Only lr can be changed.{here()}")
        if name == "learning_rate":
            raise AttributeError(f"Assigning learning_rate would change nothing. Use optimizer.lr.{here()}")
        super().__setattr__(name, value)

    if not TYPE_CHECKING:
        __getattr__ = attribute_advice(foreign.OPTIMIZER)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled_step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has refs of its own, and so needs a step of its own."""
        vars(self).update(state, _compiled_step=_compiled(weakref.ref(self)))

    def _add_group(self, group: Any, lr: float | Schedule, defaults: dict[str, Any]) -> None:
        name = type(self).__name__
        members = group.get("params") if isinstance(group, Mapping) else None
        if not isinstance(members, Mapping) or not all(isinstance(ref, Ref) for ref in members.values()):
            raise TypeError(
                f"{name} needs a dict of refs by name, such as model.parameters(), or a list of groups "
                f'like {{"params": that dict, "lr": 0.1}}.{here()}'
            )
        if unknown := group.keys() - {"params", "lr", *defaults}:
            raise TypeError(f"{name} has no option {sorted(unknown)}.{here()}")
        if repeated := members.keys() & self._entries.keys():
            raise ValueError(f"{name} got {sorted(repeated)} in more than one group.{here()}")
        options = {option: group.get(option, default) for option, default in defaults.items()}
        self._check(options)
        self._groups.append(_Group(members, _Rate(group.get("lr", lr)), "lr" in group, options))
        for key, ref in members.items():
            state = {slot: Ref(zeros_like(_components(ref[...]))) for slot in self._slots(options)}
            self._entries[key] = _Entry(ref, self._groups[-1], state, Ref(zeros((), int64)))

    def _check(self, options: dict[str, Any]) -> None:
        for option, value in options.items():
            if option != "betas" and not value >= 0:
                raise ValueError(f"{type(self).__name__} needs {option} to be at least 0, but got {value}.{here()}")

    def _slots(self, options: dict[str, Any]) -> tuple[str, ...]:
        """The names of the state that each parameter has."""
        return ()

    def _decayed(self, value: Array, grad: Array, rate: Array, decay: float) -> tuple[Array, Array]:
        return value, grad + decay * value

    def _update(self, value: Array, grad: Array, now: Moment) -> Array:
        """A parameter's next value, given one to which any weight decay has been applied."""
        raise NotImplementedError

    @property
    def param_groups(self) -> tuple[_Group, ...]:
        """The groups, as mappings in which "lr" can be assigned."""
        return tuple(self._groups)

    def _rates(self) -> list[_Rate]:
        """The rates that `lr` stands for."""
        rates = [group.rate for group in self._groups if not group.has_own_rate or len(self._groups) == 1]
        if not rates:
            raise ValueError(f'Every group has a rate of its own. Use param_groups[i]["lr"].{here()}')
        return rates

    @property
    def lr(self) -> float | Schedule:
        """The learning rate of the groups that were given none: a number, or a function of the step."""
        return self._rates()[0].get()

    @lr.setter
    def lr(self, value: float | Schedule) -> None:
        for rate in self._rates():
            rate.set(value)

    @explained
    def step(self, grads: Mapping[str, Any]) -> None:
        """Update the parameters that have a gradient here. If a gradient failed, nothing changes."""
        if not isinstance(grads, Mapping) or isinstance(next(iter(grads.values()), None), Parameter):
            found = "the parameters" if isinstance(grads, Mapping) else type(grads).__name__
            raise TypeError(f"step needs a dict of gradients by name, but got {found}. {foreign.GRADIENTS}{here()}")
        own = {name: grads[name] for name in self._entries if grads.get(name) is not None}
        if grads and not own:
            raise StateKeyError(
                f"None of the gradients {list(grads)} is for a parameter of this optimiser. "
                f"Give it the parameters under the names that the differentiated model has for them.{here()}"
            )
        if len(own) < len(self._entries) and (strangers := sorted(grads.keys() - self._entries.keys(), key=str)):
            self._warn_of_misspelling(strangers, [name for name in self._entries if name not in grads])
        cells = tuple([self._entries[name].parameter._cell for name in own])
        written = self._compact(own) if current.get().trace is None else {}
        self._compiled_step(own, written, cells)

    def _compact(self, grads: dict[str, Any]) -> dict[str, list[Array]]:
        """Put its background in place of each pending, row-sparse gradient, and give its indices and rows.

        As one argument of a call, it would have to be computed in full.
        """
        written = {}
        for name, grad in grads.items():
            if type(grad) is Array and grad._node.data is None:
                with edges_lock:
                    compact = compacted(grad._node)
                if compact and sizes_of(grad) == sizes_of(self._entries[name].parameter):
                    grads[name], *written[name] = map(wrap, compact)
        return written

    def _warn_of_misspelling(self, strangers: list[str], absent: list[str]) -> None:
        """Warn if gradients have unknown names and trainable parameters lack gradients. Either alone may be meant."""
        if missed := [name for name in absent if getattr(self._entries[name].parameter, "requires_grad", True)]:
            warn(
                f"step got no gradient for {missed}, which stay as they are, but got one for {strangers}, which "
                "name no parameter of this optimiser. If that is meant, pass None for the former."
            )

    def _step(self, grads: dict[str, Array]) -> None:
        for name, grad in grads.items():
            parameter, group, state, steps = self._entries[name]
            if sizes_of(grad) != sizes_of(parameter):
                raise ShapeError(f"{name} has the shape {parameter.shape}, but its gradient {grad.shape}.{here()}")
            value = _components(parameter[...])
            if any(ref.dtype.itemsize < value.dtype.itemsize for ref in state.values()):
                raise DTypeError(
                    f"{name} has become {parameter.dtype}, which is wider than the state that was made for it. "
                    f"Make a new optimiser, and load the state_dict of this one into it.{here()}"
                )
            steps += 1
            # The gradient at a complex number is the conjugate of the direction in which the loss rises.
            slope = _components(ops.conj(grad.astype(accumulator(parameter.dtype))))
            rate = group.rate.at(self._steps[...])
            if decay := group.options.get("weight_decay"):
                value, slope = self._decayed(value, slope, rate, decay)
            value = self._update(value, slope, Moment(rate, steps.astype(float64), state, group.options))
            parameter[...] = value[0] + 1j * value[1] if is_complex(parameter.dtype) else value
        self._steps += 1

    def _refs(self) -> dict[str, Ref]:
        refs = {"step": self._steps} | {f"lr.{n}": group.rate.number for n, group in enumerate(self._groups)}
        for name, entry in self._entries.items():
            refs |= {f"{name}.{slot}": ref for slot, ref in (entry.state | {"step": entry.steps}).items()}
        return refs

    def state_dict(self) -> dict[str, Array]:
        """The present step counts, learning rates and running averages, by name."""
        return {name: ref[...] for name, ref in self._refs().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave, in place."""
        load_refs(type(self).__name__, self._refs(), state, strict=True)
