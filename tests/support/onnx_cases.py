"""The node cases of the `onnx` package, run through `td.from_onnx`.

`python -m tests.support.onnx_cases [--jit | --dynamic] [PATTERN ...]` prints each failure and the counts.
"""

import re
import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper

import treadle as td
from tests.support.helpers import reference
from treadle.importers.common import Unsupported

#: These draw without a seed, so only the shapes and dtypes of their results can be compared.
_UNSEEDED = re.compile("test_bernoulli")


@cache
def all_cases():
    """By name. They include those with sequences, optionals and strings."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        state = np.random.get_state()
        np.random.seed(0)
        cases = collect_testcases(None)
        np.random.set_state(state)
    return {case.name: case for case in cases}


def is_plain(case):
    """Whether its inputs and outputs are all numeric tensors."""
    types = [x.type for x in (*case.model.graph.input, *case.model.graph.output)]
    return all(x.HasField("tensor_type") and x.tensor_type.elem_type != onnx.TensorProto.STRING for x in types)


def _value(x):
    if isinstance(x, list):
        return list(map(_value, x))
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else None if x is None else np.asarray(x)


def _compare(actual, wanted, case):
    if wanted is None or isinstance(wanted, list):
        assert type(actual) is type(wanted) and len(actual or ()) == len(wanted or ()), "another sequence or optional"
        for x, y in zip(actual or (), wanted or ()):
            _compare(x, y, case)
        return
    actual = actual.numpy()
    assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), (
        f"{actual.dtype}{actual.shape} for {wanted.dtype}{wanted.shape}"
    )
    if _UNSEEDED.match(case.name):
        return
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, wanted)
    else:
        rtol = max(case.rtol, 2**-6) if wanted.dtype == td.bfloat16 else case.rtol  # as in ONNX's own runner
        wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
        np.testing.assert_allclose(actual.astype(wide), wanted.astype(wide), rtol=rtol, atol=case.atol)


def _compiled(case, inputs, dynamic):
    """The results under `jit`. The small inputs after the first, which may be sizes and axes, become constants."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    given = {}
    for n, (proto, x) in enumerate(zip(model.graph.input, inputs)):
        if n and isinstance(x, np.ndarray) and x.ndim <= 1 and x.size <= 8:
            model.graph.initializer.append(numpy_helper.from_array(x, proto.name))
        else:
            given[proto.name] = x
    return td.jit(td.from_onnx(model), dynamic=dynamic)(**given)


def check(case, mode="reference"):
    """Raise unless the case is right. The modes are "reference", on the NumPy backend, "jit" and "dynamic"."""
    with reference() if mode == "reference" else nullcontext():
        model = td.from_onnx(case.model)
        for inputs, outputs in case.data_sets:
            inputs = _value(list(inputs))
            results = model(*inputs) if mode == "reference" else _compiled(case, inputs, mode == "dynamic")
            _compare(list(results) if isinstance(results, tuple) else [results], _value(list(outputs)), case)


def outcome(case, mode="reference"):
    """One of "right", "random", "refused" and "wrong", and the reason for either of the last two."""
    try:
        check(case, mode)
    except Unsupported as error:
        lacks = re.findall(r"^  (.*), as in the node", str(error), re.MULTILINE)
        is_late = hasattr(error, "__notes__") and mode == "reference"  # which name the node that was running
        return "wrong" if is_late else "refused", "; ".join(lacks) or f"when called: {error}"
    except Exception as error:
        if mode != "reference" and isinstance(error, td.TraceError):
            return "refused", "under jit, a shape depends on an input's values"
        lines = [*str(error).strip().splitlines()[:9], *getattr(error, "__notes__", ())]
        return "wrong", f"{type(error).__name__}: {' '.join(' '.join(lines).split())}"
    return "random" if _UNSEEDED.match(case.name) else "right", ""


def main(arguments):
    mode = next((x[2:] for x in arguments if x.startswith("--")), "reference")
    patterns, counts = [x for x in arguments if not x.startswith("--")], {True: Counter(), False: Counter()}
    warnings.simplefilter("error")
    for name, case in all_cases().items():
        if not patterns or any(re.search(pattern, name) for pattern in patterns):
            result, why = outcome(case, mode)
            counts[is_plain(case)][result] += 1
            if why:
                print(result, name, why, flush=True)
    print(f"Numeric tensors: {dict(counts[True])}. Sequences, optionals and strings: {dict(counts[False])}.")
    return any(count["wrong"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
