"""Neural networks, with PyTorch's names, argument order and weight layouts."""

from treadle.nn import normalization
from treadle.nn.functional import (
    attention,
    cross_entropy,
    dropout,
    gelu,
    linear,
    log_softmax,
    mse_loss,
    relu,
    silu,
    softmax,
)
from treadle.nn.layers import (
    GELU,
    Dropout,
    Embedding,
    Linear,
    ModuleList,
    ReLU,
    Sequential,
)
from treadle.nn.module import Module, Parameter
from treadle.nn.normalization import *
from treadle.nn.transforms import functional_call, value_and_grad

__all__ = [
    "GELU",
    "Dropout",
    "Embedding",
    "Linear",
    "Module",
    "ModuleList",
    "Parameter",
    "ReLU",
    "Sequential",
    "attention",
    "cross_entropy",
    "dropout",
    "functional_call",
    "gelu",
    "linear",
    "log_softmax",
    "mse_loss",
    "relu",
    "silu",
    "softmax",
    "value_and_grad",
]
__all__ += normalization.__all__
