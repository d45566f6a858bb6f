"""What tools/store_fixtures.py shares with test_stored.py: how to get answers from what a release has stored.

The pickles name this module and `Net`, so both must keep their names.
"""

import numpy as np

import treadle as td
from treadle import nn


class Net(nn.Module):
    """A user's module, with members in containers, a buffer, and weights that are tied or frozen."""

    def __init__(self):
        self.layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
        self.layers[1].weight = self.layers[0].weight
        self.layers[0].bias.requires_grad = False
        self.named = nn.ModuleDict({"norm": nn.BatchNorm1d(4)})
        self.heads = nn.ModuleList([nn.Linear(4, 2)])
        self.gains = {"out": nn.Parameter(td.asarray([1.0, 2.0]))}
        self.register_buffer("shift", td.asarray([0.5, -0.5]))
        self.register_buffer("scratch", td.ones(2), persistent=False)

    def forward(self, x):
        x = self.layers[1](td.tanh(self.named["norm"](self.layers[0](x))))
        return self.heads[0](x) * self.gains["out"] + self.shift * self.scratch


def flat(tree):
    """As NumPy arrays that an .npz file can hold."""
    arrays = map(np.array, td.tree.leaves(tree))
    return [x.astype(np.float32) if x.dtype == td.bfloat16 else x for x in arrays]


def called(function, *inputs):
    """The results, from a fixed random state. A 0-d float64 is a Python number."""
    td.random.seed(0)
    return flat(function(*(x.item() if x.dtype == np.float64 and not x.ndim else x for x in inputs)))


def total(function):
    return lambda *inputs: sum(y.real.sum() for y in td.tree.leaves(function(*inputs)))


def gradient(function, *inputs):
    """Of the sum of all the results, for the first argument."""
    return flat(td.grad(total(function))(*map(td.asarray, inputs)))


def stepped(model, optimizer, x):
    """Everything that two more steps of training change. The second is compiled."""

    def step(x):
        loss, grads = nn.value_and_grad(model, lambda: td.square(model(x) - 1).mean())()
        optimizer.step(grads)
        return loss

    losses = [step(x), td.jit(step)(x)]
    return flat([losses, dict(sorted(model.state_dict().items())), dict(sorted(optimizer.state_dict().items()))])


def grouped(file):
    """The lists of arrays in an .npz file, whose names are `group/position`."""
    groups = {}
    with np.load(file) as arrays:
        for name, array in arrays.items():
            groups.setdefault(name.rpartition("/")[0], []).append(array)
    return groups
