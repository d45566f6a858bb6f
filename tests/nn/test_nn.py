import copy

import numpy as np
import pytest
import scipy.signal
import scipy.special

import treadle as td
from tests.support.helpers import close, normal, same
from treadle import nn, optim
from treadle.demo.model import GPT, Config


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


def test_containers_keep_names_and_order():
    first, second, third = (nn.Linear(1, 1, False) for _ in range(3))
    named = nn.Sequential({"z": first, "a": second})
    named.last = third
    assert list(named) == [first, second, third]
    assert list(named[1:].state_dict()) == ["a.weight", "last.weight"]
    listed = nn.ModuleList([first, second])
    listed.insert(-1, third)
    del listed[0]
    assert list(listed.named_children()) == [("0", third), ("1", second)]
    keyed = nn.ModuleDict({"z": listed, "a": first})
    assert (keyed.pop("a"), "a" in keyed, len(keyed), keyed.get_submodule("z.1")) == (first, False, 1, second)
    visited = []
    assert keyed.apply(visited.append) is keyed
    assert visited == [third, second, listed, keyed]
    for name in ("a.b", "train", 3):
        with pytest.raises(ValueError, match="needs a name"):
            keyed[name] = first


def test_a_shallow_copy_has_a_mode_of_its_own():
    norm = nn.BatchNorm1d(1)
    twin = copy.copy(norm).eval()
    twin.momentum = None
    assert (norm.training, norm.momentum, twin.weight is norm.weight) == (True, 0.1, True)


def test_a_compiled_sequence_follows_its_items():
    model = nn.Sequential(td.negative)
    run = td.jit(model)
    results = [run(3.0).item()]
    for change in (lambda: model.append(td.square), lambda: model.insert(0, nn.ReLU()), lambda: model.__delitem__(2)):
        change()
        results.append(run(3.0).item())
    assert results == [-3, 9, 9, -3]


def test_which_names_a_state_needs():
    model = nn.Sequential(nn.BatchNorm1d(1, affine=False))
    model[0].register_buffer("scratch", 1.0, persistent=False)
    assert list(model.state_dict()) == ["0.running_mean", "0.running_var", "0.num_batches_tracked"]
    assert "0.scratch" in model.buffers()
    assert model.load_state_dict({"0.running_mean": [1], "0.running_var": [2]}) == ([], [])
    assert model.load_state_dict({"0.running_mean": [3], "x": 0}, strict=False) == (["0.running_var"], ["x"])
    assert (model[0].running_mean.item(), model[0].running_var.item()) == (3, 2)


def test_the_padding_row_starts_at_zero_and_gets_no_gradient(mode):
    table = nn.Embedding(3, 1, padding_idx=-2)
    _, grads = mode(nn.value_and_grad(table, lambda indices: table(indices).sum()))(np.array([0, 1, 2, 2]))
    assert (table.weight[1].item(), grads["weight"][:, 0].tolist()) == (0, [1, 0, 2])


def test_one_hot():
    same(nn.one_hot([[2], [0]]), np.eye(3, dtype=np.int32)[[[2], [0]]])
    same(td.jit(lambda x: nn.one_hot(x, 4, dtype=td.bool))(1), np.arange(4) == 1)
    with pytest.raises(IndexError, match="label -1, but there are 3 classes"):
        nn.one_hot([0, -1], 3).tolist()


def test_max_pooling_gives_the_derivative_to_the_first_of_a_tie_and_keeps_nan(mode):
    x = np.array([[[0, 5, 1, np.nan], [5, 5, 9, 1]]], np.float32)
    value, pullback = td.vjp(mode(lambda x: nn.max_pool2d(x, 2)), x)
    same(value, np.array([[[5, np.nan]]], np.float32))
    assert pullback(np.array([[[2, 3]]], np.float32))[0].tolist() == [[[0, 2, 0, 3], [0, 0, 0, 0]]]
    slope = td.grad(lambda x: nn.max_pool1d(x, 3, padding=1).sum())(np.full((1, 2), -np.inf))
    assert slope.tolist() == [[1, 0]]
    values, indices = nn.MaxPool1d(3, 2, 1, return_indices=True)(np.array([[-128, -128, 4]], np.int8))
    assert (values.tolist(), values.dtype, indices.tolist()) == ([[-128, 4]], td.int8, [[0, 2]])


def test_max_pooling_finds_no_positions_unless_it_is_differentiated():
    graph = td.jit(nn.MaxPool2d(3, 2, 1)).trace(td.ones((2, 9, 9))).optimized_graph
    assert {node.op_type for node in graph.nodes() if node.op_type.startswith("reduce")} == {"reduce_max"}


@pytest.mark.parametrize(
    ("ours", "numpys"), [("zeros", "constant"), ("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
@pytest.mark.parametrize(("padding", "pairs"), [(((2, 0), 1), [(2, 0), (1, 1)]), ("same", [(0, 1), (1, 1)])])
def test_padding_modes_of_a_convolution(ours, numpys, padding, pairs):
    layer, x = nn.Conv2d(1, 1, (2, 3), padding=padding, padding_mode=ours), normal(4, 5)
    expected = scipy.signal.correlate(np.pad(x, pairs, numpys), layer.weight[0, 0].numpy(), "valid")
    close(layer(x[None])[0], expected + layer.bias.item())


def test_a_transposed_convolution_takes_an_output_size():
    layer = nn.ConvTranspose1d(1, 1, 2, stride=3, bias=False)
    layer.weight[...] = [1, 10]
    assert layer([[1.0, 2.0]], output_size=7).tolist() == [[1, 10, 0, 2, 20, 0, 0]]
    with pytest.raises(td.ShapeError, match=r"from \[5\] to \[7\]"):
        layer([[1.0, 2.0]], output_size=8)


def lstm_step(x, state, w_ih, w_hh, b_ih, b_hh):
    i, f, g, o = np.split(x @ w_ih.T + b_ih + state[0] @ w_hh.T + b_hh, 4, -1)
    cell = scipy.special.expit(f) * state[1] + scipy.special.expit(i) * np.tanh(g)
    return scipy.special.expit(o) * np.tanh(cell), cell


def gru_step(x, state, w_ih, w_hh, b_ih, b_hh):
    own, past = np.split(x @ w_ih.T + b_ih, 3, -1), np.split(state[0] @ w_hh.T + b_hh, 3, -1)
    r, z = (scipy.special.expit(own[n] + past[n]) for n in range(2))
    return ((1 - z) * np.tanh(own[2] + r * past[2]) + z * state[0],)


@pytest.mark.parametrize(("kind", "step"), [(nn.LSTM, lstm_step), (nn.GRU, gru_step)])
def test_recurrent_layers_in_both_directions(kind, step, mode):
    layer, x = kind(3, 4, batch_first=True, bidirectional=True), normal(2, 5, 3)
    outputs, final = mode(layer)(x)
    weights = [value.numpy() for value in layer.state_dict().values()]
    for side, times in enumerate((range(5), reversed(range(5)))):
        state = (np.zeros((2, 4)),) * 2
        for time in times:
            state = step(x[:, time], state, *weights[4 * side : 4 * side + 4])
            close(outputs[:, time, 4 * side : 4 * side + 4], state[0])
        close([part[side].numpy() for part in td.tree.leaves(final)], state)


def test_a_recurrent_layer_is_one_loop_around_one_product():
    graph = td.jit(nn.LSTM(3, 4)).trace(td.ones((50, 2, 3))).graph
    products = sorted(node.op_name.count("scan") for node in graph.nodes() if node.op_type == "matmul")
    assert products == [0, 1]


def test_multihead_attention(mode):
    layer, x = nn.MultiheadAttention(4, 2, batch_first=True), normal(2, 3, 4)
    padding = np.array([[False, False, True], [True, True, True]])
    result, weights = mode(lambda x: layer(x, x, x, padding, is_causal=True))(x)
    q, k, v = (x[0] @ layer.in_proj_weight.numpy().T).reshape(3, 3, 2, 2).transpose(1, 2, 0, 3)
    expected = scipy.special.softmax(np.where(np.tri(3) * ~padding[0], q @ k.mT / np.sqrt(2), -np.inf), -1)
    close(weights, [expected.mean(0), np.zeros((3, 3))])
    close(result, [(expected @ v).swapaxes(0, 1).reshape(3, 4) @ layer.out_proj.weight.numpy().T, np.zeros((3, 4))])


def test_dropout_inside_layers_follows_the_mode():
    td.random.seed(0)
    x, attend, recur = normal(6, 2, 4), nn.MultiheadAttention(4, 1, 0.5), nn.GRU(4, 4, 2, dropout=0.5)
    run = td.jit(lambda: (attend(x, x, x)[1], recur(x)[1]))
    weights, finals = run()
    attend.eval(), recur.eval()
    plain_weights, plain_finals = run()
    assert set(np.round((weights / plain_weights).numpy(), 4).ravel()) == {0, 2}
    assert [td.allclose(*pair, atol=1e-6).item() for pair in zip(finals, plain_finals)] == [True, False]
    channels = nn.Dropout2d()(td.ones((4, 8, 3, 3)))
    assert set(channels.sum((2, 3)).flatten().tolist()) == {0, 18}


def test_dropout_scales_a_narrow_float_without_bias():
    x = td.asarray(np.linspace(1, 2, 4000), td.bfloat16)
    dropped = nn.dropout(x, 0.1).numpy()
    same(dropped[dropped != 0], (x.astype(td.float32).numpy() / 0.9).astype(td.bfloat16)[dropped != 0])


def test_gradients_stay_finite_at_the_edges():
    for function, x in [
        (nn.normalize, [[0.0, 0.0]]),
        (nn.elu, [200.0]),
        (nn.softplus, [-200.0, 200.0]),
        (lambda x: nn.binary_cross_entropy(x, [0, 1, 1, 0]), [0.0, 1.0, 0.0, 1.0]),
        (lambda x: nn.binary_cross_entropy_with_logits(x, [0, 1]), [1e4, -1e4]),
        (lambda x: nn.kl_div(x, [0, 1]), [-np.inf, 0.0]),
    ]:
        value, gradient = td.value_and_grad(lambda x, function=function: function(x).sum())(td.asarray(x))
        assert np.isfinite([value.item(), *gradient.flatten().tolist()]).all()


ROWS, IMAGES = np.ones((2, 4), np.float32), np.ones((2, 4, 5, 5), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.BatchNorm2d(3)(IMAGES), td.ShapeError, "3 channels on axis 1"),
        (lambda: nn.batch_norm(ROWS, ROWS[0], ROWS[0], training=True), TypeError, "Pass refs"),
        (lambda: nn.batch_norm(ROWS, None, None), ValueError, "needs running statistics"),
        (lambda: nn.Conv2d(4, 3, 1, groups=2), td.ShapeError, "groups divide"),
        (lambda: nn.Conv2d(4, 3, 3, 2, "same"), ValueError, "with no stride"),
        (lambda: nn.Conv2d(4, 3, 1, 1, 5, padding_mode="reflect")(IMAGES), td.ShapeError, "cannot reflect 5"),
        (lambda: nn.max_pool2d(IMAGES, 6), td.ShapeError, "window of 6 on axis 2"),
        (lambda: nn.max_pool2d(IMAGES, 3, padding=2), ValueError, "half the kernel"),
        (lambda: nn.avg_pool2d(ROWS, 1), td.ShapeError, "then channels"),
        (lambda: nn.adaptive_avg_pool2d(IMAGES, (1, 2, 3)), ValueError, "once or 2 times"),
        (lambda: nn.GroupNorm(3, 4), td.ShapeError, "4 channels into 3"),
        (lambda: nn.group_norm(IMAGES, 2, [1.0]), td.ShapeError, "weight for each channel"),
        (lambda: nn.linear(ROWS, ROWS, ROWS[:, :1]), td.ShapeError, r"bias of shape \(2,\)"),
        (lambda: nn.Embedding(3, 2, 3), IndexError, "padding_idx=3"),
        (lambda: nn.Softmax()(IMAGES), ValueError, "needs dim"),
        (lambda: nn.LSTM(3, 2)(ROWS), td.ShapeError, r"\(seq, batch, 3\)"),
        (lambda: nn.LSTM(4, 2)(ROWS, ROWS[:, :2]), td.ShapeError, r"state of shape \(1, 2\) and \(1, 2\)"),
        (lambda: nn.GRU(4, 2, proj_size=1), ValueError, "Only an LSTM"),
        (lambda: nn.MultiheadAttention(4, 3), td.ShapeError, "4 features into 3 heads"),
        (lambda: nn.MultiheadAttention(4, 2)(ROWS, ROWS, ROWS[:1]), td.ShapeError, "a value for each key"),
        (lambda: nn.MultiheadAttention(4, 2)(ROWS, ROWS, ROWS, [0, 1]), td.DTypeError, "boolean or a float"),
        (lambda: nn.cross_entropy(ROWS, [0, 1], [1.0]), td.ShapeError, "each of 4 classes"),
        (lambda: nn.nll_loss(ROWS, [0.0, 1.0]), td.DTypeError, "integer labels"),
        (lambda: nn.mse_loss([0.0], [1j]), td.DTypeError, "real numbers"),
        (lambda: optim.SGD(nn.Linear(1, 1)), TypeError, "such as model.parameters"),
        (lambda: nn.l1_loss(ROWS, ROWS[0]), td.ShapeError, "equal shapes"),
        (lambda: nn.binary_cross_entropy(ROWS[0], ROWS[0], ROWS), td.ShapeError, "weights that broadcast"),
        (lambda: nn.MSELoss(reduce=False), TypeError, "MSELoss got an unexpected keyword"),
        (lambda: nn.interpolate(IMAGES), ValueError, "either size or scale_factor"),
        (lambda: nn.interpolate(IMAGES, 3, mode="trilinear"), td.ShapeError, "3 axes"),
        (lambda: nn.interpolate(IMAGES, scale_factor=0.1), td.ShapeError, "cannot scale"),
        (lambda: nn.init.zeros_(td.ones(2)), TypeError, "Parameter or a Ref"),
        (lambda: optim.SGD({"w": nn.Parameter(0.0)}, nesterov=True), ValueError, "needs some momentum"),
    ],
)
def test_bad_arguments_name_the_fault_and_the_line(call, error, message):
    with pytest.raises(error, match=message) as raised:
        call()
    assert "(test_nn.py:" in str(raised.value)


def test_registering_resetting_and_loading_in_part():
    norm = nn.BatchNorm1d(2)
    norm.register_parameter("extra", nn.Parameter(td.ones(2)))
    with pytest.raises(TypeError, match=r"needs an nn\.Parameter"):
        norm.register_parameter("plain", td.ones(2))
    norm(normal(5, 2))
    norm.reset_running_stats()
    assert [ref.tolist() for ref in norm.buffers().values()] == [[0, 0], [1, 1], 0]
    passed_over = norm.load_state_dict(nn.BatchNorm1d(2).state_dict() | {"other": td.ones(1)}, strict=False)
    assert (passed_over.missing_keys, passed_over.unexpected_keys) == (["extra"], ["other"])


def test_the_mask_of_what_follows():
    same(nn.Transformer.generate_square_subsequent_mask(3), np.triu(np.full((3, 3), -np.inf, np.float32), 1))


def test_cosine_similarity_of_zero_huge_and_broadcast_vectors():
    x = np.float32([[0, 0], [3e30, 4e30], [3, 4]])
    close(nn.cosine_similarity(x, [1.0, 0.0]), [0, 0.6, 0.6])
    close(nn.CosineSimilarity()(x, [[2.0]]), np.array([0, 1.4, 1.4]) / 2**0.5)
    assert td.isfinite(td.grad(lambda x: nn.cosine_similarity(x, [1.0, 0.0]).sum())(x)).all()
    with pytest.raises(td.ShapeError, match="broadcast together"):
        nn.cosine_similarity(x, x.T)
