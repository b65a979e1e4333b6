"""Primitives that hold a graph, and the transforms that make them."""
