"""Powers, exponentials, logarithms and trigonometry."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer.core.array import Array
from tracer.core.errors import DTypeError
from tracer.core.graph import NumpyArray
from tracer.core.primitive import Rule
from tracer.primitives.elementwise import (
    Elementwise,
    add,
    div,
    mul,
    neg,
    select,
    stop_gradient,
    sub,
)
from tracer.primitives.literals import is_finite, literal
from tracer.primitives.piecewise import abs, bitwise_and, equal, less, maximum, minimum
from tracer.primitives.type_rules import FLOATS, NUMBERS

Slope = Callable[[Array, Array], Array]


def smooth(name: str, evaluate: Rule, derivative: Slope) -> Elementwise:
    """A function of one float, whose derivative is given in terms of `x` and the result `y`."""
    return Elementwise(name, evaluate, FLOATS, lambda t, x, y: mul(t, derivative(x, y)))


def inverse(name: str, evaluate: Rule, reciprocal: Slope) -> Elementwise:
    """Like `smooth`, given the reciprocal of the derivative, which saves a multiplication."""
    return Elementwise(name, evaluate, FLOATS, lambda t, x, y: div(t, reciprocal(x, y)))


def _one_minus_square(x: Array) -> Array:
    return mul(sub(1, x), add(1, x))


def _hypotenuse_with_one(x: Array) -> Array:
    """The 1 is lost to rounding long before the square overflows."""
    return select(less(1e9, abs(x)), abs(x), sqrt(add(1, mul(x, x))))


def _sigmoid_values(x: NumpyArray) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) * (1 / (1 + small))


sqrt = inverse("sqrt", np.sqrt, lambda x, y: add(y, y))
exp = smooth("exp", np.exp, lambda x, y: y)
expm1 = smooth("expm1", np.expm1, lambda x, y: exp(x))  # y + 1 would be 0 for very negative x
log = inverse("log", np.log, lambda x, y: x)
# NumPy's own float32 logarithm is not whole at every power of 10.
log10 = inverse(
    "log10", lambda x: np.log10(x, dtype=float).astype(x.dtype), lambda x, y: mul(x, math.log(10))
)
log1p = inverse("log1p", np.log1p, lambda x, y: add(1, x))
sin: Elementwise = smooth("sin", np.sin, lambda x, y: cos(x))
cos: Elementwise = smooth("cos", np.cos, lambda x, y: neg(sin(x)))
tan = smooth("tan", np.tan, lambda x, y: add(1, mul(y, y)))
asin = inverse("asin", np.arcsin, lambda x, y: sqrt(_one_minus_square(x)))
acos = inverse("acos", np.arccos, lambda x, y: neg(sqrt(_one_minus_square(x))))
atan = inverse("atan", np.arctan, lambda x, y: add(1, mul(x, x)))
sinh: Elementwise = smooth("sinh", np.sinh, lambda x, y: cosh(x))
cosh: Elementwise = smooth("cosh", np.cosh, lambda x, y: sinh(x))
tanh = smooth("tanh", np.tanh, lambda x, y: sub(1, mul(y, y)))
asinh = inverse("asinh", np.arcsinh, lambda x, y: _hypotenuse_with_one(x))
acosh = inverse("acosh", np.arccosh, lambda x, y: mul(sqrt(sub(x, 1)), sqrt(add(x, 1))))
atanh = inverse("atanh", np.arctanh, lambda x, y: _one_minus_square(x))
# 1 - y would be 0 for large x. Compiled, the two sigmoids share their exponential and division.
sigmoid: Elementwise = smooth("sigmoid", _sigmoid_values, lambda x, y: mul(y, sigmoid(neg(x))))


def _over_squared_norm(x: Array, a: Array, b: Array) -> Array:
    """`x / (a * a + b * b)`, scaled so that the squares neither overflow nor vanish."""
    scale = stop_gradient(minimum(maximum(abs(a), abs(b)), float(np.finfo(x.dtype).max)))
    x, a, b = (div(y, scale) for y in (x, a, b))
    return div(div(x, add(mul(a, a), mul(b, b))), scale)


atan2 = Elementwise(
    "atan2",
    np.arctan2,
    FLOATS,
    lambda t, a, b, y: mul(t, _over_squared_norm(b, a, b)),
    lambda t, a, b, y: mul(t, neg(_over_squared_norm(a, a, b))),
)


def _lead_values(a: NumpyArray, b: NumpyArray) -> NumpyArray:
    with np.errstate(invalid="ignore"):
        return np.where(a == b, 0, a - b)


def lead(a: Array, b: Array) -> Array:
    """`a - b`, but 0 where they are the same infinity. Its slopes are 1 and -1 there too."""
    if literal(b) == 0:
        return a
    if literal(a) == 0:
        return neg(b)
    return sub(a, b) if is_finite(a) or is_finite(b) else _lead(a, b)


_lead = Elementwise("lead", _lead_values, FLOATS, *sub.tangents)
_lead.simplify = lambda operands: [select(equal(*operands), 0, sub(*operands))]

logaddexp = Elementwise(
    "logaddexp",
    np.logaddexp,
    FLOATS,
    lambda t, a, b, y: mul(t, sigmoid(lead(a, b))),
    lambda t, a, b, y: mul(t, sigmoid(neg(lead(a, b)))),
)


def _pow_base_tangent(tangent: Array, base: Array, exponent: Array, result: Array) -> Array:
    lowered = sub(exponent, 1)
    if not literal(exponent):
        # x**0 is flat at 0 too, where the usual formula gives 0 * inf.
        lowered = select(bitwise_and(equal(exponent, 0), equal(base, 0)), 0, lowered)
    return mul(tangent, mul(exponent, pow(base, lowered)))


def _pow_exponent_tangent(tangent: Array, base: Array, exponent: Array, result: Array) -> Array:
    return mul(tangent, mul(result, log(select(equal(base, 0), 1, base))))


pow: Elementwise = Elementwise("pow", np.power, NUMBERS, _pow_base_tangent, _pow_exponent_tangent)


def integer_pow(x: Array, exponent: int) -> Array:
    if exponent < 0 and x.dtype.kind != "f":
        raise DTypeError(
            f"An integer's power must be 0 or more, got {x.type} ** {exponent}.\n"
            "Convert the base to a float first."
        )
    return x if exponent == 1 else _integer_pow(x, exponent=exponent)


_integer_pow = Elementwise(
    "integer_pow",
    lambda x, exponent: x**exponent,
    NUMBERS,
    lambda t, x, y, exponent: (
        mul(t, mul(exponent, integer_pow(x, exponent - 1))) if exponent else None
    ),
)
