"""Optimisers in Optax's shape: pure functions from gradients and a state to updates."""

# ruff: noqa: F403

from tracer.optim import rates, transformations
from tracer.optim.base import GradientTransformation, apply_updates, chain
from tracer.optim.rates import *
from tracer.optim.transformations import *

__all__ = ["GradientTransformation", "apply_updates", "chain"]
__all__ += rates.__all__
__all__ += transformations.__all__
