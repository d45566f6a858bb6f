import os

import pytest

import treadle as td


@pytest.fixture(scope="session", autouse=True)
def private_code_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache. Their own is shared by the workers and subprocesses."""
    base = tmp_path_factory.getbasetemp()
    os.environ["TREADLE_CACHE_DIR"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "code")


@pytest.fixture(autouse=True)
def no_stray_errors():
    yield
    td.synchronize()


@pytest.fixture(params=["lazy", "jit"])
def mode(request):
    """A decorator, so that a test runs both ways."""
    return td.jit if request.param == "jit" else lambda function: function
