import ctypes
import dataclasses
import gc
import os
import signal
import subprocess
import weakref

import pytest

from tests.support.helpers import python_command, run_python
from treadle.backends.cpu.llvm.linker import Linker
from treadle.backends.cpu.llvm.target import host_target
from treadle.runtime.code_cache import CodeCache

SCRIPT = """
from treadle.backends import load_backend
print(td.jit(lambda x: (x * x).sum())(td.arange(10)).item(), load_backend("cpu").linker.compiled > 0)
"""


def test_a_second_process_compiles_nothing(tmp_path):
    assert [run_python(SCRIPT, TREADLE_CACHE_DIR=str(tmp_path)) for _ in range(2)] == [
        "285 True",
        "285 False",
    ]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, _: b"",
        lambda data, _: data[:-1],
        lambda data, _: data[:90] + bytes([data[90] ^ 1]) + data[91:],
        lambda _, other: other,
    ],
    ids=["emptied", "truncated", "one bit", "swapped"],
)
def test_a_damaged_entry_is_compiled_again(tmp_path, damage):
    run_python(SCRIPT, TREADLE_CACHE_DIR=str(tmp_path))
    contents = {path: path.read_bytes() for path in tmp_path.glob("*.code")}
    for (path, data), other in zip(contents.items(), [*list(contents.values())[1:], *contents.values()]):
        path.write_bytes(damage(data, other))
    assert run_python(SCRIPT, TREADLE_CACHE_DIR=str(tmp_path)) == "285 True"
    assert {path: path.read_bytes() for path in tmp_path.glob("*.code")} == contents


def test_code_stays_linked_while_a_program_uses_it():
    script = """
from treadle.backends import load_backend
load_backend("cpu").linker._recent.capacity = 1
def f(x):
    for _ in range(4):
        x = td.sort(td.tanh(x @ x))
    return x
x = expected = np.eye(3)
for _ in range(4):
    expected = np.sort(np.tanh(expected @ expected))
print(np.allclose(td.jit(f)(td.asarray(x)).numpy(), expected))
"""
    assert run_python(script) == "True"


@pytest.mark.posix
def test_a_home_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()  # which even root cannot make a directory in
    home = str(tmp_path / "file" / "home")
    assert run_python(SCRIPT, TREADLE_CACHE_DIR="", HOME=home, XDG_CACHE_HOME="") == "285 True"


def test_processes_fill_it_at_once(tmp_path):
    environment = os.environ | {"TREADLE_CACHE_DIR": str(tmp_path)}
    processes = [subprocess.Popen(python_command(SCRIPT), env=environment, stdout=subprocess.PIPE) for _ in range(4)]
    assert [process.communicate()[0].split()[0] for process in processes] == [b"285"] * 4
    assert {path.suffix for path in tmp_path.iterdir()} == {".code", ".tally"}
    assert run_python(SCRIPT, TREADLE_CACHE_DIR=str(tmp_path)) == "285 False"


def test_the_key_covers_the_source_and_the_processor(tmp_path):
    def compiles(target, answer):
        linker = Linker(target, CodeCache(tmp_path))
        linker.link(f"define i64 @f() {{ ret i64 {answer} }}", ["f"])
        return linker.compiled

    host = host_target()
    other = dataclasses.replace(host, features=f"{host.features},{host.features}")
    assert [compiles(*key) for key in [(host, 1), (host, 1), (host, 2), (other, 1)]] == [1, 0, 1, 1]


def test_it_stays_within_its_limit_and_keeps_what_is_used(tmp_path):
    (tmp_path / "notes.txt").write_text("the user's")
    for number in range(100):
        cache = CodeCache(tmp_path, limit=100_000)  # as in one process after another
        cache.store(str(number), bytes([number]) * 1000)
        assert 4096 * len(list(tmp_path.glob("*.code"))) <= 100_000
        for path in tmp_path.glob("*.code"):  # a minute passes
            os.utime(path, (0, path.stat().st_mtime - 60))
        assert cache.load("0") == bytes(1000)
    assert (cache.load("1"), cache.load("99")) == (None, bytes([99]) * 1000)
    assert (tmp_path / "notes.txt").exists()


def test_the_error_of_a_signal_handler_is_not_taken_for_the_disks(tmp_path, monkeypatch):
    def alarm(*_):
        raise TimeoutError

    monkeypatch.setattr(os, "replace", lambda *_: signal.raise_signal(signal.SIGTERM))
    previous = signal.signal(signal.SIGTERM, alarm)
    try:
        with pytest.raises(TimeoutError):
            CodeCache(tmp_path).store("key", b"")
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_an_engine_goes_with_its_last_library(tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.backends.cpu.llvm.linker._LIBRARIES_PER_ENGINE", 2)
    linker, libraries, engines = Linker(host_target(), CodeCache(tmp_path)), [], []
    for number in range(5):
        libraries.append(linker.link(f"define i64 @stage() {{ ret i64 {number} }}", ["stage"]))
        engines.append(weakref.ref(linker._engine))
    libraries[0].cycle = libraries[0]
    del libraries[:3]
    linker._recent.clear()
    gc.collect()
    assert [engine() is not None for engine in engines] == [False, False, True, True, True]
    assert [ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("stage"))() for library in libraries] == [3, 4]


def test_code_is_linked_beside_large_arrays():
    """The only free page before 2.5 GiB of address space tempts a linker to put code and constants far apart."""
    script = """
    import ctypes, mmap, sys
    from treadle.runtime.platform.host import zeroed_pages
    x = td.arange(64.0)
    td.eval(td.sin(x))
    def address(pages):  # in the order of mapping
        return ctypes.addressof(ctypes.c_char.from_buffer(pages)) * (1 if sys.platform == "win32" else -1)
    holes, large, fillers = [zeroed_pages(mmap.ALLOCATIONGRANULARITY) for _ in range(4)], zeroed_pages(5 << 29), []
    for nbytes in (1 << 26, 1 << 22, 1 << 19, mmap.ALLOCATIONGRANULARITY):
        while address(pages := zeroed_pages(nbytes)) < address(large) and len(fillers) < 2000:
            fillers.append(pages)
    for function in ("exp", "tanh", "log1p", "cos"):
        holes.pop().close()
        print(np.allclose(getattr(td, function)(x / 64), getattr(np, function)(np.arange(64) / 64)))
    """
    assert run_python(script).split() == ["True"] * 4


def test_without_platformdirs_only_the_cache_is_lost():
    assert run_python("import sys; sys.modules['platformdirs'] = None\n" + SCRIPT, TREADLE_CACHE_DIR="") == "285 True"
