"""Differentiation and batching of Python functions."""
