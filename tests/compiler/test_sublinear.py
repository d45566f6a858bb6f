"""Computing values again: by hand, automatically, to a budget, and in loops."""

import gc
import re
import sys

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, reference, run_python
from treadle import SublinearMemoryConfig as Config

BATCH, WIDTH = 256, 32
LAYER_BYTES = 4 * BATCH * WIDTH


def layer(x, w):
    return td.tanh(x @ w) + x * 0.5


def deep(layers, block=layer):
    def loss(w, x):
        for _ in range(layers):
            x = block(x, w)
        return td.square(x).mean()

    return td.value_and_grad(loss)


def arguments(batch=BATCH):
    return td.asarray(normal(WIDTH, WIDTH) / 8), td.asarray(normal(batch, WIDTH))


def measured(function, *args):
    """The results, and the most memory that the call took."""
    td.eval(args)
    gc.collect()  # or what an earlier test left might be freed meanwhile
    before = td.get_active_memory()
    td.reset_peak_memory()
    results = function(*args)
    td.eval(results)
    return results, td.get_peak_memory() - before


def planned(function, args, config):
    """The program, after checking its results and its peak."""
    program = td.jit(function, sublinear_memory_config=config).trace(*args)
    results, peak = measured(program, *args)
    td.tree.map(close, results, td.jit(function)(*args))
    assert peak == pytest.approx(program.peak_memory, rel=0.01)
    return program


def repeated_flops(program):
    found = re.search(r"recomputed: \d+ values, at a cost of ([\d,]+) FLOPs", program.explain())
    return int(found[1].replace(",", "")) if found else 0


def test_memory_grows_as_the_root_of_the_depth():
    peaks = [planned(deep(layers), arguments(), Config()).peak_memory for layers in (25, 100)]
    assert max(peaks[0] / 5, peaks[1] / 10) < 3.3 * LAYER_BYTES
    assert peaks[1] < planned(deep(100), arguments(), None).peak_memory / 5


@pytest.mark.slow
def test_a_budget_is_spent_and_not_exceeded():
    function, args, forward = deep(64), arguments(), 64 * 2 * BATCH * WIDTH**2
    plain = td.jit(function).trace(*args).peak_memory
    costs = []
    for budget in (plain, 100 * LAYER_BYTES, 60 * LAYER_BYTES, 30 * LAYER_BYTES, 16 * LAYER_BYTES):
        program = planned(function, args, Config(budget))
        assert program.peak_memory <= budget
        costs.append(repeated_flops(program) / forward)
    assert costs == sorted(costs) and costs[0] == 0 and costs[1] < 0.4 and costs[3] < 1.1 < costs[4]


def test_a_budget_that_cannot_be_met():
    count = td.Ref(0)

    def step(*args):
        count[...] += 1
        return deep(16)(*args)

    with pytest.raises(td.MemoryBudgetError, match="smallest peak found") as caught:
        td.jit(step, sublinear_memory_config=Config(1000))(*arguments())
    assert count.item() == 0 and str(caught.value.smallest) in str(caught.value)
    assert planned(deep(16), arguments(), Config(caught.value.smallest)).peak_memory <= caught.value.smallest


def test_a_budget_holds_at_each_dynamic_size():
    f = td.jit(deep(16), dynamic=True, sublinear_memory_config=Config(20 * LAYER_BYTES))
    for batch in (8, BATCH):
        results, peak = measured(f, *arguments(batch))
        td.tree.map(close, results, deep(16)(*arguments(batch)))
        assert peak <= 20 * LAYER_BYTES
    with pytest.raises(td.MemoryBudgetError):
        f(*arguments(20 * BATCH))


@pytest.mark.slow
def test_the_other_settings():
    def block(x, w):
        block.count += 1
        return td.sin(td.stack([x * n for n in range(1 + block.count % 5)]) @ w).mean(0) + x * 0.5

    def program(config):
        block.count = 0
        return td.jit(deep(40, block), sublinear_memory_config=config).trace(*arguments(2048))

    plain, default, bred = program(None), program(Config()), program(Config(genetic_nr_iter=10))
    assert bred.peak_memory <= default.peak_memory < plain.peak_memory / 3
    assert bred.explain() == program(Config(genetic_nr_iter=10)).explain()
    td.tree.map(close, bred(*arguments(2048)), plain(*arguments(2048)))
    floor = (plain.peak_memory // 2) >> 20
    bounded = program(Config(lb_memory_mb=floor))
    assert default.peak_memory < bounded.peak_memory <= floor << 20
    assert 0 < repeated_flops(bounded) < repeated_flops(default)
    assert program(Config(lb_memory_mb=1000)).explain() == plain.explain()
    assert repeated_flops(program(Config(thresh_nr_try=0, genetic_pool_size=0))) == 0


@pytest.mark.parametrize(
    "function", [lambda w, x: x + 1, lambda w, x: layer(layer(layer(x, w), w), w), lambda w, x: ()]
)
def test_with_nothing_to_gain_nothing_changes(function):
    texts = [td.jit(function, sublinear_memory_config=c).trace(*arguments()).explain() for c in (None, Config())]
    assert texts[0] == texts[1]


@pytest.mark.parametrize("field", ["budget", "thresh_nr_try", "genetic_nr_iter", "genetic_pool_size", "lb_memory_mb"])
@pytest.mark.parametrize("value", [-1, 1.5, "3", True])
def test_bad_settings(field, value):
    with pytest.raises(ValueError, match=field):
        Config(**{field: value})


def by_python(step, x, count):
    for _ in range(count):
        x = step(x)
    return x


WAYS = {
    "automatic": (by_python, Config()),
    "nested": (by_python, Config(18 * LAYER_BYTES)),
    "scan": (lambda step, x, count: td.scan(lambda x, _: (step(x), None), x, length=count)[0], Config()),
    "while": (lambda step, x, count: td.fori_loop(0, td.asarray(count), lambda _, x: step(x), x), None),
    "checkpoint": (lambda step, x, count: by_python(td.checkpoint(step), x, count), None),
}


@pytest.mark.parametrize(
    ("way", "is_jitted"), [*((way, True) for way in WAYS), ("while", False), ("checkpoint", False)]
)
def test_effects_happen_once_and_masks_are_the_same(way, is_jitted, capsys):
    def run(repeat, wrap):
        td.random.seed(1)
        calls = td.Ref(0)

        def step(w, x):
            calls[...] += 1
            td.check(td.isfinite(x))
            td.debug_print("{}", calls)
            return td.nn.dropout(layer(x, w), 0.2)

        gradient = wrap(td.grad(lambda w, x: td.square(repeat(lambda x: step(w, x), x, 23)).mean()))(*arguments())
        td.synchronize()
        return gradient.numpy(), calls.item(), td.random.get_state().tolist(), capsys.readouterr().out

    repeat, config = WAYS[way]
    gradient, *effects = run(repeat, td.jit(sublinear_memory_config=config) if is_jitted else lambda f: f)
    expected, *once = run(by_python, lambda f: f)
    close(gradient, expected)
    assert effects == once


def test_checkpoint_saves_memory(mode):
    def eight(x, w):
        return by_python(lambda x: layer(x, w), x, 8)

    (expected, plain), (results, peak) = (
        measured(mode(deep(8, f)), *arguments()) for f in (eight, td.checkpoint(eight))
    )
    td.tree.map(close, results, expected)
    assert peak < plain / 2


def test_checkpoint_composes():
    def f(x, mode="sin"):
        return {"y": td.checkpoint(getattr(td, mode))(x * x) * x, "n": 3}

    x = td.asarray(normal(4, dtype=np.float64))
    for transform in (td.hessian, lambda f: lambda x: td.vmap(td.grad(td.grad(f)))(x), td.jacfwd):
        results = (
            transform(lambda x, g=g: g(x, mode="tanh")["y"].sum())(x)
            for g in (td.checkpoint(f), lambda x, mode: {"y": td.tanh(x * x) * x})
        )
        close(*results, 1e-13)
    assert repeated_flops(td.jit(td.grad(lambda x: td.checkpoint(f)(x)["y"].sum())).trace(x)) > 0


def recurrent(reverse):
    def loss(w, xs):
        def step(h, x):
            h = td.tanh(h @ w + x)
            return h, h.sum()

        h, ys = td.scan(step, td.zeros((8, WIDTH)), xs, reverse=reverse)
        return td.sin(ys).mean() + h.sum()

    return loss


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [6, 37, 64])
@pytest.mark.slow
def test_chunked_scans_are_right(length, reverse):
    w, xs = arguments()[0], td.asarray(normal(2, length, WIDTH))
    planned(td.value_and_grad(recurrent(reverse), (0, 1)), (w, xs[0]), Config())
    planned(td.vmap(td.grad(recurrent(reverse), 1), (None, 0)), (w, xs), Config())


def test_a_scan_needs_the_root_of_its_length():
    function, w = td.grad(recurrent(False)), arguments()[0]
    plain, peak = (planned(function, (w, td.asarray(normal(10_007))), c).peak_memory for c in (None, Config()))
    assert peak < plain / 40
    tighter = planned(function, (w, td.asarray(normal(10_007))), Config(peak * 2 // 3))
    assert repeated_flops(tighter) >= 2 * 10_000 * 2 * 8 * WIDTH**2


def test_a_gradient_inside_a_loop_is_reached():
    def accumulate(w, xs):
        return td.scan(lambda total, x: (total + deep(49)(w, x)[1], None), td.zeros_like(w), xs)[0]

    args = arguments()[0], td.asarray(normal(3, BATCH, WIDTH))
    assert planned(accumulate, args, Config()).peak_memory < planned(accumulate, args, None).peak_memory / 3


def looped(x, rate, steps):
    def body(state):
        i, (a, b) = state
        return i + 1, (td.sin(a) + rate * b, b + rate * td.cos(a * i))

    _, (a, _) = td.while_loop(lambda state: state[0] < steps, body, (0, (x, td.ones_like(x))))
    return (a * a).sum()


def scanned(x, rate, steps):
    def body(state, i):
        a, b = state
        return (td.sin(a) + rate * b, b + rate * td.cos(a * i)), None

    return td.square(td.scan(body, (x, td.ones_like(x)), td.arange(steps))[0][0]).sum()


@pytest.mark.parametrize("size", [3, 140_000])
@pytest.mark.slow
def test_reverse_mode_through_a_while_loop(size, mode):
    x, rate = td.asarray(normal(size, dtype=np.float64)), td.asarray(1e-4, td.float64)
    gradient, peaks = mode(td.grad(looped, (0, 1))), set()
    for steps in (0, 1, 2, 9, 70, 3000 if size == 3 else 10):
        results, peak = measured(gradient, x, rate, td.asarray(steps))
        td.tree.map(lambda a, b: close(a, b, 1e-10), results, td.grad(scanned, (0, 1))(x, rate, steps))
        peaks.add(peak)
    assert max(peaks) <= 1.1 * min(peaks)


def test_while_loops_under_other_transforms():
    x, rate, steps = normal(3, dtype=np.float64), np.array(0.1), [0, 5, 2]
    expected = np.stack([td.grad(scanned)(x, rate, n) for n in steps])
    close(td.vmap(td.grad(looped), (None, None, 0))(x, rate, np.array(steps)), expected, 1e-12)
    close(
        td.grad(lambda x: td.vmap(looped, (None, None, 0))(x, rate, np.array(steps)).sum())(x), expected.sum(0), 1e-12
    )
    for second in (td.hessian, lambda f: td.jacrev(td.grad(f))):
        close(second(looped)(x, rate, 5), td.hessian(scanned)(x, rate, 5), 1e-12)
    with reference():
        close(td.grad(looped)(x, rate, 5), expected[1], 1e-12)

    def halved(x):  # the step after the last would have no derivative
        return td.while_loop(lambda x: x > 0, lambda x: td.sqrt(x) * td.sqrt(x) - 1, x)

    assert td.grad(lambda x: td.vmap(halved)(x).sum())(td.asarray([0.25, 4.0])).tolist() == pytest.approx([1, 1])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.posix
def test_resident_memory_bears_the_plan_out():
    code = """
        resident = lambda: int(open('/proc/self/statm').read().split()[1]) * 4096
        def loss(w, x):
            for _ in range(64):
                x = td.tanh(x @ w)
            return x.sum()
        args = td.eye(32), td.ones((65536, 32))
        program = td.jit(td.grad(loss), sublinear_memory_config=td.SublinearMemoryConfig()).trace(*args)
        td.eval(args, program.peak_memory)
        before = resident()
        td.set_cache_limit(1 << 31)  # so that what the call touched stays resident
        td.eval(program(*args))
        print((resident() - before) / program.peak_memory)
    """
    assert float(run_python(code)) == pytest.approx(1, abs=0.1)


def test_a_plain_plan_keeps_about_one_array_a_layer():
    def loss(w, x):
        for _ in range(32):
            x = td.tanh(x @ w)
        return x.sum()

    x = td.ones((1024, 256))
    assert td.jit(td.grad(loss)).trace(td.eye(256), x).peak_memory < 40 * x.nbytes


def test_checkpoint_lets_the_search_into_a_branch():
    @td.checkpoint
    def loop(w, x):
        return td.scan(lambda c, _: (td.tanh(c @ w), None), x, length=400)[0]

    gradient = td.grad(lambda w, x: td.cond(x[0, 0] > 0, loop, lambda w, x: x, w, x).sum())
    w, x = td.eye(32), td.ones((1024, 32))
    program = td.jit(gradient, sublinear_memory_config=td.SublinearMemoryConfig()).trace(w, x)
    assert program.peak_memory < 100 * x.nbytes
    np.testing.assert_allclose(program(w, x), gradient(w, x), rtol=1e-4)


def test_a_checkpointed_step_that_reads_a_block_is_computed_again_only_once():
    def loss(x, w):
        step = td.checkpoint(lambda start: td.tanh(x[td.ds(start, 64)] @ w).sum())
        return td.scan(lambda total, start: (total + step(start), None), 0.0, td.arange(0, 256, 64))[0]

    x, w = normal(256, 32) / 4, normal(32, 512) / 4
    program = td.jit(td.grad(loss, (0, 1))).trace(x, w)
    slope = 1 - np.tanh(x @ w) ** 2
    td.tree.map(close, program(x, w), (slope @ w.T, x.T @ slope))
    assert [node.op_type for node in program.optimized_graph.nodes()].count("tanh") == 1
