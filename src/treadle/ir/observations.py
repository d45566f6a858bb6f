"""The Python state that a trace looked at, so that a later call can tell whether the trace is stale."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from functools import partial
from itertools import compress, repeat
from typing import Any

import numpy as np

from treadle.ir.keys import value_key

#: Gives the present value of one piece of state. It is written in C, since each call of a program runs them all.
Probe = partial[Any]

_MISSING = object()
_PLAIN = (bool, int, float, complex, str, bytes, np.generic, np.dtype)


class Observations:
    """The Python state that one trace read. Each piece has a key, such as the id of its owner and its name."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, tuple[Probe, Any]] = {}
        self._assigned: set[Hashable] = set()
        #: Most probes look up an item. Those are kept as columns, which take far fewer cache misses to go through.
        self._tables: list[dict[Any, Any]] = []
        self._names: list[Hashable] = []
        self._probes: list[Probe] = []
        self._values: list[Any] = []

    def __bool__(self) -> bool:
        return bool(self._seen)

    def note(self, key: Hashable, probe: Probe) -> bool:
        """Remember what the probe gives now. Returns whether the key is new."""
        if key in self._seen or key in self._assigned:
            return False
        self._seen[key] = probe, probe()
        return True

    def note_item(self, table: dict[Any, Any], name: Hashable) -> bool:
        """`note` an item of a dict, or its absence."""
        return self.note((id(table), name), partial(dict.get, table, name, _MISSING))

    def note_assignment(self, table: dict[Any, Any], name: Hashable) -> None:
        """Record that the trace assigned this item, so that its later reads of it are not dependencies."""
        self._assigned.add((id(table), name))

    def close(self) -> None:
        """Forget whatever the function itself has changed, such as a count of its calls. It would never hold again."""
        self._seen = {key: (probe, old) for key, (probe, old) in self._seen.items() if _is_same(probe(), old)}
        items = [(probe, old) for probe, old in self._seen.values() if probe.func is dict.get]
        others = [(probe, old) for probe, old in self._seen.values() if probe.func is not dict.get]
        self._tables, self._names = ([probe.args[position] for probe, _ in items] for position in (0, 1))
        self._probes, self._values = [probe for probe, _ in others], [old for _, old in items + others]
        self._assigned.clear()

    def hold(self) -> bool:
        """Whether all the observed state is unchanged. Call it only after `close`."""
        now = [*map(dict.get, self._tables, self._names, repeat(_MISSING)), *map(operator.call, self._probes)]
        changed = [*map(operator.is_not, now, self._values)]
        if True not in changed:
            return True
        if is_same := all(map(_is_same, compress(now, changed), compress(self._values, changed))):
            self._values = now
        return is_same

    def include(self, other: Observations) -> None:
        """Add another trace's observations, because this trace calls its program."""
        for key, (probe, _) in other._seen.items():
            self.note(key, probe)


def _is_same(new: Any, old: Any) -> bool:
    """Whether an observed value is unchanged. Lists and dicts compare by identity, as their items are observed too."""
    if isinstance(new, tuple) and type(new) is type(old):
        return len(new) == len(old) and all(map(_is_same, new, old))
    return new is old or (isinstance(new, _PLAIN) and value_key(new) == value_key(old))
