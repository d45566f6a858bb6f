"""What the examples that draw a plot share."""

import argparse
from pathlib import Path


def plot_path(description: str | None, default: str) -> Path:
    """Where the command line says to draw. A missing directory is an error now, and not after the work."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--plot", type=Path, default=Path(default), help="where to draw (default: %(default)s)")
    path: Path = parser.parse_args().plot
    if not path.parent.is_dir():
        parser.error(f"there is no directory {path.parent}")
    return path
