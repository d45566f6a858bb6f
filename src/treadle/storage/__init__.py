"""Arrays in files. docs/files.md specifies what is stored."""

from treadle.storage.files import load, load_metadata, save

__all__ = ["load", "load_metadata", "save"]
