"""The commands that take a dump or an ONNX model. Their docstrings are their help."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle import tree
from treadle.cli.inputs import arguments_of, dotted, from_files, made_up
from treadle.cli.models import Model, is_onnx
from treadle.core import requests
from treadle.core.executables import owners
from treadle.export import load_program
from treadle.ir.graph.node import Type, result
from treadle.ir.shapes.sizes import example
from treadle.program.profile import Profile
from treadle.program.program import Program
from treadle.runtime.profiler import Profiler
from treadle.storage.files import save


def _program(path: str, sizes: Sequence[str]) -> Program:
    if is_onnx(path):
        return Model(path).program(sizes)
    if sizes:
        raise ValueError("Here --size fixes a dimension of an .onnx file, but a dump has been traced already.")
    return load_program(path)


def inspect(dump: str, view: str | None, sizes: Sequence[str]) -> None:
    """Show a program's arguments, results, guards, parameters and ops."""
    program = _program(dump, sizes)
    if view:
        print(program.explain() if view == "explain" else program.graph.to_dot() if view == "dot" else program.graph)
        return
    traced, graph = program._traced, program._closure.graph
    print(traced.name)
    _section("arguments", {argument.name: argument for argument in arguments_of(program).values()})
    results = tree.unflatten(traced.result_structure, graph.outputs[: program._result_count])
    _section("results", {name: node.type for name, node in dotted(results).items()})
    if shape_env := traced.shape_env:
        guards = [
            *(f"{size} >= 0" for size in shape_env.nonnegative_guards),
            *(f"{size} != 0" for size in shape_env.nonzero),
        ]
        _section("guards", dict.fromkeys(guards, ""))
    _section("parameters", {name: Type(x.shape, x.dtype) for name, x in program.parameters.items()})
    ops = Counter(node.op_type for node in program.graph.nodes() if node.inputs and node.op is not result)
    _section("ops", dict(ops.most_common()))
    held = graph.inputs[program._arrays + program._passed :]
    print(f"{sum(math.prod(map(example, x.shape)) * x.dtype.itemsize for x in held):,} bytes of weights and state")


def _section(title: str, rows: Mapping[str, Any]) -> None:
    if rows:
        print(f"{title}:")
    width = max(map(len, rows), default=0)
    for name, value in rows.items():
        print(f"  {name:{width}}  {value}".rstrip())


def run(dump: str, inputs: Sequence[str], output: str | None) -> None:
    """Call a program once."""
    model = Model(dump) if is_onnx(dump) else None
    program = model.signature() if model else load_program(dump)
    results = _finished(model.function if model else program, *from_files(program, inputs))
    if output is None:
        for name, array in dotted(results).items():
            print(f"{name}: {array.numpy()}")
    elif output.lower().endswith(".npy"):
        if len(leaves := tree.leaves(results)) != 1:
            raise ValueError(f"An .npy file holds one array, but the program gives {len(leaves)}. Use .npz.")
        save(output, leaves[0])
    else:
        save(output, dotted(results))


def _finished(program: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The results, once every check has passed."""
    results = program(*args, **kwargs)
    requests.eval(results)
    requests.synchronize()
    return results


def profile(dump: str, inputs: Sequence[str], sizes: Sequence[str], repeat: int, output: str | None) -> None:
    """Time each of a program's kernels."""
    if repeat < 1 or (inputs and sizes):
        raise ValueError("profile needs --repeat to be at least 1, and either inputs or --size.")
    model = Model(dump) if is_onnx(dump) else None
    program = model.signature() if model else load_program(dump)
    args, kwargs = from_files(program, inputs) if inputs else made_up(program, sizes)
    program = model.traced(kwargs) if model else program
    profiler = owners[program._closure.graph].profiler = Profiler()  # before anything is compiled
    requests.eval(args, kwargs)
    for _ in range(repeat):
        _finished(program, args, kwargs)
    report = Profile(profiler.report())
    print(report.table())
    if output is not None:
        report.save(output)


def export(
    dump: str, output: str, kind: str | None, name: str | None, target: str | None, sizes: Sequence[str]
) -> None:
    """Write a program as native code for C to link, or as an ONNX model."""
    if kind == "native" or not (kind or output.lower().endswith(".onnx")):
        _program(dump, sizes).export_native(output, "model" if name is None else name, target)
    elif name or target:
        raise ValueError("--name and --target are for native code, not for ONNX.")
    else:
        _program(dump, sizes).export_onnx(output)
