"""The counterpart of `numpy.lib`."""

from tracer.numpy import stride_tricks as stride_tricks
