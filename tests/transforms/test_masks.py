"""A value that the result does not use contributes nothing to a derivative. The right values are worked by hand."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close
from treadle import nn

X = np.array([-4.0, 0.0, 4.0, 9.0])
USED = X > 0
#: The first two derivatives of the square root, where it is used.
SLOPES, BENDS = np.where(USED, [0, 0, 1 / 4, 1 / 6], 0), np.where(USED, [0, 0, -1 / 32, -1 / 108], 0)


def first_two(f, x, mode):
    """The gradient by each mode, and the Hessian by each pair of them."""
    firsts = [td.jacrev(f), td.jacfwd(f)]
    return [mode(g)(x) for g in firsts], [mode(outer(g))(x) for g in firsts for outer in (td.jacrev, td.jacfwd)]


@td.custom_jvp
def own_root(x):
    return td.sqrt(x)


own_root.defjvp(lambda primals, tangents: (own_root(*primals), tangents[0] / (2 * own_root(*primals))))

ROOTS = {
    "plain": td.sqrt,
    "a power": lambda x: x**0.5,
    "a chain": lambda x: td.exp(td.log(x) / 4) * td.sqrt(td.sqrt(x)),
    "views": lambda x: td.sqrt(x[::-1].reshape(2, 2).T).T.reshape(4)[::-1],
    "joined": lambda x: td.roll(td.concatenate([td.sqrt(x[1:]), td.pad(td.sqrt(x[:1]), 1)[1:2]]), 1),
    "gathered": lambda x: td.sqrt(x[np.array([3, 1, 0, 2])])[np.array([2, 1, 3, 0])],
    "scattered": lambda x: td.zeros_like(x).at[np.arange(4)].set(td.sqrt(x)),
    "broadcast": lambda x: (td.sqrt(x)[:, None] * td.ones(3, x.dtype)).mean(1),
    "jit": td.jit(td.sqrt),
    "checkpoint": td.checkpoint(td.sqrt),
    "custom_jvp": own_root,
    "vmap": td.vmap(td.sqrt),
    "cond": lambda x: td.cond(x[2] > 0, td.sqrt, lambda x: x, x),
    "rows of a scan": lambda x: td.scan(lambda _, row: (None, td.sqrt(row)), None, x)[1],
    "carry of a scan": lambda x: td.fori_loop(0, 2, lambda _, y: y**0.5**0.5, x),
    "while_loop": lambda x: td.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, td.sqrt(s[1])), (0, x))[1],
}


def kept(y, x):
    return td.where(x > 0, y, 0)


SELECTIONS = {
    "where": kept,
    "where, the other way": lambda y, x: td.where(x <= 0, 7, y),
    "two of them": lambda y, x: td.where(x > 5, y, 0) + td.where(x == 4, y, 0),
    "a slice": lambda y, x: y[2:],
    "an index": lambda y, x: y[np.array([3, 2])],
    "an update": lambda y, x: y.at[:2].set(1),
    "in a jit": td.jit(kept),
    "in a branch": lambda y, x: td.cond(x[2] > 0, kept, lambda y, x: y, y, x),
    "in a scan": lambda y, x: td.scan(lambda total, pair: (total + kept(*pair), None), 0.0, (y, x))[0],
    "in a loop": lambda y, x: td.fori_loop(td.asarray(2), 4, lambda i, total: total + y[i], 0.0),
}


def assert_is_the_root(f, mode):
    firsts, seconds = first_two(f, X, mode)
    for found in firsts:
        close(found, SLOPES, 1e-12)
    for found in seconds:
        close(found, np.diag(BENDS), 1e-12)


@pytest.mark.parametrize("root", ROOTS)
def test_through_whatever_lies_before_the_selection(root, mode):
    assert_is_the_root(lambda x: kept(ROOTS[root](x), x).sum(), mode)


@pytest.mark.parametrize("selection", SELECTIONS)
def test_through_each_kind_of_selection(selection, mode):
    assert_is_the_root(lambda x: SELECTIONS[selection](td.sqrt(x), x).sum(), mode)


@pytest.mark.parametrize("root", ["plain", "a chain", "views", "jit", "custom_jvp", "cond", "rows of a scan"])
def test_a_selection_may_come_before_the_infinite_partial(root, mode):
    assert_is_the_root(lambda x: ROOTS[root](kept(x, x)).sum(), mode)


@pytest.mark.parametrize(
    ("f", "x", "slope"),
    [
        (lambda x: td.where(x > 0, td.sqrt(x), 0), -4.0, 0.0),
        (lambda v: td.maximum(td.linalg.norm(v), 1e-3), [0.0, 0.0], [0, 0]),
        (lambda v: td.maximum(td.sqrt((v * v).sum()), 1e-3), [0.0, 0.0], [0, 0]),
        (lambda x: td.minimum(1 / x, 5).sum(), [0.0, 1.0], [0, -1]),
        (lambda x: td.clip(td.log(x), -3, 3).sum(), [0.0, 2.0], [0, 0.5]),
        (lambda x: td.sqrt(td.maximum(x, 0)).sum(), [-1.0, 4.0], [0, 0.25]),
        (lambda x: td.sqrt(x).max(), [0.0, 4.0], [0, 0.25]),
        (lambda x: td.log(x).at[np.array([0])].max(5.0).sum(), [0.0, 4.0], [0, 0.25]),
        (lambda x: td.ones(2, x.dtype).at[np.arange(2)].max(td.sqrt(x)).sum(), [0.0, 4.0], [0, 0.25]),
        (lambda x: (1 / x).min(), [0.0, 2.0], [0, -0.25]),
        (lambda x: td.maximum(td.sqrt(x) * td.arange(3), 1).sum(), 0.0, 0.0),
        (lambda x: td.where(x[0] > 0, td.sqrt(x[1]) * x[0], 2 * x[0]), [-1.0, -1.0], [2, 0]),
        (lambda x: td.scan(lambda c, _: (td.sqrt(c - 3), c), x, length=2)[1].sum(), 4.0, 1.5),
        (lambda x: td.where(x > 0, abs(td.sqrt(x * (1 + 0j))), 0).sum(), [0.0, 4.0], [0, 0.25]),
    ],
)
@pytest.mark.parametrize("derivative", [td.grad, td.jacfwd])
def test_cases(f, x, slope, derivative, mode):
    close(mode(derivative(f))(np.array(x)), slope)
    close(mode(td.vmap(derivative(f)))(np.array([x, x])), [slope, slope])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: 0.0 * td.sqrt(x),
        lambda x: td.where(x >= 0, 0.0 * td.sqrt(x), 1),
        lambda x: 0.0 * td.where(td.arange(3) > 1, td.sqrt(x), 0).sum(),
        lambda x: td.sqrt(0.0 * x),
    ],
)
@pytest.mark.parametrize("derivative", [td.grad, td.jacfwd])
def test_zero_times_infinity_stays_nan(f, derivative, mode):
    assert np.isnan(mode(derivative(f))(0.0).item())


def test_values_are_left_as_they_are(mode):
    def f(x):
        return td.fori_loop(0, 1, lambda _, y: y + td.where(x > 0, x, 0) * np.inf, td.zeros(2))

    x = td.asarray([-1.0, 1.0])
    value, tangent = mode(lambda x: td.jvp(td.jit(f), (x,), (x,)))(x)
    np.testing.assert_array_equal([value, tangent], [[np.nan, np.inf], [0, np.inf]])


def test_a_custom_vjp_is_masked_too(mode):
    root = td.custom_vjp(lambda x: td.sqrt(x))
    root.defvjp(lambda x: (td.sqrt(x), td.sqrt(x)), lambda y, cotangent: (cotangent / (2 * y),))
    close(mode(td.grad(lambda x: kept(root(x), x).sum()))(X), SLOPES)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_the_rows_that_a_loss_ignores(bad, dynamic):
    logits, labels = np.array([[1.0, 2.0, 0.5], [bad] * 3]), np.array([1, -100])
    found = td.jit(td.grad(nn.cross_entropy), dynamic=dynamic)(logits, labels)
    close(found, [np.exp(logits[0]) / np.exp(logits[0]).sum() - [0, 1, 0], [0, 0, 0]])


def test_a_mask_of_thousands_of_parts():
    def f(x):
        roots = td.sqrt(x)
        return sum(td.where(x == n, roots, 0) for n in range(1, 1500)).sum()

    with td.stream(td.Stream(td.cpu, td.backends.load_backend("reference"))):
        close(td.grad(f)(X), SLOPES)


def test_effects_happen_once(mode, capsys):
    def step(carry, x):
        td.debug_print("step")
        return carry, td.where(x > 0, x, 0)

    _, found = mode(lambda x: td.jvp(lambda x: td.sqrt(td.scan(step, 0, x)[1]), (x,), (td.ones_like(x),)))(X)
    close(found, SLOPES)
    td.synchronize()
    assert capsys.readouterr().out == "step\n" * 4


@pytest.mark.parametrize("dtype", [td.float32, td.float16])
@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: nn.binary_cross_entropy(td.sigmoid(x), y),
        lambda x, y: nn.binary_cross_entropy_with_logits(x, y),
        lambda x, y: nn.cross_entropy(x[None], y[None] / y.sum()),
        lambda x, y: nn.kl_div(nn.log_softmax(x), y, reduction="sum"),
        lambda x, y: nn.kl_div(nn.log_softmax(y), td.sigmoid(x), reduction="sum"),
        lambda x, y: nn.softplus(x).sum() + nn.logsigmoid(x).sum() + nn.elu(x).sum() + nn.mish(x).sum(),
    ],
)
def test_saturated_losses_have_finite_gradients(loss, dtype):
    x = td.asarray([-200, -95, -88, -20, -12, 0, 12, 20, 95, 200] * 2, dtype)
    assert np.isfinite(td.grad(loss)(x, td.asarray([0] * 10 + [1] * 10, dtype)).numpy()).all()


@pytest.mark.parametrize(
    "f",
    [
        *(lambda v, p=p: td.linalg.vector_norm(v, ord=p) for p in (1, 2, 3, 0.5, np.inf)),
        lambda v: td.linalg.matrix_norm(v.reshape(2, 2)),
        lambda v: v.std() + td.hypot(v[0], v[1]) + abs(v * 1j).sum(),
        lambda v: nn.normalize(v, axis=0).sum() + nn.cosine_similarity(v, v + 1, axis=0),
        lambda v: nn.layer_norm(v).sum() + nn.rms_norm(v).sum(),
    ],
)
def test_norms_have_finite_gradients_at_zero(f):
    assert np.isfinite(td.grad(f)(td.zeros(4)).numpy()).all()
