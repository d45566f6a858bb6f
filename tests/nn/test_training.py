"""What compiled steps follow, and what survives saving, copying and converting."""

import copy
import pickle

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, run_python, same
from treadle import nn, optim


def network():
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 1))
    rate = optim.join_schedules([optim.linear_schedule(0.01, 0.05, 4), optim.cosine_decay(0.05, 200)], [4])
    return model, optim.AdamW(model.parameters(), rate)


def compiled_step(model, optimizer, dtype=td.float32):
    """It draws its own batch."""

    def loss():
        x = td.random.normal((32, 3), dtype=dtype)
        return nn.mse_loss(model(x)[:, 0], x[:, 0] - x[:, 1])

    def step():
        value, grads = nn.value_and_grad(model, loss)()
        optimizer.step(grads)
        return value

    return td.jit(step)


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "random": td.random.get_state()}


def restore(model, optimizer, state):
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    td.random.set_state(state["random"])


def state_after(step, model, optimizer):
    for _ in range(3):
        step()
    return td.tree.map(td.Array.numpy, state_of(model, optimizer))


def test_training_resumes_with_the_same_bits_in_a_fresh_process(tmp_path):
    pair, path = network(), str(tmp_path / "run.safetensors")
    step = compiled_step(*pair)
    td.save(path, state_after(step, *pair))
    run_python(f"""
        from tests.nn.test_training import *
        pair = network()
        restore(*pair, td.load({path!r}))
        td.save({path!r}, state_after(compiled_step(*pair), *pair))
    """)
    td.tree.map(same, td.load(path), state_after(step, *pair))


def test_loading_a_state_rewinds_a_compiled_step():
    pair = network()
    step = compiled_step(*pair)
    start, expected = state_after(step, *pair), state_after(step, *pair)
    restore(*pair, start)
    td.tree.map(same, state_after(step, *pair), expected)
    assert (step.cache_info().traces, expected["model"]["1.num_batches_tracked"]) == (1, 6)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_duplicate_trains_apart_and_alike(duplicate):
    pair = network()
    step = compiled_step(*pair)
    start, twins = state_after(step, *pair), duplicate(pair)
    expected = state_after(compiled_step(*twins), *twins)
    td.random.set_state(start["random"])
    td.tree.map(same, state_of(*pair), start)
    td.tree.map(same, state_after(step, *pair), expected)


def test_batch_norm_follows_its_mode_and_momentum_when_compiled():
    norm, x = nn.BatchNorm1d(2, momentum=1.0), normal(5, 2)
    run = td.jit(norm)
    close(run(x), (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5))
    norm.eval()
    close(run(x + 1), (x + 1 - x.mean(0)) / np.sqrt(x.var(0, ddof=1) + 1e-5))
    norm.train().momentum = None
    run(x + 4)
    close(norm.running_mean, x.mean(0) + 2)
    with pytest.raises(td.ShapeError, match="call eval"):
        norm(x[:1])
    assert norm.num_batches_tracked.item() == 2


def test_each_group_follows_its_rate_when_compiled():
    a, b = nn.Parameter(0.0), nn.Parameter(0.0)
    optimizer = optim.SGD([{"params": {"a": a}}, {"params": {"b": b}, "lr": 2.0}], 1.0)
    step = td.jit(lambda: optimizer.step({"a": -1.0, "b": -1.0}))
    step()
    optimizer.lr = 10.0
    step()
    optimizer.param_groups[1]["lr"] *= 100
    step()
    assert (a.item(), b.item(), step.cache_info().traces) == (21, 204, 1)
    with pytest.raises(TypeError, match="Only lr"):
        optimizer.param_groups[0]["momentum"] = 0.9
    with pytest.raises(ValueError, match="rate of its own"):
        optim.SGD([{"params": {"a": a}, "lr": 1.0}, {"params": {"b": b}, "lr": 2.0}]).lr = 3.0


def test_exponential_decay():
    close([optim.exponential_decay(2, 0.25, 2)(count).item() for count in range(4)], [2, 1, 0.5, 0.25])
    close([optim.exponential_decay(2, 0.25, 2, staircase=True)(count).item() for count in range(4)], [2, 2, 0.5, 0.5])


@pytest.mark.parametrize("dtype", [td.float16, td.bfloat16])
def test_a_compiled_step_goes_on_training_a_narrowed_model(dtype):
    td.random.seed(0)
    model, optimizer = network()
    step = compiled_step(model, optimizer, dtype)
    first = step().item()
    model.to(dtype)
    losses = [step() for _ in range(150)]
    assert losses[-1].dtype == dtype
    assert td.stack(losses[-20:]).mean().item() < first / 5
    assert {ref.dtype for ref in model.state_dict().values()} == {dtype, td.int64}
    assert optimizer.state_dict()["0.weight.exp_avg_sq"].dtype == td.float32


@pytest.mark.parametrize("dtype", [td.float16, td.bfloat16])
def test_narrow_layers_accumulate_in_float32(dtype):
    linear, ones = nn.Linear(4096, 2, False, dtype=dtype), td.ones((2, 4096), dtype)
    nn.init.ones_(linear.weight)
    same(linear(ones), np.full((2, 2), 4096, dtype))
    signs = np.tile([[1], [-1]], (2048, 1))  # 300 squared is beyond float16
    same(nn.BatchNorm1d(1, dtype=dtype)(td.asarray(300 * signs + 300, dtype)), signs.astype(dtype))

    counter = nn.RNN(1, 1, nonlinearity="relu", bias=False, dtype=dtype)
    counter.load_state_dict({"weight_ih_l0": [[1.0]], "weight_hh_l0": [[1.0]]})
    same(counter(ones[0, :, None])[1], np.full((1, 1), 4096, dtype))


def test_nothing_keeps_using_the_weights_from_before_a_conversion():
    model, x = nn.Linear(1, 1, False), td.ones(1)
    optimizer, direct, called = optim.SGD(model.parameters(), 1.0), td.jit(lambda: model.weight * 1), td.jit(model)
    model.weight[...] = 5
    program = called.trace(x)
    optimizer.step({"weight": [[1.0]] * x})
    captured = td.jit(lambda weight=model.weight: weight * 1)
    assert direct().item() == captured().item() == 4
    assert model.to(td.cpu, td.float32) is model
    assert program(x).item() == 4
    model.to(td.float16).to(dtype="float32")
    optimizer.step({"weight": [[1.0]] * x})
    assert called(x).item() == direct().item() == 3
    for stale in (captured, lambda: program(x)):
        with pytest.raises(td.TraceError, match=r"Module\.to has converted"):
            stale()


def test_conversion_keeps_ties_and_frees_the_old_weights():
    model = nn.Sequential(nn.Linear(512, 512, False), nn.Linear(512, 512, False))
    model[1].weight = model[0].weight.requires_grad_(False)
    run = td.jit(model)
    td.eval(run(td.ones(512)), model.state_dict())
    before = td.get_active_memory()
    model.to(td.float16)
    td.synchronize()
    assert td.get_active_memory() <= before - 512 * 512 * 2
    assert model[1].weight is model[0].weight
    assert (model[1].weight.dtype, model[1].weight.requires_grad) == (td.float16, False)


def test_conversions_that_are_refused():
    model = nn.Linear(1, 1)
    optimizer = optim.Adam(model.parameters())
    with pytest.raises(td.DTypeError, match="floating-point"):
        model.to(td.int32)
    with pytest.raises(TypeError, match=r"td\.cpu or td\.gpu"):
        model.to("cuda")
    with pytest.raises(td.TraceError, match="inside a transform"):
        td.jit(lambda: model.to(td.float16).weight)()
    assert model.weight.dtype == td.float32
    model.to(td.float64)
    with pytest.raises(td.DTypeError, match="Make a new optimiser"):
        optimizer.step(model.state_dict())
