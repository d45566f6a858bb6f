"""What transforms return: its names, its copies and pickles, its positions, and that it leaves no garbage."""

import copy
import functools
import gc
import inspect
import pickle

import cloudpickle
import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, run_python
from treadle import kernel, nn


def passing_on(f, primals, tangents):
    return td.jvp(f, primals, tangents)


def forward(f, x):
    return f(x), x


def backward(f, x, cotangent):
    return td.vjp(f, x)[1](cotangent)


def with_jvp(f):
    custom = td.custom_jvp(f)
    custom.defjvp(functools.partial(passing_on, f))
    return custom


def with_vjp(f):
    custom = td.custom_vjp(f)
    custom.defvjp(functools.partial(forward, f), functools.partial(backward, f))
    return custom


X = np.array([3.0], np.float32)
#: Each transform, and what it makes of `sum(x ** 3)` at `X`.
TRANSFORMS = {
    "grad": (td.grad, [27]),
    "value_and_grad": (td.value_and_grad, [27, 27]),
    "jacfwd": (td.jacfwd, [27]),
    "jacrev": (td.jacrev, [27]),
    "hessian": (td.hessian, [18]),
    "vmap": (td.vmap, [27]),
    "checkpoint": (td.checkpoint, [27]),
    "jit": (td.jit, [27]),
    "named_scope": (td.named_scope("block"), [27]),
    "custom_jvp": (lambda f: td.grad(with_jvp(f)), [27]),
    "custom_vjp": (lambda f: td.grad(with_vjp(f)), [27]),
    "several": (lambda f: td.jit(td.vmap(td.grad(td.checkpoint(f)))), [27]),
}
every_transform = pytest.mark.parametrize(("transform", "expected"), TRANSFORMS.values(), ids=TRANSFORMS)
DUPLICATES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "cloudpickle": lambda x: pickle.loads(cloudpickle.dumps(x)),
}
every_duplicate = pytest.mark.parametrize("duplicate", DUPLICATES.values(), ids=DUPLICATES)


def flat(result):
    return [leaf.item() for leaf in td.tree.leaves(result)]


def cubes(x: td.Array):
    """The sum of the cubes."""
    return (x * x * x).sum()


class Cubes(nn.Module):
    def __init__(self):
        self.weight = nn.Parameter(1.0)

    def forward(self, x):
        return self.weight * cubes(x)


@every_transform
def test_it_has_the_functions_names_and_binds_as_a_method(transform, expected):
    f = transform(cubes)
    assert (f.__name__, f.__doc__, f.__module__, inspect.unwrap(f)) == ("cubes", cubes.__doc__, __name__, cubes)
    assert inspect.signature(f) == inspect.signature(cubes)
    assert flat(type("Holder", (np.ndarray,), {"f": f})((1,), X.dtype, X).f()) == expected


@every_transform
@pytest.mark.parametrize("other", [td.jit, td.grad, td.vmap])
def test_wraps_takes_only_the_names(transform, expected, other):
    assert flat(functools.wraps(other(td.sin))(transform(cubes))(X)) == expected


@every_duplicate
@every_transform
@pytest.mark.parametrize("part", ["child", "child's method", "own method"])
def test_a_copied_module_uses_its_own_weights(duplicate, transform, expected, part):
    model = Cubes()
    model.child = Cubes()
    model.f = transform({"child": model.child, "child's method": model.child.forward}.get(part, model.forward))
    assert flat(model.f(X)) == expected
    f, twin = duplicate((model.f, model))
    twin.weight[...] = twin.child.weight[...] = 2
    assert f is twin.f
    assert (flat(twin.f(X)), flat(model.f(X))) == ([2 * x for x in expected], expected)


@every_duplicate
def test_the_gradient_of_a_copied_module(duplicate):
    model = Cubes()
    model.both = nn.value_and_grad(model, model.forward)
    twin = duplicate(model)
    twin.weight[...] = 2
    assert (flat(twin.both(X)), flat(model.both(X))) == ([54, 27], [27, 27])


@td.jit
@td.vmap
def decorated(x):
    return 2 * x


class Decorated(Cubes):
    @td.checkpoint
    def forward(self, x):
        return self.weight * x


@every_duplicate
def test_what_a_module_defines_goes_by_name(duplicate):
    assert duplicate(decorated) is decorated
    assert duplicate(Decorated.forward) is Decorated.forward
    assert duplicate(Decorated().forward)(X).tolist() == [3]


def test_a_custom_function_as_the_first_release_pickled_it():
    f = td.custom_jvp.__new__(td.custom_jvp)
    f.__setstate__({"_function": cubes, "_fixed": [], "_rule": functools.partial(passing_on, td.sum)})
    assert (repr(f), flat(td.grad(f)(X))) == ("<custom_jvp(cubes)>", [1])


def doubling(x, out):
    out[...] = 2 * x[...]


def each_block(i):
    return i


@every_duplicate
def test_a_kernel(duplicate):
    spec = kernel.BlockSpec((2,), each_block)
    f = duplicate(kernel.call(doubling, td.zeros(4, td.float16), grid=2, in_specs=spec, out_specs=spec))
    assert (f.__name__, f(td.arange(4, dtype=td.float16)).tolist()) == ("doubling", [0, 2, 4, 6])


def test_what_a_script_defines_is_sent_whole_to_a_fresh_process(tmp_path):
    path = str(tmp_path / "functions")
    run_python(f"""
        import cloudpickle, pickle

        @td.custom_vjp
        def square(x):
            return x * x

        square.defvjp(lambda x: (square(x), x), lambda x, ct: (5 * x * ct,))

        @td.jit(static_argnums=1)
        @td.grad
        def slope(x, n):
            return square(x) * n

        @td.jit
        def power(x, n=3):
            return x * power.__wrapped__(x, n - 1) if n else 1

        class Model(td.nn.Module):
            @td.checkpoint
            def forward(self, x):
                return square(x)

        assert slope(1.0, 2).item() == 10 and pickle.loads(pickle.dumps(slope)) is slope
        with open({path!r}, "wb") as file:
            cloudpickle.dump([square, slope, power, td.grad(Model()), td.grad(lambda x: x**3)], file)
    """)
    printed = run_python(f"""
        import pathlib, pickle
        square, slope, *others = pickle.loads(pathlib.Path({path!r}).read_bytes())
        print([td.grad(square)(2.0).item(), slope(2.0, 3).item(), *(f(2.0).item() for f in others)])
    """)
    assert printed == "[10.0, 30.0, 8.0, 10.0, 12.0]"


def difference(x, y):
    return (x - 2 * y).sum()


M = np.arange(4, dtype=np.float32).reshape(2, 2)
#: Each takes the position 1.
POSITIONS = {
    "in_axes": lambda one: td.vmap(difference, in_axes=(one, 0))(M, M),
    "out_axes": lambda one: td.vmap(td.sin, out_axes=one)(M),
    "argnums": lambda one: td.grad(difference, one)(M, M),
    "argnums of hessian": lambda one: td.hessian(difference, (one,))(M, M)[0][0],
    "static_argnums": lambda one: td.jit(lambda x, n: x[:n], static_argnums=one)(M, 1),
    "nondiff_argnums": lambda one: td.custom_vjp(difference, nondiff_argnums=(one,))(M, M),
    "axis": lambda one: td.sum(M, one),
    "axis of argmax": lambda one: td.argmax(M, one),
    "axis of roll": lambda one: td.roll(M, 1, one),
}


@pytest.mark.parametrize("call", POSITIONS.values(), ids=POSITIONS)
def test_a_boolean_for_a_position_warns(call):
    with pytest.warns(UserWarning, match="the boolean True for a position, and takes it as 1") as caught:
        result = call(True)
    close(result, call(1))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("transform", [td.grad, td.value_and_grad, td.jacfwd, td.jacrev, td.hessian])
def test_faulty_argnums_are_named(transform):
    for argnums in [(0, 0), [1, 0, -2]]:
        with pytest.raises(TypeError, match=f"^{transform.__name__} has argnums=.* repeats argument 0"):
            transform(difference, argnums)(1.0, 2.0)
    with pytest.raises(TypeError, match="argnums=2, but got 2 positional"):
        transform(difference, 2)(1.0, 2.0)


@pytest.mark.parametrize("argnums", [np.arange(2), range(2), {0: "x", 1: "y"}.keys()])
def test_several_argnums_give_several_gradients(argnums):
    assert flat(td.grad(difference, argnums)(1.0, 2.0)) == [1, -2]


def with_faulty_rule(f):
    custom = td.custom_jvp(f)
    custom.defjvp(lambda primals, tangents: {}["missing"])
    return custom


def writing(x):
    ref = td.Ref(x)
    ref[0] = cubes(ref)
    return ref.sum()


def reading_its_cotangent():
    f = td.custom_vjp(cubes)
    f.defvjp(lambda x: (f(x), x), lambda x, cotangent: (td.asarray((x * cotangent).numpy()),))
    return td.value_and_grad(f)


GARBAGE = {name: lambda transform=transform: transform(cubes) for name, (transform, _) in TRANSFORMS.items()} | {
    "evaluating rule": reading_its_cotangent,
    "faulty rule": lambda: lambda x: td.vjp(lambda y: with_faulty_rule(cubes)(x) + y, 1.0)[0],
    "scan": lambda: td.grad(lambda x: td.scan(lambda c, _: (c * x, None), x, length=3)[0].sum()),
    "while_loop": lambda: td.grad(lambda x: td.while_loop(lambda c: c.sum() < 99, lambda c: c * x, x).sum()),
    "cond": lambda: td.grad(lambda x: td.cond(x[0] > 0, cubes, td.sum, x)),
    "ref": lambda: td.grad(writing),
    "grad of jit": lambda: td.grad(td.jit(with_vjp(cubes))),
    "grad of vmap": lambda: td.grad(lambda x: td.vmap(with_jvp(cubes))(x).sum()),
    "kernel": lambda: td.grad(lambda x: kernel.call(doubling, x)(x).sum()),
    "module": lambda: nn.value_and_grad(model := Cubes(), model),
    "functional_call": lambda: td.grad(lambda x: nn.functional_call(Cubes(), {"weight": x[0]}, x)),
}


@pytest.mark.parametrize("make", GARBAGE.values(), ids=GARBAGE)
@pytest.mark.slow
def test_no_array_waits_for_the_cycle_collector(make):
    gc.collect()
    gc.disable()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        flat(make()(td.asarray(X)))
        td.synchronize()
        gc.collect()
        held = [x for x in gc.garbage if isinstance(x, td.Node) and x.data is not None]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
    assert held == []


@pytest.mark.parametrize("function", [lambda x: x, lambda x: x * 2])
def test_a_chain_of_rules_keeps_few_cotangents(function):
    f = td.custom_vjp(function)

    def backward(_, cotangent):
        td.eval(doubled := cotangent * 2)
        return (doubled,)

    f.defvjp(lambda x: (f(x), None), backward)
    x = td.ones(1 << 20)
    td.eval(x)
    gc.collect()
    gc.disable()
    try:
        before = td.get_active_memory()
        td.reset_peak_memory()
        gradient = td.grad(lambda x: functools.reduce(lambda x, _: f(x), range(32), x).sum())(x)
        assert gradient[0].item() == 2**32
        assert td.get_peak_memory() - before < 3 * x.nbytes
    finally:
        gc.enable()
