import copy

import numpy as np
import pytest
import scipy.special
from gpt import GPT, Config
from helpers import close, normal, same

import treadle as td
from treadle import nn, optim


class Tied(nn.Module):
    def __init__(self):
        self.first = nn.Linear(3, 3)
        self.rest = [nn.Linear(3, 3, bias=False)]
        self.rest[0].weight = self.first.weight
        self.register_buffer("calls", 0)

    def forward(self, x):
        self.calls += 1
        return self.rest[0](self.first(x))


def test_shared_parameters_appear_once_and_their_gradients_add(mode):
    model, x = Tied(), normal(2, 3)
    assert list(model.parameters()) == ["first.weight", "first.bias"]
    assert list(model.state_dict()) == ["calls", "first.weight", "first.bias", "rest.0.weight"]
    _, grads = mode(nn.value_and_grad(model, lambda x: model(x).sum()))(x)
    w, b, ones = model.first.weight.numpy(), model.first.bias.numpy(), np.ones((2, 3))
    close(grads["first.weight"], ones.T @ (x @ w.T + b) + (ones @ w).T @ x)
    assert model.calls.item() == 1


def test_a_bad_state_changes_nothing():
    model = nn.Linear(2, 2)
    before = model.weight.numpy()
    with pytest.raises(td.ShapeError, match=r"bias has the shape \(2,\)"):
        model.load_state_dict({"weight": np.ones((2, 2)), "bias": np.ones(3)})
    with pytest.raises(KeyError, match=r"lacks \['bias'\], and has \['other'\]"):
        model.load_state_dict({"weight": np.ones((2, 2)), "other": 1})
    with pytest.raises(TypeError, match=r"weight\[...\] = value"):
        model.weight = model.weight * 2
    same(model.weight, before)


def test_a_compiled_function_follows_mode_weights_and_freezing():
    model = nn.Sequential(nn.Linear(1, 200), nn.Dropout(0.5))
    forward, gradients = td.jit(model), td.jit(nn.value_and_grad(model, lambda x: model(x).sum()))
    model.load_state_dict({"0.weight": np.ones((200, 1)), "0.bias": np.zeros(200)})
    assert set(forward(td.ones(1)).tolist()) == {0, 2}
    model.eval()
    model[0].weight *= 3
    assert set(forward(td.ones(1)).tolist()) == {3}
    assert list(gradients(td.ones(1))[1]) == ["0.weight", "0.bias"]
    model[0].bias.requires_grad = False
    assert list(gradients(td.ones(1))[1]) == ["0.weight"]


def test_functional_call_and_deepcopy_leave_the_module_alone():
    model, x = Tied(), normal(3)
    state, biases = model.state_dict(), normal(4, 3)
    ensemble = td.vmap(lambda bias: nn.functional_call(model, {"first.bias": bias}, x))(biases)
    w = state["first.weight"].numpy()
    close(ensemble, (x @ w.T + biases) @ w.T)
    twin = copy.deepcopy(model)
    twin.first.weight += 1
    assert twin.rest[0].weight is twin.first.weight
    td.tree.map(lambda now, then: same(now, then.numpy()), model.state_dict(), state)


def test_attention_masks():
    q, k, v = (normal(1, 1, 2, 4, seed=seed) for seed in range(3))
    keep = np.array([[False, True], [False, False]])
    for mask in (keep, np.where(keep, 0, -np.inf).astype(np.float32)):
        close(nn.attention(q, k, v, mask)[0, 0], [v[0, 0, 1], np.zeros(4)])
        assert np.isfinite(td.grad(lambda q, mask=mask: nn.attention(q, k, v, mask).sum())(q)).all()


def test_cross_entropy_options():
    logits, labels = normal(2, 5, 3), np.array([[1, -100, 4], [0, 2, -100]])
    scores = scipy.special.log_softmax(logits, 1)
    picked = -np.take_along_axis(scores, np.maximum(labels, 0)[:, None], 1)[:, 0]
    counted = labels >= 0
    close(nn.cross_entropy(logits, labels, reduction="none"), picked * counted)
    close(nn.cross_entropy(logits.swapaxes(1, 2), labels, axis=-1), picked[counted].mean())
    close(
        nn.cross_entropy(logits, labels, label_smoothing=0.1),
        (0.9 * picked - 0.1 * scores.mean(1))[counted].mean(),
    )
    close(nn.cross_entropy(logits, np.exp(scores), reduction="sum"), -(np.exp(scores) * scores).sum())


def adam(w, grads, rate, coupled, decoupled):
    m = v = 0
    for t, g in enumerate(grads, 1):
        g = g + coupled * w
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        w = w * (1 - rate * decoupled) - rate * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return w


def nesterov(w, grads):
    velocity = 0
    for g in grads:
        velocity = 0.9 * velocity + g
        w = w - 0.1 * (g + 0.9 * velocity)
    return w


@pytest.mark.parametrize(
    ("make", "oracle"),
    [
        (lambda p: optim.SGD(p, 0.1), lambda w, grads: w - 0.1 * grads.sum(0)),
        (lambda p: optim.SGD(p, 0.1, 0.9, nesterov=True), nesterov),
        (lambda p: optim.Adam(p, 0.1, weight_decay=0.2), lambda w, grads: adam(w, grads, 0.1, 0.2, 0)),
        (lambda p: optim.AdamW(p, 0.1), lambda w, grads: adam(w, grads, 0.1, 0, 0.01)),
        (
            lambda p: optim.AdamW([{"params": p, "lr": 0.3, "weight_decay": 0}]),
            lambda w, grads: adam(w, grads, 0.3, 0, 0),
        ),
    ],
)
def test_optimizers(make, oracle, mode):
    start, grads = normal(5, dtype=np.float64), normal(4, 5, dtype=np.float64)
    parameter = nn.Parameter(start)
    step = mode(make({"w": parameter}).step)
    for grad in grads:
        step({"w": grad})
    close(parameter, oracle(start, grads), 1e-12)


def test_learning_rates():
    parameter = nn.Parameter(0.0)
    optimizer = optim.SGD({"w": parameter}, 1.0)
    step = td.jit(lambda: optimizer.step({"w": -1.0}))
    step()
    optimizer.lr = 10.0
    step()
    assert (parameter.item(), optimizer.lr, step.cache_info().traces) == (11, 10, 1)
    optimizer.lr = lambda count: 100 * count
    step()
    assert parameter.item() == 211
    schedule = optim.join_schedules([optim.linear_schedule(0, 1, 2), optim.cosine_decay(1, 4, 0.5)], [2])
    close([schedule(count).item() for count in (0, 1, 2, 4, 6, 9)], [0, 0.5, 1, 0.75, 0.5, 0.5])


def test_clip_grad_norm():
    grads, norm = optim.clip_grad_norm({"a": td.asarray([3.0]), "b": td.asarray([4.0])}, 1)
    close([norm.item(), grads["a"].item(), grads["b"].item()], [5, 0.6, 0.8])


def test_gpt_gradient_matches_finite_differences():
    td.random.seed(0)
    model, windows = GPT(Config(11, 6, 8, 2, 2)), np.random.default_rng(0).integers(11, size=(3, 7))
    for _, module in model.named_modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, nn.Parameter):
                setattr(module, name, nn.Parameter(value.astype(td.float64)))
    _, grads = td.jit(nn.value_and_grad(model, model.loss))(windows)
    start, loss = model.state_dict(), td.jit(model.loss)
    for name, gradient in grads.items():
        direction, losses = normal(*gradient.shape, dtype=np.float64), []
        for sign in (1, -1):
            model.load_state_dict(start | {name: start[name] + sign * 1e-6 * direction})
            losses.append(loss(windows).item())
        assert (gradient * direction).sum().item() == pytest.approx((losses[0] - losses[1]) / 2e-6, abs=1e-7)


def test_a_compiled_function_follows_replaced_members():
    model, run = nn.Sequential(nn.Linear(1, 1)), td.jit(lambda model, x: model(x))
    run(model, td.ones(1))
    model[0].weight, model[0].bias = nn.Parameter([[5.0]]), None
    assert run(model, td.ones(1)).tolist() == [5]
    with pytest.raises(TypeError, match="neither trained nor saved"):
        model[0].weight = np.ones((1, 1))


def test_switching_mode_inside_a_compiled_function_traces_once():
    dropout = nn.Dropout(0.5)
    evaluate = td.jit(lambda x: (dropout.eval()(x), dropout.train())[0])
    assert [evaluate(1.0).item() for _ in range(3)] == [1, 1, 1]
    assert evaluate.cache_info().traces == 1


def test_a_copied_optimizer_trains_the_copied_model():
    model = nn.Linear(2, 2)
    optimizer = optim.Adam(model.parameters(), 0.5)
    optimizer.step(model.state_dict())
    twin, its_optimizer = copy.deepcopy((model, optimizer))
    before = model.weight.numpy()
    its_optimizer.step(model.state_dict())
    same(model.weight, before)
    optimizer.step(model.state_dict())
    same(twin.weight, model.weight.numpy())
