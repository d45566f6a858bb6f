"""What the executables of the backends that generate code have in common. None of it needs the compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from treadle.ir.graph.instances import node_with_sizes
from treadle.ir.graph.node import Bundle, NDArray, Node, Type
from treadle.ir.shapes.sizes import Size, resolve
from treadle.rewrites.interpreter import run_node
from treadle.runtime.backend import Executable

#: About 50 ms on one core.
SHORT_CYCLES = 150_000_000


class CompiledExecutable(Executable):
    sizes: Mapping[str, int]
    #: (output, donor, the output's bytes up to which the donor is declined), for each donation that a call may take.
    offers: Sequence[Sequence[int]]

    def choose_donors(self) -> None:
        """Decides by the present `output_bytes`, which a dynamic call changes."""
        self.donors = {slot: donor for slot, donor, small in self.offers if self.output_bytes[slot] > small}

    def value(self, size: Size) -> int:
        return resolve(size, self.sizes)

    def host_types(self, node: Node) -> tuple[list[Type], list[Type]]:
        """The types of what a host step writes, and of what it reads."""
        written = node.types if isinstance(node, Bundle) else [node.type]
        first, second = (
            [Type(tuple(map(self.value, shape)), dtype) for shape, dtype in types]
            for types in (written, [x.type for x in node.inputs])
        )
        return first, second

    def host_results(self, node: Node, operands: Sequence[NDArray]) -> list[NDArray]:
        return run_node(node_with_sizes(node, self.sizes) if self.sizes else node, operands)
