"""Types, the graph, primitives, tracing, arrays and pytrees: what everything else stands on."""
