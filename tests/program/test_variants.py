"""A dynamic trace keeps a few schedules, for sizes that differ in kind."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, same
from treadle.backends.cpu.compiler import CpuScheduler


@pytest.fixture
def schedules(monkeypatch):
    """Those that have been made, in order."""
    made, plan = [], CpuScheduler.plan

    def noting(self, graph, options):
        place, found = len(made), plan(self, graph, options)
        made.insert(place, found.schedule)  # before those of its prologues
        return found

    monkeypatch.setattr(CpuScheduler, "plan", noting)
    return made


def test_a_new_size_runs_no_pass(schedules):
    w = normal(24, 24)
    function = td.jit(lambda x: td.nn.softmax(x @ w), dynamic=True)
    for rows in range(2, 600):
        x = normal(rows, 24)
        exponentials = np.exp(x @ w)
        close(function(x), exponentials / exponentials.sum(-1, keepdims=True), 1e-4)
    assert (len(schedules), function.cache_info()) == (1, (597, 1, 1))


def test_one_row_gets_a_schedule_of_its_own(schedules):
    w = normal(512, 512)
    function = td.jit(lambda x: x @ w, dynamic=True)
    for rows in (40, 1, 7, 1):
        close(function(x := normal(rows, 512)), x @ w)
    assert [schedule.stages[0].kind for schedule in schedules] == ["matmul", "pack", "reduce"]
    assert function.cache_info() == (3, 1, 1)


def test_a_short_last_axis_is_a_constant_for_as_long_as_it_stays_the_same(schedules):
    function = td.jit(lambda x: td.square(x[:, None] - x).sum(-1), dynamic=True)
    for shape in [(300, 3), (400, 3), (300, 2), (300, 4), (500, 3)]:
        x = normal(*shape)
        close(function(x), np.square(x[:, None] - x).sum(-1))
    assert [isinstance(schedule.graph.inputs[0].shape[1], int) for schedule in schedules] == [True, False]


def test_sizes_far_from_the_example_get_another_and_keep_their_bits(schedules):
    function, inputs = td.jit(lambda x: x.sum(-1), dynamic=True), [normal(20, n) for n in (9, 700, 50_000, 20_000)]
    first = [function(x).numpy() for x in inputs]
    for x, found in zip(inputs, first):
        close(found, x.sum(-1, dtype=float))
        same(function(x), found)
    assert len(schedules) == 2


def test_the_schedules_are_few(schedules):
    function = td.jit(lambda x: x + 1, dynamic=True)
    for ones in range(2**5):
        shape = [1 if ones >> axis & 1 else 2 for axis in range(5)]
        same(function(np.zeros((*shape, 2**17), np.int8)), np.ones((*shape, 2**17), np.int8))
    assert len(schedules) == 8


def test_a_dozen_short_axes():
    x = normal(*[2] * 7)
    close(td.jit(lambda x: td.tensordot(x, x, 0), dynamic=True)(x), np.multiply.outer(x, x))
    x = normal(*[2] * 16)
    close(td.jit(lambda x: td.tanh(x).sum(0), dynamic=True)(x), np.tanh(x).sum(0))


def overwrite_and_check(ref, i):
    ref[0] = 7.0
    return td.arange(3)[i + ref[1].astype(td.int32)]


def overwrite_in_a_loop(ref, i):
    td.fori_loop(0, 2, lambda step, _: ref.__setitem__(step * i, 7.0), None)
    return ref[0]


@pytest.mark.parametrize("step", [overwrite_and_check, overwrite_in_a_loop])
@pytest.mark.parametrize(("first", "second"), [((20_000,), (1000,)), ((600, 2), (600, 2))])
def test_a_small_ref_outlasts_a_failed_call_whatever_its_schedule_was_made_for(step, first, second):
    function = td.jit(step, dynamic=True)
    function(td.Ref(td.zeros(first) + 1), 1).numpy()
    ref = td.Ref(td.zeros(second) + 1)
    td.eval(ref[...])
    with pytest.raises(IndexError):
        function(ref, 10**6).numpy()
    same(ref[...], np.ones(second, np.float32))
