"""Mistakes raise where they are made, and say what was wrong."""

import re

import numpy as np
import pytest

import treadle as td

A, B = td.ones((2, 3)), td.ones((4, 5))

MISTAKES = [
    (lambda: A + B, td.ShapeError, "add", "(2, 3) and (4, 5)"),
    (lambda: td.where(A > 0, A, B), td.ShapeError, "(2, 3)", "(4, 5)"),
    (lambda: A @ A, td.ShapeError, "matmul", "(2, 3) @ (2, 3)", "transpose"),
    (lambda: A @ 2.0, td.ShapeError, "matmul", "use *"),
    (lambda: A.reshape(4, -1), td.ShapeError, "reshape", "(2, 3) -> (4, -1)"),
    (lambda: A.reshape(-2, -3), td.ShapeError, "reshape"),
    (lambda: A.transpose(0), td.ShapeError, "transpose", "(2, 3)"),
    (lambda: A[:1, :1].flatten(1, 0), td.AxisError, "flatten", "1 and 0"),
    (lambda: A.var(correction=1, ddof=2), ValueError, "one option"),
    (lambda: A.sum(2), td.AxisError, "sum", "axis 2", "(2, 3)"),
    (lambda: A.sum((0, -2)), td.AxisError, "twice"),
    (lambda: A[:0].max(), td.ShapeError, "max", "empty"),
    (lambda: td.concatenate([A, B]), td.ShapeError, "concatenate", "(2, 3) and (4, 5)"),
    (lambda: td.stack([A, B]), td.ShapeError, "stack", "(2, 3) and (4, 5)"),
    (lambda: td.broadcast_to(A, (3, 3)), td.ShapeError, "(2, 3) to (3, 3)"),
    (lambda: td.split(A, 2, 1), td.ShapeError, "split", "2 equal parts"),
    (lambda: td.zeros(-1), td.ShapeError, "zeros", "negative"),
    (lambda: td.zeros(2.5), td.DTypeError, "zeros", "integer"),
    (lambda: td.zeros(2, 3), td.DTypeError, "3 is not a supported dtype"),
    (lambda: td.zeros((2**40, 2**40)), MemoryError, "zeros"),
    (lambda: td.asarray([[1], [2, 3]]), td.ShapeError, "list"),
    (lambda: td.asarray([2**40]), OverflowError, "wider dtype"),
    (lambda: td.exp("x"), td.DTypeError, "str"),
    (lambda: td.asarray(np.array(["x"])), td.DTypeError, "not a supported dtype"),
    (lambda: A & A, td.DTypeError, "and needs", "float32"),
    (lambda: td.ones(2, td.uint64) + td.ones(2, td.int8), td.DTypeError, "add", "uint64", "int8"),
    (lambda: td.ones(2, td.int8) + 300, OverflowError, "300", "int8"),
    (lambda: td.arange(3).at[0].set(0.5), td.DTypeError, "float32 into int32"),
    (lambda: A.at[0].set(B), td.ShapeError, "(4, 5)", "(3,)"),
    (lambda: A[2], IndexError, "Index 2", "size 2"),
    (lambda: A[:, [0, -4]], IndexError, "Index -4", "axis 1"),
    (lambda: A[0, 0, 0], IndexError, "3 indices"),
    (lambda: A[1.0], IndexError, "float"),
    (lambda: A[td.asarray([0, 7])].tolist(), IndexError, "Index 7", "size 2"),
    (lambda: td.jit(lambda i: A[i])(-3).tolist(), IndexError, "Index -3", "jit(<lambda>)"),
    (lambda: A[td.asarray(2**64 - 1, td.uint64)].tolist(), IndexError, "out of range"),
    (lambda: td.jit(lambda n: td.ones(2, td.int8) + n)(300).tolist(), OverflowError, "300", "int8"),
    (lambda: bool(A), td.ShapeError, "(2, 3)", "any, all"),
    (
        lambda: td.jit(lambda x: x if x.sum() > 0 else -x)(A),
        td.TraceError,
        "jit",
        "td.where",
        "static_argnums",
    ),
    (lambda: td.vmap(lambda x: x.tolist())(A), td.TraceError, "vmap", "return it"),
    (lambda: td.jit(lambda n: td.zeros(n))(3), td.TraceError, "static_argnums"),
    (lambda: td.jit(lambda n: A[:n])(1), td.TraceError, "td.ds"),
    (lambda: td.jit(lambda x: x[x > 0])(A), td.TraceError, "td.where"),
    (lambda: td.jit(lambda x: x.__setitem__(0, 1))(A), td.TraceError, "td.Ref"),
    (lambda: td.grad(lambda x: A.__setitem__(0, x))(1.0), td.TraceError, "td.Ref"),
    (lambda: td.jit(lambda x: x)("text"), td.DTypeError, "str", "static_argnums"),
    (lambda: td.jit(lambda x: "text")(1), td.DTypeError, "returned str"),
    (lambda: td.jit(lambda x: x, static_argnums=0)([1]), TypeError, "hashable"),
    (lambda: td.grad(lambda x: (np.exp(x) * x).sum())(A), td.TraceError, "np.exp", "constant"),
    (lambda: td.grad(lambda x: np.dot(x, x))(A[0]), td.TraceError, "np.dot", "constant"),
    (lambda: td.jit(lambda n: A * 10**-n)(2).tolist(), OverflowError, "pow", "float"),
    (lambda: td.jit(lambda n: A * 2**n)(64).tolist(), OverflowError, "64-bit"),
    (lambda: td.arange(3) ** -1, ValueError, "negative power"),
    (lambda: td.random.randint(3, 0, np.int64(0)).tolist(), ValueError, "low < high"),
    (lambda: td.random.normal(td.random.key(5)), TypeError, "key=key"),
    (lambda: td.take(A, [True, False], axis=0), td.DTypeError, "booleans"),
    (lambda: td.grad(td.sin)(A), td.ShapeError, "scalar", "(2, 3)"),
    (lambda: td.grad(lambda x: (x, x))(1.0), td.ShapeError, "has_aux"),
    (lambda: td.grad(td.sin)(1), td.DTypeError, "floats", "int"),
    (lambda: td.grad(td.sin, 1)(1.0), TypeError, "argnums=1"),
    (lambda: td.jvp(td.sin, (A,), (B,)), td.ShapeError, "(2, 3)", "(4, 5)"),
    (lambda: td.vjp(td.sin, A)[1](B), td.ShapeError, "(2, 3)", "(4, 5)"),
    (lambda: td.vmap(td.add)(A, B), td.ShapeError, "axis 0 of (2, 3)", "axis 0 of (4, 5)"),
    (lambda: td.vmap(td.add, (0,))(A, A), ValueError, "in_axes"),
    (lambda: td.nn.Linear(4, 2)(A), td.ShapeError, "linear", "(2, 3) and (2, 4)", "in Linear"),
    (lambda: td.nn.Embedding(4, 2)(td.asarray([-1])).tolist(), IndexError, "Index -1", "4 rows"),
    (lambda: td.nn.cross_entropy(A, [0, 3]).item(), IndexError, "label 3", "3 classes"),
    (lambda: td.nn.cross_entropy(A[None], [[0, 1]]), td.ShapeError, "axis=-1"),
]


@pytest.mark.parametrize("mistake", MISTAKES, ids=[mistake[2] for mistake in MISTAKES])
def test_message_names_the_cause_and_the_line(mistake):
    action, kind, *phrases = mistake
    with pytest.raises(kind) as caught:
        action()
    for phrase in phrases:
        assert phrase in str(caught.value)
    line = int(re.findall(r"\(test_errors\.py:(\d+)", str(caught.value))[-1])
    assert line == action.__code__.co_firstlineno


@pytest.mark.parametrize("transform", [td.jit, td.vmap])
@pytest.mark.parametrize("use", [lambda x: x + 1, td.exp, np.asarray, td.eval, td.jit(td.sin), td.Ref])
def test_a_leaked_value_says_what_to_do(transform, use):
    leaked = []
    transform(lambda x: leaked.append(x * 2))(A)
    with pytest.raises(td.TraceError, match=r"leaked out of a (jit|vmap) trace .* Return it"):
        use(leaked[0])


def test_a_value_that_was_only_made_inside_a_trace_has_not_leaked():
    kept = []
    td.jit(lambda x: kept.append(td.arange(3) * 2))(A)
    assert (kept[0] + 1).tolist() == [1, 3, 5]


def test_an_impossible_allocation_is_a_memory_error(mode):
    wide = td.ones((10**6, 2))
    for function in (lambda x: x[:, :1] + x[:, 0], lambda x: ((x @ x.T) @ (x @ x.T)).sum()):
        with pytest.raises(MemoryError, match="Cannot allocate"):
            td.eval(mode(function)(wide))
    assert wide.sum().item() == 2 * 10**6


@pytest.mark.parametrize(
    ("name", "value"),
    [("set_num_threads", 0), ("set_memory_limit", -1), ("set_cache_limit", 1.5), ("new_stream", 1)],
)
def test_bad_settings(name, value):
    with pytest.raises((TypeError, ValueError), match=str(value)):
        getattr(td, name)(value)
