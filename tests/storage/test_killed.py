"""A process that is killed as it writes leaves whole files, and a later one clears up after it."""

import errno
import json
import os
import signal
import subprocess
import sys

import pytest

import treadle as td
from tests.support import killed_writers
from tests.support.helpers import python_command, run_python
from treadle.storage.atomic import atomic_write

fcntl = pytest.importorskip("fcntl")  # tests/runtime/test_platform.py has what holds on Windows too


@pytest.mark.parametrize("writer", killed_writers.WRITERS)
def test_a_kill_after_each_operation_on_a_file(writer):
    done = subprocess.run(
        [sys.executable, "-m", killed_writers.__name__, "each", writer], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert outcomes["old"] >= 3 and outcomes["partial files"] >= 3 and outcomes["new"] >= 1
    assert "some of each" not in outcomes or writer == "native"


def die(code, operation, **environment):
    """Run the code in a process that is killed as soon as it has done this operation."""
    start = "from tests.support.killed_writers import kill_after\n"
    command = python_command(f"{start}kill_after(1, [{operation!r}])\n{code}")
    assert subprocess.run(command, env=os.environ | environment).returncode == -signal.SIGKILL


def test_a_program_compiles_after_kills_in_the_code_cache(tmp_path):
    code = "print(td.jit(lambda x: (x * x).sum())(td.arange(10)).item())"
    for _ in range(2):
        die(code, "write", TREADLE_CACHE_DIR=str(tmp_path))
        assert [path.suffix for path in tmp_path.iterdir()] == [".tmp"]
    assert run_python(code, TREADLE_CACHE_DIR=str(tmp_path)) == "285"
    assert {path.suffix for path in tmp_path.iterdir()} == {".code", ".tally"}


def test_the_file_of_a_living_writer_is_left_alone(tmp_path):
    with atomic_write(tmp_path / "slow") as file:
        run_python(f"td.save({str(tmp_path / 'quick.npy')!r}, 1)")
        file.write(b"whole")
    assert (tmp_path / "slow").read_bytes() == b"whole"


def test_a_file_that_is_swept_up_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    def late_lock(file, operation):
        monkeypatch.undo()
        run_python(f"td.save({str(tmp_path / 'other.npy')!r}, 1)")
        assert os.listdir(tmp_path) == ["other.npy"]
        fcntl.flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", late_lock)
    td.save(tmp_path / "x.npy", 7)
    assert td.load(tmp_path / "x.npy").item() == 7


def test_another_hosts_file_goes_only_when_it_is_old_and_the_users_never(tmp_path):
    names = [f".treadle-0123abcd-{digit * 16}.tmp" for digit in "12"] + [".treadle-notes.tmp"]
    for name in names:
        (tmp_path / name).touch()
    for name in names[1:]:
        os.utime(tmp_path / name, (0, 0))
    td.save(tmp_path / "x.npy", 1)
    assert sorted(os.listdir(tmp_path)) == [names[0], names[2], "x.npy"]


def test_where_there_are_no_locks_files_are_written_and_none_is_swept(tmp_path, monkeypatch):
    def refuse(file, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    die(f"td.save({str(tmp_path / 'x.npy')!r}, 1)", "fsync")
    monkeypatch.setattr(fcntl, "flock", refuse)
    td.save(tmp_path / "x.npy", 2)
    assert td.load(tmp_path / "x.npy").item() == 2 and len(os.listdir(tmp_path)) == 2
