"""SciPy's vocabulary over our arrays. SciPy itself is loaded when a function first needs it."""

from tracer.scipy import linalg, special

__all__ = ["linalg", "special"]
