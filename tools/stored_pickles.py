"""The objects that store_fixtures.py pickles."""

import copy

import numpy as np
from stored_dumps import normal

import treadle as td
from tests.support.stored_objects import Net, stepped
from treadle import nn, optim


def arrays():
    """By the name of their dtype, or of what is odd about them."""
    dtypes = [*td.__array_namespace_info__().dtypes().values(), td.float16, td.bfloat16]
    found = {np.dtype(dtype).name: td.asarray(np.arange(6).reshape(2, 3).astype(dtype)) for dtype in dtypes}
    return found | {
        "scalar": td.asarray(2.5),
        "empty": td.zeros((0, 3)),
        "unevaluated": td.exp(td.arange(3.0)),
        "key": td.random.key(7),
    }


def others():
    shared, weak = td.Ref(td.asarray([1, 2])), []
    td.vjp(lambda x: weak.append(copy.copy(x)) or x, 0.1)  # a Python number that has yet to meet an array
    td.random.seed(3)
    td.random.normal((2,))
    return {
        "refs": [shared, shared],
        "parameters": [nn.Parameter(td.ones(2)), nn.Parameter(td.ones(2), requires_grad=False)],
        "weak": weak[0],
        "random state": (td.random.get_state(), td.random.normal((3,))),
        "dtypes": [td.bool, td.int8, td.bfloat16, td.float32, td.complex128],
        "devices": [td.cpu, td.gpu],
        "shape": td.ShapeDtype(("batch", 3), td.float16),
        "memory config": td.SublinearMemoryConfig(budget=1 << 20, thresh_nr_try=3),
        "block": td.kernel.BlockSpec((2, None)),
        "effects": td.jit(lambda ref: ref[...]).trace(shared).effects,
        "cache info": td.jit(td.sin).cache_info(),
        "factors": [
            f(td.eye(2)) for f in (td.linalg.qr, td.linalg.svd, td.linalg.eigh, td.linalg.eig, td.linalg.slogdet)
        ],
        "unique": [f(td.asarray([1, 1])) for f in (td.unique_all, td.unique_counts, td.unique_inverse)],
        "errors": [
            error("message") for error in (td.ShapeError, td.AxisError, td.DTypeError, td.TraceError, td.CheckError)
        ],
    }


def callables():
    """Each with its arguments. There is a module of every public class."""
    x, sequence, labels = normal(3, 4), normal(3, 2, 4), np.int32([0, 3, 1])
    found = {}

    def add(names, options, *inputs):
        found.update({name: (getattr(nn, name)(*options), inputs) for name in names.split()})

    add("Identity Flatten Dropout ReLU ReLU6 LeakyReLU PReLU ELU GELU SiLU Mish Softplus Sigmoid Tanh", (), x)
    add("Hardsigmoid Hardswish", (), x)
    add("Softmax LogSoftmax", (-1,), x)
    add("LayerNorm RMSNorm", (4,), x)
    add("Linear RNNCell GRUCell LSTMCell", (4, 2), x)
    add("Unflatten", (1, (2, 2)), x)
    add("Embedding", (4, 2), labels)
    for rank in (1, 2, 3):
        images = normal(1, 2, *[3] * rank)
        add(f"Conv{rank}d ConvTranspose{rank}d", (2, 1, 2), images)
        pools = f"MaxPool{rank}d AvgPool{rank}d AdaptiveMaxPool{rank}d AdaptiveAvgPool{rank}d"
        add(f"{pools} BatchNorm{rank}d InstanceNorm{rank}d", (2,), images)
    add("Dropout1d", (), sequence)
    add("Dropout2d", (), normal(1, 4, 2, 2))
    add("PixelShuffle PixelUnshuffle", (2,), normal(1, 4, 2, 2))
    add("Upsample", ((3, 3),), normal(1, 1, 2, 2))
    add("GroupNorm", (2, 4), x)
    add("RNN GRU LSTM", (4, 2, 2), sequence)
    add("MultiheadAttention", (4, 2), sequence, sequence, sequence)
    add("TransformerEncoderLayer", (4, 2, 4), sequence)
    add("TransformerDecoderLayer", (4, 2, 4), sequence, sequence)
    add("Transformer", (4, 2, 1, 1, 4), sequence, sequence)  # which holds an encoder and a decoder
    add("CrossEntropyLoss NLLLoss", (), x, labels)
    add("BCELoss BCEWithLogitsLoss MSELoss L1Loss SmoothL1Loss HuberLoss", (), np.sin(x) ** 2, np.cos(x) ** 2)
    found["KLDivLoss"] = nn.KLDivLoss(reduction="sum"), (x, np.cos(x) ** 2)

    trained = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))
    trained(x)
    schedules = [optim.linear_schedule(0, 1, 2), optim.cosine_decay(1, 5), optim.exponential_decay(1, 0.5, 2)]
    return found | {
        "eval mode": (trained.eval(), (x,)),
        "bfloat16": (nn.Linear(4, 2).to(td.bfloat16), (x,)),
        "bidirectional": (nn.LSTM(4, 2, bidirectional=True, proj_size=1), (sequence,)),
        "user's module": (Net(), (x,)),
        "jitted module": (td.jit(nn.Linear(4, 2), dynamic=True), (x,)),
        "jitted function": (td.jit(td.sum, static_argnames="axis"), (x,)),
        "functions": (nn.softmax, (x,)),
        "schedules": (optim.join_schedules(schedules, [2, 5]), (np.arange(9),)),
    }


def trainings():
    """Each is a model, its optimiser after two steps, and a batch."""

    def groups(parameters):
        first, *rest = parameters.items()
        return [{"params": dict([first]), "lr": 0.05, "weight_decay": 0}, {"params": dict(rest)}]

    warm_up = optim.join_schedules([optim.linear_schedule(0.01, 0.1, 3), optim.cosine_decay(0.1, 9)], [3])
    makers = {
        "SGD": lambda p: optim.SGD(p, optim.exponential_decay(0.1, 0.5), momentum=0.9, nesterov=True),
        "Adam": lambda p: optim.Adam(p, 0.01),
        "AdamW": lambda p: optim.AdamW(groups(p), warm_up, weight_decay=0.1),
        "RMSprop": lambda p: optim.RMSprop(p, 0.01, momentum=0.5),
        "Adagrad": lambda p: optim.Adagrad(p, 0.1),
    }
    found = {}
    for name, make in makers.items():
        model, x = Net(), normal(5, 4)
        optimizer = make(model.parameters())
        stepped(model, optimizer, x)
        found[name] = model, optimizer, x
    return found
