"""Memory, streams and the code cache, and the interface that a backend fills."""
