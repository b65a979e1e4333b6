"""Copying a large argument into row-major order, which is how programs read theirs."""

import functools
from dataclasses import dataclass

from tracer import primitives as prim
from tracer.control import compiled
from tracer.core.graph import Graph, NumpyArray, Type
from tracer.core.tracing import build_graph
from tracer.primitives.views import Axes, inverse

LEAST_BYTES = 64 << 10
# A compiled transpose is several times as quick as NumPy's, which copies about this many elements
# in the time that it takes to compile one. Both give the same bits.
ELEMENTS_BEFORE_COMPILING = 10_000_000


@dataclass
class _Transposer:
    graph: Graph
    elements: int = 0


@functools.lru_cache(64)
def _transposer(type: Type, permutation: Axes) -> _Transposer:
    return _Transposer(build_graph(lambda x: [prim.transpose(x, permutation)], [type]))


def row_major(array: NumpyArray) -> NumpyArray:
    order = sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True)
    stored = array.transpose(order)
    if stored.flags.c_contiguous and stored.flags.aligned:
        transposer = _transposer(Type(stored.shape, stored.dtype), inverse(order))
        transposer.elements += array.size
        if transposer.elements > ELEMENTS_BEFORE_COMPILING:
            return compiled.run(transposer.graph, [stored])[0]
    return array.copy()
