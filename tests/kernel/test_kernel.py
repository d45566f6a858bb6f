"""The kernel language. Each test runs compiled and interpreted."""

import copy
import functools
import math
import os
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
import scipy.special
import tiled_kernels

import treadle as td
from tests.fuzz import random_kernels
from tests.support.helpers import close, normal, same
from tests.support.op_table.basics import attention
from treadle.kernel import BlockSpec, ds, num_programs, program_id, when

pytestmark = pytest.mark.any_device


@pytest.fixture(params=[False, True], ids=["compiled", "interpreted"])
def interpret(request):
    return request.param


@pytest.fixture
def call(interpret):
    return functools.partial(td.kernel.call, interpret=interpret)


def like(shape, dtype=td.float32):
    return td.ShapeDtype(shape, dtype)


def blocks_of(size):
    return BlockSpec((size,), lambda i: i)


def double(x, o):
    o[...] = 2 * x[...]


def add_one_by_index(x, o):
    i = program_id(0)
    o[i] = x[i] + 1


def test_scalars_and_an_empty_grid(call, mode):
    def body(x, y, total, difference):
        total[()], difference[()] = x[()] + y[...], x - y

    total, difference = mode(call(body, (like((), td.int32), like((), td.int32))))(5, td.asarray(2))
    assert (total.item(), difference.item()) == (7, 3)
    assert call(lambda o: o.__setitem__(..., 4), like(2))().tolist() == [4, 4]
    assert call(double, like(2), grid=0, input_output_aliases={0: 0})(td.ones(2)).tolist() == [1, 1]
    assert call(double, like((0, 3)))(td.ones((0, 3))).numpy().shape == (0, 3)


def test_computed_indices_slices_and_loops(call, mode):
    def body(x, o):
        i = program_id(0)
        o[i, :2] = x[i, ::-1][:2]
        o[i, ds(2, 2)] = x[num_programs(0) - 1 - i, ds(i, 2)]

        def add(j, _):
            o[i, 4] = td.where(j == 0, 0, o[i, 4]) + x[i, j]

        td.fori_loop(0, i + 1, add, None)

    x = normal(3, 5)
    expected = [[*x[i, :2:-1], *x[2 - i, i : i + 2], x[i, : i + 1].sum()] for i in range(3)]
    close(mode(call(body, x, grid=3))(x), expected)
    stacked = np.stack([x, -x] * 40).repeat(20, 2)[..., ::20]
    spec = BlockSpec((None, 3, 5), lambda i, n: (n, 0, 0))
    close(call(body, stacked, grid=(3, 80), in_specs=[spec], out_specs=spec)(stacked)[-1], -np.array(expected))


@pytest.mark.parametrize("grid", [(), 1, (1, 1)])
def test_a_kernel_of_one_step_may_hold_loops_and_kernels(call, grid):
    def body(x, o):
        o[...] = call(double, x)(x[...])
        td.fori_loop(1, 4, lambda i, _: o.__setitem__(i, o[i] + o[i - 1]), None)

    kernel = call(body, like(4), grid=grid)
    assert kernel(td.arange(4.0)).tolist() == [0, 2, 6, 12]
    assert td.grad(lambda x: kernel(x).sum())(td.ones(4)).tolist() == [8, 6, 4, 2]


def test_a_jitted_helper_sees_the_grid_of_each_kernel(call):
    steps = td.jit(lambda: num_programs(0))
    outer = td.jit(lambda: steps() * 10)

    def body(o):
        o[...] = steps() + outer()

    kernels = [call(body, like(()), grid=size) for size in (2, 3)]
    assert [kernel().item() for kernel in kernels * 2] == [22, 33, 22, 33]
    assert [kernel.cache_info().traces for kernel in kernels] == [1, 1]
    with pytest.raises(ValueError, match="only in the body"):
        outer()


def test_a_copy_of_a_block_is_a_ref_of_its_own(call):
    def body(x, o):
        twin = copy.copy(x)
        twin[0] = 5
        o[...] = twin + x

    assert call(body, like(2))(td.ones(2)).tolist() == [6, 2]


def test_a_kernel_does_not_hold_the_array_that_gave_its_shape(call):
    before, x = td.get_active_memory(), td.asarray(normal(2**18))
    kernel = call(double, x)
    del x
    assert td.get_active_memory() - before < 2**18
    assert kernel(td.ones(2**18))[0].item() == 2


def test_when_needs_a_scalar_condition():
    with pytest.raises(td.ShapeError, match=r"when needs a scalar condition.*td\.where"):
        when(td.ones(2) > 0)
    with pytest.raises(TypeError, match="when needs a condition"):
        when(lambda: None)


def test_trees_and_squeezed_axes(call):
    def body(pair, out):
        assert (pair["row"].shape, out["sum"].shape) == ((4,), ())
        out["sum"][()] = (pair["row"][...] * pair["weights"][...]).sum()

    x, w = normal(3, 4), normal(4)
    specs = {"row": BlockSpec((None, 4), lambda i: (i, 0)), "weights": None}
    kernel = call(body, {"sum": like(3)}, grid=3, in_specs=[specs], out_specs={"sum": BlockSpec((None,), lambda i: i)})
    close(kernel({"row": x, "weights": w})["sum"], x @ w)


@pytest.mark.parametrize("width", [4, 5000])
def test_steps_behave_as_if_in_row_major_order(call, width):
    def body(x, history, running, carried):
        @when((program_id(0) == 0) & (program_id(1) == 0))
        def _():
            carried[...] = 0

        @when(program_id(0) == 0)
        def _():
            history[...] = 0

        history[...] = history * 2 + x
        carried += x
        running[...] = carried

    x = np.random.default_rng(0).integers(9, size=(5, 6, width), dtype=np.int32)
    each, by_column = (
        BlockSpec((None, None, width), lambda i, j: (i, j, 0)),
        BlockSpec((None, width), lambda i, j: (j, 0)),
    )
    history, running = call(
        body, (x[0], x), grid=(5, 6), in_specs=[each], out_specs=[by_column, each], scratch_shapes=[x[0, 0]]
    )(x)
    same(history, functools.reduce(lambda total, row: total * 2 + row, x))
    same(running, x.reshape(30, width).cumsum(0, np.int32).reshape(x.shape))


@pytest.mark.parametrize(
    ("index_map", "is_parallel"),
    [
        (lambda i, j: i * 4 + j, True),
        (lambda i, j: 15 - i, True),
        (lambda i, j: (i * 7 + j) % 16 // 4 * 0 + j, True),
        (lambda i, j: i + j, False),
        (lambda i, j: i // 2, False),
    ],
)
def test_only_steps_with_blocks_of_their_own_run_in_parallel(call, interpret, index_map, is_parallel):
    def body(_, o):
        o[...] = o * 3 + program_id(0) * 4 + program_id(1)

    x = np.ones(16 * 20_000, np.uint32)
    expected = x.reshape(16, -1).copy()
    for i, j in np.ndindex(4, 4):
        expected[index_map(i, j)] = expected[index_map(i, j)] * 3 + i * 4 + j
    kernel = call(
        lambda x, o: body(x, o),
        like(x.shape, td.int32),
        grid=(4, 4),
        out_specs=BlockSpec((20_000,), index_map),
        input_output_aliases={0: 0},
    )
    same(kernel(x.astype(np.int32)), expected.ravel().astype(np.int32))
    assert ("parallel loop" in td.jit(kernel).trace(x.astype(np.int32)).explain()) == (is_parallel and not interpret)


def test_ragged_blocks(call, mode):
    spec = blocks_of(4)
    assert mode(call(double, like(10), grid=3, in_specs=[spec], out_specs=spec))(td.arange(10.0)).tolist() == [
        *range(0, 20, 2)
    ]

    def body(x, o, counts):
        o[...] = 1
        counts[...] = td.stack([(x[...] == 0).sum(), o[...].sum().astype(td.int32), x[-1, -1].astype(td.int32)])

    tiles = BlockSpec((3, 32), lambda i, j: (i, j))
    outputs = (like((5, 50)), like((2, 2, 3), td.int32))
    specs = [tiles, BlockSpec((None, None, 3), lambda i, j: (i, j, 0))]
    ones, counts = mode(call(body, outputs, grid=(2, 2), in_specs=[tiles], out_specs=specs))(td.full((5, 50), 7.0))
    same(ones, np.ones((5, 50), np.float32))
    assert counts.tolist() == [[[0, 96, 7], [42, 54, 0]], [[32, 64, 0], [60, 36, 0]]]


def fill_and_count(ref):
    ref[...] = 1
    return ref[...].sum()


@pytest.mark.parametrize(
    "helper",
    [
        td.jit(fill_and_count),
        td.jit(lambda o: td.jit(fill_and_count)(o)),
        td.checkpoint(fill_and_count),
        lambda o: td.vmap(fill_and_count)(o).sum(),
        lambda o: td.vmap(td.jit(td.vmap(fill_and_count)), 1)(o).sum(),
        lambda o: td.scan(lambda total, row: (total + td.jit(fill_and_count)(row), None), 0.0, o)[0],
        lambda o: td.scan(lambda total, row: (total + td.vmap(fill_and_count)(row).sum(), None), 0.0, o)[0],
        lambda o: td.cond(o[0, 0] != 5, fill_and_count, lambda o: 0.0, o),
    ],
)
def test_a_helper_reads_zero_past_the_end_too(call, helper):
    def body(o, counts):
        counts[...] = helper(o)

    specs = [BlockSpec((3, 4), lambda i, j: (i, j)), BlockSpec((None, None), lambda i, j: (i, j))]
    ones, counts = call(body, (like((5, 7)), like((2, 2))), grid=(2, 2), out_specs=specs)()
    same(ones, np.ones((5, 7), np.float32))
    assert counts.tolist() == [[12, 9], [8, 6]]


def test_a_program_refuses_to_write_a_ragged_block(call):
    program = td.jit(fill_and_count).trace(td.Ref(td.zeros(4)))
    with pytest.raises(ValueError, match="cannot write to a ragged block"):
        call(lambda o: [program(o), None][1], like(10), grid=3, out_specs=blocks_of(4))()


def test_unwritten_memory_is_zero_or_poisoned(call, interpret):
    def body(x, floats, ints, scratch):
        floats[0], floats[1] = x[0], scratch[0]

    floats, ints = call(body, (like(3), like(1, td.int32)), scratch_shapes=[like(1)])(td.ones(1))
    same(floats, np.array([1, np.nan, np.nan] if interpret else [1, 0, 0], np.float32))
    assert ints.item() == (-(2**31) if interpret else 0)
    skipping = call(double, like(6), grid=2, in_specs=[blocks_of(2)], out_specs=BlockSpec((2,), lambda i: 2 * i))
    same(skipping(td.ones(6))[2:4], np.full(2, np.nan if interpret else 0, np.float32))


def test_aliases(call, mode):
    def body(x, o):
        o[...] += 1
        o[...] += x[...]
        x[...] = -1

    x = td.arange(4.0)
    assert mode(call(body, x, input_output_aliases={0: 0}))(x).tolist() == [1, 3, 5, 7]
    mirrored = call(
        double,
        x,
        grid=2,
        in_specs=[BlockSpec((2,), lambda i: 1 - i)],
        out_specs=blocks_of(2),
        input_output_aliases={0: 0},
    )
    assert mode(mirrored)(x).tolist() == [4, 6, 0, 2]
    assert x.tolist() == [0, 1, 2, 3]


def peak_beyond_arguments(function, *makers):
    """The function's result, and the most memory that it took, given arrays that nothing else holds."""
    arrays = [make() for make in makers]
    td.eval(arrays)
    before = td.get_active_memory()
    td.reset_peak_memory()
    result = function(*arrays)
    arrays.clear()
    td.eval(result)
    return result, td.get_peak_memory() - before


@pytest.mark.parametrize("size", [2**22, 2**22 + 5])
def test_an_alias_is_in_place_and_blocks_are_views(size):
    spec = blocks_of(2**12)
    kernel = td.kernel.call(
        double, like(size), grid=-(-size // 2**12), in_specs=[spec], out_specs=spec, input_output_aliases={0: 0}
    )
    result, peak = peak_beyond_arguments(kernel, lambda: td.ones(size))
    assert (peak < size // 2, result.min().item(), result.max().item()) == (True, 2, 2)

    def sparse(x, _, o):
        @when(x[3] > 0)
        def _():
            td.fori_loop(0, 2, lambda j, _: o.__setitem__(j, x[ds(j, 8)].sum()), None)

    halves = blocks_of(2**21)
    kernel = td.kernel.call(
        sparse, like(2**22), grid=2, in_specs=[halves, None], out_specs=halves, input_output_aliases={1: 0}
    )
    result, peak = peak_beyond_arguments(kernel, lambda: td.ones(2**22), lambda: td.zeros(2**22))
    assert (peak < 2**16, result.sum().item()) == (True, 32)


def test_a_loop_may_read_the_input_that_it_overwrites():
    def body(x, o):
        td.fori_loop(0, program_id(0) % 2 + 2, lambda _, __: o.__setitem__(..., o * 0.5 + x), None)

    spec = blocks_of(2**15)
    kernel = td.kernel.call(body, like(2**22), grid=128, in_specs=[spec], out_specs=spec, input_output_aliases={0: 0})
    result, peak = peak_beyond_arguments(kernel, lambda: td.ones(2**22))
    same(result, np.tile(np.float32([1.75, 1.875]).repeat(2**15), 64))
    assert peak < 2**23
    assert "parallel loop" in kernel.trace(like(2**22)).explain()


def test_steps_that_copy_a_whole_output_take_turns():
    """The old block is read at a position that the new one gives, so the compiler keeps the old array."""

    def body(x, o):
        o[:-1] = 7
        o[-1] = x[o[program_id(0)]]

    spec, x = blocks_of(2**14), np.arange(2**20, dtype=np.int32).reshape(64, -1)
    kernel = td.kernel.call(body, x.ravel(), grid=64, in_specs=[spec], out_specs=spec, input_output_aliases={0: 0})
    same(kernel(x.ravel()).reshape(x.shape), np.concatenate([np.full_like(x[:, 1:], 7), x[:, 7:8]], 1))


@pytest.mark.parametrize("width", [2, 100])
def test_vmap_nests_over_any_axes(call, width):
    def body(x, y, o):
        o[...] = o[...] * x[...] + y[0] * program_id(0) + num_programs(0)

    spec = blocks_of(width)
    kernel = call(
        lambda x, y, _, o: body(x, y, o),
        like(3 * width),
        grid=3,
        in_specs=[spec, None, None],
        out_specs=spec,
        input_output_aliases={2: 0},
    )
    mapped = td.vmap(
        td.vmap(td.vmap(td.vmap(kernel, (0, None, None)), (None, 1, None), 1), (None, None, -1)), (1, 0, None), -1
    )
    x, y, start = normal(2, 3, 3 * width), normal(3, 1, 4), normal(3 * width, 2)
    ids = np.arange(3).repeat(width)
    expected = np.einsum("wc,adw->cawd", start, x)[:, :, None] + np.einsum("db,w->bwd", y[:, 0], ids) + 3
    close(mapped(x, y, start), expected)
    assert td.vmap(kernel)(*(td.zeros((0, n)) for n in (3 * width, 1, 3 * width))).numpy().shape == (0, 3 * width)


def test_many_tiny_lanes(call):
    x = np.arange(4 * 65536 * 2, dtype=np.int32).reshape(4, 65536, 2)
    same(td.vmap(td.vmap(call(add_one_by_index, like(2, td.int32), grid=2)))(x), x + 1)


@pytest.mark.parametrize("width", [2, 100])
def test_each_lane_has_its_own_scratch(call, width):
    def body(x, o, total):
        total[...] = td.where(program_id(0) == 0, 0, total) + x
        o[...] = total

    spec = BlockSpec((None, width), lambda i: (i, 0))
    x = normal(7, 5, width)
    kernel = call(body, x[0], grid=5, in_specs=[spec], out_specs=spec, scratch_shapes=[like(width)])
    close(td.vmap(kernel)(x), x.cumsum(1))


def test_kernel_derivatives(call, mode):
    def body(x, o):
        o[...] = x[...] * program_id(0)

    kernel, x = call(body, like(10), grid=3, in_specs=[blocks_of(4)], out_specs=blocks_of(4)), td.ones(10)
    assert mode(lambda x: td.jvp(kernel, (x,), (x,))[1])(x).tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 2, 2]
    assert mode(td.grad(lambda x: kernel(x).sum()))(x).tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 2, 2]


def tangled(call):
    """A kernel with every kind of state, and the same in plain operations."""

    def kernel(x, start, scale):
        def body(x, _, o, unused, carried):
            @when(program_id(1) == 0)
            def _():
                carried[...] = scale

            carried[...] = td.sin(carried * x + x[0])
            o[...] = o * carried + x
            o[1] *= x[2]
            unused[...] = td.sqrt(x * 0)

        rows, each = BlockSpec((None, 4), lambda i, j: (0, i)), BlockSpec((None, 4), lambda i, j: (j, i))
        options = {"in_specs": [each, None], "out_specs": [rows, each], "scratch_shapes": [like(4, x.dtype)]}
        return call(body, (start, x), grid=(2, 3), input_output_aliases={1: 0}, **options)(x, start)[0]

    def plain(x, start, scale):
        x, o = (td.pad(array, ((0, 0), (0, 1))).reshape(-1, 2, 4) for array in (x, start))
        o, carried = o[0], scale
        for row in x:
            carried = td.sin(carried * row + row[:, :1])
            o = (o * carried + row).at[:, 1].multiply(row[:, 2])
        return o.reshape(1, 8)[:, :7]

    return kernel, plain


TRANSFORMS = {
    "jvp": lambda f: lambda *xs: td.jvp(f, xs, [td.cos(x) for x in xs]),
    "grad": lambda f: td.grad(lambda *xs: td.sin(f(*xs)).sum(), (0, 1, 2)),
    "grad of one": lambda f: td.grad(lambda *xs: f(*xs).sum(), 1),
    "hessian": lambda f: td.hessian(lambda *xs: td.sin(f(*xs)).sum()),
    "grad of grad": lambda f: td.grad(lambda *xs: td.sin(td.grad(lambda *xs: f(*xs).sum())(*xs)).sum(), (0, 1, 2)),
    "vmap of grad": lambda f: (
        lambda x, *rest: td.vmap(lambda x: td.grad(lambda x: f(x, *rest).sum())(x))(td.stack([x, -x]))
    ),
    "grad of vmap": lambda f: td.grad(
        lambda x, y, s: td.vmap(lambda s: f(x, y, s))(td.stack([s, 2 * s])).sum(), (0, 2)
    ),
    "grad of scan": lambda f: td.grad(lambda x, y, s: td.scan(lambda y, _: (f(x, y, s), None), y, length=3)[0].sum()),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_need_no_rule(call, mode, transform):
    kernel, plain = tangled(call)
    arguments = [td.asarray(normal(*shape, dtype=np.float64)) for shape in ((3, 7), (1, 7), ())]
    td.tree.map(lambda a, b: close(a, b, 1e-12), mode(transform(kernel))(*arguments), transform(plain)(*arguments))


def test_a_custom_rule_can_be_a_kernel(call, mode):
    f = td.custom_vjp(lambda x: call(add_one_by_index, x, grid=3)(x))
    f.defvjp(lambda x: (f(x), None), lambda _, g: (call(double, g)(g),))
    assert mode(td.grad(lambda x: f(x).sum()))(td.ones(3)).tolist() == [2, 2, 2]


def test_effects_happen_once_and_in_order(call, capsys):
    def body(x, o):
        td.debug_print("{} {}", program_id(0), x[0])
        o[...] = x * x + td.random.uniform((2,))

    kernel = call(body, like(4), grid=2, in_specs=[blocks_of(2)], out_specs=blocks_of(2))
    x = td.arange(8.0).reshape(2, 4)
    same(td.grad(lambda x: td.vmap(kernel)(x).sum())(x), 2 * x.numpy())
    td.synchronize()
    assert capsys.readouterr().out.splitlines() == ["0 0.0", "1 2.0", "0 4.0", "1 6.0"]
    assert len(np.unique(td.vmap(kernel)(td.zeros((2, 4))))) == 8


def test_a_lane_that_skips_a_kernel_cannot_fail_in_it(call):
    pick = call(lambda x, i, o: o.__setitem__(..., x[i[()]]), like(()))
    picked = td.vmap(lambda i: td.cond(i < 3, lambda: pick(td.arange(3.0), i), lambda: -1.0))(td.asarray([2, 9]))
    assert picked.tolist() == [2, -1]


def test_captured_arrays_are_refused(call):
    x = td.arange(3.0)
    for captured in (x, x.numpy(), td.Ref(x)):

        def add_constant(x_ref, o_ref, captured=captured):
            o_ref[...] = x_ref[...] + captured

        for run in (call(add_constant, x), td.vmap(call(add_constant, x))):
            with pytest.raises(ValueError, match=r"The kernel function add_constant captures constants .* operand"):
                run(td.ones((3, 3))[0] if run.__class__.__name__ == "Jitted" else td.ones((2, 3)))


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"in_specs": [BlockSpec((4,), lambda i: 4 * i)]}, IndexError, r"input 0 \(x\).*block 8 of axis 0"),
        ({"out_specs": BlockSpec((4,), lambda i: i - 1)}, IndexError, r"output 0 \(o\).*block -1"),
        ({"in_specs": [BlockSpec((4,), lambda i: (i, 0))]}, ValueError, r"input 0 \(x\).*returned 2"),
        ({"in_specs": [BlockSpec((4,), lambda i, j: i)]}, ValueError, r"input 0 \(x\).*one program id"),
        ({"in_specs": [BlockSpec((4,), lambda i: i / 2)]}, TypeError, r"input 0 \(x\).*integers"),
        ({"in_specs": [BlockSpec((4,), lambda i: td.asarray([0, 1, 2])[i])]}, ValueError, r"input 0 \(x\).*captures"),
        ({"in_specs": [BlockSpec((4, 1), lambda i: i)]}, ValueError, r"input 0 \(x\).*cannot be cut"),
        ({"in_specs": [None, None]}, ValueError, "in_specs has 2 entries"),
        ({"out_shape": like(12, td.int32), "input_output_aliases": {0: 0}}, ValueError, r"input 0 \(x\).*output 0"),
        ({"input_output_aliases": {1: 0}}, ValueError, "cannot alias input 1"),
        ({"out_shape": [like(12), like(12)]}, TypeError, r"double\(x, o\).*1 input, 2 output"),
        ({"out_shape": 12}, TypeError, "out_shape.*ShapeDtype"),
        ({"out_shape": (3, 4)}, TypeError, r"out_shape.*ShapeDtype.*\(3, 4\)"),
        ({"scratch_shapes": like(2)}, TypeError, "scratch_shapes needs a list"),
        ({"scratch_shapes": [(2, 2)]}, TypeError, "scratch_shapes.*ShapeDtype"),
        ({"input_output_aliases": [0]}, TypeError, "input_output_aliases needs a dict"),
        ({"grid": -1}, ValueError, "grid"),
    ],
)
def test_mistakes_name_the_operand(call, options, error, complaint):
    with pytest.raises(error, match=complaint):
        call(double, **{"out_shape": like(12), "grid": 3, **options})(td.ones(12))


@pytest.mark.parametrize("width", [1, 50_000])
def test_an_index_out_of_range_names_the_operand(call, mode, width):
    def body(table, o):
        o[...] = table[program_id(0)]

    kernel = call(body, like((8, width)), grid=8, out_specs=BlockSpec((None, width), lambda i: (i, 0)))
    with pytest.raises(IndexError, match=r"Index 7 is out of range.*test_kernel.py.*input 0 \(table\)"):
        mode(kernel)(td.ones((7, width))).tolist()
    with pytest.raises(ValueError, match="only in the body"):
        program_id(0)


@pytest.mark.parametrize("shape", [(64, 96, 128), (70, 33, 100)])
def test_the_matmul_and_softmax_examples(shape, interpret):
    x, y = normal(*shape[:2]), normal(*shape[1:])
    tiled = functools.partial(tiled_kernels.matmul, tile=(32, 64, 32), interpret=interpret)
    close(tiled(x, y), np.maximum(x @ y, 0))
    close(td.grad(lambda y: tiled(x, y).sum())(y), x.T @ (x @ y > 0))
    close(tiled_kernels.softmax(x, interpret=interpret), scipy.special.softmax(x, 1))


@pytest.mark.filterwarnings("ignore:.*has been traced")  # once for each of these shapes and options
@pytest.mark.parametrize(("queries", "keys"), [(64, 64), (50, 70)])
def test_the_attention_example(queries, keys, interpret):
    q, k, v = normal(2, 2, queries, 16), normal(2, 2, keys, 16, seed=1), normal(2, 2, keys, 24)
    flash = functools.partial(tiled_kernels.flash_attention, tile=(16, 32), interpret=interpret)
    close(flash(q, k, v, causal=True), attention(q, k, v))
    close(flash(q, k, v), scipy.special.softmax(q @ k.mT / 4, -1) @ v)
    own, built_in = (
        td.grad(lambda *xs, f=f: td.sin(f(*xs, causal=True)).sum(), (0, 1, 2))(q, k, v)
        for f in (flash, td.nn.attention)
    )
    td.tree.map(close, own, built_in)


def test_attention_needs_memory_linear_in_the_sequence():
    _, peak = peak_beyond_arguments(tiled_kernels.flash_attention, *[lambda: td.ones((1, 1, 8192, 16))] * 3)
    assert peak < 8192**2 * 4 // 16


def test_random_kernels_on_three_threads():
    command = [sys.executable, "-m", random_kernels.__name__, "0", "40"]
    done = subprocess.run(command, env=os.environ | {"TREADLE_NUM_THREADS": "3"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint64])
def test_cdiv_does_not_wrap_around(dtype):
    limits = np.iinfo(dtype)
    numbers = [limits.min, 0, 5, 6, limits.max]
    expected = [math.ceil(Fraction(n, 3)) for n in numbers]
    assert [td.kernel.cdiv(n, 3) for n in numbers] == expected
    for convert in (np.asarray, td.asarray):
        same(td.kernel.cdiv(convert(np.array(numbers, dtype)), 3), np.array(expected, dtype))


def test_an_output_cannot_have_a_named_size():
    with pytest.raises(td.ShapeError, match="out_shape needs numbers for its sizes, but got the name 'n'"):
        td.kernel.call(lambda out: None, td.ShapeDtype("n", td.float32))


def test_a_body_may_hold_what_the_compiler_has_routines_for(call):
    def results(xp, x):
        return xp.sort(xp.linalg.inv(x @ x.T + xp.eye(30, dtype=x.dtype)) + abs(xp.fft.fft(x)), 0)

    x = normal(30, 30, dtype=np.float64)
    close(call(lambda x, o: o.__setitem__(..., results(td, x[...])), x)(x), results(np, x), 1e-12)
