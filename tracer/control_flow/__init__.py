"""Primitives that hold a graph, and the transforms that make them."""

# Loading these registers their primitives, which `builders` finds by name.
from tracer.control_flow import cond, scan, while_loop

__all__ = ["cond", "scan", "while_loop"]
