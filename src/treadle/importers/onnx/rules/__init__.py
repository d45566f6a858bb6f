"""The rules for ONNX's ops. Importing a module here registers its rules."""

from treadle.importers.onnx.rules import activations as activations
from treadle.importers.onnx.rules import attention as attention
from treadle.importers.onnx.rules import control as control
from treadle.importers.onnx.rules import convolution as convolution
from treadle.importers.onnx.rules import creation as creation
from treadle.importers.onnx.rules import elementwise as elementwise
from treadle.importers.onnx.rules import indexing as indexing
from treadle.importers.onnx.rules import microsoft as microsoft
from treadle.importers.onnx.rules import norms as norms
from treadle.importers.onnx.rules import pooling as pooling
from treadle.importers.onnx.rules import products as products
from treadle.importers.onnx.rules import quantized as quantized
from treadle.importers.onnx.rules import random as random
from treadle.importers.onnx.rules import recurrent as recurrent
from treadle.importers.onnx.rules import reductions as reductions
from treadle.importers.onnx.rules import resizing as resizing
from treadle.importers.onnx.rules import sampling as sampling
from treadle.importers.onnx.rules import selection as selection
from treadle.importers.onnx.rules import sequences as sequences
from treadle.importers.onnx.rules import shapes as shapes
from treadle.importers.onnx.rules import signals as signals
from treadle.importers.onnx.rules.registry import RULES as RULES
