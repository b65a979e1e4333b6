"""Sums, products and extrema over axes, which the result drops."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer.core.array import Array, Concrete
from tracer.core.dtypes import FLOAT32, DType, doubled, real_of
from tracer.core.graph import NumpyArray, Type
from tracer.core.primitive import Kind, Primitive, Rule
from tracer.core.tracing import bind
from tracer.primitives import views
from tracer.primitives.elementary import bitwise_or, equal, maximum, minimum, not_equal
from tracer.primitives.elementwise import add, convert, div, mul, select, stop_gradient
from tracer.primitives.fast_path import eager_value
from tracer.primitives.type_rules import ANY, NUMBERS, are_axes, common_dtype, require_axes
from tracer.primitives.views import Axes, other_axes


class Reduction(Primitive):
    """`tangent(t, x, result, axes)` gives the tangent of the result."""

    def __init__(
        self, name: str, evaluate: Rule, kinds: str, tangent: Rule, transpose: Rule | None = None
    ) -> None:
        super().__init__(
            name, self._infer, evaluate, self._jvp, self._batch, transpose, kind=Kind.REDUCTION
        )
        self.kinds = kinds
        self.tangent = tangent

    def __call__(self, x: Array, axes: Sequence[int]) -> Array:
        if not axes:
            return x
        axes, values = tuple(axes), eager_value(x)
        if values is not None and values.dtype.kind in self.kinds and are_axes(axes, values.ndim):
            return Concrete(np.asarray(self.evaluate(values, axes)), x.weak)
        return bind(self, x, axes=axes)

    def _infer(self, x: Type, axes: Axes) -> Type:
        require_axes(self.name, axes, x.ndim)
        shape = tuple([size for axis, size in enumerate(x.shape) if axis not in axes])
        return Type(shape, common_dtype(self.name, [x], self.kinds))

    def _jvp(
        self, primals: Sequence[Array], tangents: Sequence[Array], axes: Axes
    ) -> tuple[Array, Array | None]:
        (x,), (tangent,) = primals, tangents
        result = self(x, axes)
        return result, self.tangent(tangent, x, result, axes) if x.size else None

    def _batch(self, operands: Sequence[Array], batched: Sequence[bool], axes: Axes) -> Array:
        return self(operands[0], views.shifted(axes))


def unreduce(y: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
    """Repeat the result of a reduction along the axes that it dropped."""
    return views.broadcast(y, shape, other_axes(axes, len(shape)))


# A running float32 total of this many terms is still good to about 1e-6.
SHORT_SUM = 128


def _sum_values(x: NumpyArray, axes: Axes) -> Any:
    if real_of(x.dtype) == FLOAT32 and math.prod([x.shape[axis] for axis in axes]) > SHORT_SUM:
        # NumPy sums pairwise only along contiguous memory.
        pairwise = x.flags.c_contiguous and axes[0] == x.ndim - len(axes)
        if not pairwise:
            return np.add.reduce(x, axes, doubled(x.dtype)).astype(x.dtype)
    return np.add.reduce(x, axes, x.dtype)


reduce_sum: Reduction = Reduction(
    "reduce_sum",
    _sum_values,
    NUMBERS,
    lambda t, x, y, axes: reduce_sum(t, axes),
    lambda cotangent, operands, axes: [
        cotangent.moved(lambda y: unreduce(y, operands[0].shape, axes))
    ],
)


def _product_tangent(tangent: Array, x: Array, result: Array, axes: Axes) -> Array:
    """Apply the product rule over a tree of pairs, which needs no division and so allows zeros."""
    order = (*axes, *other_axes(axes, x.ndim))
    shape = (x.size // result.size, *result.shape)
    x, tangent = (views.reshape(views.transpose(v, order), shape) for v in (x, tangent))
    while (count := x.shape[0]) > 1:
        half = count // 2
        a, b, ta, tb = (views.slice_axis(v, 0, i, half) for v in (x, tangent) for i in (0, half))
        products, tangents = [mul(a, b)], [add(mul(ta, b), mul(tb, a))]
        if count % 2:
            products.append(views.slice_axis(x, 0, count - 1, 1))
            tangents.append(views.slice_axis(tangent, 0, count - 1, 1))
        x, tangent = views.concatenate(products, 0), views.concatenate(tangents, 0)
    return views.reshape(tangent, result.shape)


reduce_prod = Reduction(
    "reduce_prod", lambda x, axes: np.multiply.reduce(x, axes, x.dtype), NUMBERS, _product_tangent
)


@functools.cache
def extremes(dtype: DType) -> tuple[Any, Any]:
    """Return a dtype's least and greatest values, which are the identities of the extrema."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype.kind == "c":
        return complex(-math.inf, -math.inf), complex(math.inf, math.inf)
    return (-math.inf, math.inf) if dtype.kind == "f" else (False, True)


def _extremum_tangent(tangent: Array, x: Array, result: Array, axes: Axes) -> Array:
    """Tied elements share equally. A NaN is the extremum wherever there is one."""
    chosen = bitwise_or(equal(x, unreduce(result, x.shape, axes)), not_equal(x, x))
    count = reduce_sum(convert(chosen, x.dtype), axes)
    return div(reduce_sum(select(chosen, tangent, 0), axes), count)


reduce_max = Reduction(
    "reduce_max",
    lambda x, axes: np.maximum.reduce(x, axes, initial=extremes(x.dtype)[0]),
    ANY,
    _extremum_tangent,
)
reduce_min = Reduction(
    "reduce_min",
    lambda x, axes: np.minimum.reduce(x, axes, initial=extremes(x.dtype)[1]),
    ANY,
    _extremum_tangent,
)


def peak_of(x: Array, axes: Sequence[int]) -> Array:
    """Return the shift that keeps `exp(x - shift)` in range. It cancels, so it has no gradient."""
    return stop_gradient(reduce_max(x, axes))


def finite_peak(x: Array, axes: Sequence[int]) -> Array:
    """Return `peak_of(x, axes)`, with the largest float in place of an infinity."""
    largest = float(np.finfo(x.dtype).max)
    return minimum(maximum(peak_of(x, axes), -largest), largest)
