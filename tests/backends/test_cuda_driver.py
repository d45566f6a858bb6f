"""The CUDA driver's own logic, against a mock of the calls that need a card."""

from types import SimpleNamespace
from unittest import mock

import pytest

import treadle as td
from treadle.backends.gpu.blas import BlasCall, Matrix

pytestmark = pytest.mark.gpu


@pytest.fixture
def cuda(monkeypatch, tmp_path):
    module = pytest.importorskip("treadle.backends.gpu.cuda")
    card = {"name": b"card", "major": 9, "minor": 0, "totalGlobalMem": 1 << 36}
    card |= {"multiProcessorCount": 132, "maxThreadsPerMultiProcessor": 2048}
    monkeypatch.setattr(module, "cupy", mock.MagicMock())
    monkeypatch.setattr(module, "runtime", mock.MagicMock(getDeviceProperties=lambda number: card))
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    return module


def test_the_options_of_nvrtc_are_in_the_caches_key(cuda, monkeypatch):
    text = 'extern "C" __global__ void f(float* x) { x[0] = x[1] * x[2] + x[3]; }'
    for options in (cuda._OPTIONS, cuda._OPTIONS, ("--fmad=true",)):
        monkeypatch.setattr(cuda, "_OPTIONS", options)
        cuda.CudaDriver().build(text, ["f"])
    first, again, fused = (call.args[0] for call in cuda.cupy.cuda.Module().load.call_args_list)
    assert first == again != fused


@pytest.mark.parametrize(("status", "is_of_memory"), [(1, True), (3, True), (7, False)])
def test_a_full_card_is_a_memory_error_in_cublas_too(cuda, monkeypatch, status, is_of_memory):
    error = type("CUBLASError", (RuntimeError,), {"status": status})
    monkeypatch.setattr(cuda, "_cublas", lambda: mock.Mock(CUBLASError=error))
    cuda.cupy.cuda.get_cublas_handle.side_effect = error
    cuda.cupy.cuda.Stream().__exit__.return_value = False
    matrix, address = Matrix(False, 8, 0), (SimpleNamespace(ptr=0), 0)
    with pytest.raises(MemoryError if is_of_memory else error):
        cuda.CudaDriver().transfers.multiply(BlasCall(td.float32, 8, 8, 8, 1, matrix, matrix), *[address] * 3)


def test_a_long_wait_sleeps_on_an_event_that_blocks(cuda):
    driver = cuda.CudaDriver()
    event = driver.transfers.mark()
    event.done = False
    driver.wait_for(event)
    cuda.cupy.cuda.Event.assert_called_once_with(block=True)
    event.synchronize.assert_called_once_with()
