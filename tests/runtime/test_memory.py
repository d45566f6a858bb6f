import gc
import weakref

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import run_python, same
from treadle.runtime.memory import Allocator

MEGABYTE = 1 << 20


@pytest.fixture(autouse=True)
def without_the_cycle_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def evaluated(x):
    td.eval(x)
    return x


def peak_from_now():
    td.reset_peak_memory()
    start = td.get_peak_memory()
    return lambda: td.get_peak_memory() - start


def test_counters_are_exact_and_buffers_aligned():
    td.clear_cache()
    active, rise = td.get_active_memory(), peak_from_now()
    x, odd = evaluated(td.zeros(MEGABYTE)), td.asarray(np.zeros(1001, np.int8))
    assert td.get_active_memory() - active == rise() == 4 * MEGABYTE + 1001
    assert np.asarray(x).ctypes.data % 64 == np.asarray(odd).ctypes.data % 64 == 0
    address = np.asarray(x).ctypes.data
    del x
    assert (td.get_active_memory() - active, td.get_cache_memory()) == (1001, 4 * MEGABYTE)
    assert np.asarray(evaluated(td.ones(MEGABYTE))).ctypes.data == address
    old = td.set_cache_limit(0)
    assert (td.get_cache_memory(), td.set_cache_limit(old)) == (0, 0)


@pytest.mark.parametrize("divide", [td.divmod, td.jit(td.divmod)])
def test_repeating_a_vjp_that_evaluates_one_of_two_outputs(divide):
    def function(x):
        quotient, remainder = divide(x, 3.0)
        td.eval(quotient)
        return remainder

    def once():
        _, pullback = td.vjp(function, td.ones(MEGABYTE))
        td.eval(pullback(td.ones(MEGABYTE)))

    active = td.get_active_memory()
    once()
    peak = td.get_peak_memory()
    for _ in range(5):
        once()
    assert (td.get_peak_memory(), td.get_active_memory()) == (peak, active)


@pytest.mark.parametrize(
    "one_round",
    [
        lambda x: td.stop_gradient(abs(x).reshape(-1, 1024).T.T),
        lambda x: td.abs(x)[:-1],
        lambda x: x.at[5].set(2.0),
        td.jit(lambda x: x * 0 + 2),
    ],
)
def test_donation_adds_not_one_byte(one_round):
    x = evaluated(td.full(16 * MEGABYTE, -2.0))
    rise = peak_from_now()
    for _ in range(10):
        x = one_round(x)
    td.eval(x)
    assert rise() == 0
    assert x.flatten()[5].item() == 2


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: x,
        lambda x: x[::2],
        lambda x: evaluated(x.reshape(2, -1)),
        np.asarray,
        td.Ref,
        lambda x: x + 0,
        td.jit(lambda x: x),
    ],
)
def test_what_can_still_be_reached_is_never_overwritten(hold, mode):
    x = evaluated(td.ones(100_000))
    holder = hold(x)
    x = mode(lambda x: x * 5)(x)
    assert (np.asarray(x) == 5).all() and (np.asarray(holder) == 1).all()


def test_a_buffer_that_a_running_stream_reads_is_not_overwritten():
    x = evaluated(td.ones((500, 500)))
    with td.stream(td.new_stream(td.cpu)):
        y = td.ones((500, 500))
        for _ in range(30):
            y = y @ x / 500
    td.async_eval(y)
    x = x * 5
    td.eval(x)
    same(y, np.ones((500, 500), np.float32))


def test_a_training_loop_reuses_its_parameters():
    step = td.jit(
        lambda p: td.tree.map(
            lambda w, g: w - 0.25 * g, p, td.grad(lambda p: sum((w * w).sum() for w in p.values()))(p)
        )
    )
    params = evaluated({"a": td.ones(MEGABYTE), "b": td.ones((2, MEGABYTE))})
    rise = peak_from_now()
    for count in range(20):
        params = step(params)
        if count % 7 == 0:
            td.eval(params)
    assert params["b"][1, 5].item() == 2.0**-20
    assert rise() < 1000


def test_a_dropped_model_and_optimizer_are_freed_at_once():
    active, model = td.get_active_memory(), td.nn.Linear(300, 300)
    optimizer = td.optim.AdamW(model.parameters())
    optimizer.step(model.state_dict())
    td.eval(model.parameters())
    del model, optimizer
    assert td.get_active_memory() - active < 100


@pytest.mark.parametrize("evaluates_other_things", [False, True])
def test_a_loop_that_never_evaluates_its_total_stays_bounded(evaluates_other_things):
    batch, total, rise = np.ones(4 * MEGABYTE, np.float32), td.zeros(()), peak_from_now()
    for _ in range(150):
        x = td.asarray(batch)
        td.eval(x[0] if evaluates_other_things else None)
        total = total + x[::4096].sum()
    assert total.item() == 150 * 1024
    assert rise() < 50 * batch.nbytes


def test_work_finishes_under_a_tiny_limit():
    pair, old = (td.new_stream(td.cpu), td.new_stream(td.cpu)), td.set_memory_limit(1000)
    try:
        x, rise = td.zeros(MEGABYTE), peak_from_now()
        for count in range(100):
            x = td.add(td.flip(x), 1, stream=pair[count % 2])
            td.async_eval(x)
        assert x[0].item() == 100
        assert (td.get_cache_memory(), rise() <= 3 * x.nbytes) == (0, True)
    finally:
        assert td.set_memory_limit(old) == 1000


@pytest.mark.slow
def test_memory_levels_off_over_many_lengths():
    def run(lengths):
        for length in lengths:
            assert (td.ones(length) * 2).sum().item() == 2 * length
        gc.collect()
        return len(gc.get_objects())

    early, late = run(range(1, 1200)), run(range(1200, 3600))
    assert late < early * 1.05


def into_a_total(state, value):
    state["total"] = state["total"] + value


def into_a_ref(state, value):
    state["ref"] += value


def into_a_row(state, value):
    state["rows"][len(state["list"]) % 4] = value


def into_a_list(state, value):
    state["list"].append(value)


@pytest.mark.parametrize("keep", [into_a_total, into_a_ref, into_a_row, into_a_list])
@pytest.mark.parametrize("wrap", [td.jit, lambda f: lambda x: f(td.asarray(x))], ids=["jit", "lazy"])
def test_no_loop_keeps_its_batches_for_ever(keep, wrap):
    state = {"total": td.zeros(()), "ref": td.Ref(0.0), "rows": td.zeros(4), "list": []}
    batch, mean, rise = np.ones(MEGABYTE, np.float32), wrap(lambda x: (x * x).mean()), peak_from_now()
    for _ in range(200):
        keep(state, mean(batch))
    total = state["total"] + state["ref"] + state["rows"][0] * 200 + sum(state["list"])
    assert total.item() == 200
    assert rise() < 280 * MEGABYTE


def test_no_loop_keeps_borrowed_batches_for_ever():
    batches, means = [], []
    for _ in range(200):
        batch = np.ones(MEGABYTE, np.float32)
        batches.append(weakref.ref(batch))
        means.append(td.from_dlpack(batch).mean())
        assert sum(batch() is not None for batch in batches) < 70
    assert sum(means).item() == 200


def test_growth_that_pending_work_does_not_cause_starts_none():
    x = evaluated(td.ones(20_000))
    outer, rise = x[:, None] * x, peak_from_now()
    kept = [evaluated(td.zeros(8 * MEGABYTE) + n) for n in range(10)]
    assert (outer + 1)[0, 0].shape == () and rise() < 11 * kept[0].nbytes


@pytest.mark.posix
def test_a_limit_on_address_space_is_named():
    script = """
    import resource
    td.eval(td.ones(9) + 1)
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + 2**29, resource.RLIM_INFINITY))
    try:
        td.eval(td.ones(2**28) + 1)
    except MemoryError as error:
        print(error)
    """
    assert "address space (ulimit -v)" in run_python(script)


class Card:
    memory_bytes = 100 * MEGABYTE

    def reserve(self, nbytes):
        return object()


def test_each_device_has_default_limits_by_its_own_memory(monkeypatch):
    monkeypatch.setattr("treadle.runtime.memory.usable_memory", lambda: 160 * MEGABYTE)
    pools, card = Allocator(), Card()
    pools.admit(card)
    blocks = [pools.allocate(MEGABYTE, space) for space in [None] * 20 + [card] * 70]
    assert [pools.headroom(space) / MEGABYTE for space in (None, card)] == [128 - 20, 80 - 70]
    blocks.clear()
    assert (pools.collect().cached / MEGABYTE, pools.remote_cached / MEGABYTE) == (10 + 50, 50)
    blocks.append(pools.allocate(64 * MEGABYTE, card))
    assert (pools.cached / MEGABYTE, pools.remote_cached / MEGABYTE) == (10 + 16, 16)

    pools.limit = 70 * MEGABYTE  # as the user may, for both together
    assert pools.headroom(None) == pools.headroom(card) == pools.collect().cached == 6 * MEGABYTE
