"""Neural networks, with PyTorch's names, argument order and weight layouts."""

from treadle.nn import activations, attending, containers, init, layers, losses, normalization, recurrent, resampling
from treadle.nn.activations import *
from treadle.nn.attending import *
from treadle.nn.containers import *
from treadle.nn.layers import *
from treadle.nn.losses import *
from treadle.nn.module import Module, Parameter
from treadle.nn.normalization import *
from treadle.nn.recurrent import *
from treadle.nn.resampling import *
from treadle.nn.transforms import functional_call, value_and_grad

__all__ = ["Module", "Parameter", "functional_call", "init", "value_and_grad"]
__all__ += activations.__all__
__all__ += attending.__all__
__all__ += containers.__all__
__all__ += layers.__all__
__all__ += losses.__all__
__all__ += normalization.__all__
__all__ += recurrent.__all__
__all__ += resampling.__all__
