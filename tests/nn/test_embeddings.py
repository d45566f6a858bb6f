"""Embedding bags, sparse gradients, and the optimisers that visit only the rows that were looked up."""

import itertools
import pickle

import numpy as np
import pytest

import treadle as td
from tests.support import onnx_runs
from tests.support.helpers import close, normal, reference, same
from treadle import nn, optim

N, D = 20_000, 8
SMALL = np.round(normal(6, 5, dtype=np.float64))  # with ties
FLAT, OFFSETS = np.array([1, 4, 1, 2, 2, 5, 0, 2, 3]), np.array([0, 3, 3, 5, 9])


def pooled(table, bags, mode, padding=None, factors=None):
    """Each bag's result, and the gradient of the results' product with `normal` noise. A bag lists places in FLAT."""
    results, gradient = np.zeros((len(bags), table.shape[1])), np.zeros_like(table)
    for result, bag, noise in zip(results, bags, normal(*results.shape)):
        if bag := [place for place in bag if FLAT[place] != padding]:
            rows = table[FLAT[bag]]
            shares = np.ones((len(bag), 1)) if factors is None else factors[bag, None]
            shares = np.arange(len(bag))[:, None] == rows.argmax(0) if mode == "max" else shares
            shares = shares / len(bag) if mode == "mean" else shares
            result[:] = (shares * rows).sum(0)
            np.add.at(gradient, FLAT[bag], shares * noise)
    return results, gradient


FORMS = {
    "matrix": (FLAT.reshape(3, 3), None, False, [0, 3, 6, 9]),
    "offsets": (FLAT, OFFSETS, False, [*OFFSETS, 9]),
    "last offset": (FLAT, OFFSETS, True, OFFSETS),
    "an early last offset": (FLAT, OFFSETS[:4], True, OFFSETS[:4]),
}


@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("how", ["sum", "mean", "max", "weighted"])
@pytest.mark.parametrize("form", FORMS)
def test_bags_and_their_gradients(form, how, padding):
    ids, offsets, has_end, ends = FORMS[form]
    factors, mode = (normal(9, dtype=np.float64), "sum") if how == "weighted" else (None, how)
    expected = pooled(SMALL, list(itertools.starmap(range, itertools.pairwise(ends))), mode, padding, factors)
    options = {"mode": mode, "padding_idx": padding, "include_last_offset": has_end, "sparse": bool(padding)}
    options["per_sample_weights"] = None if factors is None else factors.reshape(ids.shape)

    def both(table, ids, offsets):
        result, pullback = td.vjp(lambda table: nn.embedding_bag(ids, table, offsets, **options), table)
        return result, *pullback(normal(*expected[0].shape).astype(np.float64))

    with reference():
        lazy = both(SMALL, ids, offsets)
    for found in (lazy, td.jit(both)(SMALL, ids, offsets)):
        close(found[0], expected[0], 1e-6)
        close(found[1], expected[1], 1e-6)


@pytest.mark.parametrize("how", ["mean", "max"])
def test_bags_at_dynamic_sizes_in_batches_and_in_onnx(how):
    def bag(ids, offsets):
        return nn.embedding_bag(ids, SMALL, offsets, mode=how)

    dynamic = td.jit(bag, dynamic=True)
    for length, offsets in [(9, [0, 3, 3, 5]), (7, [0, 2]), (4, [0, 1, 4])]:
        expected = pooled(SMALL, list(itertools.starmap(range, itertools.pairwise([*offsets, length]))), how)[0]
        close(dynamic(FLAT[:length], np.array(offsets)), expected)
    assert dynamic.cache_info().traces == 1
    close(onnx_runs.exported(bag, FLAT[:4], np.array(offsets))[0], expected)
    close(td.vmap(bag, (None, 0))(FLAT[:4], np.array([[0, 0, 0], offsets]))[1], expected)


def test_empty_and_narrow_bags():
    none = np.zeros(0, int)
    same(nn.embedding_bag(none, SMALL, [0, 0], mode="max"), np.zeros((2, 5)))
    same(nn.embedding_bag(none.reshape(2, 0), SMALL), np.zeros((2, 5)))
    same(nn.embedding_bag(none, SMALL, none), np.zeros((0, 5)))
    ones = td.ones((2, 3), td.bfloat16)  # whose own sum would stop at 256
    same(nn.embedding_bag(np.zeros(512, int), ones, [0], mode="sum"), np.full((1, 3), 512, td.bfloat16))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        (([0, 6], SMALL, [0]), {}, IndexError, "Index 6"),
        (([[0, -1]], SMALL), {"padding_idx": -1}, IndexError, "Index -1"),
        ((FLAT, SMALL, [0, 10]), {}, IndexError, "offset 10"),
        ((FLAT, SMALL, [1, 2]), {}, ValueError, r"offsets\[0\]"),
        ((FLAT, SMALL, [0, 4, 3]), {"mode": "max"}, ValueError, r"offsets\[2\]"),
        ((FLAT, SMALL), {}, td.ShapeError, "no offsets"),
        (([[0]], SMALL, [0]), {}, td.ShapeError, "and offsets"),
        ((FLAT, SMALL, [[0]]), {}, td.ShapeError, "vector of offsets"),
        ((FLAT, SMALL, [0.0]), {}, td.DTypeError, "integer"),
        (([[0]], SMALL), {"mode": "min"}, ValueError, "mode"),
        (([[0]], SMALL), {"per_sample_weights": [[1.0]]}, ValueError, "only with"),
        (([[0]], SMALL), {"per_sample_weights": [1.0], "mode": "sum"}, td.ShapeError, "per_sample_weights"),
    ],
)
def test_bad_bags(arguments, options, error, words, mode):
    with pytest.raises(error, match=f"(?s){words}.*test_embeddings.py"):
        td.eval(mode(lambda *xs: nn.embedding_bag(*xs, **options))(*map(np.array, arguments)))


@pytest.mark.parametrize("how", ["sum", "mean", "max"])
@pytest.mark.parametrize("has_offsets", [False, True])
def test_a_bag_stores_none_of_its_rows(how, has_offsets):
    bag, ids = nn.EmbeddingBag(100, 64, mode=how, padding_idx=0), np.ones((16, 100), int)
    arguments = (ids.ravel(), np.arange(16) * 100) if has_offsets else (ids,)
    assert td.jit(bag).trace(*arguments).peak_memory < ids.size * 64


#: Row 7 has duplicates. Later, row 3 is looked up for a gradient of zero, and those of row 7 cancel.
STEPS = [
    (np.array([7, 3, 7, 0]), normal(4, D)),
    (np.array([3, 7, 7, N - 1]), normal(1, D) * np.float32([[0], [1], [-1], [2]])),
    (np.array([5, 5, 0, 5]), normal(4, D, seed=1)),
]


def trained(rule, steps=STEPS, lr=0.1):
    """By NumPy, in the rows that were looked up."""
    weight = normal(N, D).astype(float)
    mean, square = np.zeros((2, N, D))
    for step, (ids, slopes) in enumerate(steps, 1):
        for row in set(ids):
            g = slopes[ids == row].sum(0)
            if rule is optim.SparseAdam:
                mean[row], square[row] = 0.9 * mean[row] + 0.1 * g, 0.999 * square[row] + 0.001 * g * g
                g = np.sqrt(1 - 0.999**step) / (1 - 0.9**step) * mean[row] / (np.sqrt(square[row]) + 1e-8)
            elif rule is optim.Adagrad:
                square[row] += g * g
                g = g / (np.sqrt(square[row]) + 1e-10)
            weight[row] -= lr * g
    return weight


def training(rule, sparse=True, dtype=td.float32, **options):
    table = nn.Embedding(N, D, sparse=sparse, dtype=dtype, **options)
    table.weight[...] = normal(N, D)
    return table, rule(table.parameters(), lr=0.1)


def gradients(table, ids, slopes, forward=None):
    """The table is looked up twice."""
    forward = forward or table
    loss = lambda: (forward(ids[:2]) * slopes[:2]).sum() + (forward(ids[2:]) * slopes[2:]).sum()  # noqa: E731
    return nn.value_and_grad(table, loss)()


def stepper(table, optimizer, way):
    def step(ids, slopes):
        loss, grads = find(ids, slopes)
        if way == "NumPy":
            grads = {name: grad.numpy() for name, grad in grads.items()}
        if way.startswith("clipped"):
            grads, _ = optim.clip_grad_norm(grads, 1000.0)
        (td.jit(optimizer.step) if way == "two jits" else optimizer.step)(grads)
        return loss

    forward = td.jit(table) if way == "jitted forward" else None
    find = lambda ids, slopes: gradients(table, ids, slopes, forward)  # noqa: E731
    find = td.jit(find) if way == "two jits" else find
    return td.jit(step) if way.endswith("jit") else step


SPARSE_WAYS = ["lazy", "jit", "clipped", "clipped under jit", "jitted forward"]
RULES = [optim.SGD, optim.Adagrad, optim.SparseAdam]


@pytest.mark.parametrize("way", [*SPARSE_WAYS, "two jits", "NumPy"])
@pytest.mark.parametrize("rule", RULES)
def test_every_way_of_stepping_agrees_and_a_visible_gradient_stays_small(rule, way):
    table, optimizer = training(rule, sparse=rule is optim.SparseAdam or way == "jitted forward")
    step, losses = stepper(table, optimizer, way), []
    for number, (ids, slopes) in enumerate(STEPS):
        if number == 1:  # the state has its memory by now
            td.synchronize()
            td.reset_peak_memory()
            before = td.get_active_memory()
        losses.append(step(ids, slopes))
    td.synchronize()
    assert (td.get_peak_memory() - before < N * D) == (way in SPARSE_WAYS)
    close(table.weight, trained(rule), 1e-6)
    close(losses[0], (normal(N, D)[STEPS[0][0]] * STEPS[0][1]).sum())


def test_a_sparse_gradient_is_an_ordinary_array_with_marks():
    table, _ = training(optim.SGD, padding_idx=N - 1)
    ids, slopes = STEPS[1]

    def find(ids):
        return gradients(table, ids, slopes)[1]["weight"]

    def looped(ids):
        step = lambda total, x: (total + table(x[0]) @ x[1], None)  # noqa: E731
        return nn.value_and_grad(table, lambda: td.scan(step, td.zeros(()), (ids, slopes))[0])()[1]["weight"]

    with reference():
        by_numpy = find(ids).numpy()
    for found in (by_numpy, find(ids), looped(ids), td.vmap(find)(ids[None])[0], onnx_runs.exported(find, ids)[0]):
        same(found, np.zeros((N, D), np.float32))
        assert np.argwhere(np.signbit(np.asarray(found))).tolist() == [[3, 0], [7, 0]]


def test_without_the_flag_a_row_whose_gradient_is_zero_is_skipped(mode):
    table, optimizer = training(optim.SparseAdam, sparse=False)
    step = mode(stepper(table, optimizer, "lazy"))
    for ids, slopes in STEPS:
        step(ids, slopes)
    close(table.weight, trained(optim.SparseAdam, [STEPS[0], [x[3:] for x in STEPS[1]], STEPS[2]]), 1e-6)


@pytest.mark.parametrize("rule", RULES)
def test_a_narrow_table_is_updated_in_place(rule):
    table, optimizer = training(rule, dtype=td.bfloat16)
    step = stepper(table, optimizer, "jit")
    step(*STEPS[0])
    close(table.weight, trained(rule, STEPS[:1]), 1e-2)
    assert "copies that remain: 0" in (text := step.trace(*STEPS[0]).explain())
    assert int(text.split("of which ")[1].split()[0].replace(",", "")) < N * D / 4


def test_lazy_steps_on_any_number_of_lookups_share_a_trace():
    table, optimizer = training(optim.SGD)
    steps = [(np.arange(count) // 2, normal(count, D)) for count in (4, 5, 9)]
    for ids, slopes in steps:
        optimizer.step(gradients(table, ids, slopes)[1])
    close(table.weight, trained(optim.SGD, steps), 1e-6)
    assert optimizer._compiled_step.cache_info().traces == 1


@pytest.mark.parametrize("way", ["lazy", "jit"])
@pytest.mark.parametrize("rule", [optim.SGD, optim.SparseAdam])
def test_a_failed_step_loses_nothing_and_the_state_can_be_saved(rule, way, tmp_path):
    table, optimizer = training(rule)
    step = stepper(table, optimizer, way)
    step(*STEPS[0])
    with pytest.raises(IndexError, match=f"(?s)Index {N} is out of range.*test_embeddings.py"):
        step(np.array([1, 2, 3, N]), STEPS[0][1]).item()
    td.synchronize()
    step(*STEPS[1])
    td.save(path := tmp_path / "state.safetensors", optimizer.state_dict())
    table = pickle.loads(pickle.dumps(table))
    optimizer = rule(table.parameters())
    optimizer.load_state_dict(td.load(path))
    stepper(table, optimizer, way)(*STEPS[2])
    close(table.weight, trained(rule), 1e-6)


def test_a_dumped_step_goes_on_training(tmp_path):
    table, optimizer = training(optim.SparseAdam)
    program = stepper(table, optimizer, "jit").trace(*STEPS[0])
    program.dump(tmp_path / "step.safetensors")
    loaded = td.load_program(tmp_path / "step.safetensors")
    for ids, slopes in STEPS:
        loaded(ids, slopes)
    (name,) = (name for name in loaded.parameters if name.endswith("weight"))
    close(loaded.parameters[name], trained(optim.SparseAdam), 1e-6)


def test_sparse_adam_takes_any_real_parameter():
    parameters = {"scalar": nn.Parameter(1.0), "vector": nn.Parameter([1.0, 1.0])}
    optim.SparseAdam(parameters, lr=0.5).step({"scalar": td.asarray(2.0), "vector": td.asarray([0.0, -3.0])})
    close([parameters["scalar"].item(), *parameters["vector"].tolist()], [0.5, 1, 1.5])
    with pytest.raises(td.DTypeError, match="complex"):
        optim.SparseAdam({"z": nn.Parameter(1j)})
    with pytest.raises(ValueError, match="betas"):
        optim.SparseAdam(parameters, betas=(0.9, 1))


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("rule", "how"), [*itertools.product(["SGD", "Adagrad", "SparseAdam"], [None, "sum", "mean"]), ("SGD", "max")]
)
def test_training_beside_pytorch(rule, how, mode):
    import torch

    options = {"sparse": how != "max", "padding_idx": 4} | ({"mode": how} if how else {})
    ours, theirs = (getattr(x, "EmbeddingBag" if how else "Embedding")(N, D, **options) for x in (nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    optimizer, peer = getattr(optim, rule)(ours.parameters(), 0.1), getattr(torch.optim, rule)(theirs.parameters(), 0.1)

    @mode
    def step(slopes, *inputs):
        optimizer.step(nn.value_and_grad(ours, lambda: (ours(*inputs) * slopes).sum())()[1])

    rng = np.random.default_rng(0)
    for _ in range(5):
        inputs = [rng.integers(0, 12, 9), OFFSETS, normal(9)][: {None: 1, "sum": 3}.get(how, 2)]
        count = 5 if how else 9
        slopes = np.float32(rng.standard_normal((count, D)) * rng.integers(0, 2, (count, 1)))
        step(slopes, *inputs)
        peer.zero_grad()
        (theirs(*map(torch.tensor, inputs)) * torch.tensor(slopes)).sum().backward()
        peer.step()
    close(ours.weight, theirs.weight.detach(), 1e-6)
