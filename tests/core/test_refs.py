import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, same

MEGABYTE = 1 << 20


@pytest.mark.parametrize("value", [td.ones(2), np.ones(2, np.int8), 1.5, 3, True])
def test_a_ref_is_made_from_anything(value):
    same(td.Ref(value)[...], td.asarray(value).numpy())


def test_passed_refs_among_arrays_and_results(mode):
    def function(first, x, pair):
        first[0] = x[1]
        first[1:] += x[:2]
        pair["second"] += first[...].sum()
        return first[2], x * pair["second"]

    first, second = td.Ref(td.zeros(3)), td.Ref(1.0)
    function = mode(function)
    for expected in ([2, 1, 2], [2, 2, 4]):
        last, scaled = function(first, td.asarray([1.0, 2]), {"second": second})
        assert (first.tolist(), last.item()) == (expected, expected[2])
    assert (second.item(), scaled.tolist()) == (14, [14, 28])


def test_captured_nested_and_local_refs(mode):
    total = td.Ref(0)
    add = mode(lambda n: total.__iadd__(n) is None)

    @mode
    def function(n):
        local = td.Ref(n)
        before = total[...]
        add(local[...])
        mode(lambda ref: ref.__imul__(10) is None)(local)
        add(local[...])
        return before, total[...]

    assert [[y.item() for y in function(n)] for n in (1, 2)] == [[0, 11], [11, 33]]


def test_effects_list_reads_and_writes_of_outside_refs():
    captured = td.Ref(0.0)

    def kinds(function, *args):
        return sorted(effect.kind for effect in td.jit(function).trace(*args).effects)

    assert kinds(lambda x: td.Ref(x).__iadd__(1)[...], 1.0) == []
    assert kinds(lambda x: td.check(x > 0), 1.0) == []
    assert kinds(lambda: captured[...]) == ["read"]
    assert kinds(lambda ref: ref.__setitem__(..., captured), td.Ref(1.0)) == ["read", "write"]
    assert kinds(lambda ref: td.jit(lambda: ref.__iadd__(captured) is None)(), td.Ref(1.0)) == ["read", "read", "write"]


def test_refs_in_a_scan(mode):
    total, rows = td.Ref(0.0), td.Ref(td.ones((3, 2)))

    def body(carry, xs):
        row, x = xs
        local = td.Ref(x)
        local[...] *= 2
        row[1] += local[...]
        total[...] += rows[:, 1].sum()  # which sees the write to the row
        return carry + 1, row[1]

    count, ys = mode(lambda xs: td.scan(body, 0, (rows, xs)))(td.arange(3.0))
    assert (count.item(), ys.tolist(), rows.tolist(), total.item()) == (3, [1, 3, 5], [[1, 1], [1, 3], [1, 5]], 17)


def test_refs_in_while_loop_and_cond(mode):
    tests, odd, even = td.Ref(0), td.Ref(td.zeros(6)), td.Ref(0)

    def running(i):
        tests[...] += 1
        return i < 5

    def body(i):
        td.cond(i % 2 == 1, lambda: odd.__setitem__(i, i), lambda: bump(i))
        return i + 1

    def bump(i):
        even[...] += i

    assert mode(lambda: td.while_loop(running, body, 0))().item() == 5
    assert (tests.item(), odd.tolist(), even.item()) == (6, [0, 1, 0, 3, 0, 0], 6)


@pytest.mark.parametrize("inside", [True, False])
def test_gradients_flow_through_refs(inside, mode):
    outside = td.Ref(td.zeros(3))

    def function(x):
        ref = td.Ref(td.zeros(3)) if inside else outside
        ref[...] = x * x
        ref[0] = 7.0
        mode(lambda r: r.__setitem__(1, r[1] * r[2]))(ref)
        return ref[...].sum()

    for gradient in (td.grad(mode(function)), mode(td.grad(function))):
        assert gradient(td.asarray([1.0, 2, 3])).tolist() == [0, 36, 30]
    assert inside or outside.tolist() == [7, 36, 9]


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_vmap_maps_a_ref_over_any_axis(axis, mode):
    start, x = normal(3, 3, 3), normal(3)
    ref, expected = td.Ref(start), start.copy()
    mode(td.vmap(lambda r, x: r.__setitem__(0, r[1] + x), (axis, 0)))(ref, x)
    lanes = np.moveaxis(expected, axis, 0)
    lanes[:, 0] = lanes[:, 1] + x[:, None]
    same(ref, expected)


def test_a_batched_write_to_an_unbatched_ref_is_an_error(mode):
    ref = td.Ref(0.0)
    writes = [
        lambda x: ref.__setitem__(..., x),
        lambda x: td.cond(x > 0, lambda: ref.__setitem__(..., 1), lambda: None),
    ]
    for write in writes:
        with pytest.raises(td.TraceError, match="batched value to an unbatched ref"):
            mode(td.vmap(write))(td.ones(2))
    assert ref.item() == 0


def test_one_ref_under_two_names_gives_the_eager_result(mode):
    captured = td.Ref(1)

    @mode
    def function(first, second):
        first[...] += 1
        second[...] *= 10
        captured[...] += 5
        return first + second

    a, b = td.Ref(1), td.Ref(1)
    assert [function(*pair).item() for pair in ((a, b), (a, a), (captured, b), (a, b))] == [12, 60, 117, 1031]
    assert (a.item(), b.item(), captured.item()) == (31, 1000, 22)
    with pytest.raises(td.TraceError, match="another name"):
        td.vmap(lambda r, s: r.__iadd__(s) is None)(*[td.Ref(td.ones(2))] * 2)


def test_a_row_and_its_whole_ref_passed_to_one_call():
    rows = td.Ref(td.ones(3))

    @td.jit
    def double_then_sum(row, whole):
        row[...] *= 2
        return whole.sum()

    assert td.scan(lambda _, row: (None, double_then_sum(row, rows)), None, rows)[1].tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    "transform",
    [
        td.jit,
        td.grad,
        td.vmap,
        lambda f: lambda x: td.scan(lambda _, x: f(x), 0, x),
        lambda f: lambda x: td.cond(True, f, f, x),
    ],
)
def test_a_trace_that_fails_leaves_every_ref(transform):
    ref = td.Ref(1.0)

    def function(x):
        ref[...] += 1
        td.jit(lambda: ref.__imul__(3) is None)()
        raise KeyError

    with pytest.raises(KeyError):
        transform(function)(td.ones(2))
    assert ref.item() == 1


def test_a_ref_that_leaks_from_a_trace_is_an_error():
    leaked = []
    td.jit(lambda x: leaked.append(td.Ref(x)))(1.0)
    with pytest.raises(td.TraceError, match="leaked"):
        leaked[0][...]


def rise_in_memory(action):
    td.reset_peak_memory()
    before = td.get_peak_memory()
    td.eval(action())
    return td.get_peak_memory() - before


@pytest.mark.parametrize("index", [lambda i: i, td.asarray, lambda i: td.ds(td.asarray(i), 2)])
def test_writing_a_row_costs_a_row(index, mode):
    ref = td.Ref(td.zeros((4096, 1024)))
    td.eval(ref)

    @mode
    def shift(i):
        earlier = ref[index(i)]
        ref[index(i + 2)] += earlier + 1
        return earlier

    def run():
        reads = [shift(i) for i in range(0, 20, 2)]
        return ref, reads

    assert rise_in_memory(run) < MEGABYTE
    assert ref[:22:2, 5].tolist() == list(range(11))


def loop_body(program):
    lines = program.explain().splitlines()
    return [line for line in lines if line.startswith("      ") and "fused" not in line]


def row_recurrence(table, weight):
    def body(i, table):
        row = td.sin(table[i - 1] * weight + table[0])
        return table.at[i].set(row)

    return td.fori_loop(1, len(table), body, table)[-1].sum()


def test_writing_a_row_of_a_carry_costs_a_row_also_under_grad():
    table, weight = normal(1000, 64, dtype=np.float64), np.array(0.5)
    for function in (row_recurrence, td.grad(row_recurrence, (0, 1))):
        body = loop_body(td.jit(function).trace(table, weight))
        assert body and not any("64000" in line or "1000, 64" in line for line in body)
    gradient = td.jit(td.grad(row_recurrence, 1))
    assert rise_in_memory(lambda: gradient(table, weight)) < 8 * table.nbytes
    close(gradient(table, weight), td.jvp(lambda w: row_recurrence(td.asarray(table), w), (weight,), (1.0,))[1], 1e-12)


def test_a_write_in_a_branch_in_a_loop_costs_a_row():
    def function(ref):
        td.fori_loop(0, 1000, lambda i, _: td.cond(i % 2 == 0, lambda: ref.__setitem__(i, i), lambda: None), None)

    ref = td.Ref(td.zeros((1000, 64)))
    assert not any("64000" in line for line in loop_body(td.jit(function).trace(ref)))
    td.eval(ref)
    assert rise_in_memory(lambda: (td.jit(function)(ref), ref)) < 10_000
    assert ref[-3:, 0].tolist() == [0, 998, 0]


@pytest.mark.parametrize(
    "around",
    [
        lambda read: td.jit(read)(),
        lambda read: td.cond(True, read, lambda: td.zeros(64, td.float64)),
        lambda read: td.fori_loop(0, 2, lambda _, total: total + read() / 2, td.zeros(64, td.float64)),
    ],
    ids=["jit", "cond", "loop"],
)
def test_reading_a_row_inside_something_nested_costs_a_row_under_grad(around):
    def function(table):
        return td.fori_loop(0, 9, lambda i, total: total + around(lambda: table[i] ** 2).sum(), 0)

    table, gradient = normal(1000, 64, dtype=np.float64), td.jit(td.grad(function))
    assert not any("64000" in line or "1000, 64" in line for line in loop_body(gradient.trace(table)))
    close(gradient(table), 2 * table * (np.arange(1000) < 9)[:, None], 1e-14)


@pytest.mark.parametrize("index", [3, td.asarray(3)])
def test_writing_a_row_and_reading_it_back_costs_a_row_under_grad(index):
    ref = td.Ref(td.zeros((4096, 1024)))
    td.eval(ref)

    def function(w):
        ref[index] = w
        return (w * ref[index]).sum()

    gradient = td.jit(td.grad(function))
    assert rise_in_memory(lambda: gradient(td.ones(1024))) < MEGABYTE
    assert gradient(td.ones(1024))[0].item() == 2


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_writing_a_row_under_vmap_costs_a_row(axis, mode):
    start, counts = normal(64, 64, 64), np.arange(64) % 5
    ref, expected = td.Ref(start), start.copy()
    td.eval(ref)
    write = mode(td.vmap(lambda lane, n: lane.__setitem__(n, 7), (axis, 0)))
    assert rise_in_memory(lambda: (write(ref, counts), ref)) < start.nbytes / 4
    np.moveaxis(expected, axis, 0)[np.arange(64), counts] = 7
    same(ref, expected)


def test_writing_a_row_costs_a_row_where_lanes_disagree():
    def function(lane, count):
        def body(i, _):
            td.cond(i % 2 == count % 2, lambda: lane.__setitem__(i, i + 1), lambda: lane.__setitem__((9, 0), -1))

        td.fori_loop(0, count, body, None)

    ref, counts = td.Ref(td.zeros((3, 1000, 64))), td.asarray([0, 1, 4])
    batched = td.jit(td.vmap(function))
    assert not any("64000" in line or "192000" in line for line in loop_body(batched.trace(ref, counts)))
    batched(ref, counts)
    assert ref[:, [0, 1, 2, 3, 9], 0].tolist() == [[0] * 5, [0, 0, 0, 0, -1], [1, 0, 3, 0, -1]]
