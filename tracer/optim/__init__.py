"""Optimisers in Optax's shape: pure functions from gradients and a state to updates."""

from tracer.optim.base import GradientTransformation, apply_updates, chain
from tracer.optim.optimisers import adam, adamw, rmsprop, sgd
from tracer.optim.rates import get_rate, scale_by_learning_rate, scale_rate
from tracer.optim.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    exponential_decay,
    join_schedules,
    linear_schedule,
    piecewise_constant_schedule,
    warmup_cosine_decay_schedule,
)
from tracer.optim.transformations import (
    add_decayed_weights,
    clip,
    clip_by_global_norm,
    global_norm,
    scale_by_adam,
    scale_by_rms,
    trace,
)

__all__ = [
    "GradientTransformation",
    "adam",
    "adamw",
    "add_decayed_weights",
    "apply_updates",
    "chain",
    "clip",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_decay_schedule",
    "exponential_decay",
    "get_rate",
    "global_norm",
    "join_schedules",
    "linear_schedule",
    "piecewise_constant_schedule",
    "rmsprop",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_rms",
    "scale_rate",
    "sgd",
    "trace",
    "warmup_cosine_decay_schedule",
]
