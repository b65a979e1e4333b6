"""SciPy's vocabulary over our arrays. SciPy itself is loaded when a function first needs it."""

from tracer.scipy import fft, linalg, optimize, sparse, special, stats

__all__ = ["fft", "linalg", "optimize", "sparse", "special", "stats"]
