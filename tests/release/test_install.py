"""Installing as a stranger would: in a new environment, away from the checkout, with no C compiler to be found."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]


def wheel(folder):
    """With the newest dependencies."""
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    return list(folder.glob("treadle-*-py3-none-any.whl"))


def git_url(folder):
    """Of the last commit, with the oldest dependencies."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("this is not a clone")
    (folder / "environment/bin/git").symlink_to(shutil.which("git"))
    oldest = subprocess.check_output([sys.executable, ROOT / "tools/oldest.py"], text=True)
    return [f"git+{ROOT.as_uri()}", *oldest.split()]


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_first_example_and_the_demo(source, tmp_path):
    venv.create(tmp_path / "environment", with_pip=True, symlinks=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "TREADLE"))}
    environment |= {"PATH": str(tmp_path / "environment/bin"), "TREADLE_CACHE_DIR": str(tmp_path / "cache")}

    def run(*command):
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("pip", "install", *source(tmp_path))
    assert run("python", "-c", "import treadle; print(treadle.__file__)").startswith(str(tmp_path))

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert run("python", "-c", example).splitlines() == re.findall(r"# -> (.*)", example)

    report = run("treadle", "demo", "--steps", "50")
    loss, guessing = map(float, re.search(r"Held-out loss: ([\d.]+) .* gives ([\d.]+)", report).groups())
    assert loss < 0.7 * guessing
    assert len(report.split("Sample:\n")[1]) == 401
