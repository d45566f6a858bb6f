"""ONNX: reading a model, and running its graph on arrays."""
