"""Every function of the vocabulary, timed beside NumPy or SciPy and JAX."""
