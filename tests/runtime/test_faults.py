"""Errors in asynchronous work, interrupts, forks and exit."""

import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import normal, python_command, run_python, same
from treadle import nn
from treadle.runtime.platform.resources import usable_cores, usable_memory


def failing(size=100_000):
    return td.ones((3, size))[td.asarray([0, 5])]


def test_an_error_surfaces_on_every_dependent_result_and_on_no_other():
    bad, good = failing(), td.arange(3) * 2
    td.async_eval(bad, good)
    elsewhere, call = td.add(bad, 1, stream=td.new_stream(td.cpu)), td.jit(td.sum)(bad)
    mixed = good + 1
    td.async_eval(elsewhere, call, mixed, bad * 2)
    for result in (bad, bad, elsewhere, call, call + 1):
        with pytest.raises(IndexError, match="Index 5"):
            result.tolist()
    assert (good.tolist(), mixed.tolist()) == ([0, 2, 4], [1, 3, 5])


@pytest.mark.parametrize("later", [td.synchronize, lambda: td.eval(td.ones(2) + 1)])
def test_an_error_that_nothing_reads_surfaces_once(later):
    td.async_eval(failing())
    with pytest.raises(IndexError, match="Index 5"):
        later()
    later()


def test_separate_failures_each_surface_once():
    first, second = failing(), td.ones(3)[td.asarray([7])]
    with pytest.raises(IndexError, match="Index 5"):
        td.eval(first, second)
    with pytest.raises(IndexError, match="Index 7"):
        td.synchronize()
    td.synchronize()


@pytest.mark.parametrize("snapshot_is_held", [False, True])
def test_a_bad_label_leaves_the_model_optimizer_and_random_state(snapshot_is_held):
    model = nn.Sequential(nn.Linear(8, 300), nn.Dropout(0.1), nn.Linear(300, 3))
    optimizer, x = td.optim.AdamW(model.parameters()), normal(200, 8)

    @td.jit
    def step(labels):
        loss, grads = nn.value_and_grad(model, lambda: nn.cross_entropy(model(x), labels))()
        optimizer.step(grads)
        return loss

    def state():
        return [model.state_dict(), optimizer.state_dict(), td.random.get_state()]

    good = np.zeros(200, np.int32)
    step(good)
    held = state()
    before = td.tree.map(lambda array: array.numpy(), held)
    if not snapshot_is_held:
        del held
    with pytest.raises(IndexError, match="label 3"):
        step(good + 3).item()
    td.tree.map(same, state(), before)
    assert step(good).item() > 0
    assert optimizer.state_dict()["step"].item() == 2


def test_a_bad_label_in_a_lazy_step_leaves_the_model():
    model = nn.Linear(2, 3)
    optimizer, before = td.optim.Adam(model.parameters()), model.weight.numpy()
    loss, grads = nn.value_and_grad(model, lambda: nn.cross_entropy(model(td.ones((1, 2))), [7]))()
    optimizer.step(grads)
    with pytest.raises(IndexError, match="label 7"):
        td.eval(loss, model.parameters())
    same(model.weight, before)


def test_a_call_that_cannot_get_its_memory_leaves_its_refs():
    counter = td.Ref(1)
    td.jit(lambda x: (counter.__iadd__(1), x[:, None] + x)[1])(td.ones(10**6))
    with pytest.raises(MemoryError):
        td.synchronize()
    assert counter.item() == 1


def test_a_lazy_write_of_a_value_that_fails_leaves_the_ref():
    ref, rate = td.Ref(td.ones(3)), td.ones(3)[td.asarray([0, 1, 9])]
    ref -= 0.1 * rate
    ref[td.asarray(3)] = 5
    ref[td.asarray(0)] = 7
    for culprit in (9, 3):
        with pytest.raises(IndexError, match=f"Index {culprit}"):
            td.synchronize()
    assert ref.tolist() == [7, 1, 1]


def test_a_ref_that_was_rolled_back_does_not_pass_for_updated():
    ref = td.Ref(td.ones(3))
    td.jit(lambda i: ref.__setitem__(i, 0))(3)
    with pytest.raises(IndexError):
        ref.tolist()
    assert ref.tolist() == [1, 1, 1]


def test_an_error_goes_to_the_thread_that_asked_for_the_work():
    td.async_eval(failing())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: td.eval(td.ones(100_000) + 1)).result()
    with pytest.raises(IndexError):
        td.synchronize()


INTERRUPTED = """
def long(x, rounds):
    for _ in range(rounds):
        x = td.tanh(x @ x)
    return x
td.eval(td.random.bits(2))  # so that the random state has a buffer, which the next draw could take over
count, layer = td.Ref(0), td.nn.Linear(2, 2)
def counted(x):
    count[...] += 1
    return long(x * count, 400)
x = td.ones((2000, 2000))
y = {result}
td.async_eval(y)
try:
    print("waiting", flush=True)
    td.eval(y)
except KeyboardInterrupt:
    print((td.ones(500_000) + 1).sum().item(), count.item(), layer.bias.numpy().shape, td.random.bits(2).size)
try:
    print({afterwards})
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("result", "afterwards", "expected"),
    [
        ("td.jit(counted)(x)", "y.tolist()", "The work that was computing this array was interrupted."),
        ("long(x, 200) + layer.bias[0] + td.random.uniform()", "y._node.data", "None"),
        ("td.jit(long, static_argnums=1)(x, 30) + 1", "y.mean().item()", "2.0"),
    ],
)
@pytest.mark.posix
def test_an_interrupt_stops_long_work_and_the_library_carries_on(result, afterwards, expected):
    command = python_command(INTERRUPTED.format(result=result, afterwards=afterwards))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "waiting\n"
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == f"1000000.0 0 (2,) 2\n{expected}\n"
    assert process.returncode == 0


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.posix
def test_signals_at_any_moment_keep_refs_in_step(backend):
    script = """
    import signal
    first, second = td.Ref(td.zeros(100)), td.Ref(td.zeros(30_000))
    step = td.jit(lambda: (first.__iadd__(1), second.__iadd__(1)) and None)
    step(), step(), td.eval(first)
    def alarm(*_):
        raise TimeoutError
    signal.signal(signal.SIGALRM, alarm)
    for attempt in range(1000):
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-5 * (1 + attempt % 37))
            while True:
                step(), td.eval(first)
        except TimeoutError:
            assert first[0].item() == second[-1].item()
    print(first[0].item() > 2)
    """
    assert run_python(script, TREADLE_BACKEND=backend) == "True"


@pytest.mark.posix
def test_a_forked_child_computes():
    script = """
    import multiprocessing
    x = td.ones((600, 600)) @ td.ones((600, 600))
    with td.stream(td.new_stream(td.cpu)):
        y = x @ x
    td.async_eval(y)
    td.synchronize()
    td.default_stream()._queue.start()  # as a cross-stream wait does, when the queue has just emptied
    y = y + td.ones((1500, 1500)).T[:600] @ td.zeros((1500, 600))
    def child(scale):
        z = y @ x * scale
        td.async_eval(z)
        return round(td.log2(z[0, 0] / 600**5).item())
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map(child, [1, 2, 4]), child(8))
    """
    assert run_python(script, PYTHONWARNINGS="ignore::DeprecationWarning") == "[0, 1, 2] 3"


def test_exit_with_work_pending_is_clean():
    script = """
    x = td.ones((2000, 2000))
    for stream in (td.cpu, td.new_stream(td.cpu)):
        with td.stream(stream):
            for _ in range(100):
                x = td.tanh(x @ x)
        td.async_eval(x)
    print("done")
    """
    assert run_python(script) == "done"


def test_an_error_that_nobody_saw_is_mentioned_at_exit():
    script = "r = td.Ref(td.ones(2)); td.jit(lambda i: r.__setitem__(i, 0))(9)"
    assert "Index 9 is out of range" in subprocess.run(python_command(script), capture_output=True, text=True).stderr


@pytest.mark.posix
def test_idle_workers_sleep():
    script = """
    import threading, time
    td.async_eval(td.ones((900, 900)) @ td.ones((900, 900)))
    td.synchronize()
    workers = [thread for thread in threading.enumerate() if thread.name.startswith("treadle")]
    def states():
        return {open(f"/proc/self/task/{thread.native_id}/stat").read().split(") ")[1][0] for thread in workers}
    while states() != {"S"}:
        time.sleep(0.01)
    print(len(workers))
    """
    assert run_python(script, TREADLE_NUM_THREADS="3") == "3"


@pytest.mark.posix
def test_the_default_thread_count_respects_affinity():
    script = """
    import os, threading
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    td.eval(td.ones((300, 300)) @ td.ones((300, 300)))
    print(threading.active_count())
    """
    assert run_python(script, TREADLE_NUM_THREADS="") == "1"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "4096"}),
        (
            "2:cpu,cpuacct:/docker\n1:memory:/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "9",
                "cpu,cpuacct/cpu.cfs_period_us": "9",
                "memory/memory.limit_in_bytes": "4096",
            },
        ),
    ],
)
def test_container_quotas(tmp_path, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [limit(tmp_path, tmp_path / "membership") for limit in (usable_cores, usable_memory)] == [1, 4096]


def test_the_reference_backend_can_be_chosen():
    script = "import sys; print(td.grad(td.jit(td.square))(3.0).item(), 'llvmlite' in sys.modules)"
    assert run_python(script, TREADLE_BACKEND="reference") == "6.0 False"
