"""Whole Jacobians and Hessians, by mapping a derivative over a basis."""

from __future__ import annotations

import functools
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
from treadle.transforms.autodiff import linearized, partially, vjp
from treadle.transforms.leaves import require_callable
from treadle.transforms.vectorize import vmap

ArgNums = int | Sequence[int]


def _basis(name: str, leaves: Sequence[Array]) -> tuple[list[Array], list[slice]]:
    """For each leaf, its part of every basis vector of them all, and the vectors that are its own."""
    if not all(is_float(leaf.dtype) for leaf in leaves):
        found = ", ".join(str(leaf.dtype) for leaf in leaves)
        raise DTypeError(f"{name} needs real floats, but got {found}.{here()}")
    *starts, total = accumulate((leaf.size for leaf in leaves), initial=0)
    parts = [eye(total, x.size, -start, x.dtype).reshape(total, *x.shape) for x, start in zip(leaves, starts)]
    return parts, [slice(start, start + x.size) for x, start in zip(leaves, starts)]


def _jacobian(
    name: str,
    blocks: Callable[..., tuple[list[list[Array]], tree.Structure, Any]],
    function: Callable[..., Any],
    argnums: ArgNums,
    has_aux: bool,
) -> Callable[..., Any]:
    require_callable(name, function)

    @functools.wraps(function, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        chosen, primals = partially(name, function, argnums, args, kwargs)
        rows, result_structure, aux = blocks(chosen, primals, has_aux)
        _, structure = tree.flatten(tuple(primals) if isinstance(argnums, Sequence) else primals[0])
        nested = tree.unflatten(result_structure, [tree.unflatten(structure, row) for row in rows])
        return (nested, aux) if has_aux else nested

    return jacobian


def _forward_blocks(
    function: Callable[..., Any], primals: Sequence[Any], has_aux: bool
) -> tuple[list[list[Array]], tree.Structure, Any]:
    inputs = [asarray(leaf) for leaf in tree.leaves(primals)]
    basis, spans = _basis("jacfwd", inputs)
    results, aux, along = linearized(function, primals, has_aux)
    outputs, structure = tree.flatten(results)
    columns = vmap(along, out_axes=-1)(basis)
    rows = [[c[..., s].reshape(y.shape + x.shape) for x, s in zip(inputs, spans)] for y, c in zip(outputs, columns)]
    return rows, structure, aux


def _reverse_blocks(
    function: Callable[..., Any], primals: Sequence[Any], has_aux: bool
) -> tuple[list[list[Array]], tree.Structure, Any]:
    results, pullback, *aux = vjp(function, *primals, has_aux=has_aux)
    outputs, structure = tree.flatten(results)
    basis, spans = _basis("jacrev", outputs)
    stacks = tree.leaves(vmap(pullback)(tree.unflatten(structure, basis)))
    rows = [[stack[s].reshape(y.shape + stack.shape[1:]) for stack in stacks] for y, s in zip(outputs, spans)]
    return rows, structure, aux[0] if aux else None


def jacfwd(function: Callable[..., Any], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The Jacobian by forward mode, which suits few inputs.

    It is a tree like the result, each leaf of which is a tree like the arguments. Each block has the
    axes of the result and then those of the argument.
    """
    return _jacobian("jacfwd", _forward_blocks, function, argnums, has_aux)


def jacrev(function: Callable[..., Any], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The Jacobian by reverse mode, which suits few outputs. See `jacfwd`."""
    return _jacobian("jacrev", _reverse_blocks, function, argnums, has_aux)


def hessian(function: Callable[..., Any], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The second derivatives: `jacfwd(jacrev(function))`."""
    return jacfwd(jacrev(function, argnums, has_aux), argnums, has_aux)
