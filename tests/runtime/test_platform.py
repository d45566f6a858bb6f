"""What each operating system must give, tried in ways that all of them allow."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import treadle as td
from tests.support.helpers import close, normal, on_threads, python_command, run_python
from treadle.backends import load_backend
from treadle.backends.cpu.llvm.builder import Module
from treadle.runtime import gil
from treadle.runtime.platform import host
from treadle.storage.atomic import atomic_write


def test_the_machine_is_described():
    assert 1 << 28 < host.physical_memory() < 1 << 48
    assert 1 <= host.fast_cores() <= len(host.allowed_cores()) <= os.cpu_count()
    assert host.cache_sizes() == [] or 1 << 13 <= host.cache_sizes()[0] < host.cache_sizes()[1] <= 1 << 26


@pytest.mark.posix
def test_apples_efficiency_cores_are_left_out(monkeypatch):
    facts = {"logicalcpu": 4, "l1dcachesize": 128 << 10, "l2cachesize": 12 << 20, "cpusperl2": 4}  # of an M1

    def sysctlbyname(name, value, *_):
        ctypes.memmove(value, facts[name.decode().removeprefix("hw.perflevel0.")].to_bytes(4, "little"), 4)

    monkeypatch.setattr("treadle.runtime.platform.posix._libc", SimpleNamespace(sysctlbyname=sysctlbyname))
    assert (host.fast_cores(), host.cache_sizes.__wrapped__()) == (4, [128 << 10, 3 << 20])


def test_a_forbidden_page_cannot_be_read():
    script = """
    from treadle.runtime.guard_pages import guarded
    import ctypes
    mapping, address = guarded(1, "after")
    print(ctypes.c_uint8.from_address(address).value, flush=True)
    print(ctypes.c_uint8.from_address(address + 1).value)
    """
    done = subprocess.run(python_command(script), capture_output=True, text=True)
    assert done.returncode != 0 and done.stdout == "255\n"


def test_a_profile_is_timed_by_pythons_clock():
    step, x = td.jit(lambda x: td.tanh(x @ x), profiling=True), td.asarray(normal(200, 200))
    td.eval(step(x))
    before = time.perf_counter_ns()
    td.eval(step(x))
    after = time.perf_counter_ns()
    log = step._owner.profiler.log
    _, start, duration = log[3 * log[0] - 2 : 3 * log[0] + 1]
    assert before < start < start + duration < after


def test_threads_sleep_and_wake():
    a = normal(300, 300)
    with on_threads(3):
        for _ in range(3):
            close(td.asarray(a) @ a, a @ a)
            time.sleep(0.05)


def test_ctrl_c_stops_an_endless_loop():
    script = """
    import _thread, threading
    spin = td.jit(lambda x: td.while_loop(lambda x: x > 0, lambda x: x + 1, x))
    spin(0.0).item()
    y = spin(1.0)
    try:
        threading.Timer(1, _thread.interrupt_main).start()
        y.item()
    except KeyboardInterrupt:
        print((td.ones(2) + 1).tolist())
    """
    assert run_python(script) == "[2.0, 2.0]"


def test_a_frame_of_many_pages_is_probed():
    """Windows grows a stack only a page at a time, so such a function calls `__chkstk`."""
    backend = load_backend("cpu")
    module = Module(backend.target)
    f = module.function("deep", 1)
    (position,), words = f.parameters, f.array(td.int64, 1 << 15)
    words[position] = 7
    f.ret(words[position * 2])
    library = backend.linker.link(str(module), ["deep"])
    with ThreadPoolExecutor() as fresh:
        assert fresh.submit(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address("deep")), 0).result() == 7


def test_only_the_partial_file_of_a_dead_writer_is_swept(tmp_path):
    script = f"""
    from treadle.storage.atomic import atomic_write
    with atomic_write({str(tmp_path / "never")!r}):
        print(flush=True)
        input()
    """
    with atomic_write(tmp_path / "slow") as file:
        with subprocess.Popen(python_command(script), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            writer.kill()
        assert len(os.listdir(tmp_path)) == 2
        run_python(f"td.save({str(tmp_path / 'quick.npy')!r}, 1)")
        file.write(b"whole\n")
    assert sorted(os.listdir(tmp_path)) == ["quick.npy", "slow"] and (tmp_path / "slow").read_bytes() == b"whole\n"


def test_a_file_with_any_name_is_replaced_once_its_reader_has_closed_it(tmp_path):
    td.save(path := tmp_path / "données 重み.npy", 1)
    closing = threading.Timer(0.05, path.open("rb").close)
    closing.start()
    td.save(path, 2)
    closing.join()
    assert td.load(path).item() == 2 and os.listdir(tmp_path) == [path.name]


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere, an open file can be replaced")
def test_a_file_that_stays_open_is_kept_and_named(tmp_path):
    td.save(path := tmp_path / "x.npy", 1)
    with path.open("rb"), pytest.raises(PermissionError, match=r"x\.npy"):
        td.save(path, 2)
    assert td.load(path).item() == 1 and os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("obeys", [True, False])
def test_a_free_threaded_python_is_made_to_keep_the_gil(obeys, monkeypatch):
    imported = []
    monkeypatch.setattr(gil, "_load_extension_that_needs_it", lambda: imported.append(True))
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: obeys and bool(imported), raising=False)
    with (pytest.warns if obeys else pytest.raises)(RuntimeWarning if obeys else ImportError, match="PYTHON_GIL=1"):
        gil.keep_gil()
