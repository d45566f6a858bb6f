"""A jitted function answers as its Python would, whatever has changed in the modules and records that it reads."""

import copy
import dataclasses
import functools
import pickle
from collections import namedtuple

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, same
from treadle import nn


class Net(nn.Module):
    offset = 0.0

    def __init__(self):
        self.embedding, self.head = nn.Embedding(3, 2), nn.Linear(2, 2, bias=False)
        self.layers, self.by_name, self.later = [nn.Linear(2, 2)], {"a": [nn.Linear(2, 2)]}, []
        self.chain, self.extra, self.scale, self.act = nn.Sequential(nn.Tanh()), None, 2.0, td.sin
        self.mask = td.ones(2)

    def forward(self, x):
        x = (x + self.embedding.weight[0]) @ self.head.weight
        if self.head.bias is not None:
            x = x + self.head.bias
        for layer in [*self.layers, *self.by_name["a"], *self.later, *self.chain, *filter(None, [self.extra])]:
            x = layer(x)
        return self.act(x) * self.scale * self.mask + self.offset + getattr(self, "shift", 0)

    def encode(self, x):
        return self.forward(x)


def parameter(*shape):
    return nn.Parameter(normal(*shape, seed=5))


CHANGES = {
    "a child's weight": lambda net: setattr(net.embedding, "weight", parameter(3, 2)),
    "a child": lambda net: setattr(net, "embedding", nn.Embedding(3, 2)),
    "a child's member that was None": lambda net: setattr(net.head, "bias", parameter(2)),
    "a member that was None": lambda net: setattr(net, "extra", nn.Linear(2, 2)),
    "a member that was missing": lambda net: net.register_buffer("shift", td.ones(2)),
    "an item of a list": lambda net: net.layers.__setitem__(0, nn.Linear(2, 2)),
    "an empty list": lambda net: net.later.append(nn.Linear(2, 2)),
    "a list in a dict": lambda net: net.by_name["a"].clear(),
    "a function in a container": lambda net: net.chain.append(td.exp),
    "a number": lambda net: setattr(net, "scale", 3.0),
    "a number of the class": lambda net: setattr(net, "offset", 1.0),
    "a function": lambda net: setattr(net, "act", td.cos),
    "a method": lambda net: setattr(net.layers[0], "forward", td.exp),
    "an array": lambda net: setattr(net, "mask", td.zeros(2)),
    "an array's element": lambda net: net.mask.__setitem__(0, 5),
    "the attributes' dict": lambda net: vars(net).update(scale=5.0),
    "a child's dtype": lambda net: net.embedding.to(td.float16),
}
WAYS = {
    "module": lambda net: td.jit(net),
    "method": lambda net: td.jit(net.encode),
    "argument": lambda net: functools.partial(td.jit(Net.encode), net),
    "nested": lambda net: td.jit(td.jit(net.encode, dynamic=True)),
    "in a branch": lambda net: td.jit(lambda x: td.cond(x[0] == x[0], net.encode, lambda x: x, x)),
    "unpickled": lambda net: td.jit(net.encode),
}


@pytest.mark.parametrize(
    ("change", "way"), [*((change, "method") for change in CHANGES), *(("a child's weight", way) for way in WAYS)]
)
def test_a_change_is_seen(change, way):
    net, x = Net(), normal(2)
    net = pickle.loads(pickle.dumps(net)) if way == "unpickled" else net
    compiled = WAYS[way](net)
    close(compiled(x), net(x))
    before = compiled(x).numpy()
    CHANGES[change](net)
    close(compiled(x), net(x), 1e-6)
    assert not np.array_equal(compiled(x), before)


def test_an_inner_function_that_was_traced_before_passes_on_what_it_read():
    net, x = Net(), normal(2)
    inner = td.jit(net.encode)
    outer = td.jit(lambda x: inner(x) + 1)
    inner(x), outer(x)
    net.scale = 7.0
    close(outer(x), net(x) + 1)


def test_a_member_that_is_put_into_a_list_is_among_the_parameters():
    net = Net()
    total = td.jit(lambda: sum(x.sum() for x in net.parameters().values()))
    before = total().item()
    net.later.append(nn.Parameter(td.full(2, 10.0)))
    close(total(), before + 20)


def test_what_makes_no_difference_makes_no_trace():
    class Logging(Net):
        calls = 0

        def forward(self, x):
            self.calls += 1
            self.last = super().forward(x)
            self.history.append(self.calls)
            return self.last

    net = Logging()
    net.history, compiled = [], td.jit(net)
    for step in range(6):
        net.step, net.scale = step, float("2")
        compiled(td.ones((1 + step % 2, 2))), net(td.ones(2))
    assert compiled.cache_info().traces == 2


class Lazy(nn.Module):
    def __init__(self):
        self.layer = self.gain = None

    def forward(self, x):
        if self.layer is None:
            self.layer, self.gain = nn.Linear(x.shape[-1], 2), nn.Parameter(1 / x.std())
        return self.layer(x) * self.gain


@pytest.mark.parametrize(
    "wrap",
    [
        td.jit,
        functools.partial(td.jit, dynamic=True),
        functools.partial(td.jit, symbolic=False),
        lambda model: td.jit(td.jit(model)),
        lambda model: td.jit(lambda x: td.vjp(model, x)[0]),
    ],
)
def test_a_layer_that_is_made_on_the_first_call_is_what_python_would_make(wrap):
    def run(wrap):
        td.random.seed(1)
        model = Lazy()
        call = wrap(model)
        return [call(normal(4, 3, seed=n)) for n in range(3)], model.state_dict(), td.random.get_state()

    td.tree.map(close, run(wrap), run(lambda model: model))


def test_a_dump_of_a_stale_trace_warns(tmp_path):
    model = nn.Dropout(0.5)
    compiled = td.jit(model)
    compiled(td.ones(3))
    compiled.dump(tmp_path / "training")
    model.eval()
    with pytest.warns(UserWarning, match="mode or attributes have changed"):
        compiled.dump(tmp_path / "stale")


def test_a_misspelt_gradient_warns():
    model = nn.Linear(2, 2)
    grads = {name: td.ones_like(x) for name, x in model.parameters().items()}
    with pytest.warns(UserWarning, match=r"no gradient for \['bias'\].*one for \['bais'\]"):
        td.optim.SGD(model.parameters(), 0.1).step({"weight": grads["weight"], "bais": grads["bias"]})
    td.optim.SGD({"weight": model.weight}, 0.1).step(grads)
    td.optim.SGD(model.parameters(), 0.1).step({"weight": grads["weight"]})


@dataclasses.dataclass
class State:
    x: td.Array
    gain = 1
    table = None

    def __post_init__(self):
        self.gain, self.options, self.table, self.total = 3, {"power": [2]}, np.arange(2), self.x.sum()

    @functools.cached_property
    def doubled(self):
        return 2 * self.x


class Pair(namedtuple("Pair", "x y")):
    gain = 1


@pytest.mark.parametrize("transform", [td.jit, td.vmap, td.checkpoint, lambda f: lambda s: f(td.tree.map(abs, s))])
def test_a_record_keeps_the_attributes_that_are_not_fields(transform):
    x = td.ones((3, 2))
    state, pair = State(x), Pair(x, x)
    pair.gain = 4
    same(
        transform(lambda s: s.x * s.gain * s.options["power"][0] + s.table)(state), np.tile(np.float32([6, 7]), (3, 1))
    )
    same(transform(lambda p: p.x * p.gain)(pair), np.full((3, 2), 4, np.float32))
    with pytest.raises(AttributeError):
        transform(lambda s: s.total)(state)


def test_a_static_record_is_more_than_its_fields():
    Options = dataclasses.make_dataclass("Options", ["name"], frozen=True)
    scaled, first, second = td.jit(lambda x, options: x * options.gain, static_argnums=1), Options("a"), Options("a")
    vars(first)["gain"], vars(second)["gain"] = 2, 3
    assert [scaled(1, options).item() for options in (first, second)] == [2, 3]


def test_a_trace_is_for_the_attributes_of_its_records():
    first = State(td.ones(2))
    second, scaled = copy.copy(first), td.jit(lambda s: s.doubled * s.gain)
    second.gain, second.x = 5, 2 * first.doubled
    assert [scaled(s).tolist() for s in (first, second, first)] == [[6, 6], [40, 40], [6, 6]]
    assert scaled.cache_info().traces == 2
    assert td.jit(lambda s: s)(second).gain == 5
    assert td.tree.map(td.add, first, second).gain == 3
