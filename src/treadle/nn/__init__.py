"""Neural networks, with PyTorch's names, argument order and weight layouts."""

from treadle.nn import (
    activations,
    bags,
    containers,
    convolution_layers,
    ctc,
    dot_product_attention,
    grid_sampling,
    init,
    layers,
    losses,
    multihead,
    normalization,
    pooling,
    quantization,
    recurrent,
    resampling,
    rotary,
    transformer,
)
from treadle.nn.activations import *
from treadle.nn.bags import *
from treadle.nn.containers import *
from treadle.nn.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from treadle.nn.convolution_layers import *
from treadle.nn.ctc import *
from treadle.nn.dot_product_attention import *
from treadle.nn.grid_sampling import *
from treadle.nn.layers import *
from treadle.nn.losses import *
from treadle.nn.module import Module, Parameter
from treadle.nn.multihead import *
from treadle.nn.normalization import *
from treadle.nn.pooling import *
from treadle.nn.quantization import *
from treadle.nn.recurrent import *
from treadle.nn.resampling import *
from treadle.nn.rotary import *
from treadle.nn.transformer import *
from treadle.nn.transforms import functional_call, value_and_grad

__all__ = [
    "Module",
    "Parameter",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "functional_call",
    "init",
    "value_and_grad",
]
__all__ += activations.__all__
__all__ += bags.__all__
__all__ += dot_product_attention.__all__
__all__ += containers.__all__
__all__ += convolution_layers.__all__
__all__ += ctc.__all__
__all__ += grid_sampling.__all__
__all__ += layers.__all__
__all__ += losses.__all__
__all__ += multihead.__all__
__all__ += normalization.__all__
__all__ += pooling.__all__
__all__ += quantization.__all__
__all__ += recurrent.__all__
__all__ += resampling.__all__
__all__ += rotary.__all__
__all__ += transformer.__all__
