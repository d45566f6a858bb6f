"""The first week's mistakes of someone from NumPy, PyTorch, JAX or MLX: each is told its cause, line and repair."""

import copy
import math
import re
import warnings

import numpy as np
import pytest

import treadle as td
from treadle import nn
from treadle.ops import foreign

X, V, KEY = td.ones((2, 3)), td.ones(3), td.random.key(0)
LABELS, MODEL, CONV = td.asarray([0, 2]), nn.Linear(3, 3), nn.Conv2d(3, 4, 3)
OPTIMIZER = td.optim.SGD(MODEL.parameters())


class Plain(nn.Module):
    def __init__(self):
        self.weight = td.ones(3)


class Misspelt(nn.Module):
    def _init_(self, size):
        self.layer = nn.Linear(size, size)


def assign_into_at():
    X.at[0] = 1


def assign_an_array_over_a_parameter():
    MODEL.weight = MODEL.weight - 0.1


def assign_a_number_over_a_parameter():
    MODEL.bias = 0.0


def assign_a_learning_rate():
    OPTIMIZER.learning_rate = 0.1


def keep_a_loss_from_jit():
    losses = []
    td.jit(lambda x: losses.append(x.sum()))(X)
    losses[0].item()


def assign_into_a_row():
    td.ones((2, 3))[0][1] = 5


def assign_into_a_row_of_a_ref():
    MODEL.weight[0][1:] = 5


def differentiate_a_finished_loss():
    loss = MODEL(X).sum()
    return nn.value_and_grad(MODEL, lambda: loss)()


#: The mistake, which is on the last line of its function, then the error, the cause and the repair.
FROM_PYTORCH = [
    (lambda: X.sum().backward(), AttributeError, "'backward'", "td.nn.value_and_grad(model, loss_fn)"),
    (lambda: MODEL.weight.grad, AttributeError, "Parameter has no attribute 'grad'", "td.nn.value_and_grad"),
    (lambda: MODEL.weight.data, AttributeError, "'data'", "x[...] = value"),
    (lambda: OPTIMIZER.zero_grad(), AttributeError, "'zero_grad'", "leave this call out"),
    (lambda: MODEL.zero_grad(), AttributeError, "'zero_grad'", "leave this call out"),
    (lambda: OPTIMIZER.step(), TypeError, "missing 1 required", "optimizer.step(grads)"),
    (lambda: OPTIMIZER.step(MODEL.parameters()), TypeError, "got the parameters", "td.nn.value_and_grad"),
    (lambda: td.optim.clip_grad_norm(MODEL.parameters(), 1), TypeError, "got parameters", "grads, norm = "),
    (lambda: td.optim.SGD(list(MODEL.parameters())), TypeError, "dict of refs", "model.parameters()"),
    (lambda: td.optim.lr_scheduler, AttributeError, "'lr_scheduler'", "lr=td.optim.cosine_decay"),
    (lambda: X.view(-1), td.DTypeError, "view needs a dtype", "x.reshape(shape)"),
    (lambda: X.view(3, 2), td.DTypeError, "view needs a dtype", "x.reshape(shape)"),
    (lambda: X.cuda(), AttributeError, "'cuda'", "x.to_device(td.gpu)"),
    (lambda: MODEL.cuda(), AttributeError, "'cuda'", "model.to(td.gpu)"),
    (lambda: MODEL.to("cuda"), TypeError, "'cuda'", "td.gpu"),
    (lambda: X.detach(), AttributeError, "'detach'", "td.stop_gradient(x)"),
    (lambda: X.float(), AttributeError, "'float'", "x.astype(td.float32)"),
    (lambda: X.unsqueeze(0), AttributeError, "'unsqueeze'", "td.expand_dims"),
    (lambda: X.exp(), AttributeError, "'exp'", "td.exp(x)"),
    (lambda: X.softmax(-1), AttributeError, "'softmax'", "td.nn.softmax(x)"),
    (lambda: X.sum(dim=1, keepdim=True), TypeError, "'dim'", "axis= for dim=. Write keepdims= for keepdim="),
    (lambda: td.concat([X, X], dim=1), TypeError, "'dim'", "axis= for dim="),
    (lambda: nn.softmax(X, dim=-1), TypeError, "'dim'", "axis= for dim="),
    (lambda: X.flatten(start_dim=1), TypeError, "'start_dim'", "start_axis="),
    (lambda: X[None].transpose(1, 2), td.ShapeError, "each axis of (1, 2, 3)", "swapaxes"),
    (lambda: td.max(X, X), td.DTypeError, "max needs an integer", "td.maximum"),
    (lambda: td.tensor([1.0]), AttributeError, "'tensor'", "td.asarray(value)"),
    (lambda: td.asarray([1.0], requires_grad=True), TypeError, "'requires_grad'", "td.nn.Parameter"),
    (lambda: td.randn(2, 3), AttributeError, "'randn'", "td.random.normal(shape)"),
    (lambda: td.zeros(2, 3), td.DTypeError, "3 is not a supported dtype", "td.zeros((2, 3))"),
    (lambda: td.ones(2, 3, 4), TypeError, "3 were given", "It takes (shape, dtype=None"),
    (lambda: td.no_grad(), AttributeError, "'no_grad'", "leave this out"),
    (lambda: td.relu(X), AttributeError, "'relu'", "td.nn.relu"),
    (lambda: nn.functional, AttributeError, "td.nn has no attribute 'functional'", "td.nn.relu(x)"),
    (lambda: nn.layer_norm(X, 3), TypeError, "takes no shape", "layer_norm(x, weight)"),
    (lambda: td.exp(nn.ReLU(X)), td.DTypeError, "got ReLU", "nn.ReLU()(x)"),
    (lambda: nn.Sequential(MODEL, nn.ReLU), TypeError, "got a class", "ReLU()"),
    (lambda: nn.Sequential([MODEL, MODEL]), TypeError, "got list", "Sequential(*layers)"),
    (lambda: nn.ModuleList([MODEL])(X), NotImplementedError, "has no forward", "nn.Sequential"),
    (lambda: Misspelt(3), TypeError, "Misspelt got arguments", "__init__"),
    (lambda: MODEL.load_state_dict("model.npz"), TypeError, "got str", "td.load(path)"),
    (lambda: MODEL.load_state_dict({"model": {}}), KeyError, "lacks ['bias', 'weight']", "must be flat"),
    (assign_an_array_over_a_parameter, TypeError, "neither trained nor saved", "module.weight[...] = value"),
    (assign_a_number_over_a_parameter, TypeError, "neither trained nor saved", "module.bias[...] = value"),
]

FROM_NUMPY = [
    (lambda: td.random.rand(3), AttributeError, "td.random has no attribute 'rand'", "td.random.uniform(shape)"),
    (lambda: td.random.uniform(0, 1), ValueError, "shape first", "uniform(shape, low, high)"),
    (lambda: td.random.uniform(0, 1, (3,)), ValueError, "shape first", "uniform(shape, low, high)"),
    (lambda: td.random.randint(0, 10, (3,)), ValueError, "shape first", "randint(shape, low, high)"),
    (lambda: td.random.bernoulli(0.5), td.DTypeError, "shape first", "bernoulli(shape, ...)"),
    (lambda: td.random.normal(size=3), TypeError, "'size'", "shape= for size="),
    (lambda: td.sum(X, out=V), TypeError, "'out'", "use the result"),
    (lambda: X.sort(), AttributeError, "'sort'", "td.sort(x)"),
    (lambda: td.concatenate(X, X), td.DTypeError, "shape (2, 3)", "one list"),
    (lambda: X.reshape(6 / 2, 2), td.DTypeError, "3.0", "//"),
    (lambda: td.sum(row for row in X), td.DTypeError, "generator", "Make a list"),
    (lambda: td.exp(X.sum), td.DTypeError, "got method", "x.sum()"),
    (lambda: td.jit(lambda x: np.exp(x))(X), td.TraceError, "np.exp needs values", "td.exp"),
    (lambda: td.vmap(lambda x: np.concatenate([x, x]))(X), td.TraceError, "np.concatenate", "td.concatenate"),
    (lambda: td.jit(lambda x: np.linalg.norm(x))(X), td.TraceError, "np.linalg.norm needs", "td.linalg.norm"),
    (lambda: td.grad(lambda x: np.tanh(x))(1.0), td.TraceError, "as a constant", "td.tanh"),
    (lambda: td.jit(lambda i: np.arange(3)[i])(LABELS), td.TraceError, "NumPy needs a value", "td.asarray"),
    (lambda: td.jit(lambda x: x if x.sum() > 0 else -x)(X), td.TraceError, "Python's if", "td.cond"),
    (lambda: td.jit(lambda x: x.sum().item())(X), td.TraceError, "has no value yet", "td.debug_print"),
    (lambda: td.jit(lambda n: sum(range(n)))(3), td.TraceError, "value of this integer", "td.fori_loop"),
    (lambda: td.jit(lambda x, mode: x)(X, "train"), td.DTypeError, "got str", "static_argnames"),
    (keep_a_loss_from_jit, td.TraceError, "leaked out of a jit", "Return it"),
]

FROM_JAX_AND_MLX = [
    (lambda: td.numpy, AttributeError, "'numpy'", "top level"),
    (lambda: td.random.PRNGKey(0), AttributeError, "'PRNGKey'", "td.random.key(seed)"),
    (lambda: td.random.normal(KEY, (3,)), TypeError, "key by name", "normal(shape, key=key)"),
    (lambda: td.random.choice(KEY, 5), TypeError, "key by name", "choice(x, key=key)"),
    (lambda: td.random.categorical(KEY, X), TypeError, "key by name", "categorical(logits, key=key)"),
    (lambda: td.random.uniform(3, maxval=2, key=KEY), TypeError, "'maxval'", "high= for maxval="),
    (lambda: td.random.normal(3, key=0), td.DTypeError, "A key is uint32", "td.random.key(seed)"),
    (lambda: X.block_until_ready(), AttributeError, "'block_until_ready'", "td.eval(x)"),
    (assign_into_at, TypeError, "cannot be assigned into", "x.at[index].set(value)"),
    (lambda: td.grad(td.sin)(V), td.ShapeError, "the shape (3,)", "sum or mean"),
    (lambda: td.grad(td.sin)(3), td.DTypeError, "got int", "3.0 for 3"),
    (lambda: td.grad(lambda x: None)(1.0), td.ShapeError, "returned None", "lack a return"),
    (lambda: td.grad(lambda m: m(X).sum())(MODEL), td.DTypeError, "got Linear", "td.nn.value_and_grad"),
    (lambda: td.value_and_grad(MODEL, nn.mse_loss), TypeError, "function for argnums", "td.nn.value_and_grad"),
    (lambda: td.vmap(td.dot)(X, V), td.ShapeError, "axis 0 of (3,)", "in_axes=(0, None)"),
    (lambda: td.vmap(td.add)(X, 2.0), td.AxisError, "a scalar", "in_axes=(0, None)"),
    (lambda: td.vmap(lambda x, m: m(x))(X, MODEL), td.DTypeError, "got Linear", "in_axes=(0, None)"),
    (lambda: td.vmap(td.add, (0,))(X, X), ValueError, "in_axes must mirror", "one entry for each"),
    (lambda: td.scan(lambda c, x: (td.append(c, x), x), V, V), td.ShapeError, "(3,) to", "its final shape"),
    (lambda: td.scan(lambda c, x: (c + x, x), V, np.ones(2)), td.DTypeError, "to float64", "astype"),
    (lambda: td.scan(lambda c, x: (c, x), 0, [1, 2]), td.ShapeError, "first axis", "td.asarray"),
    (lambda: td.cond(True, lambda: V, lambda: 0.0), td.ShapeError, "must agree", "td.broadcast_to"),
    (lambda: td.cond(True, V, V), TypeError, "needs a function", "Pass f, not f(x)"),
    (lambda: type("Net", (nn.Module,), {"head": MODEL}), TypeError, "belongs to the class", "self.head in __init__"),
    (lambda: td.optim.Adam(Plain().parameters()), ValueError, "no parameters", "td.nn.Parameter(value)"),
    (lambda: td.optim.Adam(MODEL.parameters(), learning_rate=1), TypeError, "'learning_rate'", "Write lr="),
    (lambda: OPTIMIZER.update(MODEL, {}), AttributeError, "'update'", "optimizer.step(grads)"),
    (assign_a_learning_rate, AttributeError, "would change nothing", "optimizer.lr"),
]

WITH_DATA = [
    (lambda: CONV(td.ones((2, 8, 8, 3))), td.ShapeError, "3 input channels on axis 1", "td.moveaxis(x, -1, -3)"),
    (lambda: nn.Conv2d(1, 2, 3)(td.ones((4, 8, 8))), td.ShapeError, "1 input channels on axis 0", "x[:, None]"),
    (lambda: MODEL(td.ones((2, 4, 4))), td.ShapeError, "(2, 4, 4) and (3, 3)", "Flatten the input"),
    (lambda: nn.cross_entropy(X, LABELS * 1.0), td.ShapeError, "float32 of shape (2,)", "astype(td.int32)"),
    (lambda: nn.cross_entropy(X, nn.one_hot(LABELS, 3)), td.ShapeError, "int32 of shape (2, 3)", "argmax(1)"),
    (lambda: nn.cross_entropy(X, LABELS[:, None]), td.ShapeError, "int32 of shape (2, 1)", "squeeze(-1)"),
    (lambda: nn.cross_entropy(LABELS, X), td.ShapeError, "float32 of shape (2, 3)", "scores come first"),
    (lambda: nn.cross_entropy(X, LABELS + 1).item(), IndexError, "label 3", "count from 0"),
    (lambda: nn.mse_loss(V[:, None], V), td.ShapeError, "(3, 1) and (3,)", "Reshape one"),
    (lambda: nn.Embedding(3, 2)(V), td.DTypeError, "got float32", "astype"),
]

#: These have a result by Treadle's rules, which is not the one that was meant.
SUSPECT = [
    (lambda: X.transpose(0, 1), UserWarning, "changes nothing", "swapaxes"),
    (lambda: X.transpose(-2, -1), UserWarning, "changes nothing", "swapaxes"),
    (assign_into_a_row, UserWarning, "temporary array", "x[i, j] = v"),
    (assign_into_a_row_of_a_ref, UserWarning, "temporary array", "x[i, j] = v"),
    (lambda: td.grad(lambda x: math.exp(x) * x)(1.0), UserWarning, "math module makes a constant", "td.exp"),
    (lambda: td.grad(lambda x: float(x) ** 2)(1.0), UserWarning, "gradient is zero", "Treadle's functions"),
    (lambda: td.grad(lambda x: np.asarray(x * x).sum())(V), UserWarning, "Python read a value", "NumPy"),
    (lambda: nn.value_and_grad(MODEL, lambda: MODEL(X).sum().item())(), UserWarning, "gradient is zero", "item"),
    (differentiate_a_finished_loss, UserWarning, "Every gradient is zero", "Call the model inside"),
    (lambda: nn.functional_call(MODEL, {}, (X,)), UserWarning, "as one argument", "(module, state, x)"),
]

MISTAKES = FROM_PYTORCH + FROM_NUMPY + FROM_JAX_AND_MLX + WITH_DATA + SUSPECT


@pytest.mark.parametrize(("mistake", "kind", "cause", "repair"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_a_message_names_the_cause_the_line_and_the_repair(mistake, kind, cause, repair):
    with warnings.catch_warnings(action="error"), pytest.raises(kind) as caught:
        mistake()
    message, last = str(caught.value), max(line or 0 for _, _, line in mistake.__code__.co_lines())
    assert cause in message
    assert repair in message
    assert re.search(rf"\(test_newcomers\.py:{last}\b[^\n]*\)$", message)


def test_what_is_meant_draws_no_warning():
    local, held = td.zeros((2, 2)), {"array": td.zeros(2)}
    with warnings.catch_warnings(action="error"):
        local[0] = 1
        held["array"][1:] = 2
        held["array"].__setitem__(0, 3)
        assert (local.tolist(), held["array"].tolist()) == ([[1, 1], [0, 0]], [3, 2])
        assert (X.transpose((0, 1)).shape, X.transpose(1, 0).shape) == ((2, 3), (3, 2))
        assert td.grad(lambda x: x if x > 0 else 0.0)(-1.0).item() == 0
        assert td.grad(lambda x: x * math.pi if math.isfinite(x) else x)(1.0).item() == np.float32(math.pi)
        assert td.grad(lambda x: x * x if float(x) > 0 else x)(3.0).item() == 6


def test_advice_is_only_for_names_that_are_missing():
    namespaces = (td, nn, td.optim, td.random, td.fft, td.linalg, td.special)
    assert [name for name in foreign.NAMESPACE if any(name in space.__all__ for space in namespaces)] == ["random"]
    for owner, table in ((X, foreign.ARRAY), (MODEL, foreign.MODULE), (OPTIMIZER, foreign.OPTIMIZER)):
        assert [name for name in table if hasattr(owner, name) or name in dir(owner)] == []


def test_advice_names_only_what_exists():
    tables = (foreign.NAMESPACE, foreign.SPECIAL, foreign.ARRAY, foreign.MODULE, foreign.OPTIMIZER, foreign.OPTIONS)
    text = " ".join(advice for table in tables for advice in table.values())
    for path in set(re.findall(r"\b(?:td|x|model|optimizer)(?:\.\w+)+", text)):
        assert eval(path, {"td": td, "x": X, "model": MODEL, "optimizer": OPTIMIZER}) is not None


def test_other_errors_are_left_as_they_are():
    class Faulty(nn.Module):
        @property
        def init(self):
            return self.absent

    with pytest.raises(AttributeError, match=r"^'Faulty' object has no attribute 'absent'$"):
        _ = Faulty().init
    with pytest.raises(AttributeError, match=r"^module 'treadle' has no attribute 'absent'$"):
        _ = td.absent
    with pytest.raises(td.DTypeError, match=r"^sum needs an integer, but got 'rows'\.  \([^(]*$"):
        td.sum(X, ["rows"])


def test_a_module_that_defines_call_or_keeps_a_plain_list_is_followed_by_jit():
    class Net(nn.Module):
        def __init__(self):
            self.layers, self.scale = [nn.Linear(3, 3), nn.Identity()], nn.Parameter(td.ones(()))

        def __call__(self, x):
            return self.encode(x) * self.scale

        def encode(self, x):
            return self.layers[1](self.layers[0](x))

    net = Net()
    called, encoded = td.jit(lambda x: net(x)), td.jit(lambda x: net.encode(x))
    assert list(net.parameters()) == ["scale", "layers.0.weight", "layers.0.bias"]
    before = called(X).numpy()
    net.scale = nn.Parameter(td.full((), 2.0))
    np.testing.assert_allclose(called(X), 2 * before, rtol=1e-6)
    np.testing.assert_allclose(encoded(X), before, rtol=1e-6)
    net.layers = [nn.Identity(), nn.Identity()]
    assert encoded(X).tolist() == X.tolist()


def test_float64_data_trains_a_float32_model():
    model = copy.deepcopy(MODEL)
    x = np.arange(6.0).reshape(2, 3)
    _, grads = nn.value_and_grad(model, lambda: model(x).sum())()
    td.optim.SGD(model.parameters(), lr=1).step(grads)
    assert (grads["weight"].dtype, model.weight.dtype) == (td.float32, td.float32)
    np.testing.assert_allclose(model.weight, MODEL.weight.numpy() - x.sum(0), rtol=1e-6)
