"""Putting stages in order, and grouping them into kernels."""
