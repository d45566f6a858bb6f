"""What `from_onnx` gives, the files that it refuses, and the commands that take one."""

import copy
import os
import pickle
import re

import finetune_onnx
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import treadle as td
from tests.support.helpers import close, compiled_modules, normal
from tests.support.native_programs import Built, missing_tools
from tests.support.scripts import run_script
from treadle import nn
from treadle.cli import main
from treadle.demo.corpus import python_manual

WEIGHTS = {"table": normal(40, 32), "layer.0.weight": normal(32, 64) / 6, "training": normal(64)}
IDS = np.array([[3, 39, 0], [7, -1, 7]])


def model_of(nodes, inputs, outputs, weights=(), opset=17, **options):
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info(*x) for x in inputs],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(x, name) for name, x in dict(weights).items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, **options)


def network(opset=17):
    """It looks up, projects, and flattens by arithmetic on its shape."""
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("MatMul", ["rows", "layer.0.weight"], ["product"], "/layer.0/MatMul"),
        helper.make_node("Add", ["product", "training"], ["hidden"]),
        helper.make_node("Shape", ["ids"], ["shape"]),
        helper.make_node("Gather", ["shape", "zero"], ["batch"]),
        helper.make_node("Concat", ["batch", "rest"], ["flat"], axis=0),
        helper.make_node("Reshape", ["hidden", "flat"], ["joined"]),
        helper.make_node("Mul", ["joined", "gain"], ["y"]),
    ]
    inputs = [("ids", TensorProto.INT64, ["batch", "sequence length"]), ("gain", TensorProto.FLOAT, [1])]
    return model_of(nodes, inputs, ["y"], WEIGHTS | {"zero": np.array([0]), "rest": np.array([-1])}, opset)


def expected(ids=IDS, weights=WEIGHTS):
    return (weights["table"][ids] @ weights["layer.0.weight"] + weights["training"]).reshape(len(ids), -1) * 2


@pytest.fixture
def path(tmp_path):
    onnx.save(network(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("opset", [9, 17])
def test_it_is_called_in_order_or_by_name_at_any_size(opset):
    model = td.from_onnx(network(opset))
    assert list(model.parameters()) == ["table", "layer.0.weight", "onnx::training"]
    close(model(IDS, [2]), expected())
    f = td.jit(model, dynamic=True)
    for ids in (IDS, IDS.T, IDS[:1, :1]):
        close(f(gain=np.float32([2]), ids=ids), expected(ids))
    assert f.cache_info().traces == 1
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        close(twin(IDS, [2]), expected())


def test_it_can_be_trained_batched_and_dumped(path, tmp_path):
    model = td.from_onnx(path)
    _, grads = nn.value_and_grad(model, lambda: model(IDS, [2]).sum())()
    close(grads["layer.0.weight"], np.tile(2 * WEIGHTS["table"][IDS].sum((0, 1))[:, None], 64))
    close(td.vmap(lambda row: model(row[None], [2])[0])(IDS), expected())
    td.jit(lambda ids: model(ids, [2]), dynamic=True).trace(IDS).dump(tmp_path / "dump", optimize_for_inference=True)
    close(td.load_program(tmp_path / "dump")(IDS.T), expected(IDS.T))
    td.optim.SGD(model.parameters(), 0.5).step(grads)
    close(
        model(IDS, [2]),
        expected(
            weights=WEIGHTS
            | {
                name.removeprefix("onnx::"): WEIGHTS[name.removeprefix("onnx::")] - grad.numpy() / 2
                for name, grad in grads.items()
            }
        ),
    )


def test_shapes_that_depend_on_values_compile_once():
    """The positive elements, each with the same noise added and taken away, over the count of all, and a ramp."""
    nodes = [
        helper.make_node("RandomNormalLike", ["w"], ["noise"]),
        helper.make_node("Add", ["x", "noise"], ["noisy"]),
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Greater", ["x", "zero"], ["mask"]),
        helper.make_node("Compress", ["noisy", "mask"], ["picked"]),
        helper.make_node("Sub", ["picked", "noise"], ["positive"]),
        helper.make_node("Cast", ["shape"], ["count"], to=TensorProto.FLOAT),
        helper.make_node("Div", ["positive", "count"], ["share"]),
        helper.make_node("Mul", ["share", "w"], ["y"]),
        helper.make_node("ReduceMax", ["positive"], ["most"], keepdims=0),
        helper.make_node("Range", ["zero", "most", "one"], ["ramp"]),
    ]
    constants = {"w": np.float32([3]), "zero": np.float32(0), "one": np.float32(1)}
    model, modules = td.from_onnx(model_of(nodes, [("x", 1, ["n"])], ["y", "ramp", "x"], constants)), []
    for n in (300, 340, 290, 301):
        y, ramp, same = model(x := normal(n) + 0.5)
        close(y, x[x > 0] / n * 3), close(ramp, np.arange(x.max())), close(same, x)
        modules.append(compiled_modules())
    assert modules[1] == modules[-1]
    _, grads = nn.value_and_grad(model, lambda: model(x)[0].sum())()
    close(grads["w"], [x[x > 0].sum() / n])
    with pytest.raises(td.TraceError, match="Compress"):
        td.jit(model)(x)


def test_it_can_be_quantised(path):
    asked, model = [], td.from_onnx(path)
    close(model(IDS, [2]), expected())
    nn.quantize(model, bits=4, predicate=lambda name, _: not asked.append(name))
    assert asked == ["table", "layer.0.weight"] and list(model.parameters()) == ["onnx::training"]
    table, weight = (
        td.dequantize(td.quantize(x, bits=4)).numpy() for x in (WEIGHTS["table"], WEIGHTS["layer.0.weight"].T)
    )
    for f in (model, td.jit(model)):
        close(f(IDS, np.float32([2])), expected(weights=WEIGHTS | {"table": table, "layer.0.weight": weight.T}))


def test_bad_calls_name_the_input_or_the_node(path):
    model = td.from_onnx(path)
    with pytest.raises(TypeError, match=r"takes \['ids', 'gain'\]"):
        model(IDS, scale=[2])
    with pytest.raises(td.ShapeError, match=r"'gain' needs the shape \(1,\)"):
        model(IDS, [1, 2])
    with pytest.raises(td.DTypeError, match="'ids' should be int64"):
        model(IDS / 2, [2])
    misfit = model_of([helper.make_node("Add", ["x", "w"], ["y"], "sum")], [("x", 1, ["n"])], ["y"], {"w": normal(3)})
    with pytest.raises(td.ShapeError, match="node 'sum', which is Add"):
        td.from_onnx(misfit)(normal(4))


def test_every_missing_op_is_listed_with_a_node():
    branch = helper.make_graph(
        [helper.make_node("Deep", ["x"], ["z"], "inner")], "", [], [helper.make_empty_tensor_value_info("z")]
    )
    nodes = [
        helper.make_node("Novel", ["x"], ["a"], "first"),
        helper.make_node("Fused", ["a"], ["b"], "second", domain="local"),
        helper.make_node("Relu", ["b"], ["c"], "third", leak=0.5),
        helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch),
    ]
    with pytest.raises(NotImplementedError) as refusal:
        td.from_onnx(model_of(nodes, [("x", 1, [2]), ("words", TensorProto.STRING, [1])], ["y"]))
    for lack in (
        "Novel.*'first'",
        "local.Fused.*'second'",
        "Relu with.*leak.*'third'",
        "Deep.*'inner'",
        "STRING.*'words'",
    ):
        assert re.search(lack, str(refusal.value))


def test_every_form_beyond_a_rule_is_listed_before_any_call():
    scores = helper.make_graph([helper.make_node("Novel", ["s"], ["t"], "score")], "", [], [])
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["a"], "conv"),
        helper.make_node("MaxPool", ["a"], ["b"], "pool", kernel_shape=[1] * 4),
        helper.make_node("GridSample", ["x", "b"], ["c"], "sample"),
        helper.make_node("BatchNormalization", ["c"] * 5, ["d", "mean", "variance"], "norm"),
        helper.make_node("GRU", ["d"] * 3, ["e"], "cell", activations=["Tanh", "Wavy"]),
        helper.make_node("MatMulNBits", ["e"] * 5, ["f"], "bits", domain="com.microsoft", K=1, N=1, block_size=16),
        helper.make_node("FlexAttention", ["e"] * 3, ["y"], domain="ai.onnx.preview", score_mod=scores),
    ]
    with pytest.raises(NotImplementedError) as refusal:
        td.from_onnx(model_of(nodes, [("x", 1, [1] * 6)], ["y"], {"w": normal(1, 1, 1, 1, 1, 1)}))
    lacks = "4 spatial.*'conv'", "4 spatial.*'pool'", "4 spatial.*'sample'", "statistics.*'norm'", "Wavy.*'cell'"
    assert all(re.search(lack, str(refusal.value)) for lack in (*lacks, "g_idx.*'bits'", "Novel.*'score'"))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([("Relu", "b", "y"), ("Relu", "y", "b")], "cyclic"),
        ([("Relu", "nothing", "y")], "needs 'nothing', which nothing defines"),
        ([("Relu", "x", "y"), ("Neg", "x", "y")], "'y' is defined twice"),
        ([("Relu", "x", "z")], "an output needs 'y'"),
    ],
)
def test_a_graph_that_makes_no_sense_is_refused(nodes, message):
    with pytest.raises(ValueError, match=message):
        td.from_onnx(model_of([helper.make_node(op, [x], [y]) for op, x, y in nodes], [("x", 1, [2])], ["y"]))


def test_functions_that_call_themselves_or_expand_without_end_are_refused():
    def calling(name, callee, times):
        calls = [helper.make_node(callee, ["x"], [f"y{n}"], domain="local") for n in range(times)]
        return helper.make_function("local", name, ["x"], ["y0"], calls, [helper.make_opsetid("", 17)])

    for functions in ([calling("F0", "F0", 1)], [calling(f"F{n}", f"F{n + 1}", 10) for n in range(30)]):
        nodes = [helper.make_node("F0", ["x"], ["y"], domain="local")]
        with pytest.raises(ValueError, match="cyclic, or expand"):
            td.from_onnx(model_of(nodes, [("x", 1, [2])], ["y"], functions=functions))


def test_damaged_and_foreign_files_are_refused(path):
    content = path.read_bytes()
    for size in (0, 5, 100, len(content) // 2):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match=r"model\.onnx.*(empty|truncated)"):
            td.from_onnx(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="Git LFS"):
        td.from_onnx(path)
    (short := network()).graph.initializer[0].dims[0] = 2**40
    with pytest.raises(ValueError, match="'table' does not fit its shape"):
        td.from_onnx(short)


def test_external_data_must_be_whole_and_in_the_models_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    onnx.save(network(), path := folder / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    close(td.from_onnx(path)(IDS, [2]), expected())
    model = onnx.load(path, load_external_data=False)
    with pytest.raises(ValueError, match="Pass the model's path"):
        td.from_onnx(model)
    (tmp_path / "elsewhere").write_bytes((folder / "data").read_bytes())
    (folder / "link").symlink_to(tmp_path / "elsewhere")
    os.truncate(folder / "data", 100)
    outside = dict.fromkeys(("../elsewhere", str(tmp_path / "elsewhere"), "link"), "outside the model's folder")
    for location, message in (
        outside | {"data": "does not hold the 5,120 bytes of 'table'", "none": "missing"}
    ).items():
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match=message):
            td.from_onnx(path)


def test_the_commands_take_a_model(path, tmp_path, capsys):
    def printed(*words):
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    assert re.search(r"ids +int64\[batch, sequence_length\].*13,568 bytes", printed("inspect", path), re.DOTALL)
    assert "[2, sequence_length]" in printed("inspect", path, "--size", "batch=2")
    td.save(tmp_path / "in.npz", {"gain": np.float32([2]), "ids": IDS})
    printed("run", path, tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    close(td.load(tmp_path / "out.npz")["y"], expected())
    assert "MatMul" in printed("profile", path, "--size", "batch=20", "--size", "sequence_length=30", "--repeat", 1)
    printed("export", path, tmp_path / "native", "--size", "batch=2")
    header = (tmp_path / "native" / "model.h").read_text()
    assert re.search(r"(?s)ids.*int64 +\[2, sequence_length\].*int model_run", header)


@pytest.mark.skipif(missing_tools(None), reason="needs a C compiler")
def test_it_runs_in_c(path, tmp_path):
    model, wanted = td.from_onnx(path), expected()
    built = Built(td.jit(lambda ids: model(ids, [2])).trace(IDS), tmp_path)
    close(built.run([IDS], [wanted]).outputs[0], wanted)


@pytest.mark.download
def test_the_example_fine_tunes_a_published_model(tmp_path, capsys):
    (manual := tmp_path / "manual").write_text(python_manual()[:12_000], "utf-8")
    licence, output = os.path.join(os.path.dirname(finetune_onnx.__file__), "..", "LICENSE"), tmp_path / "tuned.onnx"
    run_script(finetune_onnx, manual, licence, "--steps", 12, "--output", output)
    assert float(re.search(r"([\d.]+)% after", capsys.readouterr().out)[1]) > 90
    session = onnxruntime.InferenceSession(output)
    assert session.run(None, {session.get_inputs()[0].name: np.int64([[101, 7592, 102]])})[0].shape == (1, 2)
