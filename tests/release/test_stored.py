"""The dumps and pickles that each release has stored go on loading, and give the answers that they gave then."""

import json
import pickle
import subprocess
import sys
from functools import cache
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

import treadle as td
from tests.support import stored_objects
from tests.support.helpers import reference, run_python, same
from tests.support.stored_objects import called, flat, gradient, grouped, stepped
from treadle import nn

STORED = Path(__file__).parents[1] / "stored"
RELEASES = sorted(path.parent for path in STORED.glob("*/dumps.npz"))
DUMPS = [path for release in RELEASES for path in sorted(release.glob("*.safetensors"))]

sys.modules["stored_objects"] = stored_objects  # its name when the first pickles were made
answers = cache(grouped)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def unpickled(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def agree(found, expected, name):
    """Sums may be taken in another order. Whatever is not a float must be equal."""
    for x, y in zip(found, expected, strict=True):
        if y.dtype.kind in "fc":
            tolerance = (1e-11 if y.real.dtype == np.float64 else 2e-5) * np.abs(y).max(initial=1)
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(x, y, name, strict=True)


@pytest.mark.parametrize("path", DUMPS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_dump_gives_its_answers(path):
    program, groups = td.load_program(path), answers(path.parent / "dumps.npz")
    calls = [name.removesuffix("/in") for name in groups if name.startswith(f"{path.stem}/") and name.endswith("/in")]
    assert calls
    for call in calls:
        agree(called(program, *groups[f"{call}/in"]), groups[f"{call}/out"], call)
    if expected := groups.get(f"{path.stem}/gradient"):
        agree(gradient(program, *groups[f"{calls[0]}/in"]), expected, "gradient")


def test_the_dumps_use_every_primitive():
    """It reads the files, since loading may translate an op."""
    used = set()

    def note_op(entry):
        used.add(entry.get("op"))
        return entry

    for path in DUMPS:
        content = path.read_bytes()
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        json.loads(header["__metadata__"]["treadle.graph"], object_hook=note_op)
    assert json.loads((STORED / "primitives_1.json").read_text()).keys() - used == set()


def test_dumps_keep_their_guards_and_effects(release, capsys):
    by_size, by_value, state = (
        td.load_program(release / f"{name}.safetensors") for name in ("size_guards", "value_guard", "state")
    )
    for rows in (2, 7):
        with pytest.raises(td.ShapeError):
            by_size(td.ones((rows, 3)))
    with pytest.raises(td.CheckError, match="break that guard"):
        td.eval(by_value(-td.ones(3)))
    td.eval(state(td.ones(3), 1.0))
    assert capsys.readouterr().out == "call 11\n"
    with pytest.raises(td.CheckError, match="too large"):
        td.eval(state(td.full(3, 200.0), 1.0))


def test_dumps_keep_their_panels_and_memory_config(release):
    assert {(1, 4, 64), (2, 3, 64)} <= {x.shape for x in td.load_program(release / "panels.safetensors").graph.inputs}
    every_step = 203 * 16 * 8
    assert td.load_program(release / "memory_config.safetensors").peak_memory < every_step


def test_every_public_name_unpickles(release):
    """If one fails, it has moved, and needs an entry in treadle/_moved.py."""
    found = unpickled(release, "names")
    assert len(found) > 300
    assert found == {name: attrgetter(name.removeprefix("td."))(td) for name in found}


def test_a_moved_name_unpickles_before_the_package_is_imported():
    code = "import pickle; print(pickle.loads(b'ctreadle.nn.attending\\nattention\\n.').__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "attention\n"


def test_pickled_arrays(release):
    groups = answers(release / "pickles.npz")
    for name, x in unpickled(release, "arrays").items():
        assert type(x) is td.Array
        assert name != "bfloat16" or x.dtype == td.bfloat16  # which the answers hold as float32
        same(*flat(x), *groups[f"arrays/{name}"])


def test_pickled_refs_and_random_state(release):
    found = unpickled(release, "others")
    first, second = found["refs"]
    first[0] = 5
    assert second.tolist() == [5, 2]
    assert [(type(x), x.requires_grad) for x in found["parameters"]] == [(nn.Parameter, True), (nn.Parameter, False)]
    assert (found["weak"] * td.ones((), td.float64)).item() == 0.1
    assert (found["weak"] * td.ones((), td.float16)).dtype == td.float16
    state, draw = found["random state"]
    td.random.set_state(state)
    agree(flat(td.random.normal((3,))), flat(draw), "draw")


def test_pickled_descriptions(release):
    found = unpickled(release, "others")
    assert found["dtypes"] == [td.bool, td.int8, td.bfloat16, td.float32, td.complex128]
    assert found["devices"] == [td.cpu, td.gpu]
    assert (found["shape"].shape, found["shape"].dtype) == (("batch", 3), td.float16)
    assert found["memory config"] == td.SublinearMemoryConfig(budget=1 << 20, thresh_nr_try=3)
    assert found["block"].block_shape == (2, None)
    assert [(effect.kind, effect.input_index) for effect in found["effects"]] == [("read", 0)]
    assert found["cache info"].traces == 0
    assert found["factors"][1].S.tolist() == [1, 1]
    assert found["unique"][1].counts.tolist() == [2]
    assert list(map(type, found["errors"])) == [
        td.ShapeError,
        td.AxisError,
        td.DTypeError,
        td.TraceError,
        td.CheckError,
    ]


def test_pickled_modules_and_functions_give_their_answers(release):
    groups = answers(release / "pickles.npz")
    for name, (function, inputs) in unpickled(release, "callables").items():
        with reference():  # which spares compiling each
            agree(called(function, *inputs), groups[f"callables/{name}"], name)


def test_a_pickled_module_can_be_changed_under_jit(release):
    model, (x,) = unpickled(release, "callables")["user's module"]
    assert model.layers[0].weight is model.layers[1].weight
    assert "scratch" not in model.state_dict()
    compiled = td.jit(model)
    td.eval(compiled(x))
    model.eval().heads[0].bias = nn.Parameter(td.asarray([7.0, 8.0]))
    agree(flat(compiled(x)), flat(model(x)), "changed")


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"])
def test_a_pickled_optimizer_goes_on_training_its_model(release, name):
    found = stepped(*unpickled(release, "trainings")[name])
    agree(found, answers(release / "pickles.npz")[f"trainings/{name}"], name)


@pytest.mark.parametrize("flags", [64, 80])
def test_bfloat16_that_was_pickled_with_another_ml_dtypes(flags):
    """Its flags are 80 before ml_dtypes 0.5.3, and 64 since."""
    script = f"""
import pickle, treadle as td
x = td.asarray([1.5, 2], td.bfloat16)
before, after = pickle.dumps(x, 2).split(b"K\\x02K\\x02K" + bytes([td.bfloat16.flags]))
y = pickle.loads(before + b"K\\x02K\\x02K" + bytes([{flags}]) + after)
print((x + y).dtype, (x + y).tolist())
"""
    assert run_python(script) == "bfloat16 [3.0, 4.0]"
