"""Differentiation and batching, from graph to graph, and the primitives that hold graphs."""
