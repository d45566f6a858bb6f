"""Each op beside an oracle for it, a family a file. test_ops.py generates its tests from this."""

from importlib import import_module
from pkgutil import iter_modules

_FAMILIES = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__) if module.name != "row"]
OPS = {name: op for family in _FAMILIES for name, op in family.OPS.items()}
assert len(OPS) == sum(len(family.OPS) for family in _FAMILIES), "two rows have one name"
