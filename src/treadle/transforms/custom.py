"""Functions with derivatives of the user's own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from treadle.ir.scope import current, here, is_being_staged
from treadle.ops.arguments import as_ints, as_position
from treadle.transforms import custom_rules
from treadle.transforms.custom_call import CustomCall
from treadle.transforms.flattening import name_of, require_callable
from treadle.transforms.transformed import Transformed


class _CustomFunction(Transformed):
    __slots__ = ("_fixed", "_rules")

    def __init__(self, function: Callable[..., Any], nondiff_argnums: int | Sequence[int] = ()) -> None:
        super().__init__(type(self).__name__, function)
        self._fixed = as_ints("nondiff_argnums", nondiff_argnums, as_position)
        self._rules: tuple[Callable[..., Any], ...] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current.get().trace is None:
            return self._function(*args, **kwargs)
        return self._record(CustomCall(self._function, self._rules, self._positional(args, kwargs), self._fixed))

    def _restore(self, parts: dict[str, Any]) -> None:
        """A pickle from version 0.1.0 lacks some parts, and has the rule of a `custom_jvp` under another name."""
        rules = (parts.pop("_rule"),) if "_rule" in parts else ()
        super()._restore({"_transform": type(self).__name__, "_rules": rules} | parts)

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """All the arguments by position, defaults included, which is how the rules see them."""
        try:
            signature = inspect.signature(self._function)
        except ValueError:
            signature = inspect.signature(lambda *args: None)
        bound = signature.bind(*args, **kwargs)
        if bound.kwargs.keys() & kwargs.keys() - signature.parameters.keys() or any(
            signature.parameters[name].kind is inspect.Parameter.KEYWORD_ONLY for name in kwargs
        ):
            raise TypeError(
                f"{name_of(self._function)} has a custom derivative, so it takes no keyword-only arguments.{here()}"
            )
        bound.apply_defaults()
        return bound.args

    def _record(self, call: CustomCall) -> Any:
        raise NotImplementedError


class custom_vjp(_CustomFunction):
    """A function whose reverse-mode derivative is given by `defvjp`. Use it as a decorator.

    The arguments in `nondiff_argnums` may be anything, and are passed to `bwd` first.
    """

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` gives `(result, residuals)`, and `bwd(residuals, cotangent)` one cotangent an argument.

        None stands for zero. A ref may be an argument and a residual, and `bwd` may write it. The cotangent of a
        ref is that of the value which it held at the call.
        """
        require_callable("defvjp", fwd)
        require_callable("defvjp", bwd)
        self._rules = fwd, bwd

    def _record(self, call: CustomCall) -> Any:
        return (custom_rules.staged_vjp if is_being_staged() else custom_rules.immediate_vjp)(call)


class custom_jvp(_CustomFunction):
    """A function whose derivative, in both modes, is given by `defjvp`. Use it as a decorator.

    The arguments in `nondiff_argnums` may be anything, and are passed to the rule first.
    """

    def defjvp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """`rule(primals, tangents)` gives `(result, its tangent)`, which must be linear in the tangents."""
        require_callable("defjvp", rule)
        self._rules = (rule,)
        return rule

    def _record(self, call: CustomCall) -> Any:
        return custom_rules.staged_jvp(call)
