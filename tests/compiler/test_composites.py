"""Composites that are declared outside the package, and the pass that chooses their algorithms."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal
from treadle.compiler.capabilities import Capabilities
from treadle.compiler.passes.algorithms import choose_algorithms
from treadle.compiler.passes.choosers import CHOOSERS
from treadle.core.array import wrap
from treadle.core.convert import as_node
from treadle.primitives.arithmetic import mul
from treadle.primitives.checks import in_range
from treadle.primitives.elementwise import add
from treadle.rewrites.composite import Composite


class Powers(Composite):
    """The square, and the cube times a factor."""

    name, attr_names = "powers", ("factor",)

    def infer_results(self, inputs, factor):
        return [inputs[0].type] * 2

    def decompose(self, inputs, factor):
        (x,) = inputs
        return [mul(x, x), mul(mul(mul(x, x), x), factor)]


class Polynomial(Composite):
    name = "polynomial"

    def infer_results(self, inputs):
        return [inputs[0].type]

    def decompose(self, inputs):
        return [add(*powers.apply(inputs, 2.0))]


class Digit(Composite):
    name, can_fail, has_effect = "digit", True, True

    def infer_results(self, inputs):
        return [inputs[0].type]

    def decompose(self, inputs):
        return [in_range(inputs[0], 0, 9, "value", "{} is no digit.")]


powers, polynomial_op, digit_op = Powers(), Polynomial(), Digit()
X = normal(3, dtype=float)


def polynomial(x):
    return wrap(polynomial_op.apply([as_node(x)])[0])


def digit(x):
    return wrap(digit_op.apply([as_node(x)])[0])


def ops_after_choosing(function, keeps):
    graph = choose_algorithms(td.jit(function).trace(X).optimized_graph, Capabilities(), keeps)
    return {node.op_type for node in graph.nodes()}


def test_a_decomposition_gives_every_transform(mode):
    close(mode(polynomial)(X), X**2 + 2 * X**3)
    close(mode(td.vmap(td.grad(polynomial)))(X), 2 * X + 6 * X**2)
    close(mode(lambda x: td.jvp(polynomial, (x,), (x,))[1])(X), 2 * X**2 + 6 * X**3)
    close(mode(td.hessian(lambda x: polynomial(x).sum()))(X), np.diag(2 + 12 * X))
    close(mode(td.vmap(td.grad(td.grad(td.grad(polynomial)))))(X), np.full(3, 12.0))


def test_values_may_be_read_in_the_middle_of_a_differentiation():
    def loss(x):
        y = polynomial(x)
        close(y, X**2 + 2 * X**3)
        return polynomial(td.jit(td.sin)(y)).sum()

    y = X**2 + 2 * X**3
    close(td.grad(loss)(X), (2 * np.sin(y) + 6 * np.sin(y) ** 2) * np.cos(y) * (2 * X + 6 * X**2))


def test_lazy_results_are_computed_together():
    square, cube = map(wrap, powers.apply([as_node(X)], 1.0))
    close(square + 1, X**2 + 1)
    assert cube._node.data is not None
    close(cube, X**3)


def test_a_check_inside_is_guarded():
    only_digits = td.vmap(lambda n: td.cond(n < 10, digit, lambda n: n * 0, n))
    assert only_digits(td.asarray([3, 30], td.int64)).tolist() == [3, 0]
    with pytest.raises(ValueError, match="-3 is no digit"):
        only_digits(td.asarray([-3, 30], td.int64)).tolist()


def test_the_pass_reaches_into_loops_branches_and_decompositions():
    def nested(x):
        return td.fori_loop(0, 2, lambda i, x: td.cond(i > 0, polynomial, td.sin, x), x)

    names = {"polynomial", "powers"}
    assert ops_after_choosing(nested, lambda node: False) & names == set()
    assert ops_after_choosing(nested, lambda node: node.op is powers) & names == {"powers"}
    assert ops_after_choosing(nested, lambda node: True) & names == {"polynomial"}
    close(td.jit(nested)(X), np.sin(X) ** 2 + 2 * np.sin(X) ** 3)


def test_a_chooser_serves_the_derivatives_too(monkeypatch):
    def horner(backend, inputs):
        (x,) = inputs
        return [mul(mul(x, x), add(mul(x, 2), 1))]

    monkeypatch.setitem(CHOOSERS, polynomial_op, horner)
    slope = td.vmap(td.grad(polynomial))
    assert "powers" not in ops_after_choosing(slope, lambda node: node.op is powers)
    close(td.jit(slope)(X), 2 * X + 6 * X**2)


def test_a_convolution_can_be_kept():
    def convolved(x):
        return td.nn.conv1d(x.reshape(1, 1, 3), x[:2].reshape(1, 1, 2))

    assert "conv" in ops_after_choosing(convolved, lambda node: True)
    assert "conv" not in ops_after_choosing(convolved, lambda node: False)


def test_a_dump_needs_no_declaration_to_load(tmp_path):
    td.jit(td.vmap(td.grad(polynomial)), dynamic=True).trace(X).dump(tmp_path / "slope.safetensors")
    close(td.load_program(tmp_path / "slope.safetensors")(X[:2]), (2 * X + 6 * X**2)[:2])


def test_onnx_gets_the_decomposition():
    pytest.importorskip("onnxruntime")
    from tests.support.onnx_runs import load, run

    close(run(load(td.jit(polynomial).trace(X)), X)[0], X**2 + 2 * X**3)
