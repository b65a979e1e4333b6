"""Checks for the tests of users' functions."""

from tracer.debug.gradients import check_grads

__all__ = ["check_grads"]
