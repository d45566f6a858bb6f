"""Whole Jacobians and Hessians, by mapping a derivative over a basis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from treadle import tree
from treadle.core.array import Array
from treadle.ir.dtypes import is_float
from treadle.ir.errors import DTypeError
from treadle.ir.scope import here
from treadle.ops.conversion import asarray
from treadle.ops.creation import eye
from treadle.transforms.argnums import ArgNums
from treadle.transforms.autodiff import Derivative, linearized, vjp
from treadle.transforms.vectorize import vmap

#: For each leaf of the result a block for each leaf of the arguments, then the result's structure, and any aux.
_Blocks = tuple[list[list[Array]], tree.Structure, Any]


def _basis(name: str, leaves: Sequence[Array]) -> tuple[list[Array], list[slice]]:
    """The standard basis over all the leaves: each leaf's part of every vector, and the slice that is its own."""
    if not all(is_float(leaf.dtype) for leaf in leaves):
        found = ", ".join(str(leaf.dtype) for leaf in leaves)
        raise DTypeError(f"{name} needs real floats, but got {found}.{here()}")
    *starts, total = accumulate((leaf.size for leaf in leaves), initial=0)
    parts = [eye(total, x.size, -start, x.dtype).reshape(total, *x.shape) for x, start in zip(leaves, starts)]
    return parts, [slice(start, start + x.size) for x, start in zip(leaves, starts)]


class _Jacobian(Derivative):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        chosen, primals = self._partial(args, kwargs)
        rows, result_structure, aux = self._blocks(chosen, primals)
        _, structure = tree.flatten(primals[0] if self._argnums.is_single else tuple(primals))
        nested = tree.unflatten(result_structure, [tree.unflatten(structure, row) for row in rows])
        return (nested, aux) if self._has_aux else nested

    def _blocks(self, function: Callable[..., Any], primals: Sequence[Any]) -> _Blocks:
        raise NotImplementedError


class _ByColumns(_Jacobian):
    def _blocks(self, function: Callable[..., Any], primals: Sequence[Any]) -> _Blocks:
        inputs = [asarray(leaf) for leaf in tree.leaves(primals)]
        basis, spans = _basis(self._transform, inputs)
        results, aux, along = linearized(function, primals, self._has_aux)
        outputs, structure = tree.flatten(results)
        columns = vmap(along, out_axes=-1)(basis)
        rows = [[c[..., s].reshape(y.shape + x.shape) for x, s in zip(inputs, spans)] for y, c in zip(outputs, columns)]
        return rows, structure, aux


class _ByRows(_Jacobian):
    def _blocks(self, function: Callable[..., Any], primals: Sequence[Any]) -> _Blocks:
        results, pullback, *aux = vjp(function, *primals, has_aux=self._has_aux)
        outputs, structure = tree.flatten(results)
        basis, spans = _basis(self._transform, outputs)
        stacks = tree.leaves(vmap(pullback)(tree.unflatten(structure, basis)))
        rows = [[stack[s].reshape(y.shape + stack.shape[1:]) for stack in stacks] for y, s in zip(outputs, spans)]
        return rows, structure, aux[0] if aux else None


def jacfwd(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The Jacobian by forward mode, which suits few inputs.

    It is a tree like the result, each leaf of which is a tree like the arguments. Each block has the
    axes of the result and then those of the argument.
    """
    return _ByColumns("jacfwd", function, argnums, has_aux)


def jacrev(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The Jacobian by reverse mode, which suits few outputs. See `jacfwd`."""
    return _ByRows("jacrev", function, argnums, has_aux)


def hessian(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The second derivatives: `jacfwd(jacrev(function))`."""
    chosen = ArgNums("hessian", argnums)
    return _ByColumns("hessian", _ByRows("hessian", function, chosen, has_aux), chosen, has_aux)
