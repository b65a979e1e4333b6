"""Convolutions of any rank, and spectra of a signal's segments, as in `scipy.signal`."""

# ruff: noqa: F403

from tracer.scipy.signal import convolution, segments
from tracer.scipy.signal.convolution import *
from tracer.scipy.signal.segments import *

__all__ = [*convolution.__all__, *segments.__all__]
