"""How vectors meet memory: ragged tails, columns in strips and prefetching, against NumPy."""

import platform
import re

import ml_dtypes
import numpy as np
import pytest

import treadle as td
from tests.fuzz.machines import MACHINES, compiled_for
from tests.support.helpers import close, normal, on_threads, run_python, same
from treadle.compiler.stages.nest import Nest

DTYPES = [np.bool_, np.int8, ml_dtypes.bfloat16, np.float16, np.float32, np.float64, np.complex64]


def schedule_of(function, *arguments, **options):
    return td.jit(function, **options).trace(*arguments)._executable.plan().schedule


def walks(function, *arguments):
    return [stage.walk for stage in schedule_of(function, *arguments).stages if isinstance(stage, Nest)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_ragged_row_is_read_and_written_to_its_end_and_no_further(dtype, dynamic):
    source, target = ((8 * normal(6, 80, seed=seed)).round().clip(0).astype(dtype) for seed in (0, 1))
    rows = np.array([4, 0, 5])
    update = td.jit(lambda target, table: target.at[1:4, 2 : 2 + table.shape[1]].set(table[rows]), dynamic=dynamic)
    for width in range(5, 72) if dynamic else (5, 7, 14, 19, 31, 43, 71):
        expected = target.copy()
        expected[1:4, 2 : 2 + width] = source[rows, :width]
        same(update(target, source[:, :width].copy()), expected)


@pytest.mark.parametrize("width", [5, 8, 23, 59, 64, 129, 150])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_bags_of_any_width(width, dtype, mode):
    table, bags = (4 * normal(50, width)).round().astype(dtype), np.random.default_rng(0).integers(50, size=(9, 7))
    same(mode(lambda table, bags: table[bags].sum(1))(td.asarray(table), td.asarray(bags)), table[bags].sum(1))


@pytest.mark.parametrize("machine", MACHINES[1:])
@pytest.mark.parametrize("shape", [(17, 300), (70, 131), (129, 257), (1003, 67)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_columns_are_reduced_in_strips(machine, shape, dynamic):
    def function(x):
        return x.sum(0), (x * x).sum(0), x.max(0), (x > -3).all(0)

    x = (3 * normal(*shape)).round()
    with compiled_for(machine):
        td.tree.map(same, td.jit(function, dynamic=dynamic)(x), function(x))
    assert any(walk.strip for walk in walks(function, x))


def test_strips_give_the_same_bits_on_any_threads():
    x, found = td.asarray(normal(20_001, 300)), []
    for count in 1, 3:
        with on_threads(count):
            found.append(td.jit(lambda x: x.sum(0))(x).numpy())
    same(*found)
    close(found[0], x.numpy().sum(0, np.float64))


def test_the_second_pass_over_a_block_prefetches_the_next():
    x = normal(40_000, 500)
    assert [bool(walk.lookahead) for walk in walks(td.nn.softmax, x)][:2] == [False, True]
    assert not any(walk.lookahead for walk in walks(td.nn.softmax, x[:100]))
    terms = np.exp(x[-50:].astype(float))
    close(td.jit(td.nn.softmax)(x)[-50:], (terms / terms.sum(1, keepdims=True)).astype(np.float32))


def test_the_gradient_of_a_layer_norm_goes_over_its_rows_once():
    def function(x, weight, bias, cotangent):
        y, pullback = td.vjp(lambda x, weight, bias: td.nn.layer_norm(x, weight, bias), x, weight, bias)
        return y, *pullback(cotangent)

    x = normal(4096, 256)
    kernels = schedule_of(function, x, x[0], x[1], x + 1).kernels
    assert sum(any(tensor.size == x.size for s in kernel.stages for tensor, _ in s.reads) for kernel in kernels) == 1


def test_the_chunks_of_an_open_reduction_share_a_kernel():
    x = normal(40, 300, 32)
    assert len(schedule_of(lambda x: x.sum(1), x, dynamic={0: (0, 1)}).kernels) == 1
    sums = td.jit(lambda x: x.sum(1), dynamic={0: (0, 1)})
    for y in x, x[:, :2], np.tile(x[:3], (1, 50, 1)):
        close(sums(y), y.sum(1, np.float64))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The instructions are AMD's.")
def test_padding_uses_no_instruction_that_stalls_among_avx():
    pad = td.jit(lambda x: td.pad(x, ((0, 0), (1, 1), (1, 1))))
    assert not re.search(r"\b(insertq|extrq)\b", pad.trace(normal(50, 24, 24)).explain("assembly"))


def test_a_strided_tail_of_known_length_reads_nothing_past_its_end():
    code = """
for dtype in np.float32, np.float64:
    for count in range(1, 36):
        for step in 2, 3:
            x = np.arange(step * (count - 1) + 1, dtype=dtype)
            assert (td.jit(lambda x: x[::step] * 2 + 1)(td.asarray(x.copy())).numpy() == x[::step] * 2 + 1).all()
print("read")
"""
    assert "read" in run_python(code, TREADLE_GUARD_PAGES="after")


def test_the_mask_of_a_known_tail_is_hidden_from_llvm():
    """Given a constant mask, it may load lanes that the mask leaves out."""
    code = td.jit(lambda x: x[:, ::2] + 1).trace(normal(100, 37)).explain("llvm")
    hidden = re.findall(r"(%v\d+) = load volatile", code)
    assert "llvm.masked.load" in code
    assert len(hidden) == 1
    assert not re.search(r"trunc i64 \d+ to i32", code)
