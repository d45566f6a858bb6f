"""A file that is damaged, or that does not hold together, is refused with its name and the cause."""

import json
import subprocess
import sys

import numpy as np
import pytest

import treadle as td
from tests.fuzz.dump_fuzzing import read, slots, write
from treadle.storage.safetensors_format import read_safetensors, write_safetensors


@pytest.fixture
def path(tmp_path):
    weight = td.asarray([1.0, 2.0, 3.0])

    def function(x):
        td.debug_print("{}", x[0, 0])
        return td.while_loop(lambda y: y.sum() < 0, td.abs, x[2:] * weight)

    td.jit(function, dynamic=True).trace(td.ones((5, 3))).dump(tmp_path / "program")
    return tmp_path / "program"


def refused(path, cause):
    with pytest.raises(ValueError, match=f"^Cannot load {str(path)!r}. .*{cause}"):
        td.load_program(path)


def node(description, op):
    return next(holder for holder, key in slots(description) if key == "op" and holder[key] == op)


def test_truncated_and_corrupted(path):
    whole = path.read_bytes()
    for contents, cause in [
        (b"", "empty"),
        (whole[:100], "truncated"),
        (whole[:-1], "truncated"),
        (whole + b"\0", "appended"),
        (whole[:-1] + b"\1", "checksum"),
        (whole.replace(b"mul", b"add"), "checksum"),
        (whole.replace(b'"F32"', b'"I32"'), "checksum"),
        (whole.replace(b"treadle.checksum", b"treadle.checksun"), "checksum"),
        (b"\x80\x04" + bytes(20), "pickle"),
    ]:
        path.write_bytes(contents)
        refused(path, cause)


def test_a_newer_format_and_a_file_of_weights(path):
    with open(path, "rb") as file:
        tensors, metadata = read_safetensors(file)
    for changed, cause in [(metadata | {"treadle.version": "3"}, "newer format version 3"), ({}, "no program")]:
        with open(path, "wb") as file:
            write_safetensors(file, tensors, changed)
        refused(path, cause)


def nested(value, wrap, depth):
    for _ in range(depth):
        value = wrap(value)
    return value


def calls(graph):
    call = {"op": "call", "operands": [], "attrs": {"body": {"graph": graph}, "updates": []}, "place": 0}
    return {"inputs": [], "nodes": [call], "outputs": []}


def set_shape(description, shape):
    description["graph"]["inputs"][0]["shape"] = shape


N = {"size": [[1, "n0"]]}
CHANGES = {
    "no op 'system'": lambda d: node(d, "mul").update(op="system"),
    "no op 'grid'": lambda d: node(d, "while").update(op="grid"),
    "how many steps": lambda d: node(d, "while")["attrs"].update(trips=1),
    "values before it": lambda d: node(d, "mul").update(operands=[0, 999]),
    "mul takes 2 operands": lambda d: node(d, "mul").update(operands=[0]),
    "constant cannot take 1": lambda d: node(d, "constant").update(operands=[0]),
    "does not fit": lambda d: node(d, "slice")["attrs"].update(starts=[0, 7]),
    "for its steps": lambda d: node(d, "slice")["attrs"].update(steps=[True, 1]),
    "has the attributes": lambda d: node(d, "slice")["attrs"].pop("steps"),
    "integer of 64 bits": lambda d: node(d, "slice")["attrs"].update(steps=[2**64, 1]),
    "format .* of a debug_print": lambda d: node(d, "debug_print")["attrs"].update(format="{0.__class__}"),
    "only its values": lambda d: node(d, "debug_print")["attrs"].update(format="{} {}"),
    "modest width": lambda d: node(d, "debug_print")["attrs"].update(format="{0:{0.base}}"),
    "negative size": lambda d: set_shape(d, [-1, 3]),
    "elements in an array": lambda d: set_shape(d, [2**40, 2**40]),
    "terms in a size": lambda d: set_shape(d, [{"size": [[1, *["n0"] * 60]]}, 3]),
    "terms in the size": lambda d: set_shape(d, [N] * 60),
    "levels of quotients": lambda d: set_shape(d, [{"size": nested([[1]], lambda x: [[1, {"quotient": [x, 2]}]], 99)}]),
    "nesting in its graphs": lambda d: node(d, "while")["attrs"].update(body={"graph": nested({}, calls, 50)}),
    "nesting in a tree": lambda d: d.update(results=nested(0, lambda x: {"list": [x]}, 50)),
    "not a tree": lambda d: d.update(results={"record": ["R", [["x); import os; (", 0]]]}),
    "break its own guard": lambda d: d["at_least_zero"].append({"size": [[-1, "n0"]]}),
    "do not give all of its sizes": lambda d: d["sizes"].update(unseen=4),
    "not the inputs": lambda d: d.update(arguments={"tuple": [0, 0]}),
    "cannot write": lambda d: d["roles"][1].update(written=0),
    "tensors are not those": lambda d: d["roles"][2].update(tensor="other"),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_inconsistent(cause, path):
    description, tensors = read(path)
    CHANGES[cause](description)
    write(path, description, tensors)
    refused(path, cause)


def test_a_tensor_of_another_shape_and_endless_nesting(path):
    description, _ = read(path)
    write(path, description, {"p0": np.ones(2, np.float32)})
    refused(path, r"takes 'p0' as float32\[3\]")
    write(path, "[" * 10**6, {})
    refused(path, "nested too deeply")


def test_guards_that_memory_needs_come_back_if_the_file_omits_them(path):
    description, tensors = read(path)
    write(path, description | {"at_least_zero": [], "not_zero": []}, tensors)
    with pytest.raises(td.ShapeError, match="it needs"):
        td.load_program(path)(td.ones((1, 3)))


def test_a_kernel_whose_blocks_are_outside_its_arrays(tmp_path):
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    spec, path = td.kernel.BlockSpec((2,), lambda i: (i,)), tmp_path / "kernel"
    copy = td.kernel.call(body, td.ShapeDtype(4, td.float32), grid=(2,), in_specs=[spec], out_specs=spec)
    td.jit(copy).trace(td.ones(4)).dump(path)
    description, tensors = read(path)
    node(description, "kernel")["attrs"]["grid"] = [3]
    write(path, description, tensors)
    refused(path, "picks a block outside")


def test_fuzzing():
    command = [sys.executable, "-m", "tests.fuzz.dump_fuzzing", "0", "500"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")
    outcomes = json.loads(done.stdout)
    assert outcomes["refused"] > 250 and outcomes["ran"] > 10
