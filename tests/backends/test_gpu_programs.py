"""The table of ops and the random testers, on the GPU against the reference."""

import numpy as np
import pytest

import treadle as td
from tests.fuzz import random_kernels, random_programs
from tests.ops.test_ops import operands
from tests.support.helpers import close, reference
from tests.support.op_table import OPS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_the_gpu")]


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_an_op_and_its_gradient(op):
    def both(*xs):
        value, pullback = td.vjp(op.function, *xs)
        return value, pullback(td.cos(value)) if op.smooth else ()

    xs = operands(op, dtype=np.float32)
    value, gradients = td.jit(both)(*xs)
    assert value.device == td.gpu
    close(value, op.oracle(*(x.astype(np.float64) for x in xs)), 2e-6)
    with reference():
        expected = td.tree.map(np.asarray, both(*xs)[1])
    for gradient, wanted in zip(gradients, expected, strict=True):
        close(gradient, wanted, 1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    random_programs.check(seed)


@pytest.mark.parametrize("seed", range(10))
def test_random_kernels(seed):
    random_kernels.check(seed)
