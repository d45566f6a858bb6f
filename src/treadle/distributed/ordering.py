"""What keeps each rank's collectives in one order, backward passes included.

A collective reads and writes the effect token, which orders the forward pass. It also reads and writes the
token's shadow, the *baton*. Reverse mode seeds the baton's cotangent with the token, hands it back through the
transposed collectives from last to first, and stores it in the token again. So they are neither dropped nor
reordered, and a rank takes part in each, whether or not its own loss depends on it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from treadle.core import evaluation
from treadle.core.cells import Shadow, effect_token, from_shadow, to_shadow
from treadle.ir.graph.node import Node, result
from treadle.ir.scope import current
from treadle.ir.trace import Cell
from treadle.primitives.elementwise import add


class _Turn(Cell):
    """The token and the baton as one value, which is where a backward pass begins and ends.

    The token alone is an integer, so a second differentiation could not follow it into the first one's backward pass.
    """

    __slots__ = ("baton",)

    def __init__(self, baton: Cell) -> None:
        super().__init__(baton.value, shared=True)
        self.baton = baton

    def read(self) -> Node:
        return add(self.baton.read(), to_shadow(effect_token.read()))

    def write(self, value: Node) -> None:
        self.baton.write(value)
        effect_token.write(from_shadow(value, effect_token.type.dtype))


class _Baton(Shadow):
    __slots__ = ()

    def __init__(self, original: Cell) -> None:
        super().__init__(original)
        self.original = _Turn(self)

    def note_write(self, value: Node) -> None:
        if value.op is result and current.get().trace is None:
            _unchecked.append(value)
        super().note_write(value)


baton = effect_token.shadow(_Baton)

#: The baton as each call left it, until that call is known to have gone well. Nothing is kept without other ranks.
_unchecked: deque[Node] = deque(maxlen=0)


def watch_calls() -> None:
    global _unchecked
    _unchecked = deque()


def skipped() -> str | None:
    """Why an earlier call that holds collectives failed, if one did. It may have left some of them out."""
    while _unchecked:
        node = _unchecked[0]
        if node.op is not result:
            return "It could not be started."
        job = node.data.job if node.data else None
        is_done = node.data is not None and (job is None or job.is_retired or job.stream._queue.is_done(job))
        if job and (failure := job.rolled_back_by or (job.failures or {}).get(node.data.slot)):
            error = failure.report()
            return f"{type(error).__name__}: {error}"
        if not is_done:
            break
        _unchecked.popleft()
    return None


def complete(nodes: Iterable[Node | None] = ()) -> None:
    """Finish the collectives that have been recorded, and then compute the nodes."""
    evaluation.compute([effect_token.read()])
    evaluation.compute(list(filter(None, nodes)))
