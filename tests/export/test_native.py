"""`export_native`, by way of C programs: for this machine, and for aarch64 under an emulator."""

import ctypes
import os
import platform
import re
import shutil
import subprocess

import numpy as np
import pytest

import treadle as td
from tests.support import native_programs
from tests.support.helpers import close, normal, same
from tests.support.native_programs import WARNINGS, Built, expected_of, missing_tools, succeed
from treadle import kernel as tk
from treadle import nn
from treadle.backends.cpu.llvm.target import _PROCESSORS
from treadle.backends.cpu.math.library import FUNCTIONS
from treadle.demo.model import GPT, Config


def needing(target):
    missing = missing_tools(target)
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


pytestmark = needing(None)
FLOATS = td.ShapeDtype(("n",), td.float32)


@pytest.fixture(params=[None, pytest.param("aarch64", marks=needing("aarch64"))], ids=["host", "aarch64"])
def target(request):
    return request.param


@pytest.fixture
def build(tmp_path, target):
    return lambda function, *examples: Built(td.jit(function).trace(*examples), tmp_path, target)


def agree(built, function, inputs, sizes=(), tolerance=1e-5):
    expected = expected_of(function, *inputs)
    outcome = built.run(td.tree.leaves(inputs), expected, sizes)
    assert (outcome.status, outcome.message) == (0, "Success.")
    for actual, wanted in zip(outcome.outputs, expected, strict=True):
        if wanted.dtype.kind == "c":
            actual, wanted = (np.stack([z.real, z.imag]) for z in (actual, wanted))
        same(actual, wanted) if wanted.dtype.kind in "biu" else close(actual, wanted, tolerance)
    return outcome


def mlp(seed=0):
    td.random.seed(seed)
    return nn.Sequential(nn.Linear(20, 70), nn.ReLU(), nn.Linear(70, 5))


def test_mlp_at_any_batch(build):
    model = mlp()
    built = build(model, td.ShapeDtype(("batch", 20), td.float32))
    outcomes = [agree(built, model, [normal(batch, 20)], [batch]) for batch in (1, 7, 1000, 3000)]
    assert outcomes[2].workspace_bytes == outcomes[3].workspace_bytes  # the hidden layer exists a block at a time


def test_convolutional_network(build):
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3, 2)]
    model = nn.Sequential(*layers).eval()
    built = build(model, td.ShapeDtype(("batch", 3, "height", "width"), td.float32))
    for batch, height, width in [(1, 7, 9), (3, 21, 35)]:
        agree(built, model, [normal(batch, 3, height, width)], [batch, height, width])
    refused = built.run([normal(1, 3, 5, 9)], [np.zeros(0, np.float32)], [1, 5, 9])
    assert refused.status != 0 and refused.workspace_bytes == 0 and "height" in refused.message


def test_transformer_at_any_batch_and_length(build):
    model = GPT(Config(vocabulary=50, context=40, width=32, heads=2, layers=2))
    built = build(model, td.ShapeDtype(("batch", "length"), td.int32))
    for shape in [(1, 1), (2, 40), (19, 9)]:
        agree(built, model, [np.random.default_rng(0).integers(0, 50, shape, np.int32)], shape)
    too_long = built.run([np.zeros((1, 41), np.int32)], [np.zeros(0, np.float32)], [1, 41])
    assert too_long.status != 0 and re.search("guard .*40", too_long.message)
    unknown = built.run([np.full((1, 2), 50, np.int32)], [np.zeros((1, 2, 50), np.float32)], [1, 2])
    assert unknown.status not in (0, too_long.status) and "in jit(GPT)/GPT/tokens" in unknown.message


def test_control_flow_and_its_gradient(build):
    def total(xs, way):
        def step(carry, x):
            carry = td.cond(x.sum() > 0, lambda c: td.tanh(c + x), lambda c: c * 0.5, carry)
            return carry, td.switch(way, [td.sin, td.cos, td.square], carry)

        return td.scan(step, td.zeros(xs.shape[1]), xs)[1].sum()

    def function(xs, way):
        halvings = td.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (td.abs(xs).sum(), 0))[1]
        return td.value_and_grad(total)(xs, way), halvings

    built = build(function, td.ShapeDtype(("steps", "width"), td.float32), np.int32(0))
    for shape, way in [((1, 1), 0), ((9, 37), 1), ((30, 5), 2), ((4, 4), 7), ((4, 4), -1)]:
        agree(built, function, [normal(*shape), np.int32(way)], shape)


def test_kernel(build):
    def tile(x_ref, y_ref, o_ref):
        @tk.when(tk.program_id(1) == 0)
        def _():
            o_ref[...] = 0

        o_ref[...] += x_ref[...] @ y_ref[...]

    specs = [tk.BlockSpec((16, 8), lambda i, k: (i, k)), tk.BlockSpec((8, 11), lambda i, k: (k, 0))]
    out = tk.BlockSpec((16, 11), lambda i, k: (i, 0))
    function = tk.call(tile, td.ShapeDtype((40, 11), td.float32), grid=(3, 3), in_specs=specs, out_specs=out)
    x, y = normal(40, 20), normal(20, 11)
    close(build(function, x, y).run([x, y], [x @ y]).outputs[0], x @ y)


def test_sort(build):
    def function(x):
        return td.sort(x), td.argsort(x, stable=True), td.cumsum(x > 0, axis=-1)

    built = build(function, td.ShapeDtype(("rows", "length"), td.float32))
    for shape in [(3, 10), (2, 700)]:
        agree(built, function, [normal(*shape).round(1)], shape, tolerance=0)


def test_top_k_and_ragged_dot(build):
    def function(x, w, sizes):
        return td.top_k(x, 3), td.top_k(x.ravel().astype(td.float64), 2), td.ragged_dot(x[:, :4], w, sizes)

    w, sizes = normal(2, 4, 5), np.array([2, 1])
    built = build(function, td.ShapeDtype(("rows", "length"), td.float32), w, sizes)
    for shape in [(3, 4), (5, 700)]:
        agree(built, function, [normal(*shape).round(1), w, sizes], shape)


def test_narrow_floats_and_complex_numbers(build):
    def narrow(x):
        return [y for kind in (td.float16, td.bfloat16) for y in (x.astype(kind), x.astype(kind) * 3 + 1)]

    def function(x, z):
        return narrow(x), td.exp(z) / (z + 3), td.abs(z), z @ z.T

    x = np.concatenate([normal(60, dtype=np.float64), [1e-7, 1e-40, 7e4, np.inf, np.nan, -0.0]])
    z = (normal(5, 7) + 1j * normal(5, 7, seed=1)).astype(np.complex64)
    outcome = agree(build(function, x, z), function, [x, z])
    for actual, wanted in zip(outcome.outputs, expected_of(narrow, x)):
        same(actual.astype(np.float32), wanted.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_elementary_function(build, dtype):
    def function(x, y):
        binary = {"pow": td.pow, "atan2": td.atan2, "hypot": td.hypot, "fmod": td.remainder}
        ours = [binary[name](x, y) if name in binary else getattr(td, name)(x) for name in FUNCTIONS]
        return [*ours, *(f(x) for f in (td.sqrt, td.floor, td.ceil, td.round, td.trunc)), td.maximum(x, y)]

    edges = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, np.inf, -np.inf, np.nan, 1e-30, 1e6, -3e20]
    x = np.concatenate([normal(150) * 2, edges]).astype(dtype)
    y, expected = x[::-1].copy(), expected_of(function, x, x[::-1])
    for actual, wanted in zip(build(function, x, y).run([x, y], expected).outputs, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=8 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_random_programs(seed, target, tmp_path):
    native_programs.check(seed, target, tmp_path)


def test_outputs_that_are_inputs_or_each_other(tmp_path):
    table = td.arange(3.0)

    def function(tree):
        double = tree["b"] * 2
        return tree["a"], double, double.reshape(-1, 1), table, td.zeros((0, 2)), td.asarray(tree["b"].shape[0] // 2)

    tree = {"b": normal(5), "a": np.array([True, False])}
    built = Built(td.jit(function).trace({"b": FLOATS, "a": tree["a"]}), tmp_path)
    agree(built, function, [tree], [5])
    assert re.search(r"input1 +args\[0\]\['b'\] +float32 +\[n\]", built.header)
    assert re.search(r"output2 +result\[2\] +float32 +\[n, 1\]", built.header)


def test_python_numbers_are_passed_in_64_bits(tmp_path):
    x = normal(3)
    built = Built(td.jit(lambda x, scale, *, shift: x * scale + shift).trace(x, 2.5, shift=3), tmp_path)
    assert "const double *input1" in built.header and re.search(r"input2 +kwargs\['shift'\] +int64", built.header)
    close(built.run([x, np.float64(0.5), np.int64(-2)], [x]).outputs[0], x * 0.5 - 2)


def test_refs_may_trade_values(tmp_path):
    def swap(a, b):
        old = a[...]
        a[...], b[...] = b[...], old
        return old

    program = td.jit(swap, dynamic=True).trace(td.Ref(td.zeros(5)), td.Ref(td.zeros(5)))
    a, b = normal(40), normal(40, seed=1)
    outcome = Built(program, tmp_path).run([], [a], [40], refs=[a, b])
    same([*outcome.refs, *outcome.outputs], np.stack([b, a, a]))


def test_a_failed_check_gives_its_message_and_line(build):
    def function(x):
        td.check(x > 0, 'not "positive" */ ??/ é \\')
        return td.log(x)

    built, x = build(function, FLOATS), np.abs(normal(40))
    agree(built, function, [x], [40])
    outcome = built.run([-x], [x], [40])
    assert outcome.status != 0 and 'not "positive" */ ??/ é \\' in outcome.message
    assert f"test_native.py:{function.__code__.co_firstlineno + 1}" in outcome.message


def test_bad_sizes_are_refused_before_memory_is_touched(tmp_path):
    def function(x):
        return td.sort(x[:, None] * x) if x.shape[0] != 7 and (x.shape[0] - 3) // 4 < 2**40 else x

    built, nothing = Built(td.jit(function, dynamic=True).trace(normal(9)), tmp_path), [np.zeros(0, np.float32)]
    for size, reason in [(0, "n0 >= 1"), (-(2**63), "overflows"), (7, "!= 0"), (2**43, ">= 0"), (2**40, "overflows")]:
        outcome = built.run(nothing, nothing, [size])
        assert outcome.status != 0 and outcome.workspace_bytes == 0 and reason in outcome.message
    agree(built, function, [normal(8)], [8])


def test_minima_and_maxima_of_open_axes(tmp_path):
    def function(x):
        return x[:6] * 2, x[-6:] + 1

    built = Built(td.jit(function, dynamic={0: 0}).trace(normal(4, 3)), tmp_path)
    for rows in (2, 9):
        agree(built, function, [normal(rows, 3)], [rows])


def test_a_value_that_python_read_is_guarded(tmp_path):
    x = np.abs(normal(4))
    built = Built(td.jit(lambda x: x * 2 if x.sum() > 0 else x, symbolic=False).trace(x), tmp_path)
    same(built.run([x + 1], [x]).outputs[0], (x + 1) * 2)
    assert "Python saw" in built.run([-x], [x]).message


def test_a_guard_comes_before_a_loop_that_would_never_end(tmp_path):
    def step(n):
        td.check(n != 12345.5)
        return n - 1

    def function(n):
        return td.while_loop(lambda n: n != 0, step, n) if n > 0 else n

    built = Built(td.jit(function, symbolic=False).trace(np.float32(3)), tmp_path)
    assert built.run([np.float32(5)], [np.float32(0)]).outputs == [0]
    assert "Python saw" in built.run([np.float32(-1)], [np.float32(0)]).message


def test_refs_are_updated_only_by_a_call_that_succeeds(tmp_path):
    cache, count = td.Ref(td.zeros((300, 100))), td.Ref(td.asarray(0))

    def function(x, total):
        before = total[...]
        cache[count[...]] = x
        count[...] += 1
        total[...] = cache[...].sum(0)
        td.check(total[...] < 100)
        return before, count[...]

    x, total = normal(100), np.zeros(100, np.float32)
    built = Built(td.jit(function).trace(x, td.Ref(td.asarray(total))), tmp_path)
    for calls in (1, 2, 3):
        saved = built.weights.read_bytes()
        failed = built.run([x + 200], [x, np.int32(0)], refs=[total])
        assert failed.status != 0 and built.weights.read_bytes() == saved
        same(failed.refs[0], total)
        outcome = built.run([x], [x, np.int32(0)], refs=[total])
        same(outcome.outputs[0], total)
        (total,) = outcome.refs
        close(total, x * calls)
        assert outcome.outputs[1] == calls
    assert count[...].item() == 0


def test_training_goes_on_in_the_weights(tmp_path):
    def trainer():
        model = mlp()
        optimizer = td.optim.Adam(model.parameters(), 0.01)

        def step(x):
            loss, grads = nn.value_and_grad(model, lambda x: (model(x) ** 2).mean())(x)
            optimizer.step(grads)
            return loss

        return step

    x, step = normal(16, 20), trainer()
    built = Built(td.jit(trainer()).trace(x), tmp_path)
    for _ in range(4):
        close(built.run([x], [np.float32(0)]).outputs[0], step(x))


def test_random_numbers_go_on_from_the_state_at_export(tmp_path):
    def function():
        return td.random.bits((5,))

    td.random.seed(3)
    function()
    built = Built(td.jit(function).trace(), tmp_path)
    for expected in (function(), function()):
        same(built.run([], [np.asarray(expected)]).outputs[0], np.asarray(expected))
    offset = int(re.search(r"MODEL_RANDOM_STATE_OFFSET (\d+)", built.header)[1])
    with built.weights.open("r+b") as file:
        file.seek(offset)
        file.write(np.array([11, 0], np.uint64).tobytes())
    td.random.seed(11)
    expected = np.asarray(function())
    same(built.run([], [expected]).outputs[0], expected)


def test_weights_are_those_at_export_and_must_be_the_models_own(tmp_path):
    scale = td.asarray(normal(4))
    program, x = td.jit(lambda x: x * scale).trace(normal(4)), np.ones(4, np.float32)
    built = Built(program, tmp_path)
    program.parameters["p0"] = x * 3
    program.export_native(tmp_path / "later")
    shutil.copy(tmp_path / "later/model.weights", built.weights)
    same(built.run([x], [x]).outputs[0], x * 3)
    other = td.arange(4)
    td.jit(lambda x: x * other).trace(x).export_native(tmp_path / "other")
    shutil.copy(tmp_path / "other/model.weights", built.weights)
    assert "not the weights" in built.run([x], [x]).message


TWO_MODELS = """
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>
#include "first.h"
#include "second.h"

static void *load(const char *path, size_t bytes) {
    void *data = malloc(bytes);
    if (fread(data, 1, bytes, fopen(path, "rb")) != bytes) abort();
    return data;
}

int main() {
    const void *first = load("first.weights", FIRST_WEIGHTS_SIZE);
    const void *second = load("second.weights", SECOND_WEIGHTS_SIZE);
    const float *x = (float *)load("x", 4 * 400 * 20 * sizeof(float));
    std::vector<float> y(4 * 400 * 5);
    std::vector<std::thread> threads;
    for (int n = 0; n < 4; n++)
        threads.emplace_back([&, n] {
            void *workspace = malloc(n % 2 ? second_workspace_size(400) : first_workspace_size(400));
            auto run = n % 2 ? second_run : first_run;
            for (int round = 0; round < 200; round++)
                if (run(n % 2 ? second : first, workspace, 400, x + n * 8000, &y[n * 2000])) abort();
        });
    for (auto &thread : threads) thread.join();
    return fwrite(y.data(), sizeof(float), y.size(), fopen("y", "wb")) != y.size();
}
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_two_models_in_one_cpp_program_on_four_threads(tmp_path):
    models, x = [mlp(1), mlp(2)], normal(4, 400, 20)
    for name, model in zip(("first", "second"), models):
        td.jit(model).trace(td.ShapeDtype(("class", 20), td.float32)).export_native(tmp_path, name)
    (tmp_path / "main.cpp").write_text(TWO_MODELS)
    x.tofile(tmp_path / "x")
    succeed("g++", *WARNINGS, "-pthread", "main.cpp", "first.o", "second.o", "-o", "main", cwd=tmp_path)
    succeed("./main", cwd=tmp_path)
    expected = [expected_of(models[n % 2], x[n])[0] for n in range(4)]
    close(np.fromfile(tmp_path / "y", np.float32).reshape(4, 400, 5), expected)


def test_it_needs_only_the_c_library_and_allocates_nothing(tmp_path, target):
    def function(x):
        td.check(x.sum() > 0)
        return td.sort(td.sin(x) @ x).astype(td.float16), x.astype(td.float64).astype(td.bfloat16), x

    td.jit(function).trace(normal(9, 9)).export_native(tmp_path, target=target)
    compiler, _ = native_programs.tools_for(target)
    symbols = [line.split()[-2:] for line in succeed(compiler[0][:-3] + "nm", tmp_path / "model.o").splitlines()]
    assert {name for kind, name in symbols if kind == "U"} <= {"memcpy", "memset", "sin", "cos"}
    assert {name for kind, name in symbols if kind.isupper() and kind != "U"} == {"model_run", "model_workspace_size"}
    assert not [name for kind, name in symbols if kind in "bd"]  # no variables
    succeed(compiler[0], "-shared", "model.o", "-lm", "-o", "model.so", cwd=tmp_path)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")
def test_the_oldest_x86_64(tmp_path):
    model, x = nn.Sequential(mlp(), nn.Tanh()), normal(9, 20)
    agree(Built(td.jit(model).trace(x), tmp_path, "x86_64-pc-linux-gnu:x86-64"), model, [x])


def test_llvm_knows_every_processor(tmp_path, capfd):
    program = td.jit(lambda x: td.exp(x).sum()).trace(FLOATS)
    for family, machine in (("x86_64", 62), ("aarch64", 183)):
        for cpu in _PROCESSORS[family]:
            program.export_native(tmp_path, target=f"{family}:{cpu}")
            assert (tmp_path / "model.o").read_bytes()[18] == machine  # the field of an ELF header
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "target", ["", "riscv64", "aarch64-windows", "x86_64-freebsd", "aarch64:", "x86_64:cortex-a72", 64]
)
def test_an_unknown_target_is_refused(tmp_path, target):
    with pytest.raises(ValueError, match=r"x86_64|aarch64"):
        td.jit(td.sin).trace(FLOATS).export_native(tmp_path, target=target)


@pytest.mark.parametrize("name", ["", "my-model", "2nd", "../model", "modèle", "model\n", None])
def test_a_name_must_suit_c(tmp_path, name):
    with pytest.raises(ValueError, match="suits C"):
        td.jit(td.sin).trace(FLOATS).export_native(tmp_path, name)


def test_ops_that_run_in_python_are_named(tmp_path):
    def function(x):
        y = td.fori_loop(0, 3, lambda _, x: td.linalg.pinv(x), x)
        td.debug_print("{}", y)
        return y

    with pytest.raises(NotImplementedError) as caught:
        td.jit(function).trace(normal(3, 3)).export_native(tmp_path / "out")
    for line, op in enumerate(["svd", "debug_print"], function.__code__.co_firstlineno + 1):
        assert re.search(rf"\n\w*{op}\w* +\(test_native.py:{line},", str(caught.value))
    assert not (tmp_path / "out").exists()


def test_a_failed_export_leaves_the_old_files(tmp_path, monkeypatch):
    td.jit(td.sin).trace(FLOATS).export_native(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    successes = iter(range(2))

    def sync(descriptor):
        if next(successes, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(OSError, match="No space"):
        td.jit(mlp()).trace(normal(2, 20)).export_native(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_memory_configuration_is_followed(tmp_path):
    def loss(w, x):
        for _ in range(32):
            x = td.tanh(x @ w)
        return x.sum()

    f = td.jit(td.grad(loss), sublinear_memory_config=td.SublinearMemoryConfig(budget=2 << 20))
    f.trace(td.eye(32), td.ones((1024, 32))).export_native(tmp_path)
    with pytest.raises(NotImplementedError, match="fixed sizes"):
        f.trace(td.eye(32), td.ShapeDtype(("rows", 32), td.float32)).export_native(tmp_path)
    subprocess.run(["gcc", "-shared", "model.o", "-lm", "-o", "model.so"], cwd=tmp_path, check=True)
    # Its 32 activations take 4 MiB. Scratch memory for the products comes on top of the budget.
    assert ctypes.CDLL(str(tmp_path / "model.so")).model_workspace_size() < 3.5 * 2**20
