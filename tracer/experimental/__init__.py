"""What JAX keeps under this name: an integrator of differential equations, and sparse matrices."""

from tracer.experimental import ode, sparse

__all__ = ["ode", "sparse"]
