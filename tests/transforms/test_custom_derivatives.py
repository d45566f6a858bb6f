import numpy as np
import pytest
import scipy.special

import treadle as td
from tests.support.helpers import close

#: Ways to put a gradient and `jit` together.
STACKS = {
    "grad": td.grad,
    "grad of jit": lambda f: td.grad(td.jit(f)),
    "jit of grad": lambda f: td.jit(td.grad(f)),
    "grad of jit of jit": lambda f: td.grad(td.jit(td.jit(f))),
}
every_stack = pytest.mark.parametrize("gradient", STACKS.values(), ids=STACKS)


@td.custom_vjp
def rescaled(x, history):
    """The identity, whose gradient is divided by the largest magnitude that has passed through lately."""
    return x


def rescaled_backward(history, cotangent):
    history[...] = td.concatenate([history[1:], abs(cotangent).max()[None]])
    return cotangent / history.max(), None


rescaled.defvjp(lambda x, history: (rescaled(x, history), history), rescaled_backward)


@every_stack
def test_a_backward_rule_writes_the_callers_ref_once(gradient):
    function = gradient(lambda x, history, scale: (rescaled(x, history) * scale).sum())
    first, second = td.Ref(td.zeros(3)), td.Ref(td.zeros(3))
    results = [function(td.ones(1), ref, scale).item() for ref, scale in [(first, 8.0), (second, 3.0), (first, -2.0)]]
    assert (results, first.tolist(), second.tolist()) == ([1, 1, -0.25], [0, 8, 2], [0, 0, 3])


def test_the_ref_is_written_by_each_pullback_and_by_nothing_else(mode):
    history = td.Ref(td.zeros(3))
    function = mode(lambda x: rescaled(x, history))
    function(1.0)
    _, pullback = td.vjp(function, 1.0)
    history[2] = 4
    assert [pullback(ct)[0].item() for ct in (1.0, 2.0)] == [0.25, 0.5]
    assert history.tolist() == [4, 1, 2]


@every_stack
def test_backward_writes_in_a_scan_and_a_branch(gradient):
    shared, rows = td.Ref(td.zeros(4)), td.Ref(td.zeros((3, 2)))

    def function(x):
        def body(x, xs):
            return td.cond(xs[0] > 0, lambda: rescaled(rescaled(x, xs[1]), shared), lambda: x) * xs[0], None

        return td.scan(body, x, (td.asarray([2.0, -3, 4]), rows))[0]

    assert gradient(function)(1.0).item() == -1
    assert (shared.tolist(), rows.tolist()) == ([0, 0, 4, 6], [[0, 1], [0, 0], [0, 1]])


@every_stack
def test_backward_writes_under_vmap(gradient):
    histories, scale = td.Ref(td.zeros((2, 3))), td.asarray([1.0, -2, 4])
    assert gradient(lambda x: (td.vmap(rescaled, (0, 1))(x, histories) * scale).sum())(td.ones(3)).tolist() == [
        1,
        -1,
        1,
    ]
    td.vmap(gradient(lambda x, history, s: rescaled(x, history) * s), (0, 1, 0))(td.ones(3), histories, scale * 2)
    assert histories.tolist() == [[1, 2, 4], [2, 4, 8]]
    with pytest.raises(td.TraceError, match="unbatched ref"):
        gradient(lambda x, history: td.vmap(lambda x: rescaled(x, history))(x).sum())(td.ones(3), td.Ref(td.zeros(2)))


@every_stack
@pytest.mark.parametrize("dtype", [td.int32, td.int64])
def test_a_backward_rule_counts_in_a_captured_ref_and_prints(gradient, dtype, capsys):
    start = np.iinfo(dtype).max - 5
    count, double = td.Ref(td.asarray(start, dtype)), td.custom_vjp(lambda x: 2 * x)

    def backward(_, cotangent):
        count[...] += 1
        td.debug_print("cotangent {}", cotangent)
        return (2 * cotangent,)

    double.defvjp(lambda x: (2 * x, None), backward)
    assert gradient(lambda x: double(double(x)) + td.stop_gradient(double(x)))(1.0).item() == 4
    td.synchronize()
    assert (count.item() - start, capsys.readouterr().out) == (2, "cotangent 1.0\ncotangent 2.0\n")


def test_rules_see_real_values_under_grad_alone():
    gamma = td.custom_vjp(lambda x: td.asarray(scipy.special.gammaln(x.numpy())))
    gamma.defvjp(lambda x: (gamma(x), x), lambda x, ct: (ct * scipy.special.digamma(x.numpy()),))
    close(td.grad(lambda x: gamma(x * 2).sum())(td.asarray([1.5])), [2 * scipy.special.digamma(3)])


@every_stack
def test_trees_fixed_arguments_and_second_derivatives(gradient):
    def function(op, p, n=2):
        return op(p["x"]) * n, n

    custom = td.custom_vjp(function, nondiff_argnums=0)
    custom.defvjp(
        lambda op, p, n: (custom(op, p, n), (p["x"], n)), lambda op, r, ct: ({"x": ct[0] * r[1] * r[0] ** 2}, None)
    )
    first = gradient(lambda x: custom(td.sin, {"x": x}, n=3)[0])
    assert (first(2.0).item(), gradient(first)(2.0).item()) == (12, 12)
    assert td.vmap(first)(td.asarray([1.0, 2])).tolist() == [3, 12]


@td.custom_jvp
def softplus(x):
    return td.log1p(td.exp(x))


@softplus.defjvp
def _(primals, tangents):
    return softplus(*primals), tangents[0] * td.sigmoid(*primals)


@every_stack
def test_custom_jvp_serves_both_modes_and_survives_vmap(gradient):
    x = td.asarray([0.0, 200])
    assert gradient(lambda x: td.vmap(softplus)(x).sum())(x).tolist() == [0.5, 1]
    assert td.jvp(td.jit(softplus), (x,), (x + 2,))[1].tolist() == [1, 202]
    assert gradient(gradient(softplus))(0.0).item() == 0.25
    assert td.hessian(lambda x: td.scan(lambda c, x: (c + softplus(x), None), 0, x)[0])(x).tolist() == [
        [0.25, 0],
        [0, 0],
    ]


def test_a_rule_may_capture_a_traced_value_that_is_not_differentiated():
    def function(x, limit):
        clipped = td.custom_vjp(lambda x: x)
        clipped.defvjp(lambda x: (x, None), lambda _, ct: (td.minimum(ct, limit),))
        return clipped(x) * 10

    assert [td.grad(td.jit(function))(1.0, limit).item() for limit in (2.0, 3.0)] == [2, 3]


@every_stack
def test_what_has_no_rule_raises(gradient):
    def closing_over(kind):
        def function(x):
            inner = kind(lambda y: x * y)
            inner.defvjp(lambda y: (x * y, None), lambda _, ct: (ct,)) if kind is td.custom_vjp else inner.defjvp(
                lambda p, t: (x * p[0], t[0])
            )
            return inner(2.0)

        return function

    for kind in (td.custom_vjp, td.custom_jvp):
        with pytest.raises(td.TraceError, match="not among its arguments"):
            gradient(closing_over(kind))(1.0)
        with pytest.raises(td.TraceError, match="no rule yet"):
            gradient(kind(td.sin))(1.0)


def test_jvp_of_a_custom_vjp_raises(mode):
    with pytest.raises(td.TraceError, match="Forward mode"):
        td.jvp(mode(lambda x: rescaled(x, td.Ref(td.ones(2)))), (1.0,), (1.0,))


@every_stack
@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda _, ct: ct, "tuple of 1 cotangents"),
        (lambda _, ct: (td.ones(2),), r"float32\[\], but it is float32\[2\]"),
    ],
)
def test_a_faulty_backward_rule_is_named(gradient, backward, message):
    custom = td.custom_vjp(td.square)
    custom.defvjp(lambda x: (x * x, None), backward)
    assert td.jit(custom)(3.0).item() == 9
    with pytest.raises(TypeError, match=f"of square must.*{message}"):
        gradient(custom)(td.ones(()))


@every_stack
def test_a_backward_rule_reads_a_ref_that_the_function_made(gradient):
    scale = td.custom_vjp(lambda x, ref: x)
    scale.defvjp(lambda x, ref: (x, ref), lambda ref, ct: (ct * ref[...], None))

    def changed_later(x):
        ref = td.Ref(6.0)
        y = td.fori_loop(0, 2, lambda _, y: td.jit(scale)(y, ref), x)
        ref[...] = 5
        return y

    assert gradient(lambda x: scale(x, td.Ref(6.0)))(1.0).item() == 6
    assert gradient(changed_later)(1.0).item() == 25
    assert (
        gradient(lambda x: td.scan(lambda y, s: (scale(y, td.Ref(s)), None), x, td.asarray([2.0, 7]))[0])(1.0).item()
        == 14
    )


@every_stack
def test_direct_and_compiled_backward_rules_share_a_ref_in_order(gradient):
    digits, note = td.Ref(0), td.custom_vjp(lambda x, digit, ref: x)

    def backward(residuals, cotangent):
        digit, ref = residuals
        ref[...] = ref * 10 + digit
        return cotangent, None, None

    note.defvjp(lambda x, digit, ref: (x, (digit, ref)), backward)

    def function(x, passed):
        for digit in range(1, 7):
            x = (td.jit(note) if digit in (2, 4, 5) else note)(x, digit, passed if digit % 2 else digits)
        return x

    gradient(function)(1.0, digits)
    assert digits.item() == 654321


@every_stack
def test_a_second_derivative_uses_the_rules_inside_a_forward_rule(gradient):
    amplify, square = td.custom_vjp(lambda x: x), td.custom_vjp(lambda x: x * x)
    amplify.defvjp(lambda x: (x, None), lambda _, ct: (ct * 100,))
    square.defvjp(lambda x: (x * x, amplify(x)), lambda x, ct: (2 * x * ct,))
    assert gradient(gradient(square))(1.0).item() == 200


@every_stack
def test_a_pullback_as_a_residual(gradient):
    sine = td.custom_vjp(lambda x: td.sin(x))
    sine.defvjp(lambda x: td.vjp(td.sin, x), lambda pullback, ct: pullback(2 * ct))
    close(gradient(sine)(1.0), 2 * np.cos(1))


def test_custom_functions_nest_deeply():
    def wrapped(inner):
        outer = td.custom_jvp(lambda x: inner(x))
        outer.defjvp(lambda primals, tangents: td.jvp(inner, primals, tangents))
        return outer

    function = td.square
    for _ in range(5):
        function = wrapped(function)
    assert td.grad(function)(3.0).item() == 6


def test_a_rule_that_is_not_linear_is_refused():
    custom = td.custom_jvp(lambda x: x)
    custom.defjvp(lambda primals, tangents: (primals[0], tangents[0] * tangents[0]))
    with pytest.raises(td.TraceError, match="linear in its tangents, but applies mul"):
        td.grad(custom)(3.0)


@every_stack
def test_an_untaken_lane_fails_no_check_in_a_rule(gradient):
    table, scale = td.asarray([5.0, 6, 7]), td.custom_vjp(lambda x, i: x)
    scale.defvjp(lambda x, i: (x, i), lambda i, ct: (ct * table[i], None))
    lanes = td.vmap(lambda x, i: td.cond(i < 3, lambda: scale(x, i), lambda: x))
    assert gradient(lambda x: lanes(x, td.asarray([0, 9, 1])).sum())(td.ones(3)).tolist() == [5, 1, 6]


def tripling(kind):
    """The square of a ref's value, with a rule that gives three times its slope."""
    f = kind(lambda ref: ref[...] ** 2)
    if kind is td.custom_vjp:
        f.defvjp(lambda ref: (f(ref), ref[...]), lambda x, ct: (6 * x * ct,))
    else:
        f.defjvp(lambda primals, tangents: (f(*primals), 6 * primals[0] * tangents[0]))
    return f


every_kind = pytest.mark.parametrize("kind", [td.custom_vjp, td.custom_jvp])


@every_stack
@every_kind
def test_a_rule_gives_the_slope_of_a_ref(gradient, kind):
    f, xs = tripling(kind), td.asarray([1.0, 2])

    def rewritten(x):
        ref = td.Ref(x)
        first = f(ref)
        ref[...] = 10 * x
        return first + f(ref) + ref

    assert gradient(lambda x: f(td.Ref(x)))(2.0).item() == 12
    assert gradient(f)(td.Ref(2.0)).item() == 12
    assert gradient(rewritten)(2.0).item() == 12 + 1200 + 10
    assert gradient(gradient(lambda x: f(td.Ref(x))))(2.0).item() == 6
    assert gradient(lambda xs: td.vmap(f)(td.Ref(xs)).sum())(xs).tolist() == [6, 12]
    assert gradient(lambda xs: td.scan(lambda t, row: (t + f(row), None), 0.0, td.Ref(xs))[0])(xs).tolist() == [6, 12]
    guarded = td.vmap(lambda x: td.cond(x > 1, lambda: f(td.Ref(x)), lambda: x))
    assert gradient(lambda xs: guarded(xs).sum())(xs).tolist() == [1, 12]


def test_a_rule_gives_the_slope_of_a_parameter(mode):
    layer, f = td.nn.Linear(1, 1), tripling(td.custom_vjp)
    _, grads = mode(td.nn.value_and_grad(layer, lambda: f(layer.bias).sum()))()
    close(grads["bias"], 6 * layer.bias.numpy())


@every_stack
def test_what_a_rule_does_not_cover_of_a_ref(gradient):
    def closing_over(x):
        f = td.custom_vjp(lambda ref: ref * x)
        f.defvjp(lambda ref: (ref * x, None), lambda _, ct: (ct,))
        return f(td.Ref(x))

    with pytest.raises(td.TraceError, match="not among its arguments"):
        gradient(closing_over)(2.0)
    f = td.custom_vjp(lambda x, ref: x)
    f.defvjp(lambda x, ref: (x, None), lambda _, ct: (ct, 0.0))
    with pytest.warns(UserWarning, match=r"None or float32\[2\] for its ref"):
        assert gradient(f)(1.0, td.Ref(td.ones(2))).item() == 1


def test_a_traced_rule_does_not_cover_a_write_to_a_differentiated_ref():
    def square(ref):
        ref[...] = ref**2
        return ref[...]

    f = td.custom_vjp(square)
    f.defvjp(lambda ref: (square(ref), None), lambda _, ct: (7 * ct,))
    assert td.jit(td.grad(lambda x: f(td.Ref(x))))(3.0).item() == 7
    with pytest.raises(td.TraceError, match="what it writes to a ref"):
        td.jit(td.grad(lambda x: f(ref := td.Ref(x)) + ref))(3.0)


@every_stack
@pytest.mark.parametrize("outer", [td.grad, td.jacfwd, lambda f: td.jit(td.grad(f))])
@pytest.mark.parametrize("rule", ["plain", "calls itself", "backward", "jvp"])
def test_a_rule_may_use_a_value_of_an_outer_derivative(gradient, outer, rule):
    def function(y):
        f = (td.custom_jvp if rule == "jvp" else td.custom_vjp)(lambda x: x)
        if rule == "jvp":
            f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * y**2))
        elif rule == "backward":
            f.defvjp(lambda x: (f(x), None), lambda _, ct: (ct * y**2,))
        else:
            f.defvjp(lambda x: (x if rule == "plain" else f(x), y), lambda y, ct: (ct * y**2,))
        return gradient(lambda x: f(x) ** 2)(5.0) + f(1.0)

    assert outer(function)(3.0).item() == 2 * 5 * 2 * 3


def nested(inner, style):
    """The same function, whose rules call themselves and differentiate `inner`."""
    if style == "made afresh":
        return lambda x: nested(inner, "vjp")(x)
    f = (td.custom_jvp if style == "jvp" else td.custom_vjp)(lambda x: inner(x))
    if style == "jvp":
        f.defjvp(lambda primals, tangents: (f(*primals), td.jvp(inner, primals, tangents)[1]))
    elif style == "pullback":
        f.defvjp(lambda x: (f(x), td.vjp(inner, x)[1]), lambda pullback, ct: pullback(ct))
    else:
        f.defvjp(lambda x: (f(x), x), lambda x, ct: td.vjp(inner, x)[1]((ct * np.ones(2, np.float32)).mean()))
    return f


@pytest.mark.parametrize("style", ["vjp", "pullback", "jvp", "made afresh"])
def test_nested_rules_are_traced_a_few_times(style):
    traces = 0

    def function(x):
        nonlocal traces
        traces += 1
        return td.sin(x * np.ones(2, np.float32)).mean()

    for _ in range(4):
        function = nested(function, style)
    close(td.jit(td.grad(function))(1.0), np.cos(1))
    assert traces <= 1 + 4 * 4
    close(td.jit(td.vmap(td.grad(td.grad(td.grad(function)))))(td.ones(2)), [-np.cos(1)] * 2)


@every_stack
def test_nested_rules_follow_pythons_state(gradient):
    scale = None
    inner = td.custom_vjp(lambda x: x)
    inner.defvjp(lambda x: (inner(x), td.asarray(scale)), lambda scale, ct: (ct * scale,))

    def chain(x):
        nonlocal scale
        for factor in (2.0, 3.0, 5.0):
            scale = factor
            x = inner(x)
        return x

    assert gradient(nested(nested(chain, "vjp"), "pullback"))(1.0).item() == 30


@every_stack
def test_nondiff_argnums_count_from_the_end_too(gradient):
    f = td.custom_vjp(lambda x, op: op(x), nondiff_argnums=-1)
    f.defvjp(lambda x, op: (f(x, op), x), lambda op, x, ct: (ct * op(x),))
    assert gradient(lambda x: f(x, td.square))(3.0).item() == 9
