"""`linear` and `embedding` on quantised weights, against NumPy in float64."""

from dataclasses import replace

import numpy as np
import pytest

import treadle as td
from tests.fuzz.machines import MACHINES, compiled_for
from tests.support.helpers import close, compiled_modules, normal, on_threads, reference, run_python, same
from tests.support.native_programs import Built, missing_tools
from tests.support.onnx_runs import exported
from tests.support.quantized import product, random_weights, with_codes
from treadle import nn

KINDS = pytest.mark.parametrize(("bits", "rounding"), [(8, None), (8, 8), (4, None), (4, 8)])
#: Each microkernel's layout and tile. Their instructions are emulated where the host lacks them.
OTHER_MACHINES = {
    "portable": MACHINES[2],
    "dotprod": replace(MACHINES[2], vector_registers=32, dot_products=frozenset({"dotprod"})),
    "avx2": MACHINES[3],
    "vnni": MACHINES[4],
}


@pytest.mark.any_device
@KINDS
@pytest.mark.parametrize(("rows", "columns", "group_size"), [(1, 37, 32), (7, 5, 8), (40, 130, 96), (3, 20, 12)])
def test_values(bits, rounding, rows, columns, group_size, mode):
    (q, w), x, bias = random_weights(columns, 192, bits, group_size), normal(rows, 192), normal(columns)
    found = mode(lambda x: nn.linear(x, q, bias, activation_bits=rounding))(x)
    assert found.dtype == td.float32
    close(found, product(x, w, group_size, rounding) + bias, 1e-6)


@KINDS
@pytest.mark.parametrize("machine", [None, *OTHER_MACHINES])
def test_any_number_of_rows_from_one_trace(bits, rounding, machine):
    q, w = random_weights(150, 320, bits, 64)
    with compiled_for(OTHER_MACHINES.get(machine)):
        f = td.jit(lambda x: nn.linear(x, q, activation_bits=rounding), dynamic=True)
        for rows in (40, *range(2, 19), 129, 600):
            x = normal(rows, 320)
            close(f(x), product(x, w, 64, rounding), 1e-6)
    assert f.cache_info().traces == 1


@pytest.mark.parametrize("machine", [None, *OTHER_MACHINES])
@pytest.mark.parametrize("bits", [8, 4])
def test_integer_products_are_exact_at_the_extremes(bits, machine):
    low, high, rng = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, np.random.default_rng(0)
    codes = np.vstack([np.full((2, 256), [[low], [high]]), rng.choice([low, high], (18, 256))])
    x = np.vstack([np.full((2, 256), [[-127], [127]]), rng.choice([-127, 127], (3, 256))])
    with compiled_for(OTHER_MACHINES.get(machine)):
        q = with_codes(codes, np.ones((20, 2), np.float16), bits)
        same(nn.linear(np.float32(x), q, activation_bits=8), np.float32(x @ codes.T))


@KINDS
def test_a_row_has_the_same_bits_whatever_the_threads_and_its_few_neighbours(bits, rounding):
    (q, _), x = random_weights(1000, 512, bits), normal(200 if rounding else 16, 512)
    together = nn.linear(x, q, activation_bits=rounding).numpy()
    with on_threads(1):
        same(nn.linear(x[5], q, activation_bits=rounding), together[5])


@KINDS
def test_what_is_not_finite_stays_in_its_row(bits, rounding):
    (q, w), x = random_weights(20, 64, bits), normal(5, 64)
    x[0, 3], x[1, 40], x[2], x[3] = np.nan, np.inf, 0, x[3] * 1e-30
    for place in (td.stream(td.cpu), reference()):
        with place:
            found = nn.linear(x, q, activation_bits=rounding).numpy()
        assert np.isnan(found[0]).all() and not np.isfinite(found[1]).any() and not found[2].any()
        close(found[3], x[3] @ w.T, 0.02)
        close(found[4], product(x[4], w, 32, rounding))


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize(
    ("of_x", "of_w", "result"),
    [
        (td.float32, td.bfloat16, td.float32),
        (td.float32, td.float16, td.float32),
        (td.bfloat16, td.bfloat16, td.bfloat16),
        (td.float64, td.float32, td.float64),
        (td.int32, td.float32, td.float32),
    ],
    ids=str,
)
def test_other_dtypes_give_the_result_of_the_dequantised_weights(of_x, of_w, result, rows):
    q, x = td.quantize(normal(20, 64).astype(of_w)), (4 * normal(rows, 64)).astype(of_x)
    found = nn.linear(x, q)
    assert found.dtype == result
    close(found, product(x, td.dequantize(q)), 8 * float(td.finfo(result).eps) if result != td.bfloat16 else 2**-8)


def test_autocast_narrows_the_result():
    q, w = random_weights(20, 64, 8)
    with td.autocast(td.bfloat16):
        found = nn.linear(normal(3, 64), q, normal(20))
    assert found.dtype == td.bfloat16
    close(found, product(normal(3, 64), w) + normal(20), 0.02)


@pytest.mark.parametrize("shape", [(64,), (2, 3, 64), (0, 64)])
def test_the_axes_of_the_input(shape):
    q, w = random_weights(20, 64, 4)
    close(nn.linear(normal(*shape), q, activation_bits=8), product(normal(*shape), w, 32, 8))


@pytest.mark.any_device
@KINDS
def test_derivatives_are_those_of_the_dequantised_weights(bits, rounding):
    (q, w), x, t, c = random_weights(37, 64, bits), normal(5, 64), normal(5, 64, seed=1), normal(5, 37)

    def f(x):
        return nn.linear(x, q, activation_bits=rounding)

    close(td.jit(td.grad(lambda x: (f(x) * c).sum()))(x), c @ w)
    close(td.jvp(f, (x,), (t,))[1], t @ w.T)
    close(td.hessian(lambda x: (f(x) ** 2).sum())(x[0]), 2 * w.T @ w)
    close(td.vmap(td.grad(lambda x, c: f(x) @ c))(x, c), c @ w)


@KINDS
def test_stacks_under_vmap_and_scan(bits, rounding):
    q, x = td.quantize(normal(3, 64, 64) / 8, bits=bits), normal(3, 4, 64)
    w, first = td.dequantize(q).numpy(), td.tree.map(lambda part: part[0], q)

    def f(x, q):
        return nn.linear(x, q, activation_bits=rounding)

    close(td.vmap(f)(x, q), product(x, w, 32, rounding))
    close(td.vmap(f, (None, 0))(x[0], q), product(x[0], w, 32, rounding))
    close(td.vmap(td.vmap(f, (0, None)))(x, q), product(x, w, 32, rounding))
    close(td.jit(td.vmap(f, (1, None)), dynamic=True)(x, first), product(x.swapaxes(0, 1), w[0], 32, rounding))
    close(td.vmap(f)(x, td.tree.map(lambda part: part[::-1], q)), product(x, w[::-1], 32, rounding))
    layers = td.jit(lambda x: td.scan(lambda _, q: (None, f(x, q)), None, q)[1])
    close(layers(x[0]), product(x[0], w, 32, rounding))
    assert "copies that remain: 0" in layers.trace(x[0]).explain()
    rows = td.vmap(lambda row: td.quantize(row, bits=bits))(w[0, :20])
    close(f(x[0], rows), product(x[0], td.dequantize(rows), 32, rounding))


@KINDS
@pytest.mark.parametrize("rows", [2, 100])
def test_no_copy_of_the_weights_is_made_or_kept(bits, rounding, rows):
    (q, _), x = random_weights(512, 2048, bits), td.asarray(normal(rows, 2048))
    f = td.jit(lambda x: nn.linear(x, q, activation_bits=rounding))
    td.reset_peak_memory()
    before = td.get_active_memory()
    td.eval(f(x), f(x))
    assert td.get_peak_memory() - before < 3 * x.nbytes + q.nbytes // 8


def test_products_of_one_input_share_its_rounding_and_their_code():
    weights, x = [random_weights(columns, 64, 4)[0] for columns in (32, 48, 80)], normal(8, 64)
    f = td.jit(lambda x, weights: [nn.linear(x, q, activation_bits=8) for q in weights])
    td.eval(f(x, weights[:1]))
    modules = compiled_modules()
    assert f.trace(x, weights).explain().count("round_rows [") == 1
    td.eval(f(x, weights))
    assert compiled_modules() == modules


@pytest.mark.any_device
@pytest.mark.parametrize(("bits", "rows"), [(8, 37), (4, 5)])
def test_embedding(bits, rows, mode):
    (q, w), ids = random_weights(rows, 64, bits), np.array([[0, rows - 1], [3, 3]])
    same(mode(lambda ids: nn.embedding(ids, q, padding_idx=3))(ids), np.float32(w[ids]))
    same(td.vmap(lambda ids: nn.embedding(ids, q))(ids), np.float32(w[ids]))
    with pytest.raises(IndexError, match=f"{rows} is out of range for an embedding of {rows} rows"):
        td.eval(mode(lambda ids: nn.embedding(ids, q))(ids + 1))


def test_bad_arguments():
    (q, w), x = random_weights(20, 64, 8), normal(3, 64)
    with pytest.raises(td.ShapeError, match=r"\(3, 32\) and \(20, 64\)"):
        nn.linear(x[:, :32], q)
    with pytest.raises(td.ShapeError, match="bias"):
        nn.linear(x, q, normal(3))
    with pytest.raises(ValueError, match="activation_bits to be 8 or None"):
        nn.linear(x, q, activation_bits=4)
    with pytest.raises(td.DTypeError, match="activation_bits only with"):
        nn.linear(x, w, activation_bits=8)
    with pytest.raises(td.DTypeError, match="complex"):
        nn.linear(x * 1j, q)
    with pytest.raises(td.ShapeError, match="two axes"):
        nn.embedding([0], td.quantize(normal(2, 4, 32)))


@pytest.mark.parametrize("side", ["after", "before"])
def test_between_guard_pages(side):
    code = """
        from tests.support.helpers import normal
        from tests.support.quantized import product, random_weights
        for bits, rounding, rows, columns in [(8, 8, 1, 17), (4, 8, 7, 33), (4, None, 1, 70), (8, None, 30, 17)]:
            (q, w), x = random_weights(columns, 32, bits, 8), normal(rows, 32)
            print(np.allclose(td.nn.linear(x, q, activation_bits=rounding), product(x, w, 8, rounding), atol=1e-5))
    """
    assert run_python(code, TREADLE_GUARD_PAGES=side).split() == ["True"] * 4


def each_kind():
    """A function with a product of each kind, an input, and the results."""
    kinds, x = (
        [(*random_weights(70, 128, bits), rounding) for bits in (8, 4) for rounding in (None, 8)],
        normal(21, 128),
    )
    expected = [np.float32(product(x, w, 32, rounding)) for _, w, rounding in kinds]
    return lambda x: [nn.linear(x, q, activation_bits=rounding) for q, _, rounding in kinds], x, expected


@pytest.mark.parametrize("target", [None, "x86_64:x86-64", "aarch64", "aarch64:neoverse-n1"])
def test_in_c(target, tmp_path):
    if missing := missing_tools(target):
        pytest.skip(f"needs {missing}")
    f, x, expected = each_kind()
    built = Built(td.jit(f, dynamic={0: 0}).trace(x), tmp_path, target)
    assert (tmp_path / "model.weights").stat().st_size < 80 * 128 * 3.4
    for rows in (21, 3):
        for found, wanted in zip(built.run([x[:rows]], [y[:rows] for y in expected], [rows]).outputs, expected):
            close(found, wanted[:rows], 1e-6)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("x86_64:haswell", "vpmaddubsw"), ("x86_64:skylake-avx512", "vpmaddubsw"), ("x86_64:alderlake", "vpdpbusd"),
     ("x86_64:znver4", "vpdpbusd"), ("aarch64:apple-m1", "sdot")],
)  # fmt: skip
def test_each_processor_gets_its_own_instruction(target, instruction):
    code = f"""
        from treadle.backends import load_backend
        from treadle.backends.cpu.code import module_for
        from treadle.backends.cpu.compiler import CpuScheduler
        from treadle.backends.cpu.llvm.linker import Linker
        from treadle.backends.cpu.llvm.target import named_target
        from treadle.runtime.backend import Options
        from tests.nn.test_quantized_products import each_kind

        target, host, (f, x, _) = named_target({target!r}), load_backend("cpu"), each_kind()
        backend, linker = CpuScheduler(target.machine()), Linker(target, host.linker.cache)
        schedule = backend.schedule(td.jit(f).trace(x).graph, Options())
        steps = backend.trial_planner(int)
        codes = [steps.describe(s, steps.blocking(k), False)[0] for k in schedule.kernels for s in k.stages]
        print("".join(linker.shown(str(module_for(code, target)), True) for code in codes))
    """
    assert instruction in run_python(code)  # in a process of its own, which an instruction that is lacking would end


def test_in_onnx():
    f, x, expected = each_kind()
    for found, wanted in zip(exported(f, x), expected):
        close(found, wanted, 1e-6)
