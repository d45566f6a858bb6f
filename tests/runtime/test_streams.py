import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, compiled_modules, normal, run_python, same
from treadle.runtime.state import runtime


def slowly(x):
    """The same matrix, after a good deal of work."""
    identity = td.eye(x.shape[1])
    for _ in range(20):
        x = x @ identity
    return x


def test_eval_takes_any_mix():
    x, ref = td.ones(2) + 1, td.Ref(td.ones(2) * 3)
    td.eval()
    td.eval(1, "text", None, {"x": [x, 2.5], "r": (ref, np.ones(2))}, object())
    assert x._node.data is not None and ref._node.data is not None
    assert (x.tolist(), ref.tolist()) == ([2, 2], [3, 3])


def test_async_results_feed_further_work_thousands_of_times():
    lanes, x = [td.new_stream(td.cpu), td.new_stream(td.cpu), td.cpu], td.zeros(50_000)
    for count in range(1, 3001):
        x = td.add(x, 1, stream=lanes[count % 3])
        td.async_eval(x)
        td.async_eval(x, "again")
        if count % 500 == 0:
            assert x[-1].item() == count
    same(x, np.full(50_000, 3000, np.float32))


def test_async_eval_returns_before_the_work_is_done():
    gate = td.new_stream(td.cpu)
    with td.stream(gate):
        y = slowly(slowly(td.ones((700, 700))))
    td.async_eval(y)
    assert not gate._queue.is_done(y._node.data.job)
    td.synchronize()
    assert not runtime.busy


@pytest.mark.parametrize("transform", [td.grad, td.vmap, td.jit])
def test_async_eval_refuses_traced_values(transform):
    def function(x):
        td.async_eval(td.ones(2) * 2)
        with pytest.raises(ValueError):
            td.async_eval(x * 2)
        return x.sum()

    transform(function)(td.ones(2))


@pytest.mark.parametrize("slow_first", [False, True])
@pytest.mark.parametrize("slow_on_default", [False, True])
@pytest.mark.parametrize("started", [False, True])
def test_dependencies_across_streams(slow_first, slow_on_default, started):
    x, other = normal(300, 300), td.new_stream(td.cpu)
    with td.stream(td.cpu if slow_on_default else other):
        slow = slowly(td.asarray(x))
    quick = td.multiply(x, 3, stream=other if slow_on_default else td.cpu)
    if started:
        td.async_eval(slow, quick)
    close(slow - quick if slow_first else -(quick - slow), -2 * x)


@pytest.mark.parametrize("size", [3, 200_000])
def test_a_chain_that_changes_stream_a_thousand_times(size):
    pair, x = (td.new_stream(td.cpu), td.new_stream(td.cpu)), td.zeros(size)
    for count in range(1000):
        x = td.add(x, 1, stream=pair[count % 2])
    same(x, np.full(size, 1000, np.float32))


def test_arrays_streams_and_functions_are_shared_between_threads():
    stream, counter, w = td.new_stream(td.cpu), td.Ref(0), normal(200, 200)
    with td.stream(stream):
        shared = slowly(td.asarray(w))

    @td.jit
    def work(scale):
        counter[...] += 1
        return (shared * scale).sum(0)

    def run(scale):
        with td.stream(stream if scale % 2 else td.cpu):
            return work(float(scale)).numpy() + td.grad(lambda v: (shared @ v).sum())(td.ones(200)).numpy()

    with ThreadPoolExecutor(8) as pool:
        for scale, result in enumerate(pool.map(run, range(200))):
            close(result, w.sum(0) * (scale + 1))
    assert counter.item() == 200


def test_calls_that_write_refs_run_in_order_though_their_results_are_dropped():
    digits, other = td.Ref(0), td.new_stream(td.cpu)
    append = td.jit(lambda digit: digits.__setitem__(..., digits * 10 + digit))
    for digit in range(1, 9):
        with td.stream(other if digit % 3 else td.cpu):
            append(digit)
    assert digits.item() == 12345678


def test_new_shapes_and_scalars_compile_only_a_few_kernels():
    before = compiled_modules()
    for size in range(1, 1001):
        x = np.arange(3 * size, dtype=np.float32).reshape(3, size)
        close((td.asarray(x) * (size / 7) + 0.25).sum(1), (x * (size / 7) + 0.25).sum(1))
    assert compiled_modules() - before <= 5


def test_a_dropped_stream_finishes_its_work_and_ends_its_thread():
    before = set(threading.enumerate())
    with td.stream(td.new_stream(td.cpu)):
        y = slowly(td.ones((200, 200)))
    td.async_eval(y)
    (worker,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "treadle-stream")
    assert y.sum().item() == 40_000
    del y
    gc.collect()
    worker.join(60)
    assert not worker.is_alive()


def test_devices():
    assert td.default_stream(td.cpu).device == td.default_device() == td.ones(1).device == td.cpu
    assert td.is_available(td.cpu)


def test_without_a_gpu_asking_for_one_says_what_to_install():
    code = """
        import sys
        assert not {"pyopencl", "cupy", "treadle.backends.gpu"} & set(sys.modules)
        sys.modules["pyopencl"] = sys.modules["cupy"] = None
        assert not td.is_available(td.gpu)
        for ask in (td.set_default_device, td.new_stream, td.stream, td.ones(1).to_device):
            try:
                ask(td.gpu)
            except RuntimeError as error:
                print("treadle[cuda]" in str(error) and "treadle[opencl]" in str(error))
        print(td.default_device(), (td.ones(1) + 1).item())
    """
    assert run_python(code, TREADLE_GPU="").split() == [*["True"] * 4, "td.cpu", "2.0"]
