"""The rules for ONNX's ops. Importing a module here registers its rules."""

from treadle.importers.onnx.rules import control as control
from treadle.importers.onnx.rules import elementwise as elementwise
from treadle.importers.onnx.rules import indexing as indexing
from treadle.importers.onnx.rules import networks as networks
from treadle.importers.onnx.rules import quantized as quantized
from treadle.importers.onnx.rules import reductions as reductions
from treadle.importers.onnx.rules import shapes as shapes
from treadle.importers.onnx.rules.registry import RULES as RULES
