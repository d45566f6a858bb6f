"""Arrays in files. docs/files.md specifies what is stored."""

from treadle.storage.files import load, save

__all__ = ["load", "save"]
