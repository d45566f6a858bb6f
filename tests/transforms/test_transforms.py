import dataclasses
import itertools
import math
import threading

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, same

#: Each takes a function on vectors that acts on each element, and how many times it differentiates.
WRAPPERS = {
    "jit": (td.jit, 0),
    "vmap": (lambda f: lambda x: td.vmap(f)(x[:, None])[:, 0], 0),
    "grad": (lambda f: td.grad(lambda x: f(x).sum()), 1),
    "jvp": (lambda f: lambda x: td.jvp(f, (x,), (td.ones_like(x),))[1], 1),
    "vjp": (lambda f: lambda x: td.vjp(f, x)[1](td.ones_like(x))[0], 1),
}


@pytest.mark.parametrize("names", list(itertools.product(WRAPPERS, repeat=3)), ids="-".join)
def test_any_three_transforms_compose(names):
    function, order = (lambda x: td.sin(x) * td.exp(x)), 0
    for name in names:
        function, order = WRAPPERS[name][0](function), order + WRAPPERS[name][1]
    x = normal(3, dtype=np.float64)
    close(function(td.asarray(x)), 2 ** (order / 2) * np.exp(x) * np.sin(x + order * np.pi / 4), 1e-13)


def test_sixth_derivative():
    function = td.jit(td.log)
    for _ in range(6):
        function = td.grad(function)
    assert function(td.asarray(2, td.float64)).item() == pytest.approx(-math.factorial(5) / 2**6, rel=1e-14)


def test_nested_differentiations_are_not_confused(mode):
    assert td.grad(lambda x: x * td.grad(mode(lambda y: x + y))(x))(3.0).item() == 1
    assert td.grad(lambda x: td.grad(mode(lambda y: x * y))(x))(3.0).item() == 1
    x = td.asarray(3.0)
    assert td.grad(mode(lambda y: x * y))(x).item() == 3


@pytest.mark.parametrize("touch", [td.eval, np.asarray, repr, lambda y: y.sum().item()])
def test_evaluating_inside_grad_changes_nothing(touch):
    w, layer = normal(5, 5, dtype=np.float64), td.jit(lambda x, w: td.tanh(x @ w))

    def function(x, touch):
        for _ in range(3):
            x = layer(td.sin(x), w) * x
            touch(x)
        return (x * x).sum()

    def second(x, touch):
        gradient = td.grad(function)(x, touch)
        touch(gradient)
        return (gradient**2).sum()

    x = normal(2, 5, dtype=np.float64)
    for f in (function, second):
        close(td.grad(f)(x, touch), td.grad(f)(x, lambda _: None), 1e-13)


def test_python_branches_on_values_inside_grad():
    gradient = td.grad(lambda x: x**3 if x > 0 else -x)
    assert (gradient(2.0).item(), gradient(-2.0).item()) == (12, -1)


def test_work_on_another_thread_is_differentiated():
    def function(x):
        squares = []
        thread = threading.Thread(target=lambda: (squares.append(x * x), td.eval(squares)))
        thread.start()
        thread.join()
        return squares[0] * x

    assert td.grad(function)(2.0).item() == 12


def test_argnums_aux_and_trees():
    def function(p, scale, q):
        return (p["w"] * q[0]).sum() * scale, {"note": "kept", "w": p["w"] + 1}

    (value, aux), (dp, dq) = td.value_and_grad(function, (0, 2), has_aux=True)({"w": td.ones(2)}, 3, [2.0, 5.0])
    assert (value.item(), aux["note"], aux["w"].tolist()) == (12, "kept", [2, 2])
    assert (dp["w"].tolist(), [d.item() for d in dq]) == ([6, 6], [6, 0])


def test_pullback_can_be_used_again_after_evaluation():
    x = normal(4)
    y, pullback = td.vjp(td.jit(td.exp), td.asarray(x))
    td.eval(y)
    for scale in (1, 2):
        close(pullback(td.full(4, float(scale)))[0], scale * np.exp(x))


def test_an_unused_result_of_a_call_adds_no_nan():
    pair = td.jit(lambda x: (x * 2, td.sqrt(x)))
    assert td.grad(lambda x: pair(x)[0] + td.floor(pair(x)[1]))(0.0).item() == 2


def test_stop_gradient():
    assert td.grad(lambda x: x * td.stop_gradient(x))(3.0).item() == 3


def test_vmap_axes_and_trees():
    x, y = normal(2, 5), normal(5)
    function = td.vmap(lambda p, s, k: ({"a": p["x"] * p["y"] + k}, s), ({"x": 1, "y": 0}, None), (-1, None))
    result, shared = function({"x": x, "y": y}, 7, k=y)
    close(result["a"], x * y + y)
    assert shared.item() == 7
    same(td.vmap(lambda x: 1)(td.zeros(3)), np.ones(3, np.int32))
    assert td.vmap(td.sum)(td.zeros((0, 4))).shape == (0,)


def test_jit_traces_once_for_each_signature():
    function = td.jit(lambda x, s, *, mode: x * s if mode == "scale" else x + s, static_argnames="mode")
    results = [
        function(td.ones(n), s, mode=m).tolist()
        for n, s, m in [(1, 2.0, "scale"), (1, 3.0, "scale"), (1, 3.0, "add"), (2, 3.0, "add")]
    ]
    assert results == [[2], [3], [4], [4, 4]]
    assert function.cache_info() == (1, 3, 3)


def test_static_arguments_that_are_equal_but_differ():
    function = td.jit(lambda x, k: x * k[0], static_argnums=1)
    assert [function(td.ones((), td.bool), k=(k,)).dtype for k in (1, 1.0, True)] == [
        td.int32,
        td.float32,
        td.bool,
    ]
    assert [np.signbit(function(1.0, (k,)).item()) for k in (0.0, -0.0)] == [False, True]


def test_jit_sees_dicts_in_their_own_order():
    first = td.jit(lambda d: next(iter(d.values())))
    assert (first({"a": 1, "b": 2}).item(), first({"b": 2, "a": 1}).item()) == (1, 2)


def test_captured_arrays_are_fixed_and_captured_refs_are_read():
    array, ref = td.asarray(1.0), td.Ref(1.0)
    function = td.jit(lambda: (array + 0, ref + 0))
    function()
    array[...] = ref[...] = 5
    assert [y.item() for y in function()] == [1, 5]
    assert [node.op_type for node in function.trace().graph.inputs] == ["parameter", "parameter"]


def test_a_trace_that_captured_a_traced_value_is_not_reused():
    box = []
    inner = td.jit(lambda y: y * box[-1])

    def outer(x):
        box.append(x)
        return inner(2.0)

    assert [td.jit(outer)(x).item() for x in (3.0, 4.0)] == [6, 8]
    assert [td.grad(outer)(x).item() for x in (3.0, 4.0)] == [2, 2]


def test_program_is_callable_and_transformable():
    program = td.jit(lambda x, n: (x**n).sum(), static_argnums=1).trace(td.ShapeDtype(2, td.float32), 3)
    assert program([1.0, 2.0]).item() == 9
    assert td.vmap(td.grad(program))(td.asarray([[1.0, 2]])).tolist() == [[3, 12]]
    with pytest.raises(td.ShapeError, match=r"float32\[2\].* cannot take \(float32 \(3,\)\)"):
        program(td.ones(3))


def test_state_made_on_first_use_is_not_frozen_into_the_trace():
    state = {}

    @td.jit
    def count():
        state.setdefault("n", td.Ref(10))[...] += 1

    for _ in range(3):
        count()
    assert state["n"].item() == 13


def test_assignment_through_a_traced_mask():
    assert td.jit(lambda x: x.at[x < 0].set(0))(td.asarray([1, -2])).tolist() == [1, 0]


def test_a_registered_dataclass_may_have_more_leaves_than_fields():
    @dataclasses.dataclass
    class Row:
        items: list

    td.tree.register(Row, lambda row: (row.items, None), lambda _, items: Row(items))
    chosen = td.cond(td.asarray(False), lambda: Row([1.0, 2.0]), lambda: Row([3.0, 4.0]))
    assert [item.item() for item in chosen.items] == [3, 4]
