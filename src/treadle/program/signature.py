"""The arguments of a call, split into nodes and everything that a trace may depend on."""

from __future__ import annotations

import dataclasses
import inspect
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

from treadle import tree
from treadle.core.array import Array
from treadle.core.convert import as_argument
from treadle.core.ref import Ref
from treadle.ir.dtypes import DType, default_float
from treadle.ir.errors import DTypeError, ShapeError
from treadle.ir.graph.leaves import placeholder
from treadle.ir.graph.node import Node, Type
from treadle.ir.keys import Identity, value_key
from treadle.ir.scope import here
from treadle.ir.shapes.sizes import Shape, Symbolic, plain, symbol
from treadle.ir.trace import Cell
from treadle.ops.arguments import as_dtype, as_shape
from treadle.transforms.flattening import is_numeric, name_of


class ShapeDtype:
    """An array's shape and dtype, to trace with where there is no array. A size may be a name, which stands for any."""

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Any, dtype: Any) -> None:
        sizes = [shape] if isinstance(shape, str) else shape
        if not isinstance(sizes, tuple | list):
            sizes = as_shape("ShapeDtype", sizes)
        if bad := [size for size in sizes if isinstance(size, str) and not (size.isidentifier() and size.isascii())]:
            raise ShapeError(f"A size's name must be an identifier, such as 'batch', but got {bad[0]!r}.{here()}")
        numbers = iter(as_shape("ShapeDtype", [size for size in sizes if not isinstance(size, str)]))
        self.shape: tuple[Any, ...] = tuple([size if isinstance(size, str) else next(numbers) for size in sizes])
        self.dtype: DType = as_dtype(dtype)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, unless a size is a name."""
        if any(isinstance(size, str) for size in self.shape):
            raise ShapeError(f"{self!r} has a named size, and so no number of elements.{here()}")
        return math.prod(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShapeDtype) and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.shape, self.dtype)  # which makes the dtype the canonical object again

    def __repr__(self) -> str:
        return f"ShapeDtype({self.shape}, {self.dtype})"


class Stateful:
    """An object that keeps its state in refs, such as a module. `jit` takes it as itself."""

    __slots__ = ("__weakref__",)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        living[id(self)] = self
        return self

    def _refs(self) -> dict[str, Ref]:
        """Its refs, by the names that a program which captures them should use."""
        return {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        tree.register_leaf(cls)  # even if it is a dataclass


living: weakref.WeakValueDictionary[int, Stateful] = weakref.WeakValueDictionary()


class Static:
    """A value that the function sees as it is, and is traced again for."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def key(self) -> Any:
        try:
            return _strict_key(self.value)
        except TypeError:
            raise TypeError(
                f"A static argument must be hashable, but got {type(self.value).__name__}. Pass a list as a "
                f"tuple, and do not list an array in static_argnums.{here()}"
            ) from None


def _strict_key(value: Any) -> Any:
    """A key that tells apart 1, 1.0 and True, and 0.0 and -0.0, which are equal but trace differently."""
    if isinstance(value, tuple):
        return type(value), tuple(map(_strict_key, value))
    hash(value := plain(value))
    if isinstance(value, frozenset):
        return type(value), frozenset(map(_strict_key, value))
    if isinstance(value, Ref):
        return value._cell
    if dataclasses.is_dataclass(value) and type(value).__eq__ is not object.__eq__:
        fields = (getattr(value, field.name) for field in dataclasses.fields(value) if field.compare)
        attributes = tree.flatten(value, is_leaf=lambda x: x is not value)[1].details()
        return value, tuple(_strict_key(x) for x in fields if isinstance(x, Hashable)), attributes
    return value_key(value)


class Slot(NamedTuple):
    """One leaf of the arguments, apart from its sizes."""

    dtype: DType
    rank: int
    is_weak: bool = False
    #: If it is a ref, which of the distinct ones.
    ref: int | None = None


class Form(NamedTuple):
    """What calls must have in common for one dynamic trace to serve them."""

    structure: tree.Structure | None  # of (args, kwargs), or None for plain positional leaves
    leaves: tuple[Slot | Hashable, ...]

    @property
    def whole(self) -> tree.Structure:
        """The structure of (args, kwargs), even where `structure` is None."""
        return self.structure or tree.flatten(((0,) * len(self.leaves), {}))[1]

    @property
    def passed(self) -> list[int]:
        """The leaves that become inputs: each array, and then the first mention of each ref."""
        slots = [(n, slot.ref) for n, slot in enumerate(self.leaves) if isinstance(slot, Slot)]
        refs = {ref: n for n, ref in reversed(slots) if ref is not None}
        return [n for n, ref in slots if ref is None] + sorted(refs.values())


class Arguments:
    """A call's flattened arguments. `key` is equal for two calls exactly when one trace serves both."""

    __slots__ = ("cells", "default_dtype", "key", "leaves", "nodes", "structure")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], describes: bool = False) -> None:
        self.structure: tree.Structure | None = None  # None for plain positional leaves
        self.leaves: Any = args
        self.nodes: list[Node] = []
        #: The distinct refs that were passed.
        self.cells: list[Cell] = []
        #: Read once for both the key and the trace, since another thread may change it.
        self.default_dtype = default_float()
        key: list[Hashable] = [self.default_dtype]
        if kwargs or any(map(tree.rules_for, map(type, args))):
            self.leaves, self.structure = tree.flatten((args, kwargs))
            key += self.structure, self.structure.details()
        for leaf in self.leaves:
            if type(leaf) is Array and leaf._node.scope.trace is None:
                node, weak = leaf._node, leaf._weak
            elif isinstance(leaf, Ref):
                key.append(self._ref_key(leaf._cell))
                continue
            elif isinstance(leaf, Static | Stateful):
                key.append((leaf.key() if isinstance(leaf, Static) else Identity(leaf),))
                continue
            else:
                node, weak = _traced(leaf, describes)
            self.nodes.append(node)
            key.append((node.shape, node.dtype, weak))
        self.key = tuple(key)

    def _ref_key(self, cell: Cell) -> Hashable:
        if cell not in self.cells:
            self.cells.append(cell)
        return self.cells.index(cell), cell.type

    @property
    def types(self) -> list[Type]:
        """The types of the arrays, and then of the distinct refs."""
        return [node.type for node in self.nodes] + [cell.type for cell in self.cells]

    @property
    def shapes(self) -> list[Shape]:
        """The shapes of the arrays, and then of the distinct refs."""
        return [node.shape for node in self.nodes] + [cell.type.shape for cell in self.cells]

    @property
    def open_sizes(self) -> list[Symbolic]:
        """The symbolic sizes: names in a `ShapeDtype`, or the sizes of a dynamic trace around this call."""
        return [size for shape in self.shapes for size in shape if isinstance(size, Symbolic)]

    @property
    def family(self) -> tuple[Hashable, ...]:
        """`key`, with ranks in place of shapes."""
        start = len(self.key) - len(self.leaves)
        return (*self.key[:start], *map(_without_sizes, self.key[start:]))

    @property
    def form(self) -> Form:
        def slot(leaf: Any, key: Any) -> Hashable:
            if isinstance(leaf, Ref):
                return Slot(leaf.dtype, leaf.ndim, ref=key[0])
            return key if isinstance(leaf, Static | Stateful) else Slot(key[1], len(key[0]), key[2])

        return Form(self.structure, tuple(map(slot, self.leaves, self.key[len(self.key) - len(self.leaves) :])))

    def rebuilt(self, leaves: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments, with these leaves."""
        return (tuple(leaves), {}) if self.structure is None else tree.unflatten(self.structure, leaves)

    def without_static(self) -> Arguments:
        args, kwargs = self.rebuilt(list(self.leaves))
        kept = {name: value for name, value in kwargs.items() if not isinstance(value, Static)}
        return Arguments(tuple(arg for arg in args if not isinstance(arg, Static)), kept, describes=True)

    def __str__(self) -> str:
        def shown(leaf: Any) -> str:
            if isinstance(leaf, ShapeDtype | Ref | Array) or hasattr(leaf, "__array__"):
                return f"{'Ref of ' if isinstance(leaf, Ref) else ''}{leaf.dtype} {tuple(map(plain, leaf.shape))}"
            return repr(leaf.value) if isinstance(leaf, Static) else type(leaf).__name__

        return ", ".join(map(shown, self.leaves)) + (f" in {self.structure}" if self.structure else "")


def _without_sizes(key: Any) -> Hashable:
    """A leaf's key with its rank in place of its shape. A static leaf's key is unchanged."""
    if len(key) == 3:
        return len(key[0]), key[1], key[2]
    return (key[0], len(key[1].shape), key[1].dtype, Ref) if len(key) == 2 else key


def both_spellings(
    function: Callable[..., Any], numbers: Sequence[int], names: Sequence[str], role: str
) -> tuple[set[int], set[str]]:
    """The positions and the names of these parameters, since a caller may pass each in either way."""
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
        raise ValueError(f"jit was told that {unknown[0]!r} is {role}, but {name_of(function)} has no such parameter.")
    pairs = [(number, name) for number, name in enumerate(positional) if number in numbers or name in names]
    return {*numbers, *(number for number, _ in pairs)}, {*names, *(name for _, name in pairs)}


def _traced(leaf: Any, describes: bool) -> tuple[Node, bool]:
    if describes and isinstance(leaf, ShapeDtype):
        return placeholder(tuple(symbol(str(n)) if isinstance(n, str) else n for n in leaf.shape), leaf.dtype), False
    if not is_numeric(leaf):
        raise DTypeError(
            f"jit traces arrays, numbers, refs and trees of them, but got {type(leaf).__name__}. "
            f"List that argument in static_argnums or static_argnames.{here()}"
        )
    return as_argument(leaf)
