"""The scalar language as C."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle.backends.complex_functions import COMPLEX_FUNCTIONS
from treadle.backends.gpu.source import Source, c_type
from treadle.backends.number_formats import (
    COMPLEX_ARITHMETIC,
    bfloat16_bits,
    from_bfloat16_bits,
    joined,
    parts,
    rounded_to_odd,
)
from treadle.ir import dtypes
from treadle.ir.dtypes import KIND, UNSIGNED, DType, Number, bfloat16, bool_, float16, float32, uint8, uint16
from treadle.ir.loops.scalar import Scalar

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS = {"div": "/", "rem": "%", "shr": ">>", "and": "&", "or": "|", "xor": "^"}
#: C leaves the overflow of signed integers undefined, so these are done without a sign.
_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}


class Term(Scalar):
    """A variable or a literal for each real part of a value. Narrow floats are float32 until they are stored."""

    def __init__(self, source: Source, dtype: DType, *names: str) -> None:
        self.source, self.dtype, self.names = source, dtype, names

    def __str__(self) -> str:
        (name,) = self.names
        return name

    @staticmethod
    def computed(source: Source, dtype: DType, *expressions: str) -> Term:
        type_ = c_type(dtypes.real_dtype(dtype))
        return Term(source, dtype, *(source.let(type_, expression) for expression in expressions))

    @staticmethod
    def of(source: Source, value: Number, dtype: DType) -> Term:
        dtype = dtypes.accumulator(dtype)
        numbers = (value.real, value.imag) if dtypes.is_complex(dtype) else (value.real,)
        return Term(source, dtype, *(_spelled(number, dtypes.real_dtype(dtype)) for number in numbers))

    def literal(self, value: Number, dtype: DType | None = None) -> Term:
        return Term.of(self.source, value, self.dtype if dtype is None else dtype)

    def _coerced(self, other: Term | Number) -> Term:
        return other if isinstance(other, Term) else self.literal(other)

    def _let(self, expression: str, dtype: DType | None = None) -> Term:
        return Term.computed(self.source, self.dtype if dtype is None else dtype, expression)

    def mutable(self) -> Term:
        """A copy that can be assigned to."""
        return Term.computed(self.source, self.dtype, *self.names)

    def assign(self, value: Term) -> None:
        for name, new in zip(self.names, value.names, strict=True):
            self.source.do(f"{name} = {new};")

    def apply(self, op: str, *others: Term | Number) -> Term:
        operands, kind = [self, *map(self._coerced, others)], KIND[self.dtype]
        assert all(x.dtype is self.dtype for x in operands), f"{op} of {[x.dtype for x in operands]}"
        if op == "complex":
            return Term(self.source, dtypes.complex_dtype(self.dtype), *map(str, operands))
        if op in ("real", "imag"):
            return Term(self.source, dtypes.real_dtype(self.dtype), self.names[op == "imag"])
        if kind == "c":
            return (COMPLEX_ARITHMETIC.get(op) or COMPLEX_FUNCTIONS[op])(*operands)
        if op in _COMPARISONS:
            return self._let(f"{self} {_COMPARISONS[op]} {operands[1]}", bool_)
        if op == "neg":
            return self._let(f"-{self}") if kind == "f" else 0 - self
        if op == "abs" and kind != "f":
            return (self < 0).select(-self, self) if kind == "i" else self
        if op in _WRAPPING and kind in "iu":
            wide = "u64" if self.dtype.itemsize == 8 else "u32"
            return self._let(f"({c_type(self.dtype)})(({wide}){self} {_WRAPPING[op]} ({wide}){operands[1]})")
        if symbol := _WRAPPING.get(op) or _OPERATORS.get(op):
            return self._let(f"{self} {symbol} {operands[1]}")
        return self._let(f"{'fabs' if op == 'abs' else op}({', '.join(map(str, operands))})")

    def select(self, if_true: Term | Number, if_false: Term | Number) -> Term:
        typed = if_true if isinstance(if_true, Term) else if_false
        assert isinstance(typed, Term)
        pairs = zip(typed._coerced(if_true).names, typed._coerced(if_false).names)
        return Term.computed(self.source, typed.dtype, *(f"{self} ? {first} : {second}" for first, second in pairs))

    def branch(self, then: Callable[[], Sequence[Term]], otherwise: Sequence[Term]) -> Sequence[Term]:
        results = [value.mutable() for value in otherwise]
        with self.source.block(f"if ({self})"):
            _assign_all(results, then())
        return results

    def iterate(self, step: Callable[..., Sequence[Term]], state: Sequence[Term], limit: int) -> Sequence[Term]:
        going, counter, *carried = (value.mutable() for value in (self, state[0].literal(1), *state))
        with self.source.block(f"for (; {going} && {counter} <= {limit}; {counter} += 1)"):
            _assign_all([going, *carried], step(counter, *carried))
        return carried

    def bitcast(self, dtype: DType) -> Term:
        bits = c_type(UNSIGNED[dtype.itemsize])
        word = f"bits_of_{c_type(self.dtype)}({self})" if KIND[self.dtype] == "f" else f"({bits}){self}"
        return self._let(
            f"{c_type(dtype)}_with_bits({word})" if KIND[dtype] == "f" else f"({c_type(dtype)}){word}", dtype
        )

    def cast(self, dtype: DType) -> Term:
        if dtypes.is_narrow(dtype):
            return self.to_memory(dtype).from_memory(dtype)
        if dtype is self.dtype:
            return self
        if dtype is bool_:
            return self.ne(0)
        if dtypes.is_complex(dtype):
            real, imag = parts(self) if dtypes.is_complex(self.dtype) else (self, self.literal(0))
            return joined(real.cast(dtypes.real_dtype(dtype)), imag.cast(dtypes.real_dtype(dtype)))
        converted = f"({c_type(dtype)}){self}"
        if dtypes.is_float(self.dtype) and dtypes.is_integer(dtype):
            for bound, beyond in zip(dtypes.bounds(dtype), ("<=", ">=")):
                converted = f"{self} {beyond} {self.literal(bound)} ? {self.literal(bound, dtype)} : {converted}"
            converted = f"{self} != {self} ? {self.literal(0, dtype)} : {converted}"
        return self._let(converted, dtype)

    def to_memory(self, dtype: DType) -> Term:
        """What an array of `dtype` holds for this value."""
        if dtype is float16:
            return self._let(f"bits_of_half({rounded_to_odd(self)})", uint16)
        return bfloat16_bits(self) if dtype is bfloat16 else self

    def from_memory(self, dtype: DType) -> Term:
        if dtype is float16:
            return self._let(f"half_with_bits({self})", float32)
        return from_bfloat16_bits(self) if dtype is bfloat16 else self.ne(0) if dtype is bool_ else self


def _assign_all(variables: Sequence[Term], values: Sequence[Term]) -> None:
    """Assign by way of copies, since a value may itself be one of the variables."""
    for variable, value in zip(variables, [value.mutable() for value in values], strict=True):
        variable.assign(value)


def _spelled(value: Number, dtype: DType) -> str:
    if dtype is bool_:
        return str(bool(value)).lower()
    if KIND[dtype] == "f":
        bits = dtype.type(value).view(UNSIGNED[dtype.itemsize])
        return f"{c_type(dtype)}_with_bits({_spelled(bits, UNSIGNED[dtype.itemsize])})"
    return f"(({c_type(dtype)}){int(value.real) % 2**64:#x}UL)"


def held_as(dtype: DType) -> DType:
    """The real dtype in which memory holds elements of this dtype."""
    return uint16 if dtypes.is_narrow(dtype) else uint8 if dtype is bool_ else dtypes.real_dtype(dtype)


class Pointer(NamedTuple):
    """Elements in memory. `shift` is added to every index."""

    source: Source
    dtype: DType
    name: str
    is_shared: bool = False
    shift: str = ""

    @classmethod
    def at(cls, source: Source, dtype: DType, address: str, is_shared: bool = False, shift: str = "") -> Pointer:
        type_ = f"{'LOCAL' if is_shared else 'GLOBAL'} {c_type(held_as(dtype))}*"
        return cls(source, dtype, source.ahead(type_, f"({type_})({address})"), is_shared, shift)

    def _elements(self, index: str) -> list[str]:
        index = f"{index} + {self.shift}" if self.shift else index
        if dtypes.is_complex(self.dtype):
            return [f"{self.name}[2 * ({index}) + {part}]" for part in (0, 1)]
        return [f"{self.name}[{index}]"]

    def load(self, index: str, guard: Term | str | None = None) -> Term:
        """Load an element. If the guard is false, the result is zero and nothing is accessed."""
        elements = [x if guard is None else f"{guard} ? {x} : 0" for x in self._elements(index)]
        dtype = self.dtype if dtypes.is_complex(self.dtype) else held_as(self.dtype)
        return Term.computed(self.source, dtype, *elements).from_memory(self.dtype)

    def store(self, index: str, value: Term) -> None:
        for element, name in zip(self._elements(index), value.to_memory(self.dtype).names, strict=True):
            self.source.do(f"{element} = {name};")
