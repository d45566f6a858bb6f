import itertools
import os
import signal
from pathlib import Path

import pytest

import treadle as td
from treadle.backends import load_backend


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cpu", "gpu"), default="cpu", help="the default device of every test")


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]  # for the processes that import `tests`
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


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
    if "CUDA" not in backend.driver.description:
        from treadle.backends.gpu import cuda, dialects

        kernels = list(texts.values())
        for start, capability in itertools.product(range(0, len(kernels), 100), ("80", "90")):
            assert (
                cuda.compiled("\n".join([dialects.CUDA, *kernels[start : start + 100]]), capability)[:4] == b"\x7fELF"
            )
