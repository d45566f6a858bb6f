"""Where earlier releases defined what is public, since a pickle names a function or a class by its module."""

from __future__ import annotations

import sys
from operator import attrgetter
from types import ModuleType

#: For each module of a release, the public names that it defined and that are now defined elsewhere.
_MOVED = {
    "treadle.core.control": (
        *("eval", "async_eval", "synchronize", "set_num_threads", "clear_cache", "set_cache_limit", "set_memory_limit"),
        *("get_active_memory", "get_cache_memory", "get_peak_memory", "reset_peak_memory"),
    ),
    "treadle.ir.graph": ("Graph",),
    "treadle.ir.node": ("Node",),
    "treadle.nn.attending": ("nn.attention",),
    "treadle.ops.indexing": ("segment_sum",),
    "treadle.ops.vectors": ("cross",),
    "treadle.shipping": ("load_program",),
}


def keep_old_names() -> None:
    """Put each back in its old module, or in a stand-in if that is gone. Call it once all else is imported."""
    for module, names in _MOVED.items():
        home = sys.modules.setdefault(module, ModuleType(module))
        for name in names:
            setattr(home, name.rpartition(".")[2], attrgetter(name)(sys.modules["treadle"]))
