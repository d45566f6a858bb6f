import signal
import subprocess
import time

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, python_command, reference, run_python, same


def test_cond_and_switch(mode):
    choose = mode(lambda p, x: td.cond(p, lambda t: {"y": t[0] + 1}, lambda t: {"y": 0}, (x,)))
    assert [choose(p, td.ones((), td.float16))["y"].item() for p in (True, False, 2, 0.0)] == [2, 0, 2, 0]
    pick = mode(lambda i: td.switch(i, [lambda: 10, lambda: 20.5, lambda: 30]))
    assert [pick(i).item() for i in (-5, 0, 1, 2, 9)] == [10, 10, 20.5, 30, 30]
    assert td.vmap(pick)(td.asarray([-5, 0, 1, 2, 9])).tolist() == [10, 10, 20.5, 30, 30]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 5])
def test_scan_is_a_cumulative_sum(length, reverse, mode):
    xs, order = np.arange(2 * length).reshape(length, 2), slice(None, None, -1 if reverse else 1)
    function = mode(
        lambda xs: td.scan(lambda c, x: (c + x["x"], [c + x["x"]]), td.zeros(2, td.int64), xs, reverse=reverse)
    )
    total, (ys,) = function({"x": xs})
    same(total, xs.sum(0))
    same(ys, xs[order].cumsum(0)[order])


def test_carries_that_swap_and_repeat(mode):
    fibonacci = mode(lambda n: td.fori_loop(0, n, lambda _, c: (c[1], c[0] + c[1], c[1], c[3]), (0, 1, 0, 7)))
    assert [y.item() for y in fibonacci(td.asarray(10))] == [55, 89, 55, 7]
    x = normal(300, 300)
    same(mode(lambda x: td.fori_loop(0, 3, lambda _, x: x.T[::-1], x))(x), np.rot90(x, 3))


def test_a_scalar_carry_takes_the_dtype_that_the_body_returns(mode):
    xs = td.full(3, 0.1, td.float64)
    (total, count, half), _ = mode(
        lambda: td.scan(lambda c, x: ((c[0] + x, c[1] + 1, c[2] / 2), None), (0, 0, 1), xs)
    )()
    assert (total.dtype, count.dtype, half.dtype) == (td.float64, td.int32, td.float32)
    assert (total.item(), count.item(), half.item()) == (0.1 + 0.1 + 0.1, 3, 0.125)


def newton_root(a):
    return td.while_loop(lambda x: abs(x * x - a) > 1e-13 * a, lambda x: (x + a / x) / 2, a)


def test_while_loop_under_jvp_and_vmap(mode):
    a = np.array([1, 2, 1e6])
    root, slope = mode(td.vmap(lambda a: td.jvp(newton_root, (a,), (1.0,))))(a)
    close(root, np.sqrt(a), 1e-12)
    close(slope[1:], 0.5 / np.sqrt(a[1:]), 1e-9)
    close(td.jvp(mode(td.vmap(newton_root)), (a,), (np.ones(3),))[1], slope, 1e-12)
    close(mode(td.vmap(td.grad(newton_root)))(a), slope, 1e-12)


def test_gradient_of_a_recurrent_network_matches_finite_differences(mode):
    def loss(w, xs):
        def cell(h, x):
            h = td.tanh(h @ (w * 0.5).T + x)
            return h, td.cond(x[0, 0] > 0, lambda: (h * h).sum(), lambda: h.sum())

        h, ys = td.scan(cell, td.zeros((4, 20), td.float64), xs)
        return ys.sum() + h[0, 0]

    w, xs = normal(20, 20, dtype=np.float64) / 3, normal(30, 4, 20, dtype=np.float64)
    dw, dxs = normal(20, 20, seed=1), normal(30, 4, 20, seed=1)
    gradients = mode(td.grad(loss, (0, 1)))(w, xs)
    with reference():
        ahead, behind = (
            loss(td.asarray(w + h * dw.astype(float)), xs + h * dxs.astype(float)).item() for h in (1e-6, -1e-6)
        )
    along = sum((g * d).sum().item() for g, d in zip(gradients, (dw, dxs)))
    assert along == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)


def test_higher_derivatives_through_loops_and_branches():
    function = lambda x: td.fori_loop(0, 4, lambda i, y: td.cond(i > 0, lambda: y * x, lambda: y), x)  # noqa: E731
    for expected in (32, 48, 48, 24):
        function = td.grad(function)
        assert function(2.0).item() == expected


def test_an_untaken_branch_adds_no_nan():
    function = lambda x: td.cond(x > 0, td.sqrt, lambda x: -x, x)  # noqa: E731
    x = td.asarray([4.0, 0, -1])
    assert td.vmap(td.grad(function))(x).tolist() == [0.25, -1, -1]
    assert td.grad(lambda x: td.vmap(function)(x).sum())(x).tolist() == [0.25, -1, -1]


def test_an_untaken_lane_never_hangs(mode):
    def function(n):
        return td.cond(n >= 0, lambda: td.while_loop(lambda n: n != 0, lambda n: n - 1, n), lambda: n)

    assert mode(td.vmap(function))(td.asarray([3, -0.5])).tolist() == [0, -0.5]
    assert mode(td.vmap(td.vmap(function)))(td.asarray([[3, -0.5], [-1.5, -2.5]])).tolist() == [[0, -0.5], [-1.5, -2.5]]


def test_an_untaken_lane_fails_no_check(mode):
    x = td.asarray([5, 6, 7])

    @td.jit
    def element(i):
        td.check(i < 3, "too large")
        return td.scan(lambda total, _: (total + x[i], None), 0, length=1)[0]

    guarded = mode(td.vmap(lambda i: td.cond(i < 3, lambda: element(i), lambda: 0)))
    assert guarded(td.asarray([1, 9])).tolist() == [6, 0]
    assert mode(td.vmap(lambda p: td.cond(p, lambda: element(9), lambda: 0)))(td.zeros(2, td.bool)).tolist() == [0, 0]
    total = mode(
        td.vmap(lambda n: td.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + element(c[0])), (n, 0)))
    )
    assert total(td.asarray([0, 2, 9]))[1].tolist() == [18, 7, 0]
    with pytest.raises(IndexError, match="Index -4"):
        guarded(td.asarray([-4, 9])).tolist()


def test_an_untaken_lane_writes_no_ref(mode):
    def function(ref, n):
        td.cond(n > 1, lambda: ref.__setitem__(0, -1), lambda: None)
        td.fori_loop(0, n, lambda i, _: ref.__setitem__(1, ref[1] + 1), None)

    ref = td.Ref(td.zeros((3, 2), td.int32))
    mode(td.vmap(function))(ref, td.asarray([0, 3, 1]))
    assert ref.tolist() == [[0, 0], [-1, 3], [0, 1]]


def test_random_draws_in_loops_and_batched_branches(mode):
    draws = td.vmap(
        lambda p: td.cond(
            p, lambda: td.scan(lambda c, _: (c, td.random.uniform()), 0, length=3)[1], lambda: td.zeros(3)
        )
    )
    values = mode(draws)(td.asarray([True, True, False])).numpy()
    assert len(np.unique(values[:2])) == 6 and not values[2].any()


def test_nothing_that_can_fail_is_hoisted_out_of_a_loop(mode):
    x = td.arange(3)
    assert (
        mode(lambda n, i: td.fori_loop(0, n, lambda _, total: total + x[i], 0))(td.asarray(0), td.asarray(9)).item()
        == 0
    )


def test_invariant_work_is_hoisted_and_unused_results_are_dropped():
    function = td.jit(lambda w, x: td.scan(lambda x, _: (x * td.exp(w), td.sin(x)), x, length=5)[0])
    graph = function.trace(td.ones(3), td.ones(3)).optimized_graph
    assert [node.op_type for node in graph.body if node.op_type in ("exp", "while")] == ["exp", "while"]
    assert "sin" not in [node.op_type for node in graph.nodes()]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: td.scan(lambda c, x: ({"h": x}, None), {"h": td.ones(2)}, td.ones((4, 3))),
            r"carry\['h'\] goes from float32 of shape \(2,\) to float32 of shape \(3,\)",
        ),
        (
            lambda: td.while_loop(lambda c: True, lambda c: (c[0], c[1] / 2), (1, td.asarray(1))),
            r"carry\[1\] goes from int32 .* to float32",
        ),
        (lambda: td.fori_loop(0, 2, lambda i, c: [c[0], c[0]], [1]), r"got \[\*\] and returned \[\*, \*\]"),
        (lambda: td.fori_loop(0, 2, lambda i, c: [td.ones(2)], [1]), r"carry\[0\] goes"),
        (
            lambda: td.cond(True, lambda: [1, td.ones(2)], lambda: [1, td.ones(3)]),
            r"result\[1\] is float32 of shape \(3,\) from false_fn and float32 of shape \(2,\) from true_fn",
        ),
        (lambda: td.switch(0, [lambda: td.asarray(1), lambda: 0.5]), r"int32 .* branch 0 and float32 .* branch 1"),
        (lambda: td.cond(True, lambda: (1,), lambda: None), "one structure"),
        (lambda: td.cond(td.ones(2) > 0, int, int), "must be a scalar.*td.where"),
        (lambda: td.scan(lambda c, x: c, 0, td.ones(2)), r"must return \(carry, y\)"),
        (lambda: td.scan(lambda c, x: (c, x), 0, (td.ones(2), td.ones(3))), "one length"),
        (lambda: td.scan(lambda c, x: (c, x), td.Ref(0), length=2), "cannot carry a Ref"),
        (lambda: td.fori_loop(0, 2.5, lambda i, c: c, 0), "two integers"),
        (lambda: td.debug_print("{} {}", 1), "cannot fill in"),
        (lambda: td.check(1.0, "message"), "booleans"),
    ],
)
def test_errors_name_the_leaf(mistake, message):
    with pytest.raises(TypeError if "Ref" in message or "carry, y" in message else ValueError, match=message):
        mistake()


def test_checks_are_never_dropped(mode):
    function = mode(lambda x: (td.check(x > 0, "x must be positive"), x)[1])
    td.eval(function(td.ones(3)))
    function(td.asarray([1, 0]))
    with pytest.raises(td.CheckError, match=r"x must be positive  \(test_control_flow.py:\d+"):
        td.synchronize()
    assert mode(td.assert_equal)(td.arange(2), np.arange(2)).tolist() == [0, 1]
    with pytest.raises(td.CheckError):
        mode(td.assert_equal)(td.arange(2), 0).tolist()


def test_a_failed_check_stops_a_loop_and_leaves_its_refs(mode):
    count = td.Ref(0)

    def body(i):
        count[...] += 1
        td.check(i < 5, "runaway")
        return i + 1

    with pytest.raises(td.CheckError, match=r"runaway.*while/body"):
        mode(lambda: td.while_loop(lambda i: True, body, 0))().item()
    assert count.item() == 0


@pytest.mark.parametrize("reads", [False, True])
def test_prints_happen_once_and_in_order(reads, mode, capsys):
    @mode
    def noisy(x):
        td.debug_print("start {}", x)
        y = td.fori_loop(0, 2, lambda i, y: (td.debug_print("step {i} {y:.1f}", i=i, y=y), y * x)[1], x)
        td.cond(x > 1, lambda: td.debug_print("large"), lambda: td.debug_print("small"))
        return y

    def function(x):
        y = noisy(x)
        td.eval(y if reads else None)
        return y

    assert td.grad(function)(2.0).item() == 12
    td.vmap(noisy)(td.asarray([0.1, 3]))
    td.synchronize()
    once = ["start 2.0", "step 0 2.0", "step 1 4.0", "large"]
    lanes = ["start 0.1", "start 3.0", "step 0 0.1", "step 0 3.0", "step 1 0.0", "step 1 9.0", "small", "large"]
    assert capsys.readouterr().out.splitlines() == once + lanes


def test_a_print_that_is_never_awaited_appears_by_exit():
    assert run_python("td.jit(lambda x: td.debug_print('x = {}', x))(td.arange(2))") == "x = [0 1]"


@pytest.mark.parametrize("size", [3, 500_000])
@pytest.mark.posix
def test_an_endless_loop_can_be_interrupted(size):
    script = f"""
    count = td.Ref(0)
    def body(x):
        count[...] += 1
        return td.sin(x)
    y = td.while_loop(lambda x: True, body, td.ones({size}))
    td.async_eval(y)
    try:
        print("waiting", flush=True)
        td.eval(y)
    except KeyboardInterrupt:
        print(count.item())
    """
    with subprocess.Popen(python_command(script), stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "waiting\n"
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "0\n"


def test_jacobians_and_hessians():
    a, x = normal(3, 2, dtype=np.float64), normal(2, dtype=np.float64)
    for jacobian in (td.jacfwd, td.jacrev):
        blocks, aux = jacobian(lambda a, p: ({"y": td.jit(td.sin)(a @ p["x"])}, "aux"), (0, 1), has_aux=True)(
            a, {"x": x}
        )
        close(blocks["y"][0], np.cos(a @ x)[:, None, None] * np.eye(3)[..., None] * x)
        close(blocks["y"][1]["x"], np.cos(a @ x)[:, None] * a)
        assert aux == "aux"
    close(td.jit(td.hessian(lambda x: td.sin(a @ x).sum()))(x), -(a.T * np.sin(a @ x)) @ a)


def test_each_branch_gets_operands_of_its_own(mode):
    def change(operands, amount):
        operands["a"] += amount
        return operands["a"]

    function = mode(lambda p: td.cond(p, lambda d: change(d, 1), lambda d: change(d, 10), {"a": np.ones(())}))
    assert [function(p).item() for p in (True, False)] == [2, 11]
    assert (td.ones((), td.float64) * td.cond(True, lambda: 0.1, lambda: 0.2)).item() == 0.1


def test_a_bound_that_the_counter_cannot_reach_is_an_error():
    with pytest.raises(OverflowError, match="300"):
        td.fori_loop(td.asarray(5, td.int8), 300, lambda i, count: count + 1, 0)
    with pytest.raises(OverflowError, match="int32"):
        td.jit(lambda n: td.fori_loop(n - 3, n, lambda i, count: count + 1, 0))(2**31 + 1).item()


def test_a_scan_over_a_ref_with_no_rows():
    assert td.scan(lambda _, row: (None, row[...]), None, td.Ref(td.zeros((0, 3))))[1].shape == (0, 3)


def test_empty_carries(mode):
    function = mode(lambda a, b: td.fori_loop(0, 3, lambda _, c: (c[1] + 1, c[0], c[2] + 1), (a, b, 0)))
    assert [y.tolist() for y in function(td.zeros(0), td.zeros(0))] == [[], [], 3]


def test_a_loop_that_is_the_same_in_every_step_of_another(mode):
    def f(x):
        return td.scan(lambda c, _: (c + td.fori_loop(0, 3, lambda i, y: td.sin(y), x), None), x, length=2)[0]

    close(mode(f)(td.ones(3)), np.full(3, 1 + 2 * np.sin(np.sin(np.sin(1)))))


def test_a_loop_whose_dynamic_length_is_zero_takes_no_step():
    count = td.jit(lambda x: td.fori_loop(2, x.shape[0], lambda i, steps: steps + 1, 0), dynamic=True)
    assert [int(count(np.zeros(size))) for size in (9, 2, 3)] == [7, 0, 1]
