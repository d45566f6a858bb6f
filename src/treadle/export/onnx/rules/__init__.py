"""How each primitive is exported, a family a file. Importing a family enters its rules in the table."""

from treadle.export.onnx.rules import checks, control, cumulative, elementwise, indexing, products, reductions, views

__all__ = ["checks", "control", "cumulative", "elementwise", "indexing", "products", "reductions", "views"]
