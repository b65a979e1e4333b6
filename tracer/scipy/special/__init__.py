"""The functions of `scipy.special` that models need, accurate far into their tails."""

# ruff: noqa: F403

from tracer.scipy.special import basic, incomplete
from tracer.scipy.special.basic import *
from tracer.scipy.special.incomplete import *

__all__ = [*basic.__all__, *incomplete.__all__]
