"""The options of `jit`."""

from __future__ import annotations

from dataclasses import dataclass, fields

from treadle.compiler.sublinear import SublinearMemoryConfig
from treadle.program.dynamic_axes import DynamicAxes


@dataclass(frozen=True)
class JitOptions:
    symbolic: bool = True
    dynamic: bool | DynamicAxes = False
    guards: bool = True
    opt_level: int = 0
    profiling: bool = False
    sublinear_memory_config: SublinearMemoryConfig | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type == "bool" and value not in (False, True):
                raise TypeError(f"jit needs {field.name} to be True or False, but got {value!r}.")
        if not isinstance(config := self.sublinear_memory_config, SublinearMemoryConfig | None):
            raise TypeError(f"jit needs sublinear_memory_config to be a SublinearMemoryConfig, but got {config!r}.")
        if self.opt_level not in (0, 1):
            raise ValueError(f"jit needs opt_level to be 0 or 1, but got {self.opt_level!r}.")
