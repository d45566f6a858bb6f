"""Store dumps and pickles, with the answers that they give, in a new folder of tests/stored/.

Run it once for each release, with that release installed: `python tools/store_fixtures.py NAME`. Every answer is
checked first: a dump's against NumPy, and a module's or an optimiser's against the NumPy backend.
"""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
import stored_dumps
import stored_pickles

import treadle as td
from tests.support.helpers import reference
from tests.support.public_api import named_values
from tests.support.stored_objects import called, flat, gradient, stepped, total


def checked(name, found, expected):
    for number, (x, y) in enumerate(zip(found, flat(expected), strict=True)):
        tolerance = 2e-5 * np.abs(y).max(initial=1) if x.dtype.kind in "fc" else 0
        assert x.shape == y.shape, (name, number)
        assert np.allclose(x, y, 0, tolerance) if tolerance else np.array_equal(x, y), (name, number, x, y)
    return found


def store_dumps(folder):
    """Gives the inputs and the answers, by the names of their groups."""
    groups = {}
    for name, case in stored_dumps.cases().items():
        path, first = folder / f"{name}.safetensors", case.calls[0]
        examples = [x if x.ndim else x.item() for x in first]
        td.jit(case.function, **case.options or {}).trace(*examples).dump(path, case.for_inference)
        program = td.load_program(path)
        for number, inputs in enumerate(case.calls):
            groups[f"{name}/{number}/in"] = inputs
            groups[f"{name}/{number}/out"] = checked(name, called(program, *inputs), called(case.oracle, *inputs))
        if case.differentiable:
            expected = stored_dumps.slope(total(case.oracle), *first)
            groups[f"{name}/gradient"] = checked(name, gradient(program, *first), expected)
    return groups


def store_pickles(folder):
    """Each is written before it is used, since a call can change it."""
    td.random.seed(0)
    makers = (stored_pickles.arrays, stored_pickles.others, stored_pickles.callables, stored_pickles.trainings)
    arrays, _, callables, trainings = made = [make() for make in makers]
    for make, objects in zip(makers, made):
        (folder / f"{make.__name__}.pickle").write_bytes(pickle.dumps(objects))

    groups = {f"arrays/{name}": flat(x) for name, x in arrays.items()}
    uses = {f"callables/{name}": (called, (f, *inputs)) for name, (f, inputs) in callables.items()}
    uses |= {f"trainings/{name}": (stepped, training) for name, training in trainings.items()}
    for name, (use, arguments) in uses.items():
        with reference():
            expected = use(*copy.deepcopy(arguments))
        groups[name] = checked(name, use(*arguments), expected)
    return groups


def store_names(folder):
    """Every public function and class, which a pickle holds by its module and its name."""
    found = {name: x for name, x in named_values("td", td) if callable(x)}
    (folder / "names.pickle").write_bytes(pickle.dumps(found))


def main():
    (name,) = sys.argv[1:]
    folder = Path(__file__).parents[1] / "tests" / "stored" / name
    folder.mkdir()  # what a release has stored is never written again
    store_names(folder)
    for kind, groups in (("dumps", store_dumps(folder)), ("pickles", store_pickles(folder))):
        arrays = {f"{group}/{n}": x for group, members in groups.items() for n, x in enumerate(members)}
        np.savez_compressed(folder / f"{kind}.npz", **arrays)


if __name__ == "__main__":
    main()
