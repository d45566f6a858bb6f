"""Vectorised, threaded native code, through LLVM."""
