"""The gradients of float16 and bfloat16 values are summed in float32, however their terms come about."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import same
from treadle import kernel

#: More terms than either dtype can count.
STEPS = 4096


def captured(w, xs):
    return td.scan(lambda total, x: (total + w * x, None), td.zeros_like(w), xs)[0]


def carrying(step):
    """A scan that has `w` in its carry, and hands it to `step(w, total, x)`."""
    return lambda w, xs: td.scan(lambda carry, x: (step(*carry, x), None), (w, td.zeros_like(w)), xs)[0][1]


def plain(w, total, x):
    return w, total + w * x


def counted(w, xs, steps):
    return td.fori_loop(0, steps, lambda i, total: total + w * xs[i], td.zeros_like(w))


def carried_by_while(w, xs, steps=STEPS):
    return td.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, *plain(*c[1:], xs[c[0]])), (0, w, 0 * w))[2]


def in_a_ref(w, xs):
    ref = td.Ref(td.stack([w, 0 * w]))

    def step(_, x):
        ref[1] += ref[0] * x
        return None, None

    td.scan(step, None, xs)
    return ref[1]


def over_a_grid(w, xs):
    def body(w, x, out):
        out[...] += w[...] * x[...]

    specs = [None, kernel.BlockSpec((None,), lambda i: i)]
    return kernel.call(body, w, grid=STEPS, in_specs=specs)(w, xs)


def in_scratch(w, xs):
    def body(w, x, out, kept):
        kept[...] = td.where(kernel.program_id(0) == 0, w[...], kept[...])
        out[...] += kept[...] * x[...]

    specs = [None, kernel.BlockSpec((None,), lambda i: i)]
    return kernel.call(body, w, grid=STEPS, in_specs=specs, scratch_shapes=[w])(w, xs)


def gathering(w, xs):
    return td.scan(lambda _, i: (None, w[i]), None, td.broadcast_to(td.arange(2), (STEPS, 2)))[1]


times = td.custom_vjp(lambda w, x: w * x)
times.defvjp(lambda w, x: (w * x, x), lambda x, cotangent: (cotangent * x, None))
unchanged = td.custom_jvp(lambda w: w)
unchanged.defjvp(lambda primals, tangents: (*primals, *tangents))

#: Each is `w` times the sum of the `xs`, once it has been summed over all but its last axis.
SUMS = {
    "scan": captured,
    "stacked results": lambda w, xs: td.scan(lambda _, x: (None, w * x), None, xs)[1],
    "a carry that is stacked": lambda w, xs: td.scan(lambda w, _: (w, w), w, xs)[1],
    "carry": carrying(plain),
    "carry through jit": carrying(td.jit(plain)),
    "carry through checkpoint": carrying(td.checkpoint(plain)),
    "carry through cond": carrying(lambda w, t, x: td.cond(x > 0, plain, lambda w, t, x: (w, t), w, t, x)),
    "carry through views": carrying(lambda w, t, x: plain(w[None, ::-1].T.reshape(2)[::-1], t, x)),
    "carry through custom_jvp": carrying(lambda w, t, x: plain(unchanged(w), t, x)),
    "custom_vjp": carrying(lambda w, t, x: (w, t + times(w, x))),
    "nested scans": lambda w, xs: td.scan(lambda t, x: (t + captured(w, x), None), 0 * w, xs.reshape(-1, 1))[0],
    "checkpointed scan": td.checkpoint(captured),
    "fori_loop": lambda w, xs: counted(w, xs, STEPS),
    "fori_loop to an array": lambda w, xs: counted(w, xs, td.asarray(STEPS)),
    "while_loop": carried_by_while,
    "lanes that disagree": lambda w, xs: td.vmap(lambda n: carried_by_while(w, xs, n))(td.asarray([STEPS, 0])),
    "ref": in_a_ref,
    "kernel": over_a_grid,
    "kernel's scratch": in_scratch,
    "gathers in a scan": gathering,
    "repeated indices": lambda w, xs: w[td.broadcast_to(td.arange(2), (STEPS, 2))],
    "broadcast": lambda w, xs: w * xs[:, None],
    "vmap": lambda w, xs: td.vmap(times, (None, 0))(w, xs),
}
every_narrow_dtype = pytest.mark.parametrize("dtype", [td.bfloat16, td.float16], ids=str)


@every_narrow_dtype
@pytest.mark.parametrize("function", SUMS.values(), ids=SUMS)
def test_every_term_counts(function, dtype, mode):
    gradient = mode(td.grad(lambda w, xs: function(w, xs).sum()))
    same(gradient(td.ones(2, dtype), td.ones(STEPS, dtype)), np.full(2, STEPS, dtype))


@every_narrow_dtype
@pytest.mark.parametrize("function", [captured, carrying(plain)], ids=["captured", "carried"])
def test_a_sum_is_rounded_once_however_the_loop_is_split(function, dtype):
    xs = np.random.default_rng(0).integers(-8, 32, STEPS).astype(dtype) / dtype.type(4)
    expected = np.full(2, xs.astype(np.float64).sum()).astype(dtype)
    for config in (None, td.SublinearMemoryConfig()):
        gradient = td.jit(td.grad(lambda w, xs: function(w * w / 2, xs).sum()), sublinear_memory_config=config)
        same(gradient(td.ones(2, dtype), xs), expected)


@pytest.mark.parametrize("step", [plain, td.jit(plain), lambda w, t, x: (w, t + w[:1] * x / 2 + w[1:] * x / 2)])
def test_an_unrolled_loop(step):
    def function(w):
        total = td.zeros_like(w)
        for _ in range(288):
            w, total = step(w, total, td.ones((), td.bfloat16))
        return total.sum()

    same(td.grad(function)(td.ones(2, td.bfloat16)), np.full(2, 288, td.bfloat16))


def test_a_second_derivative():
    def slope(w):
        return td.grad(lambda w: td.scan(lambda t, _: (t + w * w / 2, None), 0 * w, length=STEPS)[0])(w)

    w = td.ones((), td.bfloat16)
    assert td.grad(slope)(w).item() == td.jvp(slope, (w,), (w,))[1].item() == STEPS


def test_a_backward_rule_gets_the_dtype_of_its_result(mode):
    seen, f = set(), td.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, cotangent: (seen.add(cotangent.dtype) or cotangent,))
    assert mode(td.grad(lambda x: (y := f(x)) + y))(td.ones((), td.float16)).item() == 2
    assert seen == {td.float16}
