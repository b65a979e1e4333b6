"""Clustering."""

from tracer.scipy.cluster import vq

__all__ = ["vq"]
