"""Packed weights are kept from call to call and from step to step, and never outlive the values that they came from."""

import gc

import numpy as np
import pytest

import treadle as td
from tests.compiler.test_matmul import whole
from tests.fuzz.machines import MACHINES, compiled_for
from tests.support.helpers import same

X, W = whole(70, 131), whole(150, 131)


def layer(weight):
    return td.jit(lambda x: x @ weight.T)


def prologues(function, *arguments):
    return len(function.trace(*arguments)._executable.prologues)


def active():
    gc.collect()
    td.synchronize()
    return td.get_active_memory()


@pytest.mark.parametrize("machine", [None, *MACHINES[2:]])
@pytest.mark.parametrize("dtype", [td.float32, td.float64, td.bfloat16, td.int8])
@pytest.mark.slow
def test_every_edge_of_a_panel(dtype, machine):
    wide = {td.bfloat16: td.float32, td.int8: td.int32}.get(dtype, dtype)
    for n, k in [(150, 131), (64, 128), (17, 1031)]:
        x, w = whole(70, k).astype(dtype), whole(n, k).astype(dtype)
        for weight in (td.asarray(w), td.asarray(w.T.copy())):
            with compiled_for(machine):
                product = td.jit(
                    lambda x, w=weight: x.astype(wide) @ (w.T if w.shape[1] == x.shape[1] else w).astype(wide)
                )
                same(product(x), x.astype(wide) @ w.astype(wide).T)


def test_filters_are_kept_packed_even_for_a_few_pixels():
    x, w = whole(4, 3, 3, 40), td.asarray(whole(70, 40, 3, 3))
    convolve = td.jit(lambda x: td.nn.conv2d(x.transpose(0, 3, 1, 2), w))
    same(convolve(x), np.einsum("nhwc,ochw->no", x, np.asarray(w))[..., None, None])
    assert prologues(convolve, x) == 1


def test_bytes_are_kept_packed_too():
    weight, x = td.asarray(whole(256, 256).astype(np.int8)), whole(70, 256).astype(np.int16)
    program = td.jit(lambda x: td.matmul(x, weight, dtype=td.int32)).trace(x)
    same(program(x), x.astype(np.int32) @ weight.numpy())
    assert len(program._executable.prologues) == 1


def test_they_are_counted_shared_and_freed_with_the_weights():
    weight, x = td.Ref(W), td.asarray(X)
    first, second = layer(weight), layer(weight)
    td.eval(weight, x)
    before = active()
    same(first(x), X @ W.T)
    assert prologues(first, x) == 1
    kept = active() - before
    assert W.nbytes <= kept <= 2 * W.nbytes
    same(second(x[:50]), X[:50] @ W.T)
    assert active() - before == kept
    weight[...] = W + 1
    td.eval(weight)
    assert active() == before


def test_every_kind_of_write_is_seen():
    weight, expected = td.Ref(W), W.copy()
    function = layer(weight)

    @td.jit
    def step():
        weight[...] += 1

    def one_element():
        weight[3, 4] += 1

    for write, changed in [(step, ...), (one_element, (3, 4)), (step, ...)]:
        td.eval(function(X))
        write()
        expected[changed] += 1
        same(function(X), X @ expected.T)
    function.trace(X).parameters["p0"] = W * 2
    same(function(X), X @ W.T * 2)


def test_memory_that_another_library_can_write_is_packed_each_time():
    outside = W.copy()
    function = layer(td.from_dlpack(outside))
    for _ in range(2):
        same(function(X), X @ outside.T)
        outside += 1


def test_a_failed_weight_fails_the_call():
    function = layer(td.asarray(W)[td.arange(150) + 1])
    for _ in range(2):
        with pytest.raises(IndexError):
            np.asarray(function(X))


def test_arguments_written_weights_and_trained_weights_are_not_kept():
    weight = td.Ref(W)

    def written(x):
        weight[...] += 1
        return x @ weight.T

    assert prologues(td.jit(lambda x, w: x @ w.T), X, W) == 0
    assert prologues(td.jit(written), X) == 0
    assert prologues(td.jit(td.grad(lambda x: td.sin(x @ weight.T).sum())), X) == 0
    assert prologues(layer(weight), X[:4]) == 0


def test_dynamic_sizes():
    weight = td.asarray(W)
    function = td.jit(lambda x: x @ weight.T, dynamic={0: (0,)})
    for rows in (70, 3, 1, 33):
        same(function(X[:rows]), X[:rows] @ W.T)


def test_a_loop_packs_once():
    def recurrence(h, w):
        return td.fori_loop(0, 3, lambda i, h: td.clip(h @ w.T, -2, 2), h)

    h, w = whole(5, 131), whole(131, 131)
    lines = td.jit(recurrence).trace(h, w).explain().splitlines()
    assert [line.startswith("  pack") for line in lines if line.lstrip().startswith("pack")] == [True]
    expected = h
    for _ in range(3):
        expected = np.clip(expected @ w.T, -2, 2)
    same(td.jit(recurrence)(h, w), expected)
