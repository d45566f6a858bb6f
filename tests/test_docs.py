"""Every Python block in the manual runs, and prints what its `# ->` comments say."""

import re
from pathlib import Path
from types import ModuleType

import pytest

import treadle as td

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python\n" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, capsys):
    code = "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(compile(code, str(page), "exec"), {})
    td.synchronize()
    assert capsys.readouterr().out.splitlines() == re.findall(r"# -> (.*)", code)


MODULES = [td, *(value for name in td.__all__ if isinstance(value := getattr(td, name), ModuleType))]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_every_public_name_is_listed(module):
    spans = re.findall(r"`[^`\n]+`", "".join(page.read_text() for page in ROOT.glob("docs/*.md")))
    listed = set(re.findall(r"\w+", "".join(spans)))
    assert [name for name in module.__all__ if name not in listed or not hasattr(module, name)] == []
