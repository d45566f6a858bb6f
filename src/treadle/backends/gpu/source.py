"""The text of one kernel, and the table of numbers that it reads when it runs."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from treadle.backends.gpu.dialects import GROUP
from treadle.compiler.schedule.costs import Value
from treadle.ir.dtypes import KIND, DType, bool_
from treadle.ir.shapes.sizes import Size

#: Indices are 32-bit if all stay below this, which leaves room for a loop's last step.
_NARROW_REACH = 1 << 30
_SHORT_LOOP = 8


def c_type(dtype: DType) -> str:
    return "bool" if dtype is bool_ else f"{KIND[dtype]}{8 * dtype.itemsize}"


class Source:
    """Code that a work-group runs together. In it `lane` numbers the threads, and `idx` is the type of an index."""

    def __init__(self, value: Value, specialize: bool) -> None:
        self.value, self.specialize = value, specialize
        self.words: list[int] = []
        #: The slots whose memory it takes as arguments, in order.
        self.slots: list[int] = []
        self._shared: dict[str, int] = {}
        self._reach = 0
        self._head: list[str] = []
        self._parts = [self._head, []]
        self._depth = self._head_depth = 1
        self._numbers = itertools.count()

    def finished(self) -> tuple[str, str]:
        """The kernel's name, which is a digest of its text, and that text."""
        bits = 32 if self._reach < _NARROW_REACH else 64
        memory = "".join(f", GLOBAL char* slot{number}" for number in range(len(self.slots)))
        lines = [
            f"(GLOBAL const i64* tables, i64 first_word{memory}) {{",
            f"  typedef i{bits} idx; typedef u{bits} uidx;",
            "  GLOBAL const i64* const table = tables + first_word;",
            "  const idx lane = LANE;",
            *(f"  SHARED u64 {name}[{-(-nbytes // 8)}];" for name, nbytes in self._shared.items()),
            *itertools.chain(*self._parts),
            "}\n",
        ]
        text = "\n".join(lines)
        name = f"k{hashlib.sha256(text.encode()).hexdigest()[:24]}"
        return name, f"KERNEL void {name}{text}"

    def do(self, statement: str) -> None:
        self._parts[-1].append("  " * self._depth + statement)

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def let(self, type_: str, expression: str) -> str:
        self.do(f"{type_} {(name := self.name())} = {expression};")
        return name

    def ahead(self, type_: str, expression: str) -> str:
        """As `let`, at the head of the present section and so outside its loops."""
        self._head.append(f"{'  ' * self._head_depth}{type_} const {(name := self.name())} = {expression};")
        return name

    def barrier(self) -> None:
        self.do("BARRIER;")

    @contextmanager
    def block(self, opening: str = "") -> Iterator[None]:
        self.do(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.do("}")

    @contextmanager
    def section(self) -> Iterator[None]:
        outer = self._head, self._head_depth
        with self.block():
            self._head, self._head_depth = [], self._depth
            self._parts += self._head, []
            yield
        self._head, self._head_depth = outer

    @contextmanager
    def loop(self, start: str | int, stop: str | int, step: str | int = 1) -> Iterator[str]:
        counter = self.name()
        if isinstance(stop, int) and stop <= _SHORT_LOOP:  # so that the arrays that it indexes can be registers
            self.do("#pragma unroll")
        with self.block(f"for (idx {counter} = {start}; {counter} < {stop}; {counter} += {step})"):
            yield counter

    @contextmanager
    def shared_out(self, begin: str | int, end: str) -> Iterator[str]:
        """A loop in which neighbouring threads take neighbouring steps."""
        with self.loop(f"{begin} + lane", end, GROUP) as counter:
            yield counter

    def word(self, number: int) -> str:
        """An int64 from the table."""
        self.words.append(number)
        return f"table[{len(self.words) - 1}]"

    def reaches(self, index: Size) -> None:
        self._reach = max(self._reach, abs(self.value(index)))

    def variable(self, size: Size) -> str:
        """An index that is not built into the code."""
        self.reaches(size)
        return self.ahead("idx", self.word(self.value(size)))

    def is_fixed(self, size: Size) -> bool:
        return isinstance(size, int) and (self.specialize or size in (-1, 0, 1))

    def size(self, size: Size) -> str:
        self.reaches(size)
        return f"((idx){size})" if self.is_fixed(size) else self.variable(size)

    def digits(self, number: str, extents: Sequence[Size]) -> list[str]:
        """The counters of nested loops at their step `number`."""
        digits: list[str] = []
        for extent in map(self.size, reversed(extents[1:])):
            digits.insert(0, self.let("idx", f"(uidx){number} % (uidx){extent}"))
            number = self.let("idx", f"(uidx){number} / (uidx){extent}")
        return [number, *digits] if extents else []

    def dot(self, counters: Sequence[str], strides: Sequence[Size]) -> str:
        pairs = [(counter, stride) for counter, stride in zip(counters, strides) if stride != 0]
        return (
            " + ".join(counter if stride == 1 else f"{counter} * {self.size(stride)}" for counter, stride in pairs)
            or "0"
        )

    def slot(self, slot: int) -> str:
        if slot not in self.slots:
            self.slots.append(slot)
        return f"slot{self.slots.index(slot)}"

    def shared(self, name: str, nbytes: int) -> str:
        """At least `nbytes` of shared memory. Its users take turns, with a barrier between."""
        self._shared[name] = max(self._shared.get(name, 8), nbytes)
        return f"(LOCAL char*){name}"
