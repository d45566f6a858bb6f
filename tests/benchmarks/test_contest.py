import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import contest
import numpy as np
import pytest
from contest import Child, Failure, disagreement, selected
from records import load_rows

BENCHMARKS = Path(contest.__file__).parent
SERVER = """
import os, sys
from contest import serve

class Server:
    def quotient(self, a, b):
        print("noise")
        return a / b

    def crash(self):
        print("last words", file=sys.stderr, flush=True)
        os._exit(3)

serve(Server())
"""


@pytest.fixture
def child(tmp_path):
    (script := tmp_path / "server.py").write_text(SERVER)
    with ExitStack() as cleanup:
        yield Child(str(script), "none", 1, cleanup, PYTHONPATH=str(BENCHMARKS))


def test_a_child_is_stopped_between_calls_and_outlives_an_exception(child):
    assert child.call("quotient", 6, 3) == 2
    assert os.WIFSTOPPED(os.waitpid(child.process.pid, os.WUNTRACED)[1])
    with pytest.raises(Failure, match="ZeroDivisionError"):
        child.call("quotient", 1, 0)
    assert child.call("quotient", 1, 4) == 0.25


def test_a_crash_is_a_failure(child):
    with pytest.raises(Failure, match="status 3: last words"):
        child.call("crash")
    assert child.has_ended


@pytest.mark.parametrize(
    ("answer", "expected", "agrees"),
    [
        ([[100.0, 0.005]], [[100.0, 0.0]], True),
        ([[100.0, 0.02]], [[100.0, 0.0]], False),
        ([[100.0], [0.005]], [[100.0], [0.001]], False),
        ([[1.0, np.nan]], [[1.0, 1.0]], False),
        ([[1.0, 1.0]], [[1.0, np.inf]], False),
        ([[200_000, 1]], [[200_000, 2]], False),
        ([[1.0]], [[1.0, 1.0]], False),
        ([[1.0]], [[1.0], [1.0]], False),
    ],
)
def test_each_array_of_an_answer_is_checked_by_its_own_scale(answer, expected, agrees):
    assert (not disagreement([*map(np.array, answer)], [*map(np.array, expected)], 1e-4)) == agrees


def test_only_a_share_of_flips_is_excused():
    answer, expected = [np.array([1.0, 1.0, 1.0, 0.0])], [np.ones(4)]
    assert [bool(disagreement(answer, expected, 1e-4, flips)) for flips in (0.25, 0.2)] == [False, True]


def test_a_pattern_is_a_label_or_else_part_of_a_name():
    labels = {"MLP step": ["networks"], "networks of pipes": ["science"], "GPT step": ["networks"]}
    assert selected(labels, []) == list(labels)
    assert selected(labels, ["networks"]) == ["MLP step", "GPT step"]
    assert selected(labels, ["GPT", "science"]) == ["networks of pipes", "GPT step"]
    with pytest.raises(ValueError, match="nothing matches 'CNN'"):
        selected(labels, ["GPT", "CNN"])


def test_a_run_saves_only_the_rows_that_it_ran_in_full(tmp_path):
    name = "kernel, add one 4x65536x2"
    command = [
        sys.executable,
        BENCHMARKS / "run.py",
        name,
        "cached call",
        "--quick",
        "--turns=1",
        "--results",
        tmp_path,
    ]
    assert "| cached call |" in subprocess.check_output(command, text=True)
    (path,) = tmp_path.iterdir()
    assert {name: list(row.figures) for name, row in load_rows(tmp_path, path.stem).items()} == {name: ["treadle"]}
