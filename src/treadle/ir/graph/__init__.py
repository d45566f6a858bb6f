"""Nodes, the primitives that they apply, and closed graphs of them."""
