"""Python code that uses Treadle, or raises, in the middle of Treadle's own: signal handlers and finalisers."""

import gc
import itertools
import signal
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import reference, run_python, same
from treadle import nn


@contextmanager
def signalled(handler, is_due, events=("call", "c_call", "c_return")):
    """A signal arrives at each call, of Python or of C, for whose number `is_due`. Yields the count of calls."""
    calls, previous = itertools.count(), signal.signal(signal.SIGTERM, lambda *_: handler())

    def profile(frame, event, argument):
        if event in events and is_due(next(calls)):
            signal.raise_signal(signal.SIGTERM)

    sys.setprofile(profile)
    try:
        yield calls
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGTERM, previous)


def at_every_place(action, handler):
    """Runs the action once for each call that it makes, with a signal there. Returns how many times that was."""
    for place in itertools.count():
        with signalled(handler, place.__eq__) as calls:
            action()
        if next(calls) <= place:
            break
    return place + 1


class Counters(nn.Module):
    """Each step adds one to every element: of a small ref, and of one that is updated in place."""

    def __init__(self):
        self.small, self.large = nn.Parameter(td.zeros(3)), nn.Parameter(td.zeros(40_000))
        self.step = td.jit(self.forward)

    def forward(self, x):
        self.small += x
        self.large += x
        return self.small.sum() / 3

    def count(self, state=None):
        (count,) = np.unique(np.concatenate([np.asarray(x) for x in (state or self.state_dict()).values()]))
        return count


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    with reference() if request.param == "reference" else td.stream(None):
        yield


def test_a_handler_saves_a_whole_checkpoint_and_each_step_is_applied_once(tmp_path, backend):
    model, path, one, steps = Counters(), tmp_path / "model.safetensors", td.ones(()), itertools.count(1)

    def step():
        assert model.step(one).item() == next(steps)

    def save():
        td.save(path, model.state_dict())
        saved.append(model.count(td.load(path)))

    step()
    saved = []
    runs = at_every_place(step, save)
    assert runs > 50 and model.count() == runs + 1
    assert all(count in (number + 1, number + 2) for number, count in enumerate(saved))


def test_a_handler_may_take_a_step_of_its_own():
    model, one, handled = Counters(), td.ones(()), []
    td.eval(model.step(one))
    runs = at_every_place(lambda: td.eval(model.step(one)), lambda: handled.append(model.step(one).item()))
    assert model.count() == 1 + runs + len(handled)


def test_a_handler_may_raise_anywhere():
    model, one = Counters(), td.ones(())
    td.eval(model.step(one))

    def step():
        before = model.count()
        with pytest.raises(TimeoutError), signalled(timeout, place.__eq__, ("call", "c_return")):  # as Python can
            td.eval(model.step(one), model.step(one))
            timeout()
        return model.count() - before

    def timeout():
        raise TimeoutError

    applied = []
    for place in range(250):  # noqa: B007
        applied.append(step())
    assert set(applied) == {0, 1, 2} and applied[-1] == 2


def test_a_handler_may_read_the_lazy_work_that_is_being_evaluated():
    held, step = {"x": td.zeros(30_000)}, td.jit(lambda x: x + 1)

    def work():
        held["x"] = step(td.flip(held["x"]) + 1)
        held["x"] = held["x"] * 1 + 1
        td.eval(held["x"])

    work()
    seen = []
    runs = at_every_place(work, lambda: seen.append(np.asarray(held["x"])))
    same(held["x"], np.full(30_000, 3 * (runs + 1), np.float32))
    assert all(np.ptp(view) == 0 and 3 * (n + 1) <= view[0] <= 3 * (n + 2) for n, view in enumerate(seen))


@pytest.mark.slow
def test_a_handler_at_every_call_does_not_stop_progress():
    model, x = Counters(), td.arange(5.0)
    work = lambda: (model.step(td.ones(())).item(), (td.flip(x) * 2).tolist())  # noqa: E731
    work()
    with signalled(lambda: (model.count(), (x + 1).sum().item()), lambda _: True):
        assert work() == (2, [8, 6, 4, 2, 0])


def test_a_handler_is_no_part_of_the_trace_or_the_compilation_that_it_interrupts():
    model, ticks, counts = Counters(), td.Ref(0), []

    def handler():
        ticks[...] += 1
        counts.append(model.count())

    with signalled(handler, lambda call: call % 23 == 0):
        model.step(td.ones(())).item()
    model.step(td.ones(())).item()
    assert (model.count(), ticks.item(), set(counts)) == (2, len(counts), {0, 1})


def test_a_handler_may_interrupt_an_uncompiled_step():
    def trained(run):
        td.random.seed(0)
        model = nn.Linear(2, 2)
        optimizer = td.optim.Adam(model.parameters())
        for _ in range(3):
            with run(lambda: [np.asarray(x) for x in model.state_dict().values()]):
                loss, grads = nn.value_and_grad(model, lambda: td.square(model(td.ones((1, 2)))).sum())()
                optimizer.step(grads)
                loss.item()
        return model.weight.numpy()

    calm = trained(lambda handler: td.stream(None))
    for phase in range(3):
        same(trained(lambda handler, phase=phase: signalled(handler, lambda call: call % 37 == 12 * phase)), calm)


@pytest.mark.posix
def test_a_handler_may_interrupt_the_first_computation():
    script = """
    import signal
    seen = []
    def handler(*_):
        seen.append((td.arange(3) + 1).sum().item())
        signal.setitimer(signal.ITIMER_REAL, 0.002)
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.002)
    total = (td.ones((900, 900)) @ td.ones((900, 900)))[0, 0].item()
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    print(total, set(seen))
    """
    assert run_python(script) == "900.0 {6}"


def test_finalisers_may_compute_on_any_thread():
    model, counts, thresholds = Counters(), [], gc.get_threshold()

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            counts.append(model.count())
            if len(counts) < 2000:
                Garbage()

    step = td.jit(lambda x: model(td.linalg.det(x)))  # which returns to Python on the stream's worker
    Garbage()
    gc.set_threshold(5, 1, 10**9)
    try:
        losses = [step(td.eye(2)).item() for _ in range(20)]
        assert gc.get_threshold()[0] == 5
    finally:
        gc.set_threshold(*thresholds)
        counts += [20] * 2000
        gc.collect()
    assert losses == list(range(1, 21)) and len(set(counts)) > 10


@pytest.mark.parametrize(
    "wait", ["y.item()", "td.async_eval(y), td.synchronize()", "[td.async_eval(y + n) for n in range(20)]"]
)
@pytest.mark.parametrize("error", ["TimeoutError", "SystemExit"])
@pytest.mark.posix
def test_any_exception_during_a_wait_stops_endless_work(wait, error):
    script = f"""
    import signal
    def alarm(*_):
        raise {error}
    signal.signal(signal.SIGALRM, alarm)
    spin = td.jit(lambda x: td.while_loop(lambda x: x > 0, lambda x: x + 1, x))
    for start, timeout in (0.0, 0), (1.0, 0.5):  # the first turn ends, and leaves nothing to compile
        y = spin(start)
        try:
            signal.setitimer(signal.ITIMER_REAL, timeout)
            {wait}
        except {error}:
            print((td.ones(3) + 1).tolist())
    """
    assert run_python(script) == "[2.0, 2.0, 2.0]"


@pytest.mark.parametrize("request_", ["td.eval", "td.async_eval"])
def test_an_exception_during_a_compilation_stops_the_endless_work_before_it(request_):
    script = f"""
    from unittest import mock
    spin = td.jit(lambda x: td.while_loop(lambda x: x > 0, lambda x: x + 1, x))
    spin(0.0).item()
    y = spin(1.0)
    try:
        with mock.patch("treadle.core.plans.planner", return_value=mock.Mock(side_effect=TimeoutError)):
            {request_}(td.sin(y) * y)
    except TimeoutError:
        print((td.ones(3) + 1).tolist())
    """
    assert run_python(script) == "[2.0, 2.0, 2.0]"


@pytest.mark.posix
def test_a_handler_may_allocate_as_a_loop_of_the_allocator_goes_round():
    script = """
    import signal
    from treadle.runtime.memory import allocator
    handled = []
    def handler(*_):
        handled.append(td.clear_cache())
        signal.setitimer(signal.ITIMER_REAL, 1e-4)
    signal.signal(signal.SIGALRM, handler)
    handler()
    while len(handled) < 1000:
        [allocator.allocate(64) for _ in range(50)]
        td.clear_cache()
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    print(td.get_active_memory(), td.get_cache_memory())
    """
    assert run_python(script) == "0 0"


@pytest.mark.parametrize(("error", "reported"), [("SystemExit(1)", "SystemExit"), ("Odd(1, 2)", "RuntimeError")])
def test_no_error_of_a_host_step_leaves_its_job_pending(error, reported):
    script = f"""
    import contextlib
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(first + second)
    class Broken:
        def write(self, text):
            raise {error}
    try:
        with contextlib.redirect_stdout(Broken()):
            td.debug_print("{{}}", 1), td.synchronize()
    except {reported}:
        print((td.ones(3) + 1).tolist())
    """
    assert run_python(script) == "[2.0, 2.0, 2.0]"


def test_a_host_step_runs_while_another_backend_has_jobs():
    script = """
    from tests.support.helpers import reference
    x = td.asarray(2 * np.eye(2))
    with reference():
        y = x + 1
    z = td.linalg.det(x)
    td.eval(y, z)
    print(z.item())
    """
    assert run_python(script) == "4.0"
