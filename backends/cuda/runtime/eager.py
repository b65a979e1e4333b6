"""Operations on GPU arrays outside a trace. Each is a program of one node, kept for reuse."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.autodiff.checkpoint import opaque_p
from tracer.core import tracing
from tracer.core.array import Array, Concrete
from tracer.core.cache import BoundedCache
from tracer.core.devices import Device
from tracer.core.dtypes import INT64
from tracer.core.graph import Graph, Shape, Type
from tracer.core.primitive import Primitive

from .array import GpuArray, put
from .calls import run

MOST_PROGRAMS = 1024

_graphs = BoundedCache[Graph](MOST_PROGRAMS)
_IDENTITIES = (opaque_p, prim.stop_gradient)


def apply(
    device: Device, primitive: Primitive, operands: Sequence[Array], params: dict[str, Any]
) -> list[Array]:
    """Apply a primitive to operands of which some are on the GPU, and the rest unplaced."""
    types = primitive.result_types([x.type for x in operands], params)
    if primitive in _IDENTITIES:
        return [x.new_handle(False) for x in operands]
    if "callback" in params:
        results = primitive.evaluate(*[x.known_value("a callback") for x in operands], **params)
        return [put(values, False, device) for values in results]
    if primitive is prim.reshape_p:
        return [GpuArray(operands[0].value.view(types[0]))]  # type: ignore[attr-defined]
    if primitive is prim.slice_p and types[0].size:
        return _slice(device, operands[0], **params)
    leaves = list(map(_without_repeats, operands))
    inputs = tuple([(leaf.type, x.shape) for leaf, x in zip(leaves, operands, strict=True)])
    key = primitive, inputs, *params.items()
    return run(device, _graphs.get(key, lambda: _one_node(primitive, inputs, params)), leaves)


def _without_repeats(x: Array) -> Array:
    """Return a broadcast host array with only one of each of its rows."""
    if type(x) is not Concrete or not x.size or all(x.value.strides):
        return x
    return Concrete(x.value[tuple(slice(None if step else 1) for step in x.value.strides)])


def _one_node(
    primitive: Primitive, inputs: Sequence[tuple[Type, Shape]], params: dict[str, Any]
) -> Graph:
    def node(*leaves: Array) -> list[Array]:
        pairs = zip(leaves, inputs, strict=True)
        operands = [prim.broadcast_to(leaf, shape) for leaf, (_, shape) in pairs]
        return tracing.apply(primitive, operands, params)

    return tracing.build_graph(node, [type for type, _ in inputs])


def _slice(device: Device, x: Array, starts: Shape, sizes: Shape, steps: Shape) -> list[Array]:
    """Slice with the start as an operand, so that `x[i]` is one program for every `i`."""
    ranges = zip(starts, sizes, steps, strict=True)
    lows = [start + min(0, (size - 1) * step) for start, size, step in ranges]
    graph = _graphs.get((x.type, sizes, steps), lambda: _window(x.type, sizes, steps))
    return run(device, graph, [x, np.array(lows, INT64)])


def _window(type: Type, sizes: Shape, steps: Shape) -> Graph:
    spans = [(size - 1) * abs(step) + 1 for size, step in zip(sizes, steps, strict=True)]
    axes = [axis for axis, span in enumerate(spans) if span < type.shape[axis]]
    firsts = [0 if step > 0 else span - 1 for span, step in zip(spans, steps, strict=True)]

    def window(x: Array, lows: Array) -> list[Array]:
        if axes:
            starts = [prim.reshape(prim.slice_axis(lows, 0, axis, 1), ()) for axis in axes]
            x = prim.gather(x, starts, axes, [spans[axis] for axis in axes])
        return [prim.slice(x, firsts, sizes, steps)]

    return tracing.build_graph(window, [type, Type((type.ndim,), INT64)])
