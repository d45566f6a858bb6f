"""The `treadle` command."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import treadle as td
from tests.support.helpers import close, normal
from treadle.cli import main

X, W = normal(5, 3), normal(3, 2)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weight = td.asarray(W)

    def model(x, gain):
        td.check(gain > 0, "The gain\nmust be positive.")
        return {"y": td.tanh(x @ weight) * gain, "sums": (x.sum(0),)}

    td.jit(model).trace(td.ShapeDtype(("batch", 3), td.float32), gain=1.0).dump("model")
    td.jit(td.sin).trace(X).dump("sine")
    np.save("x.npy", X)
    np.save("double.npy", X.astype(np.float64))
    np.savez("both.npz", gain=2.0, **{"0": X})


def test_inspect(capsys):
    assert main(["inspect", "model"]) == 0
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert {"0 float32[batch, 3]", "y float32[batch, 2]", "sums.0 float32[3]", "p0 float32[3, 2]", "matmul 1"} < lines
    for view, expected in [("--graph", 'op_type="sin"'), ("--dot", "digraph"), ("--explain", "kernel")]:
        assert main(["inspect", "sine", view]) == 0
        assert expected in capsys.readouterr().out


@pytest.mark.parametrize("inputs", [["x.npy", "2"], ["both.npz"]])
def test_run(inputs):
    assert main(["run", "model", *inputs, "-o", "out.npz"]) == 0
    with np.load("out.npz") as out:
        close(out["y"], 2 * np.tanh(X @ W))
        close(out["sums.0"], X.sum(0))


@pytest.mark.parametrize("number", ["-1e-3", "-1E+2", "-.5", "-2.", "-3", "-1_000", "-inf", "-Infinity", "-nan"])
def test_options_may_stand_among_inputs_and_numbers_may_be_negative(number):
    td.jit(lambda x, gain: x * gain).trace(X, 1.0).dump("scale")
    for line in (
        *("scale -o y.npy x.npy N", "scale x.npy -o y.npy N", "scale x.npy N -o y.npy", "-o y.npy scale x.npy N"),
        *("-o y.npy -- scale x.npy N", "scale -o y.npy -- x.npy N", "scale x.npy --output=y.npy -- N"),
    ):
        np.save("y.npy", 0)
        assert main(["run", *line.replace("N", number).split()]) == 0
        np.testing.assert_array_equal(np.load("y.npy"), X * float(number))
    assert main(["profile", "scale", "--repeat", "1", "x.npy", "-o", "profile.json", number]) == 0


def test_a_number_must_fit_its_argument(capsys):
    td.jit(lambda z, n: z * n).trace(1j, 1).dump("complex")
    assert main(["run", "complex", "-1-2j", "-o", "y.npy", "-2e0"]) == 0
    assert np.load("y.npy") == 2 + 4j
    for inputs in (["complex", "1", "-inf"], ["model", "x.npy", "-1j"]):
        assert main(["run", *inputs]) == 1
        assert "must be" in capsys.readouterr().err


def test_run_as_a_module():
    subprocess.run([sys.executable, "-m", "treadle", "run", "sine", "x.npy", "-o", "y.npy"], check=True)
    close(np.load("y.npy"), np.sin(X))


def test_profile(capsys, tmp_path):
    assert main(["profile", "model", "--size", "batch=8", "--repeat", "3", "-o", "profile.json"]) == 0
    assert "GFLOP/s" in capsys.readouterr().out
    kernels = json.loads((tmp_path / "profile.json").read_text())["profiler"]
    assert {kernel["calls"] for kernel in kernels} == {3}
    assert any(source.startswith("test_command.py:") for kernel in kernels for source in kernel["sources"])


def test_export_of_a_program_with_constants(tmp_path):
    weight, bias = td.asarray(W), td.asarray(normal(2))
    td.jit(lambda x: 2 * (x @ weight + bias)).trace(X).dump("frozen", optimize_for_inference=True)
    assert main(["export", "frozen", "frozen.onnx"]) == 0
    session = onnxruntime.InferenceSession("frozen.onnx")
    close(session.run(None, {session.get_inputs()[0].name: X})[0], 2 * (X @ W + normal(2)))
    assert main(["export", "frozen", "native", "--name", "affine"]) == 0
    assert "affine_run(" in (tmp_path / "native" / "affine.h").read_text()
    written = b"".join(file.read_bytes() for file in (tmp_path / "native").iterdir())
    assert (2 * W).tobytes() in written and (2 * normal(2)).tobytes() in written


def test_info(capsys):
    assert main(["info"]) == 0
    assert {"features", "threads", "devices", "cache"} < {x.split()[0] for x in capsys.readouterr().out.splitlines()}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("inspect absent", "absent: No such file or directory"),
        ("inspect x.npy", "no program"),
        ("run model x.npy", "takes 2 inputs"),
        ("run sine double.npy", "must be float32[5, 3], but is float64[5, 3]"),
        ("run model x.npy 0 -o out.npz", "The gain must be positive"),
        ("run model x.npy 1 -o out.npy", "gives 2"),
        ("profile model", "--size batch=N"),
        ("export model m.onnx --name m", "for native code"),
    ],
)
def test_an_error_is_one_line(arguments, cause, capsys, tmp_path):
    assert main(arguments.split()) == 1
    out, error = capsys.readouterr()
    assert (out, error.count("\n"), list(tmp_path.glob("out.*"))) == ("", 1, [])
    assert error.startswith("treadle: ") and cause in error


@pytest.mark.parametrize("arguments", ["run", "run sine -o y.npy x.npy --fast", "run sine -x", "inspect sine -1"])
def test_a_mistake_in_usage_is_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert capsys.readouterr().err.count("\n") == 1
