"""Integration of samples. `tracer.experimental.ode` integrates differential equations."""

from tracer.numpy import trapezoid

__all__ = ["trapezoid"]
