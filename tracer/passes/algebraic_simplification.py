"""Identities of elementwise operations that hold for every value, signed zeros included."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import BOOL, DType
from tracer.core.primitive import Primitive
from tracer.core.tracing import same
from tracer.passes.reassociation import without_views
from tracer.passes.simplifier import argument_of, made_by
from tracer.primitives.literals import literal
from tracer.primitives.views import other_axes


def rewrite(primitive: Primitive, operands: list[Array], params: dict[str, Any]) -> Array | None:
    rule = _RULES.get(primitive.name)
    return rule(*operands, **params) if rule else None


def _is_zero(x: Array, sign: int) -> bool:
    """Whether `x` is an integer zero, or a float zero of this sign."""
    value = literal(x)
    return bool(value == 0 and (x.dtype.kind != "f" or math.copysign(1, value) == sign))


def _add(a: Array, b: Array) -> Array | None:
    for x, y in ((a, b), (b, a)):
        if _is_zero(y, -1):
            return x
        if (opposite := argument_of(y, "neg")) is not None:
            return prim.sub(x, opposite)
    return None


def _sub(a: Array, b: Array) -> Array | None:
    if (opposite := argument_of(b, "neg")) is not None:
        return prim.add(a, opposite)
    return a if _is_zero(b, +1) else None


def _mul(a: Array, b: Array) -> Array | None:
    for x, y in ((a, b), (b, a)):
        if (value := literal(y)) in (1, -1):
            return x if value == 1 else prim.neg(x)
    return None


def _div(a: Array, b: Array) -> Array | None:
    divisor = abs(literal(b) or 0)
    least = float(np.finfo(a.dtype).smallest_normal)
    if math.frexp(divisor)[0] == 0.5 and least <= divisor <= 1 / least:
        return prim.mul(a, 1 / literal(b))
    return None


def _pow(base: Array, exponent: Array) -> Array | None:
    value = literal(exponent)
    return prim.integer_pow(base, int(value)) if value in (1, 2) else None


def _abs(x: Array) -> Array | None:
    opposite = argument_of(x, "neg")
    return None if opposite is None or x.dtype.kind == "u" else prim.abs(opposite)


def _logic(absorbing: bool) -> Callable[[Array, Array], Array | None]:
    def rule(a: Array, b: Array) -> Array | None:
        for x, y in ((a, b), (b, a)):
            if x.dtype == BOOL and (value := literal(y)) is not None:
                return y if value == absorbing else x
            if absorbing and x.dtype == BOOL and _holds_if_any(y, x):
                return y
        return a if same(a, b) else None

    return rule


def _holds_if_any(y: Array, x: Array) -> bool:
    """Whether `y` is `x.any(axes, keepdims=True)`, as the mask of a mean's gradient is."""
    source, places = without_views(y, tuple(range(y.ndim))) if made_by(y, "broadcast") else (y, ())
    if not (made := made_by(source, "reduce_max")) or not same(made[1][0], x):
        return False
    return places == other_axes(made[0].params["axes"], x.ndim)


def _select(condition: Array, on_true: Array, on_false: Array) -> Array | None:
    if (value := literal(condition)) is not None:
        return on_true if value else on_false
    if same(on_true, on_false):
        return on_true
    if (opposite := argument_of(condition, "bitwise_not")) is not None:
        return prim.select(opposite, on_false, on_true)
    if (inner := made_by(on_true, "select")) and same(inner[1][0], condition):
        return prim.select(condition, inner[1][1], on_false)
    if (inner := made_by(on_false, "select")) and same(inner[1][0], condition):
        return prim.select(condition, on_true, inner[1][2])
    return None


def _convert(x: Array, dtype: DType) -> Array | None:
    source = argument_of(x, "convert")
    if source is None:
        return None
    # NumPy calls the cast from int64 to float64 safe, but it rounds.
    widened = np.can_cast(source.dtype, x.dtype) and source.dtype.itemsize < x.dtype.itemsize
    if source.dtype == BOOL or (widened and source.dtype == dtype):
        return prim.convert(source, dtype)
    return None


_RULES: dict[str, Callable[..., Array | None]] = {
    "stop_gradient": lambda x: x,
    "neg": lambda x: argument_of(x, "neg"),
    "bitwise_not": lambda x: argument_of(x, "bitwise_not"),
    "bitwise_and": _logic(absorbing=False),
    "bitwise_or": _logic(absorbing=True),
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "div": _div,
    "pow": _pow,
    "abs": _abs,
    "select": _select,
    "convert": _convert,
}
