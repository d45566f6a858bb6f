"""Every block in the manual runs. A page runs from top to bottom, in a folder of its own.

| block | what is done with it |
|---|---|
| python | It runs, and must print what its `# ->` comments say. |
| c | It becomes main.c, for a later command to build. |
| sh | Each line runs, and must succeed. |
| text | It is what the commands before it print, where `...` stands for anything. |
| of no kind | It must be a diagram, drawn with lines. |
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import treadle as td
from tests.support.manual import PAGES, ROOT, blocks, links, sections

#: These install, take minutes or start several processes, so CI, test_demo.py and test_distributed.py run them.
RUN_ELSEWHERE = re.compile(r"(git clone|cd|pip install|make|treadle demo|mpiexec -n 2)\b")
#: A page stops at a command that needs one of these, if it is missing.
TOOLS = {"cc", "aarch64-linux-gnu-gcc", "qemu-aarch64"}


class Reader:
    """Someone who types in what a page says."""

    def __init__(self, name, capsys, has_torch=False):
        self.name, self.capsys, self.has_torch = name, capsys, has_torch
        self.variables, self.printed, self.built = {}, None, True

    def follow(self, page):
        for block in blocks(page):
            if not block.kind and "──" in block.text:
                continue
            assert block.kind in ("python", "c", "sh", "text"), f"Nothing runs the block at {self.name}:{block.line}."
            getattr(self, block.kind)(block)
        assert self.built, f"Nothing builds the C in {self.name}."

    def python(self, block):
        if "import torch" in block.text and not self.has_torch:
            return
        exec(compile("\n" * (block.line - 1) + block.text, self.name, "exec"), self.variables)
        td.synchronize()
        assert self.capsys.readouterr().out.splitlines() == re.findall(r"# -> (.*)", block.text)

    def c(self, block):
        Path("main.c").write_text(block.text)
        self.built = False

    def sh(self, block):
        outputs = []
        for command in block.text.replace("\\\n", "").splitlines():
            if RUN_ELSEWHERE.match(command):
                check_targets_and_extras(command)
                continue
            if "examples/" in command and not Path("examples").exists():  # it downloads, so test_install.py runs it
                continue
            if missing := [word for word in command.split() if word in TOOLS and not shutil.which(word)]:
                pytest.skip(f"needs {' and '.join(missing)}")
            done = subprocess.run(["sh", "-c", shortened(command)], capture_output=True, text=True, timeout=600)
            assert done.returncode == 0, f"{command}\n{done.stderr}"
            outputs.append(done.stdout)
            self.built |= "main.c" in command
        self.printed = "".join(outputs) if outputs else None

    def text(self, block):
        printed, self.printed = self.printed, None
        if printed is None and "the ranks disagree" in block.text:
            printed = disagreement()
        assert printed is not None, f"Nothing prints the text at {self.name}:{block.line}."
        assert re.fullmatch(".*".join(map(re.escape, block.text.split("..."))), printed, re.DOTALL), printed


def shortened(command):
    return re.sub(r"--steps \d+", "--steps 2", command)


def check_targets_and_extras(command):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    assert all(set(names.split(",")) <= set(extras) for names in re.findall(r"\[([\w,-]+)\]", command)), command
    assert all(
        f"\n{name}:" in (ROOT / "Makefile").read_text("utf-8") for name in re.findall(r"^make (\S+)", command)
    ), command


def disagreement():
    """What Treadle says when ranks sum arrays of different sizes, on line 12 of train.py."""
    from tests.distributed.test_distributed import launch

    lines = ["import treadle as td", *[""] * 10, "td.distributed.all_sum(td.ones(3 + td.distributed.init().rank))"]
    Path("train.py").write_text("\n".join(lines))
    return re.search(r"Treadle: .*\n(  rank .*\n)+", launch(2, sys.executable, "train.py").stderr)[0]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return tmp_path


def pages_to_run():
    for page in PAGES:
        if blocks(page.read_text("utf-8")) and page.name != "examples.md":
            yield pytest.param(page, False, id=page.name)
        if "import torch" in page.read_text("utf-8"):
            yield pytest.param(page, True, id=f"{page.name} with torch", marks=pytest.mark.peer)


@pytest.mark.parametrize(("page", "has_torch"), list(pages_to_run()))
def test_blocks(page, has_torch, folder, capsys):
    Reader(str(page), capsys, has_torch).follow(page.read_text("utf-8"))


@pytest.mark.download
def test_the_commands_for_the_examples(folder, capsys):
    from sklearn import datasets

    (folder / "examples").symlink_to(ROOT / "examples")
    shutil.copy(ROOT / "LICENSE", "book.txt")
    shutil.copy(Path(datasets.__file__).parent / "images/flower.jpg", "photo.jpg")
    Reader("examples.md", capsys).follow((ROOT / "docs/examples.md").read_text("utf-8"))


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        ("```rust\nfn main() {}\n```", "Nothing runs"),
        ("```\nprint(1)\n```", "Nothing runs"),
        ("```c\nint x;\n```", "Nothing builds"),
        ("```text\n1\n```", "Nothing prints"),
        ("```sh\necho 2\n```\n```text\n1\n```", "2"),
        ("```sh\ntrue\nfalse\n```", "false"),
        ("```sh\nmake tea\n```", "make tea"),
        ("```sh\npip install '.[mpi,tea]'\n```", "tea"),
        ("```python\nprint(2)  # -> 1\n```", "2"),
    ],
)
def test_a_block_that_is_wrong_or_that_nothing_runs_fails(page, cause, folder, capsys):
    with pytest.raises(AssertionError, match=cause):
        Reader("page", capsys).follow(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in links(page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in sections(target.read_text("utf-8"))), f"{path}#{anchor}"


def test_the_list_of_imported_ops_is_current():
    tool = runpy.run_path(str(ROOT / "tools/imported_ops.py"))
    assert tool["PAGE"].read_text("utf-8") == tool["page"](), "Run python tools/imported_ops.py."
