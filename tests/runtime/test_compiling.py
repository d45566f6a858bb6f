"""While one thread compiles, the others go on."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import run_python
from treadle.backends import load_backend
from treadle.ir.interrupts import collector_paused

#: Only a failing test waits this long.
PATIENCE = 20


@contextmanager
def compiling(work, error=None):
    """Runs `work` on another thread, which stays in its first compilation until the block ends. Yields its future."""
    backend, begun, released = load_backend("cpu"), threading.Event(), threading.Event()
    compile = backend.compile

    def held_up(graph, options):
        if not begun.is_set():
            begun.set()
            assert released.wait(PATIENCE), "The other thread could not go on."
            if error:
                raise error
        return compile(graph, options)

    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(backend), "compile", held_up)
        future = pool.submit(work)
        future.release = released.set
        assert begun.wait(PATIENCE)
        try:
            yield future
        finally:
            released.set()


def a_plan():
    return (td.flip(td.arange(7.0).reshape(1, 7, 1)) * 2 - 1).sum().item() == 35


def a_call():
    return td.jit(lambda x: x * 3)(td.asarray([1.0, 2.0])).tolist() == [3, 6]


def a_call_with_effects():
    ref = td.Ref(td.asarray(np.zeros(2)))
    td.jit(lambda x: (ref.__setitem__(..., x), td.check(x > 0)))(td.asarray(np.ones(2)))
    return ref.tolist() == [1, 1]


def a_loop():
    return td.while_loop(lambda x: x < 100, lambda x: x * 7, td.asarray(1)).item() == 343


@pytest.mark.parametrize("work", [a_plan, a_call, a_call_with_effects, a_loop])
def test_other_threads_evaluate_call_and_compile(work):
    x, count = td.asarray([1.0, 2.0]), td.Ref(0)
    double, tick = td.jit(lambda x: 2 * x), td.jit(lambda: count.__setitem__(..., count + 1))
    td.eval(x + 1, double(x), tick())
    with compiling(work) as future:
        tick()
        assert ((x + 1).tolist(), double(x).tolist(), count.item()) == ([2, 3], [2, 4], 2)
        assert td.jit(lambda x: x - 1)(x).tolist() == [0, 1]
        assert not future.done()
    assert future.result()


def test_calls_that_share_a_ref_keep_their_order_and_compile_once():
    digits, one, two = td.Ref(0), td.asarray(1), td.asarray(2)
    append = td.jit(lambda digit: digits.__setitem__(..., digits * 10 + digit))
    with compiling(lambda: td.eval(append(one))) as future:
        append(two)
        threading.Timer(0.01, future.release).start()
        assert digits.item() == 12
    assert append.cache_info().compiles == 1


def test_a_thread_does_not_compile_another_threads_call_until_it_needs_it():
    ref, x = td.Ref(0), td.asarray([1.0, 2.0])
    step = td.jit(lambda: ref.__setitem__(..., ref + 1))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step).result()
        assert (x + 1).tolist() == [2, 3]
        assert step.cache_info().compiles == 0
        assert ref.item() == 1


def test_synchronize_runs_the_calls_of_every_thread(capsys):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(td.jit(lambda: td.debug_print("from the pool"))).result()
        td.synchronize()
        assert capsys.readouterr().out == "from the pool\n"


def test_a_call_that_cannot_compile_fails_in_its_own_thread():
    ref, x = td.Ref(5), td.asarray([1.0, 2.0])
    with compiling(lambda: td.eval(td.jit(lambda: ref.__setitem__(..., ref + 1))()), MemoryError("no room")) as future:
        td.eval(x + 1)
    assert isinstance(future.exception(), MemoryError)
    assert ref.item() == 5


def test_a_failure_is_owed_to_the_thread_that_made_the_call():
    positive, x = td.jit(lambda x: td.check(x > 0, "not positive")), td.asarray([1.0, 2.0])
    td.eval(positive(x))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(positive, td.asarray([1.0, -1.0])).result()
        td.eval(x + 1)
        assert isinstance(pool.submit(td.eval).exception(), td.CheckError)


def test_a_first_call_is_given_its_argument_to_overwrite():
    x = td.ones(100_000)
    td.eval(x)
    td.reset_peak_memory()
    x = td.jit(lambda x: x * 2)(x)
    td.eval(x)
    assert td.get_peak_memory() == td.get_active_memory()


@pytest.mark.posix
def test_a_child_that_is_forked_meanwhile_compiles_for_itself():
    script = """
    import os
    from tests.runtime.test_compiling import compiling
    triple, x = td.jit(lambda x: x * 3), td.asarray([1.0, 2.0])
    with compiling(lambda: triple(x).tolist()) as future:
        if not os.fork():
            print(triple(x).tolist(), flush=True)
            os._exit(0)
        os.wait()
    print(future.result())
    """
    assert run_python(script, PYTHONWARNINGS="ignore::DeprecationWarning") == "[3.0, 6.0]\n[3.0, 6.0]"


def test_an_exception_in_a_compilation_stops_the_endless_work_before_it():
    script = """
    from treadle.backends import load_backend
    def alarm(*_):
        del load_backend("cpu").compile
        raise TimeoutError
    spin = td.jit(lambda x: td.while_loop(lambda x: x > 0, lambda x: x + 1, x))
    spin(0.0).item()
    load_backend("cpu").compile = alarm
    try:
        td.tanh(spin(1.0)).item()
    except TimeoutError:
        print((td.ones(3) + 1).tolist())
    """
    assert run_python(script) == "[2.0, 2.0, 2.0]"


def test_the_collector_stays_paused_until_the_last_of_overlapping_pauses_ends():
    thresholds, first, second = gc.get_threshold(), collector_paused(), collector_paused()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert gc.get_threshold()[0] == 0
    second.__exit__(None, None, None)
    assert gc.get_threshold() == thresholds
