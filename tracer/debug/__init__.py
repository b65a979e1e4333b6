"""Seeing what a program does: its values, its NaNs, its time and its derivatives."""

from tracer.debug.gradients import check_grads
from tracer.debug.printing import callback, print
from tracer.debug.profiling import profile

__all__ = ["callback", "check_grads", "print", "profile"]
