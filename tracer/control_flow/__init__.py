"""Loops, branches and callbacks: what users call, and the primitives with all their rules."""

# Loading these registers their primitives, which `builders` finds by name.
from tracer.control_flow import cond, scan, while_loop

__all__ = ["cond", "scan", "while_loop"]
