"""The other options of `jit`, and what a program shows of itself."""

import itertools
import json
import pickle
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, same


def test_only_an_eager_trace_computes():
    def f(x):
        return td.assert_equal(x, x + 1)

    program = td.jit(f).trace(td.ones(2))
    with pytest.raises(td.CheckError):
        program(td.ones(2)).tolist()
    with pytest.raises(td.CheckError):
        td.jit(f, symbolic=False).trace(td.ones(2))
    with pytest.raises(td.TraceError, match="needs arrays"):
        td.jit(f, symbolic=False).trace(td.ShapeDtype(2, td.float32))


def test_reads_are_guarded_and_effects_happen_once(capsys):
    count = td.Ref(0)

    @td.jit(symbolic=False)
    def f(x):
        count[...] += 1
        td.debug_print("call {}", count)
        td.eval(x)
        return x * 2 if td.assert_equal(x, x).sum() > 0 and count < 5 else -x

    results = [f(td.asarray([value])).item() for value in (1.0, 3.0, -2.0, 4.0, 5.0, -6.0)]
    assert (results, count.item(), f.cache_info().traces) == ([2, 6, 2, 8, -5, 6], 6, 3)
    assert capsys.readouterr().out.split() == [word for n in "123456" for word in ("call", n)]
    program = f.trace(td.asarray([-1.0]))
    with pytest.raises(ValueError, match="guard"):
        program(td.asarray([1.0]))
    assert count.item() == 6


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x[0].item(),
        lambda x: x * np.copysign(1, x.tolist()[0]),
        lambda x: x[x > 0].sum() + td.unique_values(x).size,
        lambda x: td.vmap(lambda y: y * float(x[1]))(x),
        lambda x: td.grad(lambda y: (y * y if y[0] > 0 else y).sum())(x),
        lambda x: td.jit(lambda: float(x[1]))() + td.jit(lambda y: y if y[0] > 0 else -y, symbolic=False)(x),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_every_kind_of_read(function, dynamic):
    f = td.jit(function, symbolic=False, dynamic=dynamic)
    for x in ([1, 2], [1, 2], [0.0, 3], [-0.0, 3], [np.nan, 1], [np.nan, 1], [1, 2, 2]):
        x = td.asarray(x, td.float32)
        same(f(x), td.asarray(function(x), td.float32).numpy())
    assert f.cache_info().hits >= 2


def test_what_follows_a_broken_guard_is_not_run():
    table = td.arange(3.0)

    @td.jit(symbolic=False)
    def f(i):
        if i < 3 and td.while_loop(lambda n: n != 3, lambda n: n + 1, i.astype(td.int64)) + table[i] > 0:
            return table[i]
        return -1.0

    assert [f(i).item() for i in (1, 7, 2)] == [1, -1, 2]


def test_without_guards_a_value_is_read_once():
    f = td.jit(lambda x: x * x.item(), symbolic=False, guards=False)
    assert [f(x).item() for x in (2.0, 3.0)] == [4, 6]


@pytest.mark.parametrize(
    ("function", "remaining"),
    [
        (lambda x, y: x / x, []),
        (lambda x, y: td.sin(x) - td.jit(td.sin)(x), []),
        (lambda x, y: 0 * x + 0 / x + y, []),
        (lambda x, y: x * y / y + (x + y - x) * 0 + 0, []),
        (lambda x, y: (x - y + y) / y * y, []),
        (lambda x, y: td.exp(td.log(td.log(td.exp(td.negative(-x))))), []),
        (lambda x, y: td.sqrt(x) * td.sqrt(x), []),
        (lambda x, y: 3 * x / 7 * 5, ["mul"]),
        (lambda x, y: x * 1e-30 * 1e-30 * 1e30, ["mul"]),
    ],
)
def test_real_algebra(function, remaining):
    x, y = np.abs(normal(2, 5)) * 10 + 1
    program = td.jit(function, opt_level=1).trace(x, y)
    close(program(x, y), function(td.asarray(x, td.float64), td.asarray(y)), 1e-5)
    kinds = [node.op_type for node in program.optimized_graph.nodes()]
    assert [kind for kind in kinds if kind not in ("input", "constant", "broadcast")] == remaining


def test_only_level_one_leaves_ieee_arithmetic():
    results = [td.jit(lambda x: x / x, opt_level=level)(td.zeros(())).item() for level in (0, 1)]
    assert np.isnan(results[0]) and results[1] == 1
    assert "div" in str(td.jit(lambda x: x / x, opt_level=1).trace(1.0).graph)
    with pytest.raises(ValueError, match="opt_level"):
        td.jit(td.sin, opt_level=2)


def test_retracing_warns_once_with_the_reason():
    for options, reason in [({}, r"changed from \(float32 \(7,\)\) to .*dynamic=True"), ({"dynamic": True}, "guard")]:
        f = td.jit(lambda x: x * len(x), **options)
        with pytest.warns(td.RetraceWarning, match=reason) as caught:
            for n in range(1, 300):
                f.trace(td.zeros(n))
        assert [warning.filename for warning in caught] == [__file__]
        assert len(f._calls) <= 256


def test_parameters():
    model = td.nn.Sequential(td.nn.Linear(2, 2), td.nn.Linear(2, 1, bias=False))
    offset, scale = td.asarray([10.0]), td.Ref(1.0)
    f = td.jit(lambda x: model[1](model[0](x)) * scale + offset + 0 * td.random.uniform(()))
    program = f.trace(td.ones(2))
    assert set(program.parameters) == {"0.weight", "0.bias", "1.weight", "p0", "p1"}
    program.parameters = {"0.weight": np.eye(2), "0.bias": [0, 0], "1.weight": [[1, 2]]}
    program.parameters["p1"] = [100]
    assert (program([1, 1]).item(), model[1].weight.tolist(), offset.item()) == (103, [[1, 2]], 10)
    for name, value, error in [("p1", [1, 2], td.ShapeError), ("p2", 0, KeyError), ("p0", 1j, td.DTypeError)]:
        with pytest.raises(error):
            program.parameters = {"0.bias": [5, 5], name: value}
    assert program([1, 1]).item() == 103


def test_a_function_that_calls_a_program_sees_a_replaced_array():
    weight = td.asarray([1.0, 2.0])
    program = td.jit(lambda x: x * weight).trace(weight)
    inner = td.jit(program)
    outer = td.jit(lambda x: td.fori_loop(0, 2, lambda _, y: inner(y), x))
    for value in ([1, 2], [3, 4], [5, 6]):
        program.parameters["p0"] = value
        assert [f(td.ones(2)).tolist() for f in (inner, outer, outer)] == [value, *[np.square(value).tolist()] * 2]
    assert outer.cache_info().traces == 3


@pytest.mark.parametrize(
    ("first", "second"),
    [(0j, complex(0, -0.0)), (frozenset([1]), frozenset([1.0])), (range(0, 3, 2), range(0, 4, 2)), ((1,), (True,))],
)
def test_static_values_that_are_equal_but_not_the_same(first, second):
    f = td.jit(lambda value: sum(repr(value).encode()), static_argnums=0)
    assert first == second
    assert [f(x).item() for x in (first, second)] == [f.__wrapped__(x) for x in (first, second)]
    assert f.cache_info().traces == 2


@td.jit
def doubled(x):
    return 2 * x


def test_a_jitted_function_that_has_run_can_be_pickled():
    layer = td.nn.Linear(2, 1)
    layer.compiled, layer.doubled, x = td.jit(layer.forward), doubled, td.ones(2)
    expected = layer.doubled(layer.compiled(x)).item()
    copied = pickle.loads(pickle.dumps(layer))
    copied.bias[...] += 1
    assert copied.doubled(copied.compiled(x)).item() == pytest.approx(expected + 2)
    assert layer.doubled(layer.compiled(x)).item() == expected


def test_a_program_says_what_it_takes():
    program = td.jit(lambda x, rate, *, total: x * rate + total).trace(td.ones(2), 0.5, total=td.Ref(0.0))
    for args, kwargs, cause in [
        ((td.ones(2), 0.5, td.Ref(0.0)), {}, r"should be \(\(\*, \*\), {'total': \*}\)"),
        ((td.ones(2), 1), {"total": td.Ref(0.0)}, "leaf 1 should be a Python float"),
        ((td.ones(2), 0.5), {"total": td.ones(())}, "leaf 2 should be a ref"),
    ]:
        with pytest.raises(td.ShapeError, match=cause):
            program(*args, **kwargs)


def test_a_program_serves_many_threads():
    count = td.Ref(0)

    def f(x):
        count[...] += 1
        return td.sin(x).sum(), count[...]

    program, seen = td.jit(f, dynamic=True).trace(td.ones(2)), []

    def serve(number):
        with td.stream(td.new_stream(td.cpu) if number % 2 else None):
            for n in range(1, 60):
                total, turn = program(td.full(n * 100, float(number)))
                seen.append((turn.item(), total.item() == pytest.approx(n * 100 * np.sin(number), rel=1e-4)))

    threads = [threading.Thread(target=serve, args=[number]) for number in range(8)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert sorted(seen) == [(turn, True) for turn in range(1, 8 * 59 + 1)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_profile(dynamic, tmp_path):
    @td.jit(profiling=True, dynamic=dynamic)
    def f(x, w):
        with td.named_scope("layer"):
            y = td.tanh(x @ w)
        return td.linalg.inv(y[:2, :2]), td.fori_loop(0, 5, lambda _, row: td.sin(row), y[0])

    assert f.get_profile()["profiler"] == []
    for _ in range(3):
        f(normal(512, 128), normal(128, 256))
    profile = f.get_profile()
    profile.save(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text()) == profile
    kernels = profile["profiler"]
    assert {row["calls"] for row in kernels} == {3} and all(row["seconds"] > 0 for row in kernels)
    (product,) = (row for row in kernels if "jit(f)/layer/matmul" in row["op_names"])
    assert product["flops"] == pytest.approx(3 * 2 * 512 * 128 * 256, rel=0.01)
    assert product["bytes"] == 3 * 4 * (512 * 128 + 128 * 256 + 512 * 256)
    assert product["sources"][0] == f"{__file__}:{f.__wrapped__.__code__.co_firstlineno + 3}"
    assert any("sin" in name for row in kernels for name in row["op_names"])
    events = profile["traceEvents"]
    assert len(events) == 3 * len(kernels)
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in itertools.pairwise(events))
    assert sum(event["dur"] for event in events) == pytest.approx(1e6 * sum(row["seconds"] for row in kernels))
    assert len(profile.table().splitlines()) == 1 + len(kernels)
    with pytest.raises(ValueError, match="profiling=True"):
        td.jit(td.sin).get_profile()


def test_explain_and_peak_memory():
    x = td.asarray(normal(512, 512))
    program = td.jit(lambda x: (td.exp(x) @ x.T).T[::2] + 0 * x.sum(0)).trace(x)
    copying = td.jit(lambda x: x.T).trace(x).explain()
    assert "copies that remain: 1\n  1,048,576 bytes: jit(<lambda>)/transpose" in copying
    assert f"planned memory: {program.peak_memory:,} bytes" in program.explain()
    assert "define i64 @stage" in program.explain("llvm") and "stage:" in program.explain("assembly")
    before = td.get_active_memory()
    td.reset_peak_memory()
    td.eval(program(x))
    assert td.get_peak_memory() - before == program.peak_memory


def test_to_dot():
    def f(x):
        with td.named_scope('a "quoted" name'):
            return td.cond(x > 0, td.sin, lambda x: x * 2, x)

    graph = td.jit(f).trace(1.0).graph
    text = graph.to_dot()
    assert text.count(" [label=") == len(list(graph.nodes())) and text.count("subgraph") == 2
    assert text.count("->") == sum(len(node.inputs) for node in graph.nodes())
    if shutil.which("dot"):
        assert "sin" in subprocess.run(["dot", "-Tsvg"], input=text, text=True, capture_output=True, check=True).stdout


def test_dump_writes_the_trace_that_was_used_last(tmp_path):
    dropout, x = td.nn.Dropout(0.5), td.ones(64)
    f = td.jit(lambda x: dropout(x))
    for switch in (dropout.eval, dropout.train, dropout.eval):
        switch()
        f(x)
    f.dump(tmp_path / "model")
    assert td.load_program(tmp_path / "model")(x).tolist() == [1] * 64
    f(x[:3]), f.trace(x)
    f.dump(tmp_path / "model")
    assert td.load_program(tmp_path / "model")(x).shape == (64,)


def test_threads_take_turns_with_a_function_that_branches_on_a_ref():
    count = td.Ref(0)

    @td.jit(symbolic=False)
    def advance(_):
        count[...] += 1 if count[...] % 2 else 3

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(advance, range(400)))
    assert count[...].item() == 800


def test_a_brief_call_runs_at_once_on_the_present_weights():
    layer, x = td.nn.Linear(96, 200), td.asarray(np.ones((40, 96), np.float32))
    served = td.jit(layer)
    for value in 1, 2, 3:
        layer.weight[...], layer.bias[...] = value, 0.5
        td.eval(x, layer.parameters(), served(x))
        y = served(x)
        assert (y._node.data is not None) == (td.default_device() == td.cpu)
        np.testing.assert_array_equal(y, np.full((40, 200), 96 * value + 0.5))
    layer.weight[...] += 1  # which is pending
    np.testing.assert_array_equal(served(x), np.full((40, 200), 96 * 4 + 0.5))
