"""Seeing what a program does: its values, its NaNs, its time and its derivatives."""

from tracer.debug.gradients import check_grads
from tracer.debug.instrumentation import callback, print, profile

__all__ = ["callback", "check_grads", "print", "profile"]
