"""Types, the graph, primitives, tracing, arrays and pytrees: what everything else stands on."""

from tracer.core import process as process  # It notes the time, before the other modules are read.
