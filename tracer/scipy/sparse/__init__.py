"""Solvers for matrices that are known only by their products."""

from tracer.scipy.sparse import linalg

__all__ = ["linalg"]
