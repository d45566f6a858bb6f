"""`jit`, and the programs that it traces."""
