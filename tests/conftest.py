import itertools
import math
import os
import signal
import time
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

import treadle as td
from tests.support.missing_oracles import stand_in_for_missing_oracles
from treadle.backends import load_backend


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cpu", "gpu"), default="cpu", help="the default device of every test")
    parser.addoption("--cross-compile", metavar="TARGET", help="compile each program for this target too")
    parser.addoption("--bare", action="store_true", help="skip the tests whose oracle is not installed")
    parser.addoption("--part", metavar="N/COUNT", help="run one of so many parts of the tests, in a shuffled order")
    parser.addoption("--until", type=float, metavar="TIME", help="begin no test after this `time.time()`")


def pytest_configure(config):
    """A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]  # for the processes that import `tests`
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if config.getoption("bare"):
        stand_in_for_missing_oracles()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if part := config.getoption("part"):
        number, count = map(int, part.split("/"))
        items.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        items[:] = items[number::count]


def pytest_runtest_setup(item):
    if time.time() > (item.config.getoption("until") or math.inf):
        pytest.skip("out of time")
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("needs POSIX")


@pytest.fixture(scope="session", autouse=True)
def private_code_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache. Their own is shared by the workers and subprocesses."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["TREADLE_CACHE_DIR"] = str(base / "code")
    os.environ.setdefault("POCL_CACHE_DIR", str(base / "pocl"))


@pytest.fixture
def monkeypatch(monkeypatch):
    """A test that patches the compiler must neither find another's programs in the cache, nor leave its own there."""
    monkeypatch.setattr("treadle.backends.cpu.program_cache.source_stamp", lambda: None)
    return monkeypatch


@pytest.fixture(autouse=True)
def no_stray_errors():
    yield
    td.synchronize()


@pytest.fixture
def on_the_gpu():
    with td.stream(td.gpu):
        yield


@pytest.fixture(params=["lazy", "jit"])
def mode(request):
    """A decorator, so that a test runs both ways."""
    return td.jit if request.param == "jit" else lambda function: function


@pytest.fixture(scope="session", autouse=True)
def default_device(request, private_code_cache):
    """On a GPU that is not NVIDIA's, every kernel that the tests have run is then compiled as CUDA too."""
    if request.config.getoption("device") == "cpu":
        yield
        return
    td.set_default_device(td.gpu)
    backend, texts = load_backend("gpu"), {}
    functions = backend.functions
    backend.functions = lambda wanted: texts.update(wanted) or functions(wanted)
    yield
    if "CUDA" not in backend.driver.description and not request.config.getoption("bare"):
        from treadle.backends.gpu import cuda, dialects

        kernels = list(texts.values())
        for start, capability in itertools.product(range(0, len(kernels), 100), ("80", "90")):
            assert (
                cuda.compiled("\n".join([dialects.CUDA, *kernels[start : start + 100]]), capability)[:4] == b"\x7fELF"
            )


@pytest.fixture(scope="session", autouse=True)
def cross_compilation(request, private_code_cache):
    """Every program that a test compiles is planned and compiled for another processor too, and is not run there."""
    if name := request.config.getoption("cross_compile"):
        from treadle.backends.cpu.compiler import CpuScheduler, text_of
        from treadle.backends.cpu.llvm.generator import Generator
        from treadle.backends.cpu.llvm.target import named_target

        backend, target, seen = load_backend("cpu"), named_target(name), set()
        own = type(backend).plan

        class Unwatched(CpuScheduler):
            """The tests that count plans patch `CpuScheduler`, and must not see these."""

            plan = CpuScheduler.plan

        def plan(self, machine, graph, options):
            with suppress(td.MemoryBudgetError):  # a budget that fits this processor may not fit that one
                codes = set(Unwatched(target.machine()).plan(graph, replace(options, profiler=None)).codes) - seen
                assert all(Generator(target).object_code([text_of(code, target)]) for code in codes)
                seen.update(codes)
            return own(self, machine, graph, options)

        type(backend).plan = plan
