"""Which tensors share memory, and which are computed again to save it."""
