"""Rewrite docs/imported-ops.md from the importers' tables of rules."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

from treadle.importers.onnx import rules as onnx_rules
from treadle.importers.onnx.reading import OWN_DOMAIN
from treadle.importers.torch import rules as torch_rules

PAGE = Path(__file__).parents[1] / "docs" / "imported-ops.md"
_TEXT = """# The ops of imported models

`python tools/imported_ops.py` writes this page from the tables of rules. [The importers' page](importing.md) has the
limits.

## PyTorch

These have rules. A name with no namespace is ATen's, and one with no overload stands for all. Any other op runs if
PyTorch decomposes it into these.

{torch}

## ONNX

These have rules. Any other op runs if ONNX or the model defines it as a function of these.

{onnx}
"""


def _listed(names: Iterable[str]) -> str:
    names = (name for name in names if not name.startswith(OWN_DOMAIN))
    return textwrap.fill(" ".join(f"`{name}`" for name in sorted(names, key=lambda x: (x.lower().strip("_"), x))), 120)


def page() -> str:
    return _TEXT.format(torch=_listed(torch_rules.RULES), onnx=_listed(onnx_rules.RULES))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
