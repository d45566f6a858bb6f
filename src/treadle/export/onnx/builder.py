"""An ONNX graph as it is being written: its names, constants, sizes and subgraphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import add, mul
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper

from treadle.export.onnx.tensors import Tensor
from treadle.ir.dtypes import DType, Number, accumulator, bool_, int32, int64
from treadle.ir.graph.leaves import Literal
from treadle.ir.graph.node import NDArray, Node, Type
from treadle.ir.shapes.polynomials import Operation
from treadle.ir.shapes.sizes import Size, Terms, simplest, terms_of


class Builder:
    def __init__(self) -> None:
        #: The nodes of the main graph, and then those of each subgraph that is open.
        self._levels: list[list[NodeProto]] = [[]]
        self._taken: set[str] = set()
        self._repeats: Counter[str] = Counter()
        self._constants: dict[tuple[Any, ...], Tensor] = {}
        self._sizes: dict[Terms, Tensor] = {}
        self._types: dict[str, Type] = {}
        self.initializers: dict[str, NDArray] = {}
        self.operators: set[str] = set()
        #: What new nodes are named after.
        self.label = ""
        #: What each of the program's nodes has become, and each named size.
        self.values: dict[Node, Tensor] = {}
        self.named_sizes: dict[str, Tensor] = {}

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._taken.add(name)
        return name

    def emit(self, op: str, inputs: Sequence[Tensor | None], dtypes: Iterable[DType], **attrs: Any) -> list[Tensor]:
        """One node, with results of these dtypes. None is an optional input that is left out."""
        name = self.unique(f"{self.label}/{op}")
        results = [Tensor(self, self.unique(f"{name}:{n}"), dtype) for n, dtype in enumerate(dtypes)]
        operands = ["" if x is None else x.name for x in inputs]
        self._levels[-1].append(helper.make_node(op, operands, [y.name for y in results], name, **attrs))
        return results

    def renamed(self, x: Tensor, name: str) -> Tensor:
        self._levels[-1].append(helper.make_node("Identity", [x.name], [name], self.unique(f"{name}/Identity")))
        return Tensor(self, name, x.dtype)

    def annotate(self, x: Tensor, node: Node) -> None:
        """Declare a shape, which runtimes may not be able to infer, and which the checker verifies if it can."""
        self._types[x.name] = Type(node.shape, x.dtype)

    def constant(self, array: NDArray) -> Tensor:
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = self.unique("constant")
            self.initializers[name] = array
            self._constants[key] = Tensor(self, name, array.dtype, array)
        return self._constants[key]

    def scalar(self, value: Number, dtype: DType) -> Tensor:
        return self.constant(Literal.of(value, dtype).array.astype(accumulator(dtype)))

    def size(self, size: Size) -> Tensor:
        """A size as an int64 scalar."""
        return self._polynomial(terms_of(size))

    def sizes(self, sizes: Iterable[Size]) -> Tensor:
        """Sizes as an int64 vector."""
        sizes = [simplest(size) for size in sizes]
        if all(isinstance(size, int) for size in sizes):
            return self.constant(np.array(sizes, int64))
        parts = [self.sizes([s]) if isinstance(s, int) else self.size(s).reshape([1]) for s in sizes]
        return parts[0].op("Concat", *parts[1:], axis=0)

    def _polynomial(self, terms: Terms) -> Tensor:
        """A polynomial's value. It is computed once, in the main graph, where every subgraph can see it."""
        if not any(monomial for monomial, _ in terms):
            return self.scalar(sum(scale for _, scale in terms), int64)
        if terms not in self._sizes:
            outer = self._levels, self.label
            self._levels, self.label = self._levels[:1], "sizes"
            products = [
                reduce(mul, [*map(self._factor, monomial), *[self.size(scale)] * (scale != 1 or not monomial)])
                for monomial, scale in sorted(terms, key=repr)
            ]
            self._sizes[terms] = reduce(add, products)
            self._levels, self.label = outer
        return self._sizes[terms]

    def _factor(self, factor: str) -> Tensor:
        if not isinstance(factor, Operation):
            return self.named_sizes[factor]
        left, right = self._polynomial(factor.left), self._polynomial(factor.right)
        # No operand is negative, so it does not matter which way a division rounds.
        return left.op({"//": "Div", "min": "Min", "max": "Max"}[factor.kind], right)

    def iota(self, size: Size) -> Tensor:
        return self.size(0).op("Range", self.size(size), self.size(1))

    def alarm(self, broken: Tensor, message: str) -> Tensor:
        """An int32 zero, but if the boolean scalar is true, the run fails in a node that is named by the message.

        ONNX has no assertion, but it makes an error of an index that is out of range.
        """
        index, label = broken.cast(int64), self.label
        self.label = f"{label}: {message}"
        zero = self.constant(np.zeros(1, int32)).op("Gather", index)
        self.label = label
        return zero

    def subgraph(self, types: Sequence[Type], results: Sequence[Type], body: Callable[..., list[Tensor]]) -> GraphProto:
        """The graph of a function of tensors, which may also use those that are outside it."""
        label = self.label
        inputs = [Tensor(self, self.unique(f"{label}/input"), accumulator(dtype)) for _, dtype in types]
        self._levels.append([])
        values = body(*inputs)
        self.label = label
        outputs = [x.op("Identity") for x in values]
        declared = (
            [described(x.name, Type(shape, x.dtype)) for x, (shape, _) in zip(*pair, strict=True)]
            for pair in ((inputs, types), (outputs, results))
        )
        return self.close(self.unique(f"{label}/graph"), *declared)

    def shapeless_loop_body(self, carries: Sequence[DType], body: Callable[..., list[Tensor]]) -> GraphProto:
        """The graph of a `Loop` whose carries have no declared shape, since broadcasting may enlarge them."""
        graph = self.subgraph(
            [Type((), d) for d in (int64, bool_, *carries)], [Type((), d) for d in (bool_, *carries)], body
        )
        for carry in (*graph.input[2:], *graph.output[1:]):
            carry.type.tensor_type.ClearField("shape")
        return graph

    def close(self, name: str, inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]) -> GraphProto:
        """The innermost open graph, with only the nodes and initializers that its outputs need."""
        needed, nodes = {x.name for x in (*inputs, *outputs)}, []
        for node in reversed(self._levels.pop()):
            if not needed.isdisjoint(node.output):
                needed.update(_operands(node))
                self.operators.add(node.op_type)
                nodes.append(node)
        nodes.reverse()
        known = [described(y, self._types[y]) for node in nodes for y in node.output if y in self._types]
        graph = helper.make_graph(nodes, name, inputs, outputs, value_info=known)
        if not self._levels:
            graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in self.initializers.items() if n in needed)
        return graph


def _operands(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _operands(inner)


def described(name: str, type_: Type, *, names_sizes: bool = False) -> ValueInfoProto:
    """A value's type declaration. Inner values leave named sizes unknown, so that a runtime assumes no guard."""
    sizes = [s if isinstance(s, int) else repr(s) if names_sizes else None for s in map(simplest, type_.shape)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(type_.dtype), sizes)
