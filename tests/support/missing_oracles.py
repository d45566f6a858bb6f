"""Stand-ins for the libraries that tests compare with. A test that calls one is skipped, and the others run."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

import pytest

ORACLES = ["gguf", "mpmath", "onnx", "onnxruntime", "scipy", "torch"]


class StandIn(ModuleType):
    def __getattr__(self, name):
        if name.startswith("_") or name == "pytestmark":
            raise AttributeError(name)
        return StandIn(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        pytest.skip(f"needs {self.__name__.partition('.')[0]}", allow_module_level=True)


class Finder:
    def __init__(self, missing):
        self.missing = missing

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self.missing else None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        """It has every name already."""


def stand_in_for_missing_oracles():
    if find_spec("cupy"):
        import_module("cupy")  # which looks for SciPy, and must not find a stand-in
    sys.meta_path.append(Finder([name for name in ORACLES if not find_spec(name)]))
