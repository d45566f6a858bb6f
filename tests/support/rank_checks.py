"""Checks that every rank of one job runs. Each rank can make any rank's data, so NumPy gives what to expect."""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, reference, same
from treadle import distributed as dist
from treadle.backends import load_backend
from treadle.distributed import algorithms
from treadle.distributed.world import World
from treadle.ir.graph.verify import verify
from treadle.runtime.platform.resources import usable_cores

RANK, SIZE = dist.init().rank, dist.init().size
RANKS, LAST = range(SIZE), SIZE - 1
MODES = (lambda function: function, td.jit)
DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64 complex128"


def everyones(*shape, dtype=np.float64):
    return np.stack([normal(*shape, dtype=dtype, seed=rank) for rank in RANKS])


@contextmanager
def noting():
    """Gives a list of the collectives that run inside, each as its name and its first array."""
    seen, agree = [], World.agree

    def note(world, intent, **options):
        seen.append(f"{intent.action} {intent.operands[0]}")
        agree(world, intent, **options)

    td.synchronize()
    with mock.patch.object(World, "agree", note):
        yield seen
        td.synchronize()


def expect_all_four(values):
    """`values` is a list with every rank's arrays, whose first axes the ranks divide."""
    own = [x[RANK] for x in values]
    found = dist.all_sum(own), dist.all_gather(own), dist.reduce_scatter(own), dist.broadcast(own, LAST)
    for x, summed, gathered, scattered, spread in zip(values, *found, strict=True):
        dtype = np.int32 if x.dtype == bool else x.dtype
        wide = x.astype(np.float32 if x.dtype in (td.float16, td.bfloat16) else dtype)
        total = sum(wide[1:], wide[0]).astype(dtype)
        same(summed, total)
        same(gathered, np.concatenate(x))
        same(scattered, np.split(total, SIZE)[RANK])
        same(spread, x[LAST])


def check_every_dtype_and_size():
    x = 20 * everyones(2 * SIZE, 3)
    kinds = {"b": x > 0, "i": x.astype(int), "u": x.astype(int), "c": x + 1j * x[::-1]}
    expect_all_four([kinds.get(getattr(td, name).kind, x).astype(getattr(td, name)) for name in DTYPES.split()])
    expect_all_four([everyones(0), everyones(SIZE, 0), everyones(SIZE * 40_001, dtype=np.float32)])
    with mock.patch.object(algorithms, "_PIECE_BYTES", 100), mock.patch.object(algorithms, "_SMALL_BYTES", 8):
        expect_all_four([everyones(SIZE, 37), everyones(SIZE * 59, dtype=td.bfloat16)])
        close(dist.all_sum(everyones(101)[RANK]), everyones(101).sum(0), 1e-15)


def check_trees_scalars_and_views():
    found = dist.all_sum({"count": RANK, "none": None, "ref": td.Ref(td.ones(2)), "pair": (0.5, True)})
    expected = {"count": sum(RANKS), "none": None, "ref": [SIZE, SIZE], "pair": (SIZE / 2, SIZE)}
    assert td.tree.map(lambda x: x.tolist(), found) == expected
    assert dist.all_gather(RANK).tolist() == list(RANKS)
    assert dist.all_sum({}) == {}
    x = everyones(3, 4)
    same(dist.all_gather(td.asarray(x[RANK]).T[::-1]), np.concatenate([own.T[::-1] for own in x]))


def check_average_gradients():
    grads = {f"small{n}": everyones(n, 2, dtype=np.float32) for n in range(30)}
    grads |= {"double": everyones(3), "half": np.full((SIZE, 2), 60_000, np.float16)}
    for mode in MODES:
        td.synchronize()
        with mock.patch.object(World, "gather", autospec=True, side_effect=World.gather) as messages:
            found = mode(dist.average_gradients)({name: x[RANK] for name, x in grads.items()})
            td.eval(found)
        assert list(found) == list(grads) and messages.call_count == 3
        for name, x in grads.items():
            assert found[name].dtype == x.dtype
            close(found[name], x.astype(np.float64).mean(0), 1e-6)


def check_order_whatever_is_read():
    def three(x):
        return dist.all_sum(x), dist.all_sum(x), dist.all_sum(2 * x), dist.all_sum(x[:0])

    x = everyones(3)
    for mode in MODES:
        with noting() as seen:
            close(mode(lambda x: three(x)[2 if RANK else 0])(x[RANK]), x.sum(0) * (2 if RANK else 1))
            mode(three)(x[RANK])
        assert seen == 2 * (["all_sum float64[3]"] * 3 + ["all_sum float64[0]"])


def check_streams():
    places, results = [td.new_stream(), td.new_stream(), td.cpu], []
    for n in range(12):
        with reference() if n % 5 == 4 else td.stream(places[(n + RANK) % 3]):
            results.append(dist.all_sum(td.asarray(n) * (RANK + 1)))
    for n in range(12)[:: 1 if RANK else -1]:
        assert results[n].item() == n * sum(range(SIZE + 1))


def network(w, x):
    """Every collective in a row, with a side branch that only some ranks use."""
    a = td.sin(dist.all_sum(w * x))
    b = dist.reduce_scatter(td.cos(dist.all_gather(a * x)) * (RANK + 1))
    c = dist.broadcast(b * w if RANK == LAST else td.stop_gradient(b), LAST)
    side = dist.average_gradients(w * w)
    return td.sin(c * x) + (side if RANK == 0 else 0)


def network_by_numpy(w, x):
    a = np.sin((w * x).sum(0))
    b = np.cos(a * x) * sum(range(SIZE + 1))
    return np.sin((b * w)[LAST] * x) + (np.arange(SIZE) == 0)[:, None] * (w * w).mean(0)


def slopes(function, w, step=1e-5):
    """Finite differences of a scalar function of every rank's weights."""
    bumps = step * np.eye(w.size).reshape(-1, *w.shape)
    return np.reshape([function(w + bump) - function(w - bump) for bump in bumps], w.shape) / (2 * step)


W, X = everyones(2) / 2, everyones(1, 2)[:, 0] / 2


def repeated(step, w, times=3):
    for _ in range(times):
        w = step(w)
    return w


def check_gradients():
    def step(w):
        return network(w, X[RANK])

    def peeking(w):
        w = td.jit(step)(step(w))
        if RANK == 0:
            w.tolist()
        return step(w)

    forms = {
        "plain": lambda w: repeated(step, w),
        "jit": lambda w: repeated(td.jit(step), w),
        "checkpoint": lambda w: repeated(td.checkpoint(step), w),
        "scan": lambda w: td.scan(lambda w, _: (step(w), None), w, length=3)[0],
        "while": lambda w: td.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, step(c[1])), (0, w))[1],
        "cond": lambda w: repeated(lambda w: td.cond(w.sum() < 99, step, td.cos, w), w),
        "vmap": lambda w: repeated(td.vmap(step), w[None])[0],
    }
    expected = slopes(lambda w: repeated(lambda w: network_by_numpy(w, X), w).sum(), W)[RANK]
    close(td.grad(lambda w: peeking(w).sum())(W[RANK]), expected, 1e-6)
    for name, form in forms.items():
        for mode in MODES:
            gradient = td.grad(lambda w, form=form: form(w).sum())
            close(mode(gradient)(W[RANK]), expected, 1e-6)
            if name in ("plain", "checkpoint", "scan"):  # a rank that ignores its gradient still does its part
                found = mode(lambda w, gradient=gradient: [gradient(w), w][RANK == LAST])(W[RANK])
                close(found, W[RANK] if RANK == LAST else expected, 1e-6)


def check_the_backward_pass_is_in_order():
    def loss(x):
        parts = [dist.all_sum(x[:n]).sum() for n in (1, 2, 3)]
        return sum(parts[:: 1 if RANK else -1][:2])

    def whole(x):
        gradient = td.grad(loss)(x)
        return dist.all_gather(x), gradient

    forward = [f"all_sum float32[{n}]" for n in (1, 2, 3)]
    for mode in MODES:
        with noting() as seen:
            assert mode(whole)(td.ones(3))[1].tolist() == [2 * SIZE, SIZE + 1, 1]
        assert seen == [*forward, *(f"backward {x}" for x in reversed(forward)), "all_gather float32[3]"]


def check_forward_mode_and_second_derivatives():
    def loss(w):
        return network(w, X[RANK]).sum()

    def total(w):
        return network_by_numpy(w, X).sum()

    def linear(w):
        y = dist.all_sum(w * w)
        return dist.reduce_scatter(dist.all_gather(dist.broadcast(y * w)))

    v = everyones(2, 1)[..., 0]
    y, dy = (W * W).sum(0), (2 * W * v).sum(0)
    curvature = (slopes(total, W + 1e-4 * v) - slopes(total, W - 1e-4 * v))[RANK] / 2e-4
    for mode in MODES:
        for inner in MODES:
            found = mode(lambda w, inner=inner: td.jvp(inner(linear), (w,), (v[RANK],)))(W[RANK])
            close(found, [SIZE * y * W[0], SIZE * (dy * W[0] + y * v[0])])
            gradient = td.grad(inner(loss))
            close(mode(td.grad(lambda w, gradient=gradient: gradient(w) @ v[RANK]))(W[RANK]), curvature, 1e-4)
        gradient = td.grad(lambda w: td.sin(dist.all_sum(w * w)).sum())
        found = mode(lambda w, gradient=gradient: td.jvp(lambda w: gradient(dist.all_gather(w)), (w,), (v[RANK],)))
        z, dz = W.ravel(), v.ravel()
        wanted = 2 * SIZE * dz * (np.cos(SIZE * z * z) - 2 * SIZE * z * z * np.sin(SIZE * z * z))
        close(found(W[RANK])[1], wanted)
        close(mode(td.jacrev(lambda w: dist.all_sum(w * w)))(W[RANK]), np.diag(2 * SIZE * W[RANK]))


def check_custom_rules():
    """The pair that tensor parallelism uses: one sums only going forward, and the other only going back."""
    enter, leave = td.custom_vjp(lambda x: x), td.custom_vjp(lambda x: dist.all_sum(x))
    enter.defvjp(lambda x: (x, None), lambda _, ct: (dist.all_sum(ct),))
    leave.defvjp(lambda x: (dist.all_sum(x), None), lambda _, ct: (ct,))
    for mode in MODES:
        with noting() as seen:
            found = mode(td.grad(lambda x: dist.broadcast(leave(enter(dist.all_gather(x)) * (RANK + 1))).sum()))(1.0)
        assert found.item() == SIZE * SIZE  # the root's SIZE, which enter gives to all, and all_gather sums again
        assert [x.rsplit(" ", 1)[0] for x in seen] == [
            *("all_gather", "all_sum", "broadcast with root 0"),
            *("backward sum_to_root with root 0", "all_sum", "backward reduce_scatter"),
        ]


def check_batches_and_loops():
    x = everyones(4, SIZE, 2)
    for mode in MODES:
        lanes = mode(td.vmap(lambda x: (*dist.all_gather([x, RANK]), dist.reduce_scatter(x)), out_axes=(0, None, 0)))
        gathered, ranks, scattered = lanes(x[RANK])
        same(gathered, np.concatenate(x, 1))
        close(scattered, x.sum(0)[:, RANK : RANK + 1])
        assert ranks.tolist() == list(RANKS)
        with noting() as seen:  # neither hoisted, nor run in the branch that is not taken
            mode(lambda x: td.fori_loop(0, 3, lambda _, c: c + dist.all_sum(x), x))(1.0)
            mode(lambda x: td.cond(x > 5, dist.all_sum, dist.broadcast, x))(1.0)
        assert [x.split()[0] for x in seen] == ["all_sum"] * 3 + ["broadcast"]


def check_plans_that_differ_between_ranks():
    def loss(w):
        return td.scan(lambda c, _: (td.sin(dist.all_sum(c * w)), None), w, length=36)[0].sum()

    w = everyones(4096)[RANK] / 4
    frugal = td.jit(td.grad(loss), sublinear_memory_config=td.SublinearMemoryConfig() if RANK else None)
    close(frugal(w), td.jit(td.grad(loss))(w), 1e-12)


def check_dynamic_sizes():
    function = td.jit(lambda x: dist.reduce_scatter(dist.all_gather(x) * 2), dynamic=True)
    for length in (4, 5):
        close(function(everyones(length)[RANK]), 2 * SIZE * everyones(length)[RANK])
    assert function.cache_info().traces == 1


def check_refusals():
    program = td.jit(lambda x: dist.all_sum(x) + 1).trace(td.ones(2))
    verify(program.graph)
    assert 'op_type="all_sum"' in str(program.graph) and "all_sum" in program.explain() and not program.effects
    with tempfile.TemporaryDirectory() as folder:
        for ship in (program.dump, lambda path: program.dump(path, True), program.export_native, program.export_onnx):
            with pytest.raises((ValueError, NotImplementedError), match=r"all_sum.*rank_checks.py"):
                ship(Path(folder, "model"))
        assert not list(Path(folder).iterdir())

    def body(x, out):
        out[...] = dist.all_sum(x[...])

    summed = td.custom_jvp(lambda x: dist.all_sum(x))
    summed.defjvp(lambda xs, ts: (summed(*xs), dist.all_sum(ts[0])))
    for message, function in {
        "Use custom_vjp": td.grad(lambda x: summed(x).sum()),
        "lanes of a vmap": td.vmap(lambda x: td.cond(x > 0, dist.all_sum, td.sin, x)),
        "symbolic=False": td.jit(dist.all_sum, symbolic=False),
        "in a kernel": td.kernel.call(body, td.ShapeDtype((2,), td.float32)),
        "Use jacrev": td.jacfwd(dist.all_sum),
    }.items():
        with pytest.raises(td.TraceError, match=message):
            function(td.ones(2))
    with pytest.raises(td.ShapeError, match=f"evenly into {SIZE}"):
        dist.reduce_scatter(td.ones(SIZE + 1))


def check_the_cores_are_shared():
    assert load_backend("cpu").runtime.threads == max(usable_cores() // SIZE, 1)


if __name__ == "__main__":
    for name, check in list(globals().items()):
        if name.startswith("check_") and name in (sys.argv[1:] or [name]):
            check()
            td.synchronize()
    print("done\n", end="")
