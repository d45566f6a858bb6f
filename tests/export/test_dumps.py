"""A program gives the same results, and keeps the same promises, after it has been through a file."""

import dataclasses
import itertools
import json
import math
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import treadle as td
from tests.fuzz import random_programs
from tests.support.helpers import close, normal, reference, run_python, same
from tests.support.op_table import OPS
from treadle import nn
from treadle.export.catalogue import primitives
from treadle.ir.graph.min_cut import latest_min_cut
from treadle.ir.graph.verify import verify

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def reloaded(tmp_path):
    def through_a_file(program, **options):
        program.dump(tmp_path / "program.safetensors", **options)
        loaded = td.load_program(tmp_path / "program.safetensors")
        verify(loaded.graph)
        return loaded

    return through_a_file


def listing(program):
    """All that a graph says, apart from where its source files are."""
    return [
        (node.op_type, node.op_name, str(node.type), Path(node.source).name, len(node.inputs))
        for node in program.graph.nodes()
        if node.inputs and node.op_type != "result"
    ]


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
@pytest.mark.slow
def test_every_op_and_its_gradient_at_dynamic_sizes(op, reloaded):
    rng = np.random.default_rng(0)
    xs = [rng.uniform(0.5, 3, shape) if op.positive else rng.standard_normal(shape) for shape in op.shapes]

    def function(*xs):
        y, pullback = td.vjp(op.function, *xs) if op.smooth else (op.function(*xs), lambda y: ())
        return y, pullback(y)

    program = td.jit(function, dynamic=True).trace(*xs)
    loaded = reloaded(program)
    with reference():
        found, expected = loaded(*xs), program(*xs)
        close(found[0], op.oracle(*xs), 1e-14)
        td.tree.map(lambda a, b: same(a, b.numpy()), found, expected)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("optimize", [False, True])
def test_random_programs(seed, optimize, reloaded):
    function = random_programs.Program(seed)
    xs = [td.asarray(x) for x in function.inputs]
    if seed % 3:
        function = [random_programs.batched, random_programs.in_place][seed % 3 - 1](function)
    program = td.jit(lambda x: function(x, *xs[1:])).trace(xs[0])
    loaded = reloaded(program, optimize_for_inference=optimize)
    with reference():
        results = []
        for run in (program, loaded):
            td.random.seed(0)
            results.append([y.numpy() for y in run(xs[0])])
    for expected, found in zip(*results, strict=True):
        close(found, expected, 1e-4 if optimize else 0)


def test_primitives_keep_their_names_and_attributes():
    """Old files name these. To change one, raise the format's version and translate such files as they are read."""
    promised = json.loads((STORED / "primitives_1.json").read_text())
    required = {name: [x for x in op.attr_names if x not in op.attr_defaults] for name, op in primitives().items()}
    assert {name: required.get(name) for name in promised} == promised


@pytest.mark.posix
def test_no_primitive_is_declared_where_the_loader_does_not_look():
    assert run_python("""
        import gc, importlib, pkgutil
        from treadle.ir.graph.node import Primitive
        from treadle.export.catalogue import _is_storable, primitives
        found = set(primitives().values())
        for module in pkgutil.walk_packages(td.__path__, "treadle."):
            if not module.name[8:].startswith(("export.onnx", "compiler", "backends", "importers.torch", "runtime")):
                importlib.import_module(module.name)
        print([op for op in gc.get_objects() if isinstance(op, Primitive) and _is_storable(op) and op not in found])
    """) == "[]"  # fmt: skip


class Pair(NamedTuple):
    count: object
    total: object


@dataclasses.dataclass
class Batch:
    images: object
    extras: object = None


def version_1_program():
    """What tests/stored/program_1.safetensors was dumped from. That file must never be written again."""
    weight, calls = td.asarray(np.arange(6, dtype=np.float32).reshape(3, 2)), td.Ref(td.asarray(10))

    def doubled(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    def function(batch, *, gain):
        calls[...] += 1
        x = batch.images
        td.check((x < 100).all(), "too large")
        total, _ = td.scan(lambda carry, row: (carry + row, None), td.zeros(2), x @ weight)
        spec = td.kernel.BlockSpec((1,), lambda i: (i,))
        call = td.kernel.call(doubled, td.ShapeDtype(2, td.float32), grid=(2,), in_specs=[spec], out_specs=spec)
        total = td.cond(total[0] > 0, lambda t: call(t) * gain, lambda t: -t, total)
        halved = td.while_loop(lambda t: t > 1, lambda t: t / 2, x.max())
        return {"pair": Pair(calls[...], total), "rest": [x[1::2], halved]}

    return td.jit(function).trace(Batch(td.ShapeDtype(("rows", 3), td.float32)), gain=1.0)


def test_a_version_1_file_runs_in_a_fresh_process_without_its_source():
    output = run_python(f"""
        program = td.load_program({str(STORED / "program_1.safetensors")!r})
        for rows in (2, 4):
            out = program({{"images": np.full((rows, 3), 3, np.float32), "extras": None}}, gain=0.5)
            print(out["pair"].count.item(), out["pair"].total.tolist(), out["rest"][0].shape, out["rest"][1].item())
    """)
    assert output.splitlines() == ["11 [36.0, 54.0] (1, 3) 0.75", "12 [72.0, 108.0] (2, 3) 0.75"]


def test_names_and_lines_survive_and_a_second_dump_is_the_same_file(reloaded, tmp_path):
    program = version_1_program()
    loaded = reloaded(program)
    assert listing(loaded) == listing(program)
    assert loaded.effects == program.effects
    assert str(Path(__file__).parent).encode() not in (tmp_path / "program.safetensors").read_bytes()
    loaded.dump(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "program.safetensors").read_bytes()


def test_it_is_a_safetensors_file(tmp_path):
    layer = nn.Linear(3, 2)
    td.jit(layer).trace(normal(1, 3)).dump(tmp_path / "layer.safetensors")
    td.tree.map(lambda a, b: same(a, b.numpy()), td.load(tmp_path / "layer.safetensors"), dict(layer.state_dict()))


def test_sizes_and_their_guards(reloaded):
    one, three = np.ones(1, np.float32), np.arange(3, dtype=np.float32)
    product = reloaded(td.jit(lambda x, y: x * y, dynamic=True).trace(one, one))
    same(product(three, three), three * three)
    with pytest.raises(td.ShapeError, match="should be"):
        product(three, one)
    with pytest.raises(td.ShapeError, match="leaf 1 should be an array of float32 and rank 1"):
        product(three, three.astype(np.float64))
    branched = reloaded(
        td.jit(lambda x: x * len(x.shape) * x.shape[0] if x.shape[0] > 2 else x, dynamic=True).trace(three)
    )
    same(branched(np.ones(5, np.float32)), np.full(5, 5, np.float32))
    with pytest.raises(td.ShapeError, match="it needs"):
        branched(one)


def test_value_guards(reloaded):
    loaded = reloaded(td.jit(lambda x: x + 1 if x.sum() > 0 else x, symbolic=False).trace(td.ones(2)))
    assert loaded(td.full(2, 3.0)).tolist() == [4, 4]
    with pytest.raises(td.ShapeError, match="guard"):
        loaded(-td.ones(2))


def test_parameters_are_replaceable_and_state_is_the_programs_own(reloaded):
    scale, total = td.asarray([1.0, 2.0]), td.Ref(td.zeros(2))

    @td.jit
    def accumulate(x):
        total[...] += x * scale
        return total[...]

    accumulate(td.ones(2))
    loaded = reloaded(accumulate)
    assert [x.op_type for x in loaded.graph.inputs] == ["input", "parameter", "parameter"]
    assert loaded(td.ones(2)).tolist() == [2, 4]
    loaded.parameters["p1"] = [10.0, 20.0]
    assert reloaded(loaded)(td.ones(2)).tolist() == [12, 24]
    assert total[...].tolist() == [1, 2]


def test_passed_refs_weak_scalars_and_what_is_no_longer_an_argument(reloaded):
    layer = nn.Linear(2, 2)

    def step(model, refs, rate, mode, x):
        refs["b"][...] += model(x) * rate
        return refs["a"][...].astype(td.float16) * rate

    refs = {"b": td.Ref(td.zeros(2)), "a": td.Ref(td.ones(3))}
    loaded = reloaded(td.jit(step, static_argnums=3).trace(layer, refs, 0.5, "static", td.ones(2)))
    same(loaded(refs, 2.0, td.ones(2)), np.full(3, 2, np.float16))
    close(refs["b"][...], 2 * (layer.weight[...].numpy().sum(1) + layer.bias[...].numpy()))


def test_trees(reloaded):
    def function(batch, pair):
        return Batch(OrderedDict(z=batch.images, a=None), {2: [pair.count], (1, "k"): (pair.total,)}), pair

    loaded = reloaded(td.jit(function).trace(Batch(td.ones(2)), Pair(td.ones(()), td.ones(()))))
    batch, pair = loaded(Batch(td.zeros(2)), Pair(td.asarray(1.0), td.asarray(2.0)))
    assert td.tree.map(td.Array.tolist, batch._asdict()) == {
        "images": OrderedDict(z=[0, 0], a=None),
        "extras": {2: [1], (1, "k"): (2,)},
    }
    assert (type(batch).__name__, pair.count.item()) == ("Batch", 1)
    assert loaded(Batch(td.zeros(2)), pair._replace(total=td.asarray(5.0)))[1].total.item() == 5
    with pytest.raises(td.ShapeError, match=r"should be \(\(Batch"):
        loaded(pair, pair)


def test_prints_checks_and_draws_use_this_process(reloaded, capsys):
    def function(x):
        td.debug_print("{:.1f} of {x.shape}", x[0], x=x)
        td.check(x[0] > 0, "not positive")
        return td.random.normal((2,))

    loaded = reloaded(td.jit(function).trace(td.ones(2)))
    td.random.seed(3)
    expected = [td.random.normal((2,)).numpy() for _ in range(2)]
    td.random.seed(3)
    same([loaded(td.ones(2)).numpy() for _ in range(2)], np.stack(expected))
    td.synchronize()
    assert capsys.readouterr().out == "1.0 of (2,)\n" * 2
    assert len(np.unique(td.vmap(loaded)(td.ones((3, 2))).numpy())) == 6
    with pytest.raises(td.CheckError, match=r"not positive.*test_dumps\.py:\d+"):
        loaded(-td.ones(2))
        td.synchronize()


def test_transforms_of_a_loaded_program(reloaded):
    loaded = reloaded(td.jit(lambda x: td.sin(x).sum(), dynamic=True).trace(td.ones(2)))
    x = normal(4, 5)
    close(td.jit(td.vmap(td.grad(loaded)))(x), np.cos(x))
    close(reloaded(td.jit(td.grad(loaded), dynamic=True).trace(x[0]))(x[:, 0]), np.cos(x[:, 0]))


def test_custom_functions_run_but_do_not_differentiate(reloaded):
    seen = td.Ref(td.zeros(2))

    @td.custom_vjp
    def clipped(x):
        return x * 2

    def backward(_, cotangent):
        seen[...] += cotangent
        return (cotangent * 7,)

    clipped.defvjp(lambda x: (x * 2, None), backward)
    function = td.jit(lambda x, y: td.cond(x[0] > 0, clipped, td.negative, x).sum() * y)
    loaded = reloaded(function.trace(td.ones(2), td.ones(())))
    assert td.vmap(loaded, (0, None))(td.asarray([[1.0, 2.0], [-1.0, -2.0]]), td.ones(())).tolist() == [6, 3]
    assert td.grad(loaded, 1)(td.ones(2), td.ones(())).item() == 4
    for program in (loaded, reloaded(loaded, optimize_for_inference=True)):
        with pytest.raises(td.TraceError, match="clipped has a custom derivative"):
            td.grad(program)(td.ones(2), td.ones(()))
        with pytest.raises(td.TraceError, match="custom derivative"):
            td.jvp(program, (td.ones(2), td.ones(())), (td.ones(2), td.ones(())))
    assert reloaded(td.jit(td.grad(function)).trace(td.ones(2), td.ones(())))(td.ones(2), td.ones(())).tolist() == [
        7,
        7,
    ]


@pytest.mark.parametrize("interpret", [False, True])
def test_kernels_under_transforms(interpret, reloaded):
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...] ** 2

    spec = td.kernel.BlockSpec((4,), lambda i: (2 - i,))
    options = {"grid": (3,), "in_specs": [spec], "out_specs": spec, "interpret": interpret}
    square = td.kernel.call(body, td.ShapeDtype(10, td.float32), **options)
    x = normal(2, 10)
    close(reloaded(td.jit(td.vmap(td.grad(lambda x: square(x).sum()))).trace(x))(x), 2 * x)


def test_checkpoints_and_gradients_of_loops(reloaded):
    def function(x):
        y = td.while_loop(lambda y: y.sum() < 20, lambda y: 2 * y, x)
        return td.checkpoint(td.sin)(y).sum()

    x = np.array([1, 2], np.float32)
    loaded = reloaded(td.jit(function).trace(x))
    close(td.grad(loaded)(x), 8 * np.cos(8 * x))
    close(reloaded(td.jit(td.grad(function)).trace(x))(x), 8 * np.cos(8 * x))


def test_a_memory_configuration_survives(reloaded):
    def loss(x, weight):
        for _ in range(16):
            x = td.tanh(x @ weight)
        return x.sum()

    x, weight = td.ShapeDtype((2048, 32), td.float32), td.ShapeDtype((32, 32), td.float32)
    plain, frugal = (
        td.jit(td.grad(loss, 1), sublinear_memory_config=config).trace(x, weight)
        for config in (None, td.SublinearMemoryConfig())
    )
    assert reloaded(frugal).peak_memory == frugal.peak_memory < plain.peak_memory


def test_what_cannot_be_stored_leaves_the_old_file(tmp_path):
    class Box:
        def __init__(self, x):
            self.x = x

    td.tree.register(Box, lambda box: ([box.x], None), lambda _, children: Box(*children))
    path = tmp_path / "old"
    path.write_text("old")
    for function, cause in [(lambda x: Box(x), "Box"), (lambda x: td.debug_print("{.data}", x), "format")]:
        with pytest.raises(ValueError, match=f"Cannot dump .*{cause}"):
            td.jit(function).trace(td.ones(2)).dump(path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("old", "old")]


def trained(norm):
    size = norm.running_mean.shape
    state = {name: normal(*size, seed=n) for n, name in enumerate(["weight", "bias", "running_mean", "running_var"])}
    norm.load_state_dict(state | {"running_var": state["running_var"] ** 2 + 0.5}, strict=False)
    return norm.eval()


def op_types(program):
    return [node.op_type for node in program.graph.nodes() if node.op_type not in ("input", "constant")]


@pytest.mark.parametrize(("bias", "groups", "dynamic"), [(True, 1, False), (False, 2, True)])
def test_batch_norm_folds_into_a_convolution(bias, groups, dynamic, reloaded):
    model = nn.Sequential(nn.Conv2d(4, 6, 3, bias=bias, groups=groups), trained(nn.BatchNorm2d(6)), nn.ReLU())
    x = normal(2, 4, 8, 8)
    loaded = reloaded(td.jit(model, dynamic=dynamic).trace(x), optimize_for_inference=True)
    assert op_types(loaded) == ["conv", "add", "le", "select"]
    assert not loaded.parameters
    close(loaded(x), model(x))


def test_scales_fold_into_a_matmul_only_where_that_is_right(reloaded):
    layer, x, scale, rows = nn.Linear(4, 3), normal(2, 3, 4), td.asarray(normal(3)), td.asarray(normal(3, 1))

    def twice_read(x):
        y = layer(x)
        return y * scale + y

    for function, multiplies in [
        (lambda x: scale * (layer(x) - scale) / 3 + 1, False),
        (lambda x: layer(x) * rows, True),
        (twice_read, True),
    ]:
        loaded = reloaded(td.jit(function).trace(x), optimize_for_inference=True)
        assert bool({"mul", "div"} & set(op_types(loaded))) == multiplies
        close(loaded(x), function(x))


def test_folding_keeps_written_refs_and_makes_nothing_larger(reloaded, tmp_path):
    column, table, count = td.asarray(normal(300, 1)), td.asarray(normal(300, 300)), td.Ref(td.asarray(0))

    def function(x, ids):
        count[...] += 1
        return x + td.exp(column) * column.T + table[ids] @ table.T

    x, ids = normal(300), np.arange(300)
    loaded = reloaded(td.jit(function).trace(x, ids), optimize_for_inference=True)
    assert "exp" not in op_types(loaded)
    assert (tmp_path / "program.safetensors").stat().st_size < 1.1 * table.nbytes
    close(loaded(x, ids), function(x, ids))
    assert [value.item() for value in loaded.parameters.values()] == [1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_frozen_weights_lie_in_panels(reloaded, dtype):
    filters, wide, odd = (normal(*shape, dtype=dtype) for shape in ((128, 5, 3, 3), (192, 128), (192, 70)))
    x = normal(2, 5, 9, 30, dtype=dtype)

    def function(x):
        return td.nn.conv2d(x, filters).transpose(0, 2, 3, 1) @ wide.T @ odd

    loaded = reloaded(td.jit(function).trace(x), optimize_for_inference=True)
    width = 256 // x.itemsize
    shapes = {node.shape for node in loaded.graph.inputs[1:]}
    assert shapes == {(128 // width, 45, width), (192 // width, 128, width), (192, 70)}
    assert "copies that remain: 0" in loaded.explain()
    patches = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (2, 3))
    close(loaded(x), np.einsum("ncyxuv,ocuv->nyxo", patches, filters) @ wide.T @ odd)


def folding_cases():
    """For each: a function that is written for NumPy and Treadle alike, its constants, and its argument."""
    w, scale, row, rows = normal(128, 128), normal(128, 1), normal(1, 128), normal(5, 128)
    q, ids = (normal(128, 128) * 20).astype(np.int8), np.arange(128, dtype=np.int8)

    def wide(x):
        return x.astype(np.float32)

    def repeated(x, w, scale):
        for step in range(1, 4):
            x = (x @ w.T) * (scale[:, 0] / step)
        return x

    return {
        "int8, one row": (lambda x, q, s: x @ (wide(q) * s).T, (q, scale), row),
        "int8": (lambda x, q, s: x @ (wide(q) * s).T, (q, scale), rows),
        "int8, scaled after": (lambda x, q, s: (x @ wide(q).T) * s[:, 0], (q, scale), rows),
        "int4": (lambda x, q: x @ wide((q[:, :, None] >> ids[:5:4]) & 15).reshape(128, -1), (q,), rows),
        "bfloat16": (lambda x, w: x @ wide(w).T, (w.astype(td.bfloat16),), rows),
        "to float64": (lambda x, w: x @ w.astype(np.float64), (w,), rows),
        "to complex": (lambda x, w: (x[0] * w.astype(np.complex64)).real, (w,), rows),
        "codebook": (lambda x, table, q: x @ table[q & 127], (scale[:, 0], q), rows),
        "gathered rows": (lambda x, table, ids: x @ table[ids & 3], (w[:4], ids), rows),
        "mask": (lambda x, mask: x[0] + wide(~mask) * -9, (w > 0,), rows),
        "low rank": (lambda x, a, b: x @ (a @ b), (w[:, :8], w[:8]), rows),
        "outer product": (lambda x, s: x @ (s * s.T), (scale,), rows),
        "two functions of one weight": (lambda x, w: x @ (w * 2) + x @ (w * w), (w,), rows),
        "used as it is too": (lambda x, w: x @ w + x @ abs(w), (w,), rows),
        "overlapping slices": (lambda x, w: x @ w[:, 1:] + x @ w[:, :-1], (w,), rows),
        "one layer, several scales": (repeated, (w, scale), rows),
    }


@pytest.mark.parametrize("name", folding_cases())
@pytest.mark.slow
def test_folding_never_grows_a_dump_or_an_export(name, reloaded, tmp_path):
    function, constants, x = folding_cases()[name]
    arrays = list(map(td.asarray, constants))
    program = td.jit(lambda x: function(x, *arrays)).trace(x)
    loaded = reloaded(program, optimize_for_inference=True)
    close(loaded(x), function(x, *constants))
    assert stored_bytes(loaded) <= stored_bytes(program)
    assert "copies that remain: 0" in loaded.explain() or "copies that remain: 0" not in program.explain()
    loaded.export_native(tmp_path, "model")
    assert (tmp_path / "model.weights").stat().st_size <= stored_bytes(program) + 256  # a stamp, and alignment


def stored_bytes(program):
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in program.graph.inputs[1:])


def test_int8_weights_are_left_as_they_are(reloaded, tmp_path):
    q, scale, x = td.asarray((normal(64, 96) * 20).astype(np.int8)), td.asarray(normal(64, 1)), normal(1, 96)
    for function in (lambda x: nn.linear(x, q * scale), lambda x: nn.linear(x, q.astype(td.float32)) * scale.T):
        program = td.jit(function).trace(x)
        program.dump(tmp_path / "plain")
        loaded = reloaded(program, optimize_for_inference=True)
        assert op_types(loaded) == [op for op in op_types(program) if op != "parameter"]
        assert (tmp_path / "program.safetensors").stat().st_size <= (tmp_path / "plain").stat().st_size


def test_folding_passes_through_a_larger_value_to_a_smaller(reloaded):
    a, b, w, x = normal(96, 4), normal(4, 70, seed=1), normal(96, 70), normal(3, 96)
    low, rank, base = map(td.asarray, (a, b, w))
    loaded = reloaded(td.jit(lambda x: x @ (base + low @ rank)).trace(x), optimize_for_inference=True)
    assert op_types(loaded) == ["matmul"]
    close(loaded(x), x @ (w + a @ b))


@pytest.mark.parametrize(
    ("function", "weights", "argument", "stored"),
    [
        (lambda x, w: nn.linear(x, w) * 3, (64, 96), (1, 96), (64, 96)),
        (lambda x, w: nn.linear(x, w).T, (64, 96), (5, 96), (64, 96)),
        (nn.conv2d, (64, 8, 3, 3), (1, 8, 3, 3), (64, 8, 3, 3)),
        (lambda x, w: nn.linear(x, w) * 3, (64, 96), (5, 96), (1, 96, 64)),
        (lambda x, w: nn.linear(x, w), (70, 96), (5, 96), (96, 70)),
        (lambda x, w: nn.linear(nn.linear(x, w), w), (128, 128), (5, 128), (2, 128, 64)),
    ],
)
def test_weights_are_prepacked_only_for_a_gemm_that_would_pack_them(function, weights, argument, stored, reloaded):
    w, x = td.asarray(normal(*weights)), normal(*argument)
    loaded = reloaded(td.jit(lambda x: function(x, w)).trace(x), optimize_for_inference=True)
    assert [node.shape for node in loaded.graph.inputs[1:]] == [stored]
    with reference():
        expected = function(td.asarray(x), w).numpy()
    close(loaded(x), expected)


@pytest.mark.parametrize("seed", range(30))
def test_the_cut_is_the_cheapest_of_all(seed):
    class Value:
        def __init__(self, *inputs):
            self.inputs = inputs

    rng = np.random.default_rng(seed)
    nodes = [Value() for _ in range(3)]
    for _ in range(6):
        nodes.append(Value(*rng.choice(nodes, rng.integers(3))))
    costs, sources, sinks = {node: int(rng.integers(1, 5)) for node in nodes}, nodes[:3], nodes[-3:]

    def is_cut_off(node, cut):
        return node in cut or (node not in sources and all(is_cut_off(operand, cut) for operand in node.inputs))

    subsets = (set(subset) for size in range(10) for subset in itertools.combinations(nodes, size))
    cuts = [cut for cut in subsets if all(is_cut_off(sink, cut) for sink in sinks)]
    found = latest_min_cut(costs, sources, sinks)
    assert all(is_cut_off(sink, found) for sink in sinks)
    assert sum(map(costs.get, found)) == min(sum(map(costs.get, cut)) for cut in cuts)
