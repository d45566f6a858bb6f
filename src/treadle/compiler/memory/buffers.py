"""Liveness, and from it which tensors may be written over others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from treadle.compiler.stages.kernel import Kernel
from treadle.compiler.stages.stage import Stage, Tensor
from treadle.ir.shapes.sizes import Size, at_most, exact_quotient


def propose_overwrites(
    stages: Sequence[Stage], outputs: Collection[Tensor], kept: Collection[Tensor], spare: Collection[Tensor]
) -> dict[Tensor, Tensor]:
    """Pair tensors with the tensors whose buffers they should reuse in place.

    A copy that is then updated wants its original, and an output wants a `spare` input that it is
    computed from element by element. The `kept` tensors must keep their values.
    """
    proposed: dict[Tensor, Tensor] = {}
    claimed: set[Tensor] = set()
    started: set[Tensor] = set()
    for stage in stages:
        target = stage.target
        if target not in started:
            for source, _ in stage.reads:
                updates_copy = stage.is_copy and source.size == target.size and source not in kept
                donates = source in spare and target in outputs and _fits(target, source)
                if (updates_copy or donates) and source not in claimed and stage.reads_in_step(source, target):
                    proposed[target] = source
                    claimed.add(source)
                    break
        started.add(target)
    return proposed


def _fits(output: Tensor, source: Tensor) -> bool:
    """Whether the source's buffer holds the output, without wasting more than the output's size."""
    return at_most(output.nbytes, source.nbytes) and at_most(source.nbytes, 2 * output.nbytes)


class Timeline:
    """When each tensor is touched, as (kernel, stage) positions in order."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.kernels = kernels
        self.touches: defaultdict[Tensor, list[tuple[int, int]]] = defaultdict(list)
        for k, kernel in enumerate(kernels):
            for s, stage in enumerate(kernel.stages):
                for tensor, _ in stage.accesses:
                    self.touches[tensor].append((k, s))

    def span(self, tensor: Tensor) -> tuple[int, int]:
        """The first and the last kernel to touch it."""
        touches = self.touches.get(tensor)
        return (touches[0][0], touches[-1][0]) if touches else (-1, -1)

    def may_overwrite(self, target: Tensor, source: Tensor) -> bool:
        """Whether `target` can reuse the buffer of `source` without changing any result."""
        if not self.touches.get(target) or self.span(source)[1] < self.span(target)[0]:
            return True
        k, s = self.touches[target][0]
        kernel = self.kernels[k]
        if self.touches[source][-1] > (k, s) or not kernel.stages[s].reads_in_step(source, target):
            return False
        if len(kernel.stages) == 1:
            return True
        # Other blocks of this kernel may not have been through its earlier stages yet.
        others = [(stage, a) for stage in kernel.stages[:s] for a in stage.accesses if a.tensor is source]
        parts: list[Size] = [kernel.written[target], *(stage.alignment(access) for stage, access in others)]
        aligned = all(exact_quotient(count, kernel.rows) is not None for count in parts)
        return not others or (aligned and target.nbytes == source.nbytes)


class Sharing(NamedTuple):
    #: For each tensor that lives in another's buffer, that buffer's owner: its home. A home has no home itself.
    homes: dict[Tensor, Tensor]
    #: For some outputs, an input whose buffer the caller may donate for it.
    donors: dict[Tensor, Tensor]


def share_buffers(
    timeline: Timeline,
    proposed: Mapping[Tensor, Tensor],
    inputs: Collection[Tensor],
    outputs: Sequence[Tensor],
    refs: Mapping[Tensor, Tensor],
    spare: Sequence[Tensor],
) -> Sharing:
    """Accept the proposals that are safe. `refs` maps a ref's new value to its old one."""
    safe = {t: s for t, s in proposed.items() if s not in inputs and timeline.may_overwrite(t, s)}
    homes: dict[Tensor, Tensor] = {}
    heads: dict[Tensor, Tensor] = {}  # the first tensor to be written in a home
    for home in safe.keys() - safe.values():
        head = home
        while head in safe:
            head = safe[head]
            homes[head] = home
        heads[home] = head

    donors: dict[Tensor, Tensor] = {}
    free = dict.fromkeys(spare)
    for output in outputs:
        head = heads.get(output, output)
        source = refs.get(output) or proposed.get(head)
        if source and (output in refs or source in free) and timeline.may_overwrite(head, source):
            donors[output] = source
            free.pop(source, None)

    # Any other output may take the buffer of an input that is finished with before it is begun.
    by_size: defaultdict[Size, list[Tensor]] = defaultdict(list)
    for source in sorted(free, key=lambda source: -timeline.span(source)[1]):
        by_size[source.nbytes].append(source)
    for output in outputs:
        sources = by_size.get(output.nbytes)
        wanting = output not in donors and output not in refs
        if wanting and sources and timeline.may_overwrite(heads.get(output, output), sources[-1]):
            donors[output] = sources.pop()
    return Sharing(homes, donors)
