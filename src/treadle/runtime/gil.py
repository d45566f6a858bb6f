"""Keeping the GIL on a free-threaded Python. Without it, a reference count can be read too low, and a buffer that is
still in use would be overwritten. The transactions of `ir/interrupts.py` need it too."""

import sys
import warnings
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ExtensionFileLoader, ModuleSpec


def _load_extension_that_needs_it() -> None:
    """CPython ships one for its own tests, which is empty."""
    name, path = "_testmultiphase_null_slots", str(import_module("_testmultiphase").__file__)
    ExtensionFileLoader(name, path).create_module(ModuleSpec(name, None, origin=path))


def keep_gil() -> None:
    """Python turns it on for good when an extension needs it, and has no other way to ask."""
    is_on = getattr(sys, "_is_gil_enabled", lambda: True)
    if not is_on():
        with suppress(ImportError), warnings.catch_warnings(action="ignore"):
            _load_extension_that_needs_it()
        if not is_on():
            raise ImportError("Treadle needs the GIL. Run Python with PYTHON_GIL=1, or with -X gil=1.")
        warnings.warn("Treadle has enabled the GIL. PYTHON_GIL=1 does so without this warning.", RuntimeWarning, 1)
