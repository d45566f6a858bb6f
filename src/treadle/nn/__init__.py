"""Neural networks, with PyTorch's names, argument order and weight layouts."""

from treadle.nn.functional import (
    attention,
    cross_entropy,
    dropout,
    gelu,
    layer_norm,
    linear,
    log_softmax,
    mse_loss,
    relu,
    rms_norm,
    silu,
    softmax,
)
from treadle.nn.layers import (
    GELU,
    Dropout,
    Embedding,
    LayerNorm,
    Linear,
    ModuleList,
    ReLU,
    RMSNorm,
    Sequential,
)
from treadle.nn.module import Module, Parameter
from treadle.nn.transforms import functional_call, value_and_grad

__all__ = [
    "GELU",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleList",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "attention",
    "cross_entropy",
    "dropout",
    "functional_call",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "mse_loss",
    "relu",
    "rms_norm",
    "silu",
    "softmax",
    "value_and_grad",
]
