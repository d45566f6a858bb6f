"""LLVM text as functions with structured control flow. `values` and `pointers` have what they compute with."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from treadle.backends.cpu.llvm.pointers import Pointer
from treadle.backends.cpu.llvm.target import Target
from treadle.backends.cpu.llvm.values import Value, llvm_type
from treadle.ir.dtypes import DType, Number, int64

R = TypeVar("R")


class MathLibrary(NamedTuple):
    """The operations of the scalar language that are no single instruction, by name."""

    real: Mapping[str, Callable[..., Value]] = {}
    complex: Mapping[str, Callable[..., Value]] = {}


class Module:
    def __init__(self, target: Target, library: MathLibrary | None = None) -> None:
        """Its code may use AVX with 32 `vector_bytes` and AVX-512 with 64, and the `dot_products`."""
        self.target, self.vector_bytes, self.dot_products = target, target.vector_bytes, target.dot_products
        self.library = library or MathLibrary()
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}

    def function(self, name: str, parameters: int, *, exported: bool = True) -> Function:
        """A function of int64s that returns one. Addresses travel as int64 too."""
        self.functions.append(Function(self, name, parameters, exported))
        return self.functions[-1]

    def helper(self, name: str, record: Callable[..., R]) -> tuple[Function, R]:
        """An internal function whose arguments are the fields of a named tuple, and that tuple of its parameters."""
        function = self.function(name, len(record._fields), exported=False)  # type: ignore[attr-defined]
        return function, record(*function.parameters)

    def __str__(self) -> str:
        return "\n".join((*self.declarations.values(), *map(str, self.functions)))


class Variable:
    """A value that changes. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._like = initial
        self._slots = [(part, initial.function.reserve(part.type)) for part in initial.parts]
        self.set(initial)

    def get(self) -> Value:
        return Value.of_parts(*(like.emit(f"load {like.type}, ptr {slot}") for like, slot in self._slots))

    def set(self, value: Value | Number) -> None:
        for part, (_, slot) in zip(self._like.coerce(value).spread(self._like.lanes).parts, self._slots):
            part.function.do(f"store {part}, ptr {slot}")


class Function:
    def __init__(self, module: Module, name: str, parameters: int, exported: bool) -> None:
        self.module, self.system = module, module.target.system
        self.name = name
        self.parameters = [Value(self, f"%p{position}", int64) for position in range(parameters)]
        self._linkage = "" if exported else "internal "
        self._reservations: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._unseen_zero: Value | None = None

    def __str__(self) -> str:
        header = f"define {self._linkage}i64 @{self.name}({', '.join(map(str, self.parameters))}) nounwind {{"
        return "\n  ".join((header, *self._reservations, *self._lines, "ret i64 0")) + "\n}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def compute(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def reserve(self, type_: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._reservations.append(f"{name} = alloca {type_}")
        return name

    def array(self, dtype: DType, length: int) -> Pointer:
        """Memory on the stack."""
        return Pointer(self, self.reserve(f"[{length} x {llvm_type(dtype)}]"), dtype)

    def zeros(self, dtype: DType, length: int) -> Pointer:
        """Constant memory to read in place of what must not be."""
        name = f"@zeros{(nbytes := length * dtype.itemsize)}"
        self.module.declarations.setdefault(name, f"{name} = private constant [{nbytes} x i8] zeroinitializer, align 8")
        return Pointer(self, name, dtype)

    def hidden(self, value: Value) -> Value:
        """An int64 whose value LLVM cannot see. No mask may be a constant, or a masked load can become a whole one."""
        if value.known is None:
            return value
        if self._unseen_zero is None:
            self._unseen_zero = Value(self, f"%v{next(self._numbers)}", int64)
            self._reservations.append(f"{self._unseen_zero.name} = load volatile i64, {self.zeros(int64, 1)}")
        return self._unseen_zero + value

    def scheduling_barrier(self) -> None:
        """LLVM moves no load across this. It costs no instruction."""
        self.do('fence syncscope("singlethread") seq_cst')

    def pointer_at(self, address: Value, dtype: DType) -> Pointer:
        return Pointer(self, self.compute(f"inttoptr {address} to ptr"), dtype)

    def constant(self, value: Number, dtype: DType = int64) -> Value:
        return Value.of(self, value, dtype)

    def word(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.constant(value)

    def external(self, name: str, returns: str, arguments: Sequence[Value | Pointer | str]) -> str:
        """Call an intrinsic or a function of the C library. A string argument is a type and a value."""
        types = [x.rsplit(" ", 1)[0] if isinstance(x, str) else x.type for x in arguments]
        self.module.declarations.setdefault(name, f"declare {returns} @{name}({', '.join(types)})")
        call = f"call {returns} @{name}({', '.join(map(str, arguments))})"
        if returns != "void":
            return self.compute(call)
        self.do(call)
        return ""

    def call(self, callee: Function | Value, *arguments: Value | Pointer | int) -> Value:
        """Call a function of this module, or one at an address."""
        words = [x.address() if isinstance(x, Pointer) else self.word(x) for x in arguments]
        name = f"@{callee.name}" if isinstance(callee, Function) else callee.pointer(int64).name
        return Value(self, self.compute(f"call i64 {name}({', '.join(map(str, words))})"), int64)

    def ret(self, value: Value | int = 0) -> None:
        """Emit a return."""
        self.do(f"ret {self.word(value)}")
        self._begin(self._label())

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _begin(self, label: str) -> None:
        self.do(f"{label}:")

    def _fall_into(self, label: str, after: str | None = None) -> None:
        self.do(f"br label %{label}")
        self._begin(after or label)

    def _proceed_if(self, condition: Value, otherwise: str, hint: str = "") -> None:
        label = self._label()
        self.do(f"br {condition}, label %{label}, label %{otherwise}{hint}")
        self._begin(label)

    @contextmanager
    def when(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        end = self._label()
        self._proceed_if(condition, end, ', !prof !{!"branch_weights", i32 1, i32 4096}' if rarely else "")
        yield
        self._fall_into(end)

    def either(self, condition: Value, if_true: Callable[[], object], if_false: Callable[[], object]) -> None:
        if condition.known is not None:
            (if_true if condition.known else if_false)()
            return
        otherwise, end = self._label(), self._label()
        self._proceed_if(condition, otherwise)
        if_true()
        self._fall_into(end, otherwise)
        if_false()
        self._fall_into(end)

    def chosen(self, condition: Value, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
        """One of two values, of which only that one is computed."""
        if condition.known is not None:
            return if_true() if condition.known else if_false()
        results: list[Variable] = []

        def keep(value: Value) -> None:
            if results:
                results[0].set(value)
            else:
                results.append(Variable(value))

        self.either(condition, lambda: keep(if_true()), lambda: keep(if_false()))
        return results[0].get()

    def branch_lanes(self, mask: Value, then: Callable[[], Sequence[Value]], otherwise: Sequence[Value]) -> list[Value]:
        """`Scalar.branch`, which skips `then` if no lane of the mask is set."""
        results: list[Variable] = []

        def compute() -> None:
            results.extend(Variable(mask.select(*pair)) for pair in zip(then(), otherwise, strict=True))

        self.either(mask.any(), compute, lambda: list(map(Variable.set, results, otherwise)))
        return [result.get() for result in results]

    def iterate_lanes(
        self, mask: Value, step: Callable[..., Sequence[Value]], state: Sequence[Value], limit: int
    ) -> list[Value]:
        """`Scalar.iterate`. A lane that has finished keeps its state, so that its neighbours cannot change its bits."""
        lanes = max(mask.lanes, *(value.lanes for value in state))
        going, *carried = (Variable(value.spread(lanes)) for value in (mask, *state))
        counter = Variable(state[0].literal(1))
        with self.repeat(lambda: going.get().any() & (counter.get() <= limit)):
            active, before = going.get(), [variable.get() for variable in carried]
            goes_on, *after = step(counter.get(), *before)
            for variable, new, old in zip(carried, after, before, strict=True):
                variable.set(active.select(new, old))
            going.set(active & goes_on)
            counter.set(counter.get() + 1)
        return [variable.get() for variable in carried]

    @contextmanager
    def repeat(self, condition: Callable[[], Value] | None = None) -> Iterator[None]:
        """Loop while the condition holds, or until the body returns."""
        top, end = self._label(), self._label()
        self._fall_into(top)
        if condition is not None:
            self._proceed_if(condition(), end)
        yield
        self._fall_into(top, end)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """`for i in range(start, stop, step)`, with the test at the bottom."""
        counter = Variable(self.word(start))
        with self.when(self.word(start) < stop):
            top, end = self._label(), self._label()
            self._fall_into(top)
            index = counter.get()
            yield index
            following = index.emit(f"add nsw {index}, {self.word(step).name}")
            counter.set(following)
            self.do(f"br {following < stop}, label %{top}, label %{end}")
            self._begin(end)

    def vectors(self, count: Value, lanes: int, body: Callable[[Value, Value | None], object]) -> None:
        """Call `body(position, mask)` for the vectors of `count` elements. Only a ragged last one has a mask."""
        whole = count & -lanes
        with self.loop(0, whole, lanes) as position:
            body(position, None)
        with self.when(whole < count):
            body(whole, (count - whole).first_lanes(lanes))
