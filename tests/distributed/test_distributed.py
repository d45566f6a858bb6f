"""Jobs of several ranks, all on this host's loopback. The checks of values are in rank_checks.py."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, python_command, run_python
from treadle import distributed as dist
from treadle.distributed.group import share_of_cores


def launch(ranks, *command, **environment):
    """A job that hangs is ended by `timeout`, whose status no test expects."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
    own = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm", "TREADLE_NUM_THREADS": ""}
    done = subprocess.run(
        ["timeout", "-k", "5", "240", mpiexec, "-launcher", "fork", "-iface", "lo", "-n", str(ranks), *command],
        env=os.environ | own | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode not in (124, 137), done.stderr
    return done


def job(code, **environment):
    """The code starts on line 3."""
    start = "import sys; dist = td.distributed; rank = dist.init().rank\n"
    return launch(2, *python_command(start + code), **environment)


def test_one_process_needs_no_mpi(mode):
    assert dist.init() == dist.Group(0, 1)
    for collective in (dist.all_sum, dist.all_gather, dist.reduce_scatter, dist.broadcast, dist.average_gradients):
        assert mode(collective)({"x": np.arange(2.0)})["x"].tolist() == [0, 1]
        assert mode(td.grad(lambda x, collective=collective: collective(x).sum()))(td.ones(2)).tolist() == [1, 1]
    assert dist.all_gather(3).tolist() == [3] and dist.all_sum(True).dtype == td.int32


def test_mpi_is_loaded_only_under_a_launcher():
    assert run_python("import sys; td.distributed.all_sum(1); print('mpi4py' in sys.modules)") == "False"
    done = launch(2, *python_command("import sys; sys.modules['mpi4py'] = None; td.distributed.all_sum(1)"))
    assert done.returncode and "pip install 'treadle[mpi]'" in done.stderr


def test_an_exception_before_init_ends_the_job():
    done = launch(2, *python_command("import os; 1 / int(os.environ['PMI_RANK']); td.distributed.init()"))
    assert done.returncode and "raised ZeroDivisionError before it joined" in done.stderr


def test_bad_arguments():
    for error, message, function in [
        (td.DTypeError, r"got str at \['name'\]", lambda: dist.all_sum({"name": "x"})),
        (td.DTypeError, r"gradients\[0\] is int32", lambda: dist.average_gradients([1])),
        (td.ShapeError, "first axis", lambda: dist.reduce_scatter(1.0)),
        (ValueError, "root from 0 to 0", lambda: dist.broadcast(1.0, 1)),
        (TypeError, "int for its root", lambda: dist.broadcast(1.0, 0.0)),
    ]:
        with pytest.raises(error, match=message + ".*test_distributed.py"):
            function()


def test_shares_of_cores():
    assert share_of_cores([set(range(8))] * 3, 0, 8) == 2
    assert share_of_cores([set(range(64))] * 4, 1, 2) == 1  # under a quota
    assert share_of_cores([{0, 1}, {2, 3}], 1, 2) is None
    assert share_of_cores([{0, 1, 2, 3}, {0, 1, 2, 3}, {4, 5, 6, 7}], 0, 4) == 2


@pytest.mark.parametrize(
    ("ranks", "checks"), [(2, []), (3, ["check_every_dtype_and_size", "check_trees_scalars_and_views"])]
)
def test_collectives(ranks, checks):
    done = launch(ranks, sys.executable, "-W", "error", "-m", "tests.support.rank_checks", *checks)
    assert (done.returncode, done.stdout) == (0, "done\n" * ranks), done.stderr


FAILED_STEP = """
step = td.jit(lambda ok: (td.check(ok, "Bad batch."), dist.all_sum(1.0))[1])
try:
    step(rank == 0).item()
except td.CheckError:
    pass
print("paired", step(True).item()) if rank else step(True)
"""
FAULTS = {
    "shape": (
        "td.jit(dist.average_gradients)({'a': 1.0, 'b': td.ones((2, 3) if rank else (3, 2))})",
        ["rank 0: average_gradients of float32[3, 2] at ['b']", "rank 1: average_gradients of float32[2, 3]", ">:3"],
    ),
    "dtype": ("dist.all_sum(1 if rank else 1.0)", ["0: all_sum of float32[]", "1: all_sum of int32[]"]),
    "collective": ("(dist.all_sum if rank else dist.all_gather)(td.ones(2))", ["0: all_gather", "1: all_sum"]),
    "root": ("dist.broadcast(1, rank)", ["0: broadcast with root 0", "1: broadcast with root 1"]),
    "exception": ("dist.all_sum(1 / rank).item()", ["division by zero", "rank 0 raised ZeroDivisionError"]),
    "exit": ("sys.exit(3) if rank else dist.all_sum(1).item()", ["0: all_sum", "1: the end of its program"]),
    "early end": ("for _ in range(1 + rank): dist.all_sum(1)", ["0: the end of its program", "1: all_sum"]),
    "caught check": (FAILED_STEP, ["failed on rank 1", "CheckError: Bad batch."]),
}


@pytest.mark.parametrize(("code", "parts"), FAULTS.values(), ids=FAULTS)
def test_a_fault_ends_the_job_with_a_message(code, parts):
    done = job(code)
    assert done.returncode and all(part in done.stderr for part in parts), done.stderr
    assert "paired" not in done.stdout


def test_pending_collectives_finish_at_exit_and_a_thread_count_is_kept():
    code = """
assert td.backends.load_backend("cpu").runtime.threads == 3
total = td.jit(dist.all_sum)(rank + 1)
if rank:
    print(total.item())
"""
    done = job(code, TREADLE_NUM_THREADS="3")
    assert (done.returncode, done.stdout, done.stderr) == (0, "3\n", "")


TRAINING = """
import sys
from treadle.demo import training
from treadle.demo.model import GPT, Config
group = td.distributed.init()
training.BATCH, training.CONTEXT = 8 // group.size, 8
td.random.seed(group.rank)
model = GPT(Config(11, 8, 16, 2, 1)).to(td.float64)
training.train(model, np.random.default_rng(0).integers(11, size=500), 6, seed=0)
td.save(f"{sys.argv[1]}/{group.rank}_of_{group.size}.npz", model.state_dict())
"""


def test_two_ranks_match_one_process_on_the_doubled_batch(tmp_path):
    subprocess.run([*python_command(TRAINING), tmp_path], check=True)
    done = launch(2, *python_command(TRAINING), tmp_path)
    assert done.returncode == 0, done.stderr
    alone, first, second = (np.load(tmp_path / f"{name}.npz") for name in ("0_of_1", "0_of_2", "1_of_2"))
    names = [name for name in alone.files if name.endswith(("weight", "bias"))]
    assert len(names) > 10
    for name in names:
        assert first[name].tobytes() == second[name].tobytes()
        close(first[name], alone[name], 1e-8)


def test_the_demo_speaks_once(tmp_path):
    (tmp_path / "text").write_text("It rained all the way home.\n" * 40)
    options = ["--text", tmp_path / "text", "--steps", "2", "--sample", "5"]
    done = launch(2, sys.executable, "-m", "treadle", "demo", *options)
    assert done.returncode == 0, done.stderr
    assert [done.stdout.count(word) for word in ("Text:", "Held-out loss:", "on 2 ranks", "Sample:")] == [1] * 4
