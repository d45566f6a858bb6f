"""The GPU backend: one generator of C, a dialect and a driver each for OpenCL and CUDA, and a queue for both."""
