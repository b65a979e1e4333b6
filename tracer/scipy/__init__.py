"""SciPy's vocabulary over our arrays. SciPy itself is loaded when a function first needs it."""

from tracer.scipy import linalg, special, stats

__all__ = ["linalg", "special", "stats"]
