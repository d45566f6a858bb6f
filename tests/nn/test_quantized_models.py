import copy
import pickle

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, same
from tests.support.quantized import product, random_weights
from treadle import nn
from treadle.cli import main

IDS = np.array([[3, 39, 0, 7]])


class Tied(nn.Module):
    def __init__(self):
        self.embed, self.hidden, self.norm = nn.Embedding(40, 64), nn.Linear(64, 64), nn.LayerNorm(64)
        self.head = nn.Linear(64, 40, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.norm(self.hidden(self.embed(ids))))


def expected(model, activation_bits=None):
    state = {name: td.dequantize(value).numpy() for name, value in model.state_dict().items()}
    x = product(state["embed.weight"][IDS], state["hidden.weight"], 32, activation_bits) + state["hidden.bias"]
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return product(x, state["head.weight"], 32, activation_bits)


@pytest.fixture(autouse=True)
def seeded():
    td.random.seed(0)


@pytest.mark.parametrize(("bits", "activation_bits"), [(8, None), (4, 8)])
def test_layers_are_converted_in_place_and_old_traces_follow(bits, activation_bits):
    model = Tied()
    f, weight = td.jit(model), model.hidden.weight.numpy()
    td.eval(f(IDS))
    assert nn.quantize(model, bits=bits, activation_bits=activation_bits) is model
    assert model.head.weight is model.embed.weight and model.embed.weight.bits == bits
    assert list(model.parameters()) == ["hidden.bias", "norm.weight", "norm.bias"]
    same(td.dequantize(model.hidden.weight), td.dequantize(td.quantize(weight, bits=bits)).numpy())
    close(f(IDS), expected(model, activation_bits))


def test_a_predicate_picks_layers_and_a_second_call_leaves_them():
    model = nn.quantize(Tied(), activation_bits=8, predicate=lambda name, layer: name == "hidden")
    assert isinstance(model.embed.weight, nn.Parameter)
    nn.quantize(model, bits=4)
    assert [layer.weight.bits for layer in (model.embed, model.hidden)] == [4, 8]
    assert (model.hidden.activation_bits, model.head.activation_bits) == (8, None)
    assert "    hidden.weight: QuantizedArray((64, 64), float32, bits=8, group_size=32)" in repr(model).splitlines()
    model.hidden.weight = nn.Parameter(w := td.dequantize(model.hidden.weight))
    close(model.hidden(normal(64)), product(normal(64), w) + model.hidden.bias.numpy())


def test_attention_layers_stay_tied():
    first, second = (nn.MultiheadAttention(32, 2) for _ in range(2))
    second.in_proj_weight = first.in_proj_weight
    nn.quantize(nn.ModuleList([first, second]))
    assert first.k_proj_weight is second.k_proj_weight is not first.v_proj_weight


def test_a_layers_weights_in_a_list_and_a_buffer_are_state_too():
    (q, w), layer, model = random_weights(20, 64, 8), nn.Linear(64, 20), nn.Module()
    layer.weight = q
    model.listed = [layer.weight]
    model.register_buffer("kept", q)
    model.register_buffer("unsaved", q, persistent=False)
    state = model.to(td.float64).state_dict()
    assert list(state) == ["listed.0", "kept"]
    for value in state.values():
        same(td.dequantize(value), w)


def test_a_transformer_layer_has_no_matrix_left():
    layer, x = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0), normal(5, 2, 64)
    before = layer(x).numpy()
    nn.quantize(layer, activation_bits=8)
    assert all(parameter.ndim == 1 for parameter in layer.parameters().values())
    close(layer(x), before, 0.01)


def test_errors_name_the_tensor_and_change_nothing():
    model = nn.Sequential(nn.Linear(32, 48), nn.Linear(48, 4))
    with pytest.raises(td.ShapeError, match=r"group_size=32, but 1\.weight has the shape \(4, 48\)"):
        nn.quantize(model)
    model[1].weight[2, 3] = np.nan
    with pytest.raises(ValueError, match=r"1\.weight holds NaN"):
        nn.quantize(model, group_size=16)
    with pytest.raises(ValueError, match="activation_bits"):
        nn.quantize(model, activation_bits=4)
    with pytest.raises(td.TraceError, match="beforehand"):
        td.jit(lambda: nn.quantize(model))()
    assert len(model.parameters()) == 4


def test_a_state_goes_through_a_file_into_another_model(tmp_path):
    model, other = (nn.quantize(Tied(), bits=4) for _ in range(2))
    f, state = td.jit(other), model.state_dict()
    td.eval(f(IDS))
    assert list(state) == list(Tied().state_dict())
    td.save(tmp_path / "state.safetensors", state)
    close(nn.functional_call(other, state, IDS), expected(model))
    other.load_state_dict(td.load(tmp_path / "state.safetensors"))
    close(f(IDS), expected(model))
    assert f.cache_info().traces == 1
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.head.weight is twin.embed.weight
        close(twin(IDS), expected(model))


def test_scales_of_another_dtype_are_loaded_as_they_are():
    (q, w), layer, x = random_weights(20, 64, 8), nn.quantize(nn.Linear(64, 20, bias=False)), normal(3, 64)
    f = td.jit(layer)
    td.eval(f(x))
    with pytest.raises(td.DTypeError, match=r"weight\.scales"):
        nn.functional_call(layer, {"weight": q}, x)
    layer.load_state_dict({"weight": q})
    close(f(x), product(x, w), 1e-6)


def test_a_state_of_another_kind_is_refused():
    plain, narrow, wide = Tied(), nn.quantize(Tied(), bits=4), nn.quantize(Tied())
    with pytest.raises(td.DTypeError, match="weight is not quantised, but its value is"):
        plain.load_state_dict(narrow.state_dict())
    with pytest.raises(td.DTypeError, match="weight is quantised, but its value is not"):
        narrow.load_state_dict(plain.state_dict())
    with pytest.raises(td.ShapeError, match=r"bits=8.*bits=4"):
        wide.load_state_dict(narrow.state_dict())
    with pytest.raises(TypeError, match="weight is a QuantizedArray"):
        wide.hidden.weight = normal(64, 64)


def test_to_changes_the_dtype_and_not_the_scales():
    (q, w), layer = random_weights(20, 64, 8), nn.Linear(64, 20)
    layer.weight = q
    assert layer.to(td.bfloat16)(td.ones(64, td.bfloat16)).dtype == layer.weight.dtype == td.bfloat16
    same(td.dequantize(layer.to(td.float64).weight), w)


def test_an_adapter_trains_through_frozen_weights():
    base = nn.quantize(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8)), bits=4, activation_bits=8)
    model, x = nn.Sequential(nn.Linear(32, 32), base.requires_grad_(False)), normal(64, 32)
    target, optimizer = base(x), td.optim.Adam(model[0].parameters(), 0.03)

    @td.jit
    def step():
        loss, grads = nn.value_and_grad(model[0], lambda: nn.mse_loss(model(x), target))()
        optimizer.step(grads)
        return loss

    losses = [step().item() for _ in range(100)]
    assert losses[-1] < losses[0] / 20


@pytest.mark.parametrize("optimize", [False, True])
def test_a_dump_keeps_their_size(optimize, tmp_path):
    model = nn.quantize(nn.Sequential(nn.Embedding(512, 256), nn.Linear(256, 512)), bits=4, activation_bits=8)
    td.jit(model, dynamic=True).trace(IDS).dump(path := tmp_path / "model", optimize_for_inference=optimize)
    assert path.stat().st_size < 1.1 * (model[0].weight.nbytes + model[1].weight.nbytes)
    program = td.load_program(path)
    same(program(IDS.T), model(IDS.T).numpy())
    assert "quantized_matmul [" in program.explain()


def test_a_dump_may_take_and_give_them(tmp_path, capsys):
    (q, w), x = random_weights(20, 64, 4), normal(3, 64)
    td.jit(lambda x, q: (nn.linear(x, q), td.quantize(x))).trace(x, q).dump(tmp_path / "program")
    y, rounded = td.load_program(tmp_path / "program")(x, q)
    close(y, product(x, w))
    close(td.dequantize(rounded), x, 0.005)
    td.save(tmp_path / "inputs.npz", [x, q])
    for command in (["inspect", tmp_path / "program"], ["run", tmp_path / "program", tmp_path / "inputs.npz"]):
        assert main(list(map(str, command))) == 0
        assert "1.scales" in capsys.readouterr().out
