"""Whole programs as ONNX files: models, control flow, state, names, checks and refusals."""

import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
import resnet
import tiled_kernels
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import treadle as td
from tests.support.helpers import close, normal, reference, same
from tests.support.onnx_runs import exported, load, run
from treadle import nn
from treadle.core.array import wrap
from treadle.demo.model import GPT, Config
from treadle.ir.shapes.shape_env import RangedName
from treadle.primitives.indexing import gather, scatter, scatter_add


def vector(size="n", dtype=td.float32):
    return td.ShapeDtype((size,), dtype)


def model_of(program, tmp_path):
    program.export_onnx(tmp_path / "model.onnx")
    return onnx.load(tmp_path / "model.onnx")


def expected(function, *xs):
    with reference():
        return [np.asarray(y) for y in td.tree.leaves(function(*map(td.asarray, xs)))]


def agrees(session, function, *xs):
    for actual, wanted in zip(run(session, *xs), expected(function, *xs), strict=True):
        close(actual, wanted)


def test_resnet(tmp_path):
    td.random.seed(0)
    model = resnet.ResNet18(10).eval()
    program = td.jit(model).trace(td.ShapeDtype(("batch", 3, 64, 64), td.float32))
    agrees(load(program), model, normal(2, 3, 64, 64))
    graph = model_of(program, tmp_path).graph
    assert {"conv1.weight", "layer4.1.bn2.running_var", "fc.bias"} <= {x.name for x in graph.initializer}
    assert sum(node.op_type == "Conv" for node in graph.node) == 20
    assert not [node for node in graph.node if node.op_type == "Gather" and not node.name.startswith("sizes")]


def test_transformer_of_any_batch_and_length():
    td.random.seed(0)
    model = GPT(Config(50, context=16, width=32, heads=4, layers=2))
    session = load(td.jit(model).trace(td.ShapeDtype(("batch", "length"), td.int32)))
    assert [x.shape for x in (*session.get_inputs(), *session.get_outputs())] == [
        ["batch", "length"],
        ["batch", "length", 50],
    ]
    for shape in [(1, 1), (3, 7), (2, 16)]:
        agrees(session, model, np.random.default_rng(0).integers(50, size=shape, dtype=np.int32))
    for tokens in (np.zeros((1, 17), np.int32), np.full((1, 4), 50, np.int32)):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(session, tokens)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gradient_of_a_network(dtype):
    def loss(weights, x):
        x = nn.max_pool2d(nn.relu(nn.conv2d(x, weights["filter"], stride=2, padding=1, groups=2)), 3, 2, 1)
        return nn.cross_entropy(x.mean((2, 3)) @ weights["head"], np.array([0, 2]))

    def gradient(filter, head, x):
        return td.value_and_grad(loss)({"filter": filter, "head": head}, x)

    xs = [normal(*shape, dtype=dtype) for shape in [(6, 2, 3, 3), (6, 3), (2, 4, 11, 12)]]
    agrees(load(td.jit(gradient).trace(*xs)), gradient, *xs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_layer_norm_of_constant_offset_and_huge_rows(dynamic):
    x = np.stack([np.full(768, 17.1), 1e4 + normal(768) / 100, normal(768) * 1e25]).astype(np.float32)
    deviations = x - x.mean(1, np.float64, keepdims=True)
    (y,) = exported(lambda x: nn.layer_norm(x, eps=1e-12), x, dynamic=dynamic)
    close(y, deviations / np.sqrt(deviations.var(1, keepdims=True) + 1e-12))


def test_branches():
    def function(index, x):
        return td.switch(index, [lambda x, n=n: td.cond(x[0] > 0, lambda: x * n, lambda: x - n) for n in range(70)], x)

    session = load(td.jit(function).trace(np.int32(0), vector()))
    for index in (-5, 0, 1, 37, 69, 70):
        for x in (np.float32([1, 2]), np.float32([-1, 2, 3])):
            agrees(session, function, np.int32(index), x)


def test_a_loop_that_depends_on_values():
    def collatz(n):
        return td.while_loop(
            lambda s: s[0] > 1, lambda s: (td.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1), (n, 0)
        )

    session = load(td.jit(lambda n: collatz(n)[1]).trace(np.int32(0)))
    assert [run(session, np.int32(n))[0] for n in (1, 6, 27)] == [0, 8, 111]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [5, "length"])
def test_scans_and_their_gradients_stack_without_copying(reverse, length, tmp_path):
    def total(w, xs):
        last, states = td.scan(lambda h, x: (td.tanh(h * w + x),) * 2, td.zeros(3), xs, reverse=reverse)
        return last.sum() + (states * xs).sum()

    function = td.value_and_grad(total, (0, 1))
    program = td.jit(function).trace(vector(3), td.ShapeDtype((length, 3), td.float32))
    for steps in [5] if length == 5 else [1, 9]:
        agrees(load(program), function, normal(3), normal(steps, 3))
    assert "Scatter" not in str(model_of(program, tmp_path))


def test_padded_gathers_and_scatters():
    def function(x, i, j):
        indices = [i._node, j._node]
        rows = gather(x._node, indices, True)
        return wrap(rows), *(
            wrap(op(x._node, (wrap(rows) + 1)._node, indices, False, True)) for op in (scatter, scatter_add)
        )

    xs = normal(3, 4, 2), np.array([[-1], [0], [2], [3], [2]]), np.array([-1, 0, 3, 3, 4])
    agrees(load(td.jit(function).trace(*xs)), function, *xs)


def test_kernels_with_ragged_blocks():
    x, y = normal(5, 7), normal(7, 6)
    close(exported(lambda x, y: tiled_kernels.matmul(x, y, tile=(2, 4, 4)), x, y)[0], np.maximum(x @ y, 0))
    close(exported(lambda x: tiled_kernels.softmax(x, 2), x)[0], np.exp(x) / np.exp(x).sum(1, keepdims=True))


def test_names(tmp_path):
    layer = nn.Linear(2, 2)

    def function(batch, n, *, scale):
        return {"logits": layer(batch["images"]) * scale, "rest": [batch["masks"][0], n]}

    x = normal(2, 2)
    graph = model_of(td.jit(function).trace({"images": x, "masks": [x > 0]}, 3, scale=x), tmp_path).graph
    assert [x.name for x in graph.input] == ["input.0.images", "input.0.masks.0", "input.1", "scale"]
    assert [y.name for y in graph.output] == ["output.logits", "output.rest.0", "output.rest.1"]
    (product,) = (node for node in graph.node if node.op_type == "MatMul")
    assert product.name.startswith("jit(function)/") and product.name.endswith("/matmul/MatMul")


def test_written_refs_go_in_and_come_out():
    total = td.Ref(np.float32([10, 20]))

    def step(count, x):
        total[...] += x
        count[...] += 1

    session = load(td.jit(step).trace(td.Ref(np.int32(0)), vector(2)))
    assert [y.name for y in session.get_outputs()] == ["input.0.new", "p0.new"]
    feed = {"input.0": np.array(4, np.int32), "input.1": np.float32([1, 2])}
    count, first = session.run(None, feed)
    assert (count, first.tolist()) == (5, [11, 22])
    same(session.run(["p0.new"], feed | {"p0": first})[0], np.float32([12, 24]))
    same(total[...], np.float32([10, 20]))


def test_random_numbers_follow_the_state():
    draw = td.jit(lambda x: x + td.random.uniform(shape=(5,)))
    td.random.seed(3)
    session, x = load(draw.trace(vector(5))), np.zeros(5, np.float32)
    first, state = run(session, x)
    same(first, draw(x).numpy())
    same(run(session, x, random_state=state)[0], draw(x).numpy())


def test_replaced_parameters_and_bfloat16_weights():
    w = td.asarray(np.ones(3, ml_dtypes.bfloat16))
    program = td.jit(lambda x: (x.astype(td.bfloat16) * w).astype(td.float32)).trace(vector(3))
    program.parameters["p0"] = new = normal(3, seed=1).astype(ml_dtypes.bfloat16)
    same(run(load(program), normal(3))[0], (normal(3).astype(ml_dtypes.bfloat16) * new).astype(np.float32))


def test_empty_arrays():
    x = np.zeros((0, 3), np.float32)
    for actual, wanted in zip(exported(lambda x: (x, x.T * 2, x.sum(0), x.T @ x), x), (x, x.T, x.sum(0), x.T @ x)):
        same(actual, wanted)


def test_checks_fail_the_run_only_where_they_would_have():
    def function(x, i):
        td.check(x > 0, "x must be positive")
        return td.cond(i < 100, lambda: x[i], lambda: x[0]), td.ones(())

    session, x = load(td.jit(function).trace(vector(3), np.int32(0))), np.float32([1, 2, 3])
    assert [run(session, x, np.int32(i))[0] for i in (1, -1, 100)] == [2, 3, 1]
    with pytest.raises(InvalidArgument, match=r"out of .*test_onnx\.py"):
        run(session, x, np.int32(3))
    with pytest.raises(InvalidArgument, match=r"x must be positive.*test_onnx\.py"):
        session.run(["output.1"], {"input.0": -x, "input.1": np.array(0, np.int32)})


def test_a_check_that_always_fails_and_one_in_a_loop():
    def function(x):
        return td.fori_loop(0, 3, lambda _, x: (td.check(x < 10, "too large"), x * 2)[1], x)

    assert exported(function, np.float32(2)) == [16]
    with pytest.raises(InvalidArgument, match="too large"):
        exported(function, np.float32(3))
    with pytest.raises(Exception, match="never true"):
        exported(lambda x: (td.check(False, "never true"), x)[1], np.float32(3))


def test_value_guards():
    session = load(td.jit(lambda x: x if x.sum() > 0 else -x, symbolic=False).trace(np.float32([1, 2])))
    same(run(session, np.float32([3, 4]))[0], np.float32([3, 4]))
    with pytest.raises(InvalidArgument, match="not what Python saw"):
        run(session, np.float32([-3, -4]))


def test_size_guards():
    def function(x, y):
        return (x + y).reshape(-1, 2) if x.shape[0] > 2 else x

    session = load(td.jit(function, dynamic=True).trace(normal(4), normal(4)))
    same(run(session, normal(8), normal(8))[0], (2 * normal(8)).reshape(4, 2))
    for first, second in [(2, 2), (4, 1), (5, 5), (0, 0)]:
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(session, normal(first), normal(second))
    with pytest.raises(InvalidArgument, match="The trace needs n >= 1"):
        run(load(td.jit(lambda x: x + 1).trace(vector())), normal(0))


def test_minima_and_maxima_of_sizes_that_may_be_zero():
    def function(past, new):
        return td.concat([past, new])[-4:], past[:3] * 2

    types = td.ShapeDtype((RangedName("past", low=0), 2), td.float32), td.ShapeDtype((1, 2), td.float32)
    session, new = load(td.jit(function).trace(*types)), normal(1, 2)
    for past in (normal(0, 2), normal(2, 2), normal(7, 2)):
        window, head = run(session, past, new)
        same(window, np.concatenate([past, new])[-4:])
        same(head, past[:3] * 2)


def test_a_refusal_names_every_op_and_leaves_the_old_file(tmp_path):
    def function(x):
        td.debug_print("{}", x)
        return td.linalg.det(x), td.cond(x[0, 0] > 0, lambda: abs(td.sqrt(td.fft.fft(x))), lambda: x)

    path, line = tmp_path / "model.onnx", function.__code__.co_firstlineno
    path.write_text("old")
    with pytest.raises(NotImplementedError) as caught:
        td.jit(function).trace(normal(2, 2)).export_onnx(path)
    for op, offset in [("debug_print", 1), ("det", 2), ("sqrt of complex64", 2)]:
        assert any(op in text and f"test_onnx.py:{line + offset}" in text for text in str(caught.value).splitlines())
    with pytest.raises(ValueError, match="has neither"):
        td.jit(lambda x: None).trace(vector()).export_onnx(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_without_the_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ModuleNotFoundError, match=r"treadle\[onnx\]"):
        td.jit(td.sin).trace(vector()).export_onnx(tmp_path / "model.onnx")


def test_no_indices_break_no_bound():
    count = RangedName("count", 3, low=0)
    program = td.jit(lambda x, i: x[i]).trace(td.ShapeDtype(4, td.float32), td.ShapeDtype((count,), td.int64))
    (found,) = run(load(program), np.ones(4, np.float32), np.zeros(0, np.int64))
    assert found.shape == (0,)
