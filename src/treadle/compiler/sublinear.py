"""The settings of the search for what to compute again, which is in `memory_search.py`."""

from __future__ import annotations

from dataclasses import dataclass, fields
from numbers import Integral


@dataclass(frozen=True)
class SublinearMemoryConfig:
    """An option of `jit` for gradient checkpointing: recompute values, so that a call needs less memory.

    With a `budget` in bytes, the plan is the one found with the least repeated work that fits. Otherwise it is the
    one with the least memory that repeats the forward pass at most once, or the cheapest within `lb_memory_mb`.
    It tries `thresh_nr_try` sizes of segment, and then `genetic_nr_iter` generations of `genetic_pool_size` plans.
    """

    budget: int | None = None
    thresh_nr_try: int = 10
    genetic_nr_iter: int = 0
    genetic_pool_size: int = 20
    lb_memory_mb: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0
            if not is_count and (field.name, value) != ("budget", None):
                raise ValueError(f"{field.name} must be an integer that is not negative, but got {value!r}.")
