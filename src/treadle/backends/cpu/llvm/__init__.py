"""Writing LLVM text, and turning it into code that can be called."""
