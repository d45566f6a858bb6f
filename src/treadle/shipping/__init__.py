"""Programs outside this process: dumps, object files and ONNX."""
