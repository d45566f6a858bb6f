"""PyTorch: a backend for `torch.compile`, and `from_torch`. Only what translates or crosses imports PyTorch."""
