"""Layers, losses and optimisers beside PyTorch's: the same arguments, state, values and gradients."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, same
from treadle import nn, optim

pytestmark = pytest.mark.peer


@pytest.fixture
def torch():
    import torch

    return torch


def case(name, *args, inputs, call=None, **options):
    """`inputs` is a tree with a shape, as a list, for each float argument. `call` has the further arguments."""
    shown = [
        *map(str, args),
        *(f"{key}={value}" for key, value in options.items() if np.ndim(value) == 0),
        *(call or ()),
    ]
    return pytest.param(name, args, options, inputs, call or {}, id=f"{name}({','.join(shown)})")


def drawn(inputs, rng):
    if isinstance(inputs, tuple):
        return tuple(drawn(part, rng) for part in inputs)
    return rng.standard_normal(inputs) if isinstance(inputs, list) else inputs


def chances(*shape):
    return np.random.default_rng(0).uniform(0.05, 0.95, shape)


def hidden(*shape):
    """A mask that leaves the first key visible."""
    return (normal(*shape) > 0.3) & (np.arange(shape[-1]) > 0)


X, IMAGE, VOLUME = [3, 4, 7], [2, 4, 7, 6], [2, 4, 5, 4, 6]
WIDE, PAIR = 4 * normal(3, 4, 7, dtype=np.float64), ([3, 4], [3, 4])
LABELS, WEIGHT = np.array([[1, -100, 3], [0, 2, 2]]), np.array([0.5, 2, 1, 3])
CROSS = ([3, 2, 8], [5, 2, 8], [5, 2, 8])
CASES = [
    *(case(n, inputs=(WIDE,)) for n in "ReLU ReLU6 SiLU Mish Sigmoid Tanh Hardsigmoid Hardswish GELU".split()),
    *(case(n, inputs=(X,)) for n in "LeakyReLU ELU PReLU Identity Flatten".split()),
    case("GELU", "tanh", inputs=(X,)),
    case("Softplus", 2.0, 3.0, inputs=(WIDE,)),
    case("PReLU", 4, inputs=(X,)),
    case("Softmax", 1, inputs=(X,)),
    case("LogSoftmax", 0, inputs=(X,)),
    case("Unflatten", 1, (2, -1), inputs=(X,)),
    case("Linear", 7, 5, inputs=(X,)),
    case("Embedding", 5, 3, -3, inputs=(np.array([[0, 2], [2, 4], [4, 1]]),)),
    case("LayerNorm", (4, 7), inputs=(X,)),
    case("LayerNorm", 7, 0.1, bias=False, inputs=(X,)),
    case("RMSNorm", 7, inputs=(X,)),
    case("CosineSimilarity", inputs=(X, X)),
    case("CosineSimilarity", 1, inputs=([3, 4, 1], [4, 7])),
    case("GroupNorm", 2, 4, inputs=(IMAGE,)),
    case("BatchNorm1d", 4, inputs=([5, 4],)),
    case("BatchNorm1d", 4, affine=False, inputs=(X,)),
    case("BatchNorm2d", 4, momentum=None, inputs=(IMAGE,)),
    case("BatchNorm2d", 4, track_running_stats=False, inputs=(IMAGE,)),
    case("BatchNorm3d", 4, 0.01, 0.3, inputs=(VOLUME,)),
    case("InstanceNorm1d", 4, inputs=([4, 7],)),
    case("InstanceNorm2d", 4, 0.01, 0.3, True, True, inputs=(IMAGE,)),
    case("InstanceNorm3d", 4, affine=True, inputs=(VOLUME,)),
    case("Conv1d", 4, 6, 3, 2, 2, 2, 2, inputs=(X,)),
    case("Conv1d", 4, 2, 4, padding="same", padding_mode="circular", inputs=([4, 7],)),
    case("Conv2d", 4, 3, (3, 2), (1, 2), (2, 1), bias=False, inputs=(IMAGE,)),
    case("Conv2d", 4, 4, 3, padding=(2, 1), groups=4, padding_mode="reflect", inputs=(IMAGE,)),
    case("Conv3d", 4, 2, 2, padding=(0, 1, 2), padding_mode="replicate", inputs=(VOLUME,)),
    case("ConvTranspose1d", 4, 6, 3, 3, 1, 2, 2, True, 2, inputs=(X,)),
    case("ConvTranspose2d", 4, 3, 3, 2, 1, inputs=(IMAGE,), call={"output_size": (13, 12)}),
    case("ConvTranspose3d", 4, 2, 2, (1, 2, 1), inputs=(VOLUME,)),
    case("MaxPool1d", 2, inputs=([4, 7],)),
    case("MaxPool2d", 3, 2, 1, inputs=(np.round(WIDE / 4),)),
    case("MaxPool3d", (2, 3, 2), 2, 1, (2, 1, 1), False, True, inputs=(VOLUME,)),
    case("AvgPool1d", 3, 2, 1, inputs=(X,)),
    case("AvgPool2d", 3, 2, 1, True, False, inputs=(IMAGE,)),
    case("AvgPool3d", (2, 3, 4), divisor_override=5, inputs=(VOLUME,)),
    case("AdaptiveAvgPool1d", 10, inputs=(X,)),
    case("AdaptiveAvgPool2d", 1, inputs=(IMAGE,)),
    case("AdaptiveAvgPool3d", (3, None, 4), inputs=(VOLUME,)),
    case("AdaptiveMaxPool2d", (4, 3), inputs=(np.round(normal(*IMAGE, dtype=np.float64)),)),
    case("Upsample", 11, mode="linear", inputs=(X,)),
    case("Upsample", (3, 9), mode="bilinear", align_corners=True, inputs=(IMAGE,)),
    case("Upsample", None, (1.7, 0.6), "bicubic", inputs=(IMAGE,)),
    case("Upsample", None, 1.5, "trilinear", inputs=(VOLUME,)),
    case("Upsample", None, 2, inputs=(IMAGE,)),
    case("PixelShuffle", 3, inputs=([2, 18, 4, 5],)),
    case("PixelShuffle", 2, inputs=([8, 1, 3],)),
    case("PixelUnshuffle", 3, inputs=([2, 1, 2, 6, 9],)),
    case("MultiheadAttention", 8, 2, inputs=CROSS),
    case("MultiheadAttention", 8, 2, inputs=CROSS, call={"attn_mask": hidden(4, 3, 5), "need_weights": False}),
    case("MultiheadAttention", 8, 2, inputs=CROSS, call={"attn_mask": chances(3, 5), "average_attn_weights": False}),
    case("MultiheadAttention", 8, 4, bias=False, inputs=([3, 8], [5, 8], [5, 8]), call={"key_padding_mask": hidden(5)}),
    case(
        "MultiheadAttention",
        *(8, 2, 0.0, True, True, True, 3, 6, True),
        inputs=([2, 3, 8], [2, 5, 3], [2, 5, 6]),
        call={"key_padding_mask": hidden(2, 5), "attn_mask": hidden(3, 5)},
    ),
    case("TransformerEncoderLayer", 8, 2, 6, 0.0, inputs=([3, 8],), call={"src_mask": hidden(3, 3)}),
    case("TransformerDecoderLayer", 8, 2, 6, 0.0, "gelu", norm_first=True, bias=False, inputs=CROSS[:2]),
    case(
        "Transformer",
        *(8, 2, 2, 1, 6, 0.0),
        batch_first=True,
        inputs=([2, 5, 8], [2, 3, 8]),
        call={
            "src_mask": hidden(5, 5),
            "tgt_mask": hidden(3, 3),
            "memory_mask": hidden(3, 5),
            "src_key_padding_mask": hidden(2, 5),
            "tgt_key_padding_mask": hidden(2, 3),
            "memory_key_padding_mask": hidden(2, 5)[::-1].copy(),
        },
    ),
    case("RNN", 7, 3, 2, "relu", inputs=(X,)),
    case("GRU", 7, 3, 2, True, True, 0.0, True, inputs=(X, [4, 3, 3])),
    case("GRU", 7, 3, bias=False, batch_first=True, inputs=([4, 7], [1, 3])),
    case("LSTM", 7, 3, inputs=(X,)),
    case("LSTM", 7, 5, 2, bidirectional=True, proj_size=2, inputs=(X, ([4, 4, 2], [4, 4, 5]))),
    case("RNNCell", 7, 3, inputs=([2, 7],)),
    case("GRUCell", 7, 3, inputs=([7], [3])),
    case("LSTMCell", 7, 3, inputs=([2, 7], ([2, 3], [2, 3]))),
    case("CrossEntropyLoss", weight=WEIGHT, label_smoothing=0.2, inputs=([2, 4, 3], LABELS)),
    case("CrossEntropyLoss", ignore_index=2, reduction="none", inputs=([3, 4], LABELS[1])),
    case("CrossEntropyLoss", weight=WEIGHT, label_smoothing=0.1, inputs=([2, 4, 3], chances(2, 4, 3))),
    case("CrossEntropyLoss", inputs=([4], np.array(2))),
    case("NLLLoss", weight=WEIGHT, inputs=([2, 4, 3], LABELS)),
    case("MSELoss", reduction="sum", inputs=PAIR),
    case("L1Loss", inputs=PAIR),
    case("HuberLoss", "none", 0.7, inputs=PAIR),
    case("SmoothL1Loss", beta=0.7, inputs=PAIR),
    case("BCELoss", weight=WEIGHT, inputs=(chances(3, 4), chances(4, 3).T)),
    case("BCEWithLogitsLoss", weight=WEIGHT, pos_weight=WEIGHT + 1, inputs=(30 * WIDE[:, :, 0], chances(3, 4))),
    case("KLDivLoss", reduction="batchmean", inputs=([3, 4], chances(3, 4))),
    case("KLDivLoss", reduction="sum", log_target=True, inputs=PAIR),
]


@pytest.mark.parametrize(("name", "args", "options", "inputs", "call"), CASES)
def test_layers(torch, name, args, options, inputs, call):
    def tensors(values):
        return td.tree.map(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, values)

    rng = np.random.default_rng(0)
    ours, theirs = getattr(nn, name)(*args, **options), getattr(torch.nn, name)(*args, **tensors(options))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.to(td.float64), theirs.double()
    for parameter in theirs.parameters():
        parameter.data = torch.tensor(rng.standard_normal(parameter.shape) / 2)
    ours.load_state_dict(theirs.state_dict())

    def loss(sin, outputs):
        return sum(sin(y + 1).sum() for y in td.tree.leaves(outputs))

    @td.jit
    def run(xs):
        def forward(parameters, xs):
            outputs = ours(*xs, **call)
            return loss(td.sin, outputs), outputs

        floats = tuple(x for x in xs if td.tree.leaves(x)[0].dtype == td.float64)
        return td.grad(lambda p, floats: forward(p, floats + xs[len(floats) :]), (0, 1), has_aux=True)(
            ours.parameters(), floats
        )

    tolerance = 1e-7 if name == "Hardsigmoid" else 1e-9  # PyTorch's slope is a float32 sixth
    for training in (True, True, False) if ours.buffers() else (True,):
        ours.train(training), theirs.train(training), theirs.zero_grad()
        xs = drawn(inputs, rng)
        their_xs = td.tree.map(lambda x: x.requires_grad_(x.is_floating_point()), tensors(xs))
        expected = theirs(*their_xs, **tensors(call))
        loss(torch.sin, expected).backward()
        (of_parameters, of_inputs), actual = run(xs)
        td.tree.map(lambda x, y: close(x, y.detach(), 1e-12), actual, expected)
        td.tree.map(lambda x, y: close(x, y.grad, tolerance), of_parameters, dict(theirs.named_parameters()))
        td.tree.map(lambda x, y: close(x, y.grad, tolerance), of_inputs, their_xs[: len(of_inputs)])
        td.tree.map(lambda x, y: close(x, y, 1e-12), ours.state_dict(), dict(theirs.state_dict()))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Linear", (300, 400)),
        ("Conv2d", (20, 200, 3, 1, 0, 1, 2)),
        ("ConvTranspose2d", (20, 200, 3)),
        ("Embedding", (300, 40)),
        ("LSTM", (30, 100)),
        ("GRUCell", (30, 100)),
        ("MultiheadAttention", (400, 4, 0.0, True, True)),
        ("MultiheadAttention", (100, 4, 0.0, True, False, False, 30, 300)),
        ("BatchNorm2d", (3,)),
        ("PReLU", ()),
    ],
)
def test_weights_start_from_the_same_distributions(torch, name, args):
    from scipy.stats import ks_2samp

    td.random.seed(0), torch.manual_seed(0)
    ours, theirs = (getattr(library, name)(*args).state_dict() for library in (nn, torch.nn))
    for key, expected in theirs.items():
        assert (ours[key].shape, ours[key].dtype) == (expected.shape, expected.numpy().dtype)
        if len(expected.unique()) == 1:
            same(ours[key], expected.numpy())
        else:
            assert ks_2samp(ours[key].numpy().ravel(), expected.numpy().ravel(), method="asymp").pvalue > 1e-4, key


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "relu"}),
        ("kaiming_uniform_", {"a": 5**0.5}),
        ("xavier_normal_", {"gain": 2}),
        ("xavier_uniform_", {}),
        ("trunc_normal_", {"mean": 1, "std": 2, "a": 0}),
        ("normal_", {"mean": 1, "std": 2}),
        ("uniform_", {"a": -3}),
    ],
)
def test_initialisers(torch, name, options):
    from scipy.stats import ks_2samp

    td.random.seed(0), torch.manual_seed(0)
    ours = getattr(nn.init, name)(nn.Parameter(td.zeros((90, 30, 3, 3))), **options)
    theirs = getattr(torch.nn.init, name)(torch.zeros(90, 30, 3, 3), **options)
    assert ks_2samp(ours.numpy().ravel(), theirs.numpy().ravel()).pvalue > 1e-4


@pytest.mark.parametrize("seed", range(12))
def test_pooling_with_ties_nans_and_ragged_ends(torch, seed):
    rng, peer = np.random.default_rng(seed), torch.nn.functional
    x = rng.choice([0, 1, 2, -np.inf, np.nan], (2, 2, *rng.integers(9, 13, 2)), p=[0.3, 0.3, 0.2, 0.18, 0.02])
    size = rng.integers(1, 6, 2)
    options = {"kernel_size": size, "stride": rng.integers(1, 5, 2), "padding": rng.integers(0, size // 2 + 1)}
    options = {name: value.tolist() for name, value in options.items()} | {"ceil_mode": seed % 3 > 0}
    for name, own in [
        ("max_pool2d", options | {"dilation": seed % 2 + 1}),
        ("adaptive_max_pool2d", {"output_size": size.tolist()}),
    ]:
        expected = getattr(peer, name)(torch.tensor(x), **own, return_indices=True)
        values, indices = (part.numpy() for part in getattr(nn, name)(x, **own, return_indices=True))
        same(values, expected[0])
        same(np.take_along_axis(x.reshape(2, 2, -1), indices.reshape(2, 2, -1), -1).ravel(), values.ravel())
        same(indices[~np.isnan(values)], expected[1][~np.isnan(values)])  # of several NaNs, PyTorch picks the last
    for name, own in [
        ("avg_pool2d", options | {"count_include_pad": seed % 2 > 0}),
        ("adaptive_avg_pool2d", {"output_size": (3 * size).tolist()}),
    ]:
        close(getattr(nn, name)(x.clip(-1), **own), getattr(peer, name)(torch.tensor(x.clip(-1)), **own), 1e-14)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
def test_interpolation_picks_the_same_neighbours(torch, mode):
    for old in (1, 6, 14, 26):
        x = normal(1, 2, old)
        for options in [{"size": new} for new in (1, 5, 22, 46, 82)] + [{"scale_factor": f} for f in (1.02, 2.03, 3.3)]:
            expected = torch.nn.functional.interpolate(torch.tensor(x), mode=mode, **options)
            close(nn.interpolate(x, mode=mode, **options), expected, 1e-5 if mode == "linear" else 0)


@pytest.mark.parametrize("name", "relu relu6 leaky_relu elu softplus logsigmoid silu mish".split())
def test_activations_at_corners_and_far_out(torch, name):
    x = np.array([-1e4, -100, -3, 0, 3, 6, 20, 100, 1e4], np.float32)
    theirs = torch.tensor(x, requires_grad=True)
    expected = getattr(torch.nn.functional, name)(theirs)
    expected.sum().backward()
    actual, pullback = td.vjp(getattr(nn, name), x)
    np.testing.assert_allclose(actual, expected.detach(), rtol=1e-6, atol=1e-30)
    np.testing.assert_allclose(pullback(np.ones_like(x))[0], theirs.grad, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.8, "nesterov": True}),
        ("Adam", {"weight_decay": 0.1}),
        ("AdamW", {}),
        ("AdamW", {"betas": (0.5, 0.6), "amsgrad": True}),
        ("RMSprop", {}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "weight_decay": 0.1}),
    ],
)
def test_optimizers(torch, name, options):
    start = {key: normal(5, dtype=np.float64, seed=seed) for seed, key in enumerate("ab")}
    ours, theirs = td.tree.map(nn.Parameter, start), td.tree.map(lambda x: torch.tensor(x, requires_grad=True), start)
    our_optimizer = getattr(optim, name)(
        [{"params": {"a": ours["a"]}}, {"params": {"b": ours["b"]}, "lr": 0.3}], **options
    )
    their_optimizer = getattr(torch.optim, name)(
        [{"params": [theirs["a"]]}, {"params": [theirs["b"]], "lr": 0.3}], **options
    )
    for step in range(6):
        grads = {key: normal(5, dtype=np.float64, seed=step) for key in ("a" if step in (0, 3) else "ab")}
        for key, tensor in theirs.items():
            tensor.grad = torch.tensor(grads[key]) if key in grads else None
        our_optimizer.step(grads), their_optimizer.step()
        for group in (*our_optimizer.param_groups, *their_optimizer.param_groups):
            group["lr"] *= 0.9
        td.tree.map(lambda x, y: close(x, y.detach(), 1e-13), ours, theirs)


def test_a_complex_parameter_trains_alike(torch):
    start, goal = np.array([1 + 2j, -3j]), np.array([0.5 - 1j, 2])
    ours, theirs = nn.Module(), torch.tensor(start, requires_grad=True)
    ours.z = nn.Parameter(start)
    our_optimizer, their_optimizer = optim.Adam(ours.parameters(), 0.3), torch.optim.Adam([theirs], 0.3)
    for _ in range(4):
        _, grads = nn.value_and_grad(ours, lambda: abs(ours.z - goal).sum())()
        our_optimizer.step(optim.clip_grad_norm(grads, 1)[0])
        their_optimizer.zero_grad()
        abs(theirs - torch.tensor(goal)).sum().backward()
        torch.nn.utils.clip_grad_norm_([theirs], 1)
        their_optimizer.step()
    np.testing.assert_allclose(ours.z, theirs.detach().numpy(), rtol=1e-12)


def test_bfloat16_parameters_load_as_a_copy(torch):
    ours, theirs = nn.Linear(3, 2), torch.nn.Linear(3, 2).bfloat16()
    expected = theirs.weight.detach().float().numpy()
    ours.load_state_dict(dict(theirs.named_parameters()))
    theirs.weight.data.zero_()
    same(ours.weight, expected)
