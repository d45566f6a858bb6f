"""The ATen rules against PyTorch's own samples: `python -m tests.support.aten_samples [OP ...]` runs them all.

A sample is traced to ATen ops, run by the rules on the NumPy backend, and compared with eager PyTorch. A *trial* says
what is compared: the values in a dtype, PyTorch's "backward" graph, or Treadle's own "derivative" of the forward one.
The trial "whole" traces before composite ops are taken apart, as `from_torch` does.
"""

import argparse
import warnings
from collections import Counter
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

import treadle as td
from tests.support.helpers import reference
from treadle.importers.common import Unsupported

TRIALS = ("float32", "int64", "bool", "float16", "float64", "complex64", "whole", "backward", "derivative")
#: Relative to each value, and to the largest. PyTorch rounds float16 after each step of a composite op.
TOLERANCES = {
    "bfloat16": 2e-2,
    "float16": 4e-3,
    "float32": 2e-5,
    "complex64": 2e-5,
    "float64": 1e-9,
    "complex128": 1e-9,
}

#: The ops whose results are not determined, and so have only their shapes and dtypes compared.
UNDETERMINED = """empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize_ resize_as_
linalg.eigh linalg.svd svd""".split()
#: The ops that may give the position of any of the elements that tie.
TIES = "topk kthvalue median".split()
_GRID_SAMPLERS = ("grid_sampler_2d", "grid_sampler_3d", "nn.functional.grid_sample")
#: What is not compared, by op or by op and trial, and why.
LEFT_OUT = {
    "as_strided.partial_views": "make_fx loses the offsets of real tensors",
    **{f"{name} float16": "PyTorch overflows on the way" for name in ("matrix_exp", "nn.functional.soft_margin_loss")},
    **{f"{name} float16": "PyTorch rounds the positions to float16" for name in _GRID_SAMPLERS},
    "as_strided_scatter derivative": "PyTorch gives a derivative to the elements that are overwritten",
    **{f"nn.functional.max_unpool{n}d derivative": "so it does here, if an index is repeated" for n in (1, 2, 3)},
    "cholesky_solve derivative": "PyTorch gives a derivative to the triangle that is not read",
    **{f"nn.functional.hardsigmoid {trial}": "PyTorch's slope is a float32 sixth" for trial in TRIALS[-2:]},
}


class Outcome(NamedTuple):
    #: "right", "wrong", "refused", or "skipped" if PyTorch cannot run or trace the sample.
    kind: str
    detail: str = ""
    #: The ATen ops that ran.
    ops: frozenset = frozenset()


@cache
def op_infos():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    return {".".join(filter(None, (info.name, info.variant_test_name))): info for info in op_db}


def as_array(tensor):
    return td.from_dlpack(tensor.detach().resolve_conj().resolve_neg().contiguous(), copy=True)


def traced(function, tensors, **options):
    """The function's steps, which take the tensors and then the constants, those constants, and its ATen ops."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    from treadle.importers.torch import translation

    def trace(function):
        copies = [x.detach().requires_grad_(x.requires_grad) for x in tensors]
        tracer = make_fx(
            lambda *xs: function(*xs), translation.decompositions(), _error_on_data_dependent_ops=False, **options
        )
        return tracer(*copies)

    def calls():
        return [node.target for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]

    module = trace(function)
    if any(op._schema.is_mutable for op in calls()):
        with torch.no_grad():
            module = trace(torch.func.functionalize(module))
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        if node.args[0].op == "placeholder":  # the write to a mutated input, which the importers make themselves
            node.replace_all_uses_with(node.args[1])
            graph.erase_node(node)
    constants = [node for node in graph.find_nodes(op="get_attr") if torch.is_tensor(getattr(module, node.target))]
    inputs = [*graph.find_nodes(op="placeholder"), *constants]
    steps = translation.translated(inputs, graph.nodes, graph.output_node().args[0])
    return steps, [as_array(getattr(module, node.target)) for node in constants], frozenset(map(str, calls()))


def assert_same(actual, expected, values=True):
    import torch

    if not torch.is_tensor(expected):
        assert actual == expected or expected != expected, f"{actual} is not {expected}"
        return
    dtype = str(expected.dtype).removeprefix("torch.")
    assert (actual.shape, actual.dtype.name) == (tuple(expected.shape), dtype), f"{actual.shape} {actual.dtype}"
    if dtype == "bfloat16":  # which NumPy lacks
        actual, expected = actual.astype(td.float32), expected.float()
    actual, expected = np.asarray(actual), expected.numpy(force=True)
    if values and dtype in TOLERANCES:
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
        np.testing.assert_allclose(actual, expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype] * scale)
    elif values:
        np.testing.assert_array_equal(actual, expected)


def compared(function, tensors, trial="float32", name="", **options):
    """The outcome for a function of tensors. The `options` go to `make_fx`."""
    import torch
    from torch.utils._pytree import tree_leaves

    def forward(*tensors):
        return [x for x in tree_leaves(function(*tensors)) if x is not None]

    def backward(*given):
        results = [y for y in forward(*given[: len(tensors)]) if torch.is_tensor(y) and y.requires_grad]
        wanted = [x for x in given[: len(tensors)] if x.requires_grad]
        return list(torch.autograd.grad(results, wanted, given[len(tensors) :], materialize_grads=True))

    def derivative(*arrays):
        def of_wanted(*wanted):
            remaining = iter(wanted)
            results = steps(*(next(remaining) if t.requires_grad else x for t, x in zip(tensors, arrays)), *constants)
            return [results[n] for n in varying]

        pull = td.vjp(of_wanted, *(x for t, x in zip(tensors, arrays) if t.requires_grad))[1]
        return [x.conj() for x in pull([x.conj() for x in arrays[len(tensors) :]])]  # PyTorch's are the conjugates

    with warnings.catch_warnings(action="ignore"), reference():
        try:
            arrays, inputs = list(map(as_array, tensors)), list(tensors)
            expected = forward(*tensors)
            if trial in ("backward", "derivative"):
                varying = [n for n, y in enumerate(expected) if torch.is_tensor(y) and y.requires_grad]
                inputs += [torch.randn_like(expected[n]) for n in varying]
                arrays += map(as_array, inputs[len(tensors) :])
                expected = backward(*inputs)
            steps, constants, ops = traced(
                *((backward, inputs) if trial == "backward" else (forward, tensors)), **options
            )
        except Unsupported as error:
            return Outcome("refused", str(error))
        except Exception as error:
            return Outcome("skipped", repr(error))
        try:
            actual = derivative(*arrays) if trial == "derivative" else steps(*arrays, *constants)
            is_determined = name not in UNDETERMINED and not _draws(steps)
            for n, pair in enumerate(zip(actual, expected, strict=True)):
                assert_same(*pair, is_determined and not (n == 1 and name in TIES))
        except Unsupported as error:
            return Outcome("refused", f"{vars(error)['step'].op} with {error}")
        except Exception as error:
            return Outcome("wrong", " ".join(f"{error!r} {getattr(error, '__notes__', '')}".split()))
        return Outcome("right", ops=ops)


def _draws(steps):
    from treadle.importers.torch.rules import RULES

    def draws(step):
        if step.op == "scaled_dot_product_attention":
            return any(step.args[4:5])
        return RULES[step.op].is_random

    return any(map(draws, steps.steps))


def outcomes(name, trial, count=None):
    """Those of an op's samples, or of `count` of them that are spread over the first few."""
    import torch
    from torch.utils._pytree import tree_flatten, tree_unflatten

    info, is_gradient = op_infos()[name], trial in ("backward", "derivative")
    dtype = torch.float64 if is_gradient else getattr(torch, trial, torch.float32)
    if name in LEFT_OUT or f"{name} {trial}" in LEFT_OUT or dtype not in info.supported_dtypes("cpu"):
        return
    if is_gradient and not info.supports_autograd:
        return
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        generated = info.sample_inputs_func(info, "cpu", dtype, is_gradient)
        samples = list(islice(generated, count and 12 * count))
    if count and len(samples) > count:
        samples = [samples[(2 * n + 1) * len(samples) // (2 * count)] for n in range(count)]
    for sample in samples:
        leaves, tree = tree_flatten(((sample.input, *sample.args), sample.kwargs), lambda x: isinstance(x, torch.Size))

        def function(*tensors, leaves=leaves, tree=tree):
            remaining = iter(tensors)
            args, kwargs = tree_unflatten([next(remaining) if torch.is_tensor(x) else x for x in leaves], tree)
            return info.op(*args, **kwargs)

        outcome = compared(function, list(filter(torch.is_tensor, leaves)), trial, name, pre_dispatch=trial == "whole")
        if outcome.kind == "wrong":
            outcome = outcome._replace(
                detail=f"{outcome.detail[:330]} for {' '.join(sample.summary().split())[12:300]}"
            )
        yield outcome


def main():
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="names in op_db, by default all")
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=TRIALS)
    parser.add_argument("--count", type=int, help="the most samples for each op and trial")
    options, totals = parser.parse_args(), Counter()
    torch.set_num_threads(1)
    for name in options.ops or op_infos():
        for trial in options.trials:
            found = list(outcomes(name, trial, options.count))
            totals.update(outcome.kind for outcome in found)
            for kind in ("wrong", "refused", "skipped"):
                if details := [outcome.detail for outcome in found if outcome.kind == kind]:
                    print(f"{kind}: {name} {trial}, {len(details)} of {len(found)}: {details[0][:600]}", flush=True)
    print(dict(totals))
    return totals["wrong"] > 0


if __name__ == "__main__":
    raise SystemExit(main())
