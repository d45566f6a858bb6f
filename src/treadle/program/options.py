"""The options of `jit`."""

from __future__ import annotations

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class JitOptions:
    symbolic: bool = True
    dynamic: bool = False
    guards: bool = True
    opt_level: int = 0
    profiling: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type == "bool" and value not in (False, True):
                raise TypeError(f"jit needs {field.name} to be True or False, but got {value!r}.")
        if self.opt_level not in (0, 1):
            raise ValueError(f"jit needs opt_level to be 0 or 1, but got {self.opt_level!r}.")
