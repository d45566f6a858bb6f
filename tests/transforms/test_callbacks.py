"""`pure_callback` and `debug_callback`."""

import numpy as np
import pytest
import scipy.special

import treadle as td
from tests.support.helpers import close, normal, run_python

pytestmark = pytest.mark.any_device


@td.custom_jvp
def airy(x):
    return td.pure_callback(lambda x: scipy.special.airy(x)[:2], (x, x), x)


@airy.defjvp
def airy_rule(primals, tangents):
    value, slope = airy(*primals)
    return (value, slope), (slope * tangents[0], primals[0] * value * tangents[0])


def test_scipy_runs_inside_every_transform(mode):
    x = normal(3, 4)
    value, slope, *_ = scipy.special.airy(x)
    close(mode(airy)(td.asarray(x)), [value, slope])
    close(mode(td.vmap(td.vmap(airy), 1, 1))(x), [value, slope])
    close(mode(lambda x: td.scan(lambda total, row: (total + airy(row)[0], None), td.zeros(4), x)[0])(x), value.sum(0))
    close(mode(td.grad(lambda x: airy(x)[0].sum()))(x), slope)
    close(mode(td.vmap(td.hessian(lambda x: airy(x)[0])))(x[0]), x[0] * value[0])
    f = td.jit(airy, dynamic=True)
    for rows in (3, 2):
        close(f(x[:rows])[0], value[:rows])


def test_it_gets_copies_by_keyword_too_and_only_for_the_lanes_that_call_it(mode):
    def halved(*, n):
        assert type(n) is np.ndarray and n % 2 == 0
        n //= 2
        return {"half": n}

    def f(n):
        return td.cond(n % 2 == 0, lambda: td.pure_callback(halved, {"half": n}, n=n)["half"], lambda: n) + n

    assert mode(td.vmap(f))(td.arange(5)).tolist() == [0, 2, 3, 6, 6]


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: 1 // 0, ZeroDivisionError, "by zero"),
        (lambda x: x[1:], td.ShapeError, r"shape \(3,\), but gave \(2,\).*test_callbacks.py"),
        (lambda x: x[0], td.ShapeError, r"but gave \(\)"),
        (lambda x: (x, x), td.ShapeError, "structure"),
        (lambda x: None, td.ShapeError, "structure"),
        (lambda x: x * 1j, td.DTypeError, "as float32, but gave complex"),
    ],
)
def test_a_fault_surfaces_at_the_caller_and_the_stream_goes_on(function, error, words, mode):
    x = td.ones(3)
    with pytest.raises(error, match=words):
        mode(lambda x: td.pure_callback(function, x, x) + 1)(x).numpy()
    assert (x + 1).tolist() == [2, 2, 2]


def test_named_tuples_integers_and_arrays_that_are_not_yet_computed(mode):
    x, scale = td.asarray([3.0, 1.0]), td.ones(2) * 2 + 1
    if td.default_device() == td.gpu:  # where a callback would raise
        td.eval(scale)
    close(mode(lambda x: td.pure_callback(np.linalg.eigh, (x, td.eye(2)), td.diag(x)))(x)[0], [1, 3])
    close(mode(lambda x: td.pure_callback(lambda x: np.asarray(scale) * x, x, x))(x), [9, 3])
    index = td.ShapeDtype((), td.int32)
    assert td.jvp(mode(lambda x: x[td.pure_callback(np.argmin, index, x)]), (x,), (scale * x,))[1].item() == 3
    with pytest.raises(OverflowError, match="do not fit"):
        td.pure_callback(lambda: 2**40, index).item()


def test_a_callback_that_needs_its_own_result_raises():
    x = td.ones(2)
    y = td.pure_callback(lambda x: (y + 1).numpy(), x, x)
    with pytest.raises(RuntimeError, match="cannot wait"):
        y.numpy()


def test_a_ref_keeps_its_value_if_the_callback_raises():
    ref = td.Ref(1.0)

    @td.jit
    def step(x):
        ref[...] += td.pure_callback(lambda x: 6 / float(x), x, x)

    step(td.asarray(0.0))
    with pytest.raises(ZeroDivisionError):
        td.synchronize()
    step(td.asarray(2.0))
    assert ref.item() == 4


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("td.stream(td.cpu)", "td.debug_nans()"),
        ("td.debug_nans()", "td.stream(td.cpu)"),
        pytest.param("td.stream(td.cpu)", "td.stream(td.gpu)", marks=pytest.mark.gpu),
        pytest.param("td.stream(td.gpu)", "td.stream(td.cpu)", marks=pytest.mark.gpu),
    ],
)
def test_work_elsewhere_may_wait_for_a_callback_that_uses_treadle(before, after):
    script = f"""
    import time
    inner = td.jit(lambda x: td.pure_callback(lambda y: td.asarray(y) + 1, x, x))
    def slow(x):
        time.sleep(0.2)
        return inner(x)
    f = td.jit(lambda x: td.pure_callback(slow, x, x) * 2)
    for _ in range(2):  # the second time, nothing compiles
        with {before}:
            td.async_eval(y := f(td.ones(2)))
        with {after}:
            print(f(y + 1).tolist())
    """
    assert run_python(script) == "[12.0, 12.0]\n[12.0, 12.0]"


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_callback_may_use_treadle(backend):
    script = """
    total, count = td.Ref(0.0), td.Ref(0)
    inner = td.jit(lambda x: td.pure_callback(lambda y: (td.asarray(y) + 1).numpy(), x, x) * 2)
    def busy(x):
        count[...] += 1
        return inner(td.ones((300, 300)) @ td.ones((300, 300)))[0, 0] / 602 * x
    @td.jit
    def step(x):
        total[...] += td.pure_callback(busy, x, x)
    for n in range(30):  # more than a queue holds
        step(td.asarray(float(n)))
    td.set_num_threads(1)
    print(total.item(), count.item())
    td.jit(lambda x: td.debug_callback(lambda y: print(td.sum(y).item()), x))(td.ones(3))  # which runs at exit
    """
    assert run_python(script, TREADLE_BACKEND=backend) == "435.0 30\n3.0"


SLOW_CALLBACK = """
    import os, threading, time
    slowly = lambda x: td.pure_callback(lambda x: time.sleep(0.002) or x, x, x)
    x = td.ones(3)
"""


def test_threads_draw_different_numbers_while_they_wait_for_callbacks():
    script = """
    step = td.jit(lambda x: td.check((x > 0).all()) or slowly(x) + td.random.uniform((3,)))
    td.eval(step(x))
    draws = []
    def loop():
        for _ in range(100):
            draws.append((step(x), step(x), td.random.uniform((2,))))
    threads = [threading.Thread(target=loop) for _ in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    print(len({tuple(draw.tolist()) for *_, draw in draws}))
    """
    assert run_python(SLOW_CALLBACK + script) == "200"


@pytest.mark.parametrize(
    "action", ["pass", "td.set_num_threads(1)", pytest.param("os.fork() or os._exit(0)", marks=pytest.mark.posix)]
)
def test_a_thread_that_keeps_calling_back_holds_up_no_drain(action):
    script = f"""
    step, has_begun = td.jit(slowly), threading.Event()
    def loop(y):
        for number in range(10**9):
            td.async_eval(y := step(y))
            if number == 20:
                has_begun.set()
    threading.Thread(target=loop, args=[x], daemon=True).start()
    has_begun.wait()
    {action}
    print("done")
    """
    assert run_python(SLOW_CALLBACK + script, PYTHONWARNINGS="ignore") == "done"


def test_debug_callback_is_ordered_and_happens_once_for_each_lane(mode, capsys):
    def f(x):
        td.debug_print("before")
        td.debug_callback(lambda x, label: print(x, label), x, label=7)
        return x * x

    td.eval(mode(td.grad(lambda x: td.vmap(td.checkpoint(td.jit(f)))(x).sum()))(td.asarray([1.0, 2.0])))
    td.synchronize()
    assert capsys.readouterr().out == "before\n1.0 7\n2.0 7\n"
    with pytest.raises(ZeroDivisionError):
        td.debug_callback(lambda: 1 // 0)


@pytest.mark.parametrize("name", ["pure_callback", "debug_callback"])
@pytest.mark.parametrize("method", ["dump", "export_native", "export_onnx"])
def test_the_exporters_refuse_it_by_name(name, method, tmp_path):
    def f(x):
        return td.pure_callback(np.sin, x, x) if name == "pure_callback" else td.debug_callback(print, x) or x

    with pytest.raises((ValueError, NotImplementedError), match=rf"(?s){name}.*test_callbacks.py") as caught:
        getattr(td.jit(f).trace(np.ones(3)), method)(tmp_path / "out")
    assert "with dump" not in str(caught.value)


def test_it_has_no_derivative_of_its_own():
    for derivative in (td.grad, td.jacfwd):
        with pytest.raises(td.TraceError, match="custom_jvp"):
            derivative(lambda x: td.pure_callback(np.sin, x, x))(td.asarray(1.0))
    assert td.grad(lambda x: x * td.pure_callback(np.square, x, td.stop_gradient(x)))(td.asarray(3.0)).item() == 9
    with pytest.raises(TypeError, match="ShapeDtype"):
        td.pure_callback(np.sin, (3,), td.ones(3))
