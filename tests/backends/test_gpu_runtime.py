"""Where arrays live, and the streams, memory and failures of the GPU."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, run_python, same
from treadle import nn
from treadle.backends import load_backend

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def with_the_cpu_as_default():
    before = td.default_device()
    td.set_default_device(td.cpu)
    yield
    td.set_default_device(before)


@pytest.fixture
def transfers(monkeypatch):
    """The bytes of each copy to the host, and of each from it."""
    commands, sizes = type(load_backend("gpu").driver.transfers), {"read": [], "write": []}
    for name, position in (("read", 0), ("write", 1)):

        def counted(self, *args, name=name, position=position, real=getattr(commands, name)):  # noqa: B008
            sizes[name].append(args[position].nbytes)
            real(self, *args)

        monkeypatch.setattr(commands, name, counted)
    return sizes


def on_gpu(x):
    return td.asarray(x, device=td.gpu)


@pytest.mark.parametrize("evaluated", [False, True])
def test_an_op_runs_where_its_operands_are(evaluated):
    here, there = td.asarray(normal(5)), on_gpu(normal(5))
    free = td.arange(5.0)
    expected = {
        td.cpu: [here + 1, td.add(there, 1, stream=td.cpu), there.to_device(td.cpu), free, here * free, td.ones(3)],
        td.gpu: [
            *(there + 1, here + there, there * free, here.to_device(td.gpu), td.exp(here, stream=td.gpu)),
            *(td.zeros_like(there), td.ones(3, device=td.gpu), td.asarray(2, device=td.gpu), there.astype(td.int8)),
            *(td.jit(td.add)(here, there), td.vmap(td.sin)(there), td.grad(td.sum)(there), td.Ref(there)),
            td.fori_loop(0, 2, lambda _, x: x * 2, there),
        ],
    }
    if evaluated:
        td.eval(expected[td.gpu], expected[td.cpu])
    for device, arrays in expected.items():
        assert [x.device for x in arrays] == [device] * len(arrays)
    same(expected[td.gpu][1], 2 * normal(5))
    same(expected[td.cpu][1], normal(5) + 1)


def test_the_default_device_is_for_new_arrays():
    before, key = td.ones(3), td.random.key(0)
    td.set_default_device(td.gpu)
    made = [
        td.ones(3),
        td.asarray(normal(3)),
        td.random.normal((3,)),
        td.jit(lambda: td.ones(3))(),
        nn.Linear(2, 2).bias,
    ]
    kept = [before, key, td.asarray(normal(3), device=td.cpu) + 1, td.zeros(3, device=td.cpu)]
    td.set_default_device(td.cpu)
    for _ in range(2):
        assert [x.device for x in made + kept] == [td.gpu] * len(made) + [td.cpu] * len(kept)
        td.eval(made, kept)
    assert td.__array_namespace_info__().devices() == [td.cpu, td.gpu]


def test_the_librarys_state_draws_nothing_to_the_gpu():
    @td.jit
    def noisy(x):
        td.check(x.sum() > 0, "negative")
        return x + td.random.normal(x.shape)

    td.random.seed(0)
    first, second, third = noisy(on_gpu([1.0])), noisy(td.asarray([1.0])), td.random.normal((1,))
    assert (first.device, second.device, third.device) == (td.gpu, td.cpu, td.cpu)
    td.random.seed(0)
    close(td.concatenate([first - 1, second - 1, third]), td.concatenate([td.random.normal((1,)) for _ in range(3)]))


def test_arrays_leave_the_gpu_whole(tmp_path):
    x = on_gpu(normal(4, 3)) * 1
    td.save(tmp_path / "x.npy", x)
    for copy in (x.numpy(), np.asarray(x), np.from_dlpack(x), td.load(tmp_path / "x.npy"), np.float32(x.tolist())):
        same(copy, normal(4, 3))
    assert x[1, 2].item() == normal(4, 3)[1, 2]
    same(on_gpu(np.zeros((0, 3), np.int8)) + 1, np.zeros((0, 3), np.int8))
    with pytest.raises(ValueError, match="must be moved"):
        td.asarray(x, device=td.cpu, copy=False)
    with pytest.raises(ValueError, match="different devices"):
        td.ones(1, device=td.gpu, stream=td.cpu)


def test_shared_memory_is_copied_anew_each_time():
    source, add = np.zeros(3, np.float32), td.jit(td.add)
    shared = td.asarray(source, copy=False)
    assert add(shared, on_gpu([1.0])).tolist() == [1, 1, 1]
    source += 1
    assert add(shared, on_gpu([1.0])).tolist() == [2, 2, 2]


def trainer(device):
    td.random.seed(0)
    model = nn.Sequential(nn.Embedding(9, 200), nn.Dropout(0.1), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 9))
    optimizer = td.optim.Adam(model.to(device).parameters(), lr=0.01)

    @td.jit
    def step(x, y):
        loss, grads = nn.value_and_grad(model, lambda: nn.cross_entropy(model(x), y))()
        optimizer.step(grads)
        return loss

    return model, step


def test_a_training_step_copies_no_array_to_the_host(transfers):
    x, losses = np.arange(64, dtype=np.int32) % 9, {}
    for device in (td.cpu, td.gpu):
        model, step = trainer(device)
        losses[device] = [step(x, x[::-1]).item() for _ in range(3)]
    close(losses[td.gpu], losses[td.cpu], 1e-4)
    assert {ref.device for ref in model.parameters().values()} == {td.gpu}

    td.eval(step(x, x))
    td.synchronize()
    for sizes in transfers.values():
        sizes.clear()
    td.reset_peak_memory()
    before = td.get_active_memory()
    td.eval(step(x, x))
    assert transfers["write"] == [x.nbytes] * 2
    assert len(transfers["read"]) == 1 and transfers["read"][0] <= 64  # whether the indices were in range
    assert td.get_peak_memory() - before < 3 * 4 * 200 * 200  # the weights and their averages were written in place


def test_a_failed_step_leaves_the_model_as_it_was():
    model, step = trainer(td.gpu)
    x = np.arange(64, dtype=np.int32) % 9
    td.eval(step(x, x))
    before = td.tree.map(np.asarray, model.state_dict())
    with pytest.raises(IndexError, match=r"77.*test_gpu_runtime\.py"):
        td.eval(step(x, np.where(x == 4, 77, x)))
    td.tree.map(same, model.state_dict(), before)
    assert np.isfinite(step(x, x).item())


def test_a_failure_follows_its_value_from_device_to_device():
    for first, second in ((td.gpu, td.cpu), (td.cpu, td.gpu), (td.gpu, td.new_stream(td.gpu))):
        with td.stream(first):
            x = td.arange(3.0)
            bad, good = x[td.asarray([5])], x + 1
        td.async_eval(bad, good)
        with td.stream(second):
            assert (good * 2).tolist() == [2, 4, 6]
            for later in (bad + 1, td.jit(td.sin)(bad)):
                with pytest.raises(IndexError, match="5"):
                    later.tolist()


def test_a_failed_check_ends_a_loop_that_would_not_end():
    def walk(table):
        return td.while_loop(lambda i: table[i] >= 0, lambda i: i + 1, 0)

    with pytest.raises(IndexError):
        td.jit(walk)(on_gpu([1, 2, 3])).item()


def test_donation():
    double, x = td.jit(lambda x: x * 2), on_gpu(np.ones(1 << 18, np.float32))
    kept = x
    td.eval(x := double(x))
    td.reset_peak_memory()
    before = td.get_active_memory()
    for _ in range(3):
        x = double(x)
        td.eval(x)
    assert td.get_peak_memory() - before < 1000
    assert (x[-1].item(), kept[-1].item()) == (16, 1)


def test_memory_counters_and_exhaustion():
    td.clear_cache()
    before = td.get_active_memory()
    x = on_gpu(np.ones(1 << 20, np.uint8))
    assert td.get_active_memory() - before == 1 << 20
    del x
    assert (td.get_active_memory(), td.get_cache_memory()) == (before, 1 << 20)
    with pytest.raises(MemoryError, match="on the GPU"):
        td.eval(td.arange(2**42, dtype=td.int64, device=td.gpu) * 3)
    assert (on_gpu([1, 2]) + 1).tolist() == [2, 3]


@pytest.mark.parametrize("limit", [None, 1000])
@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("other", [td.gpu, td.cpu])
def test_work_that_changes_stream_a_thousand_times(limit, started, other):
    pair, x = (td.new_stream(td.gpu), td.new_stream(other)), td.zeros(1000)
    old = td.set_memory_limit(limit or 1 << 40)
    try:
        for count in range(1000):
            x = td.add(x, 1, stream=pair[count % 2])
            if started:
                td.async_eval(x)
        same(x, np.full(1000, 1000, np.float32))
    finally:
        td.set_memory_limit(old)


def test_threads_share_functions_and_refs():
    counter, streams = td.Ref(on_gpu(0)), [td.new_stream(td.gpu), td.gpu, td.cpu]

    @td.jit
    def work(scale):
        counter[...] += 1
        return td.arange(100.0) * scale

    def run(scale):
        with td.stream(streams[scale % 3]):
            return work(scale).sum().item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(100))) == [4950 * scale for scale in range(100)]
    assert counter.item() == 100


def test_an_endless_loop_can_be_interrupted():
    count = td.jit(lambda start: td.while_loop(lambda x: x > 0, lambda x: x - 1, start))
    assert count(on_gpu(3.0)).item() == 0
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        count(on_gpu(np.float32(np.inf))).item()
    assert count(on_gpu(3.0)).item() == 0


def test_the_profiler_dynamic_sizes_and_a_budget():
    function = td.jit(lambda x: td.tanh(x @ x.T).sum(1), profiling=True, dynamic=True)
    for rows in (30, 70):
        x = normal(rows, 20)
        close(function(on_gpu(x)), np.tanh(x @ x.T).sum(1))
    rows = function.get_profile()["profiler"]
    assert [row["calls"] for row in rows] == [2, 2] and all(row["seconds"] > 0 for row in rows)
    assert function.cache_info()[1:] == (1, 1)

    def deep(x):
        for _ in range(16):
            x = td.sin(x @ x.T @ x * 0.001)
        return x.sum()

    x, plain = on_gpu(normal(64, 32)), td.jit(td.grad(deep))
    lean = td.jit(td.grad(deep), sublinear_memory_config=td.SublinearMemoryConfig(plain.trace(x).peak_memory // 2))
    same(lean(x), plain(x).numpy())


def test_a_dump_runs_on_either_device(tmp_path):
    model, x = nn.Linear(20, 128).to(td.gpu), normal(5, 20)
    expected = x @ model.weight.numpy().T + model.bias.numpy()
    for optimize in (False, True):
        td.jit(model).trace(x).dump(tmp_path / "model", optimize_for_inference=optimize)
        program = td.load_program(tmp_path / "model")
        for device in (td.cpu, td.gpu):
            close(y := program(td.asarray(x, device=device)), expected)
            assert y.device == device


def test_host_steps(capsys):
    def solve(a):
        td.debug_print("{}", a.shape[0] + a[0, 0] * 0)
        return td.linalg.inv(a * 2) + 1

    a = normal(4, 4) + 4 * np.eye(4, dtype=np.float32)
    close(td.jit(solve)(on_gpu(a)), np.linalg.inv(a * 2) + 1)
    assert capsys.readouterr().out == "4.0\n"
    assert "falls back to the host: jit(solve)/" in td.jit(solve).trace(on_gpu(a)).explain()


def test_a_forked_child_keeps_the_cpu_and_is_refused_the_gpu():
    code = """
        import os, warnings
        warnings.simplefilter("ignore")
        x = td.ones(3, device=td.gpu) + 1
        td.eval(x)
        if os.fork() == 0:
            try:
                (x + 1).tolist()
            except RuntimeError as error:
                print("spawn" in str(error), (td.ones(2) + 1).tolist(), flush=True)
            os._exit(0)
        os.wait()
        print((x + 1).tolist())
    """
    assert run_python(code).splitlines() == ["True [2.0, 2.0]", "[3.0, 3.0, 3.0]"]


def test_the_demo_trains(tmp_path):
    (tmp_path / "text").write_text("the loom was worked by a treadle. " * 30)

    def held_out(device):
        options = ["--text", tmp_path / "text", "--steps", "3", "--sample", "2", "--device", device]
        output = subprocess.check_output([sys.executable, "-m", "treadle", "demo", *options], text=True)
        return float(output.split("Held-out loss: ")[1].split()[0])

    assert held_out("gpu") == pytest.approx(held_out("cpu"), abs=0.002)


def test_the_gpu_does_not_need_the_cpu_backend():
    script = """
    import sys
    sys.modules["llvmlite"] = None
    td.set_default_device(td.gpu)
    layer = td.nn.Linear(3, 2)
    print(td.jit(layer)(np.ones((4, 3), np.float32)).shape, (td.linalg.det(td.eye(3)) + td.ones(2)).tolist())
    """
    assert run_python(script) == "(4, 2) [2.0, 2.0]"
