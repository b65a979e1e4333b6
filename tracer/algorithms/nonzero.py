"""Stream compaction: `true_places` lists where lines of bools are true, in a fixed number of slots.

mask = [0, 1, 1, 0, 1]      prefix sum = [0, 1, 2, 2, 3]      places = [1, 2, 4, 0]
"""

from collections.abc import Sequence

import numpy as np

from tracer import primitives as prim
from tracer.algorithms.prefix_sum import as_loops
from tracer.core.array import Array
from tracer.core.dtypes import INT32, INT64
from tracer.core.graph import NumpyArray, Type
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import apply
from tracer.primitives.type_rules import common_dtype, require_axes
from tracer.primitives.views import positions

# A shorter line is not worth the compilation of a routine, nor a call of it.
_SHORTEST_FOR_A_JOB = 64


def true_places(mask: Array, size: int) -> Sequence[Array]:
    """Return the first `size` true places on the last axis, padded with zeros, and their count."""
    return apply(_true_places, [mask], {"size": size})


def _infer(mask: Type, size: int) -> list[Type]:
    require_axes("true_places", (0,), mask.ndim)
    common_dtype("true_places", [mask], "b")
    return [Type((*mask.shape[:-1], size), INT64), Type(mask.shape[:-1], INT64)]


def _evaluate(mask: NumpyArray, size: int) -> list[NumpyArray]:
    places, counts = (np.zeros(*type) for type in _infer(Type(mask.shape, mask.dtype), size))
    for line in np.ndindex(counts.shape):
        found = mask[line].nonzero()[0][:size]
        places[line][: len(found)], counts[line] = found, len(found)
    return [places, counts]


def _expand(mask: Array, platform: str, size: int) -> list[Array] | None:
    """Scatter each true place to its rank, a prefix sum, unless the CPU's routine takes it."""
    places, counts = map(prim.zeros, _infer(mask.type, size))
    last, length = mask.ndim - 1, mask.shape[-1]
    if not size or not mask.size:
        return [places, counts]
    if platform == "cpu" and length >= _SHORTEST_FOR_A_JOB:
        return None
    ones = prim.convert(mask, INT32 if length < 2**31 else INT64)
    sums = as_loops(ones, platform=platform, combine="add", axis=last, reverse=False)
    rank = prim.convert(sums, INT64)
    slot = prim.sub(prim.minimum(prim.maximum(rank, 1), size), 1)
    starts = [*[positions(mask.shape, axis) for axis in range(last)], slot]
    source = prim.reshape(positions(mask.shape, last), mask.shape + (1,) * mask.ndim)
    is_kept = prim.bitwise_and(mask, prim.less_equal(rank, size))
    total = prim.reshape(prim.slice_axis(rank, last, length - 1, 1), counts.shape)
    return [
        prim.scatter(places, source, is_kept, starts, range(mask.ndim), distinct=True),
        prim.minimum(total, size),
    ]


_true_places = Primitive(
    "true_places",
    _infer,
    _evaluate,
    kind=Kind.ALGORITHM,
    batch=lambda operands, batched, size: (true_places(operands[0], size), [True, True]),
    expand=_expand,
    multiple_results=True,
)
