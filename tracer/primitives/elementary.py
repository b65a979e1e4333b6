"""The elementary functions: comparisons, bits, rounding, extrema, powers and trigonometry."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer.core.array import Array
from tracer.core.dtypes import is_inexact
from tracer.core.errors import DTypeError
from tracer.core.graph import NumpyArray
from tracer.core.primitive import Rule
from tracer.core.process import imported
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
from tracer.primitives.type_rules import ANY, BITS, FLOATS, INEXACT, INTEGERS, NUMBERS, REALS
from tracer.primitives.views import full

Slope = Callable[[Array, Array], Array]

equal = Elementwise("equal", np.equal, ANY, compares=True)
not_equal = Elementwise("not_equal", np.not_equal, ANY, compares=True)
less = Elementwise("less", np.less, ANY, compares=True)
less_equal = Elementwise("less_equal", np.less_equal, ANY, compares=True)

bitwise_and = Elementwise("bitwise_and", np.bitwise_and, BITS)
bitwise_or = Elementwise("bitwise_or", np.bitwise_or, BITS)
bitwise_xor = Elementwise("bitwise_xor", np.bitwise_xor, BITS)
shift_left = Elementwise("shift_left", np.left_shift, INTEGERS)
shift_right = Elementwise("shift_right", np.right_shift, INTEGERS)

floor = Elementwise("floor", np.floor, FLOATS)
ceil = Elementwise("ceil", np.ceil, FLOATS)
round = Elementwise("round", np.rint, FLOATS)
trunc = Elementwise("trunc", np.trunc, FLOATS)
sign = Elementwise("sign", np.sign, REALS)
floor_divide = Elementwise("floor_divide", np.floor_divide, REALS)
remainder = Elementwise(
    "remainder",
    np.remainder,
    REALS,
    lambda t, a, b, y: t,
    lambda t, a, b, y: mul(t, neg(floor_divide(a, b))),
)


def _scale_where(condition: Array, factor: float, tangent: Array) -> Array:
    return mul(tangent, select(condition, full((), factor, tangent.dtype), 1))


abs = Elementwise("abs", np.abs, REALS, lambda t, x, y: _scale_where(less(x, 0), -1, t))
copysign: Elementwise = Elementwise(
    "copysign", np.copysign, FLOATS, lambda t, a, b, y: mul(t, mul(copysign(1, a), copysign(1, b)))
)


def _share(tangent: Array, loses: Array, a: Array, b: Array) -> Array:
    """Return an operand's part in an extremum: none where it loses, and half where it ties."""
    return select(loses, 0, _scale_where(equal(a, b), 0.5, tangent))


maximum = Elementwise(
    "maximum",
    np.maximum,
    ANY,
    lambda t, a, b, y: _share(t, less(a, b), a, b),
    lambda t, a, b, y: _share(t, less(b, a), a, b),
)
minimum = Elementwise(
    "minimum",
    np.minimum,
    ANY,
    lambda t, a, b, y: _share(t, less(b, a), a, b),
    lambda t, a, b, y: _share(t, less(a, b), a, b),
)


def smooth(name: str, evaluate: Rule, derivative: Slope, kinds: str = FLOATS) -> Elementwise:
    """Define a function of one float, given its derivative in terms of `x` and the result `y`."""
    return Elementwise(name, evaluate, kinds, lambda t, x, y: mul(t, derivative(x, y)))


def smooth_inverse(
    name: str, evaluate: Rule, reciprocal: Slope, kinds: str = FLOATS
) -> Elementwise:
    """Define a `smooth` function by its derivative's reciprocal, which saves a multiplication."""
    return Elementwise(name, evaluate, kinds, lambda t, x, y: div(t, reciprocal(x, y)))


def _one_minus_square(x: Array) -> Array:
    return mul(sub(1, x), add(1, x))


def _hypotenuse_with_one(x: Array) -> Array:
    """Return `sqrt(1 + x * x)`. The 1 is lost to rounding long before the square overflows."""
    if x.dtype.kind == "c":  # Each root has one of the two cuts.
        return mul(sqrt(add(1, mul(x, 1j))), sqrt(sub(1, mul(x, 1j))))
    return select(less(1e9, abs(x)), abs(x), sqrt(add(1, mul(x, x))))


def _sigmoid_values(x: NumpyArray) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) * (1 / (1 + small))


def _expm1(x: NumpyArray) -> Any:
    """Mend NumPy's complex `expm1`, which multiplies infinities by zero."""
    if x.dtype.kind != "c":
        return np.expm1(x)
    with np.errstate(invalid="ignore", over="ignore"):
        is_near = (np.abs(x.real) < 1) & (x != 0)
        return np.where(is_near, np.expm1(x), np.exp(x) - 1)


def _log1p(x: NumpyArray) -> Any:
    """Use SciPy's complex `log1p`, since NumPy's loses the real part of a small operand."""
    return imported("scipy.special").log1p(x) if x.dtype.kind == "c" else np.log1p(x)


sqrt = smooth_inverse("sqrt", np.sqrt, lambda x, y: add(y, y), INEXACT)
exp = smooth("exp", np.exp, lambda x, y: y, INEXACT)
# y + 1 would be 0 for a very negative x.
expm1 = smooth("expm1", _expm1, lambda x, y: exp(x), INEXACT)
log = smooth_inverse("log", np.log, lambda x, y: x, INEXACT)
# NumPy's own float32 logarithm is not whole at every power of 10.
log10 = smooth_inverse(
    "log10", lambda x: np.log10(x, dtype=float).astype(x.dtype), lambda x, y: mul(x, math.log(10))
)
log1p = smooth_inverse("log1p", _log1p, lambda x, y: add(1, x), INEXACT)
sin: Elementwise = smooth("sin", np.sin, lambda x, y: cos(x), INEXACT)
cos: Elementwise = smooth("cos", np.cos, lambda x, y: neg(sin(x)), INEXACT)
tan = smooth("tan", np.tan, lambda x, y: add(1, mul(y, y)), INEXACT)
asin = smooth_inverse("asin", np.arcsin, lambda x, y: sqrt(_one_minus_square(x)), INEXACT)
acos = smooth_inverse("acos", np.arccos, lambda x, y: neg(sqrt(_one_minus_square(x))), INEXACT)
atan = smooth_inverse("atan", np.arctan, lambda x, y: add(1, mul(x, x)), INEXACT)
sinh: Elementwise = smooth("sinh", np.sinh, lambda x, y: cosh(x), INEXACT)
cosh: Elementwise = smooth("cosh", np.cosh, lambda x, y: sinh(x), INEXACT)
tanh = smooth("tanh", np.tanh, lambda x, y: sub(1, mul(y, y)), INEXACT)
asinh = smooth_inverse("asinh", np.arcsinh, lambda x, y: _hypotenuse_with_one(x), INEXACT)
acosh = smooth_inverse(
    "acosh", np.arccosh, lambda x, y: mul(sqrt(sub(x, 1)), sqrt(add(x, 1))), INEXACT
)
atanh = smooth_inverse("atanh", np.arctanh, lambda x, y: _one_minus_square(x), INEXACT)
# 1 - y would be 0 for large x. Compiled, the two sigmoids share their exponential and division.
sigmoid: Elementwise = smooth("sigmoid", _sigmoid_values, lambda x, y: mul(y, sigmoid(neg(x))))


def _over_squared_norm(x: Array, a: Array, b: Array) -> Array:
    """Return `x / (a * a + b * b)`, scaled so that the squares neither overflow nor vanish."""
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
    """Return `a - b`, but 0 where they are the same infinity. Its slopes are 1 and -1 there too."""
    if literal(b) == 0:
        return a
    if literal(a) == 0:
        return neg(b)
    return sub(a, b) if is_finite(a) or is_finite(b) else lead_p(a, b)


lead_p = Elementwise("lead", _lead_values, FLOATS, *sub.tangents)
lead_p.simplify = lambda operands: [select(equal(*operands), 0, sub(*operands))]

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
    if exponent < 0 and not is_inexact(x.dtype):
        raise DTypeError(
            f"An integer's power must be 0 or more, got {x.type} ** {exponent}.\n"
            "Convert the base to a float first."
        )
    return x if exponent == 1 else integer_pow_p(x, exponent=exponent)


integer_pow_p = Elementwise(
    "integer_pow",
    lambda x, exponent: x**exponent,
    NUMBERS,
    lambda t, x, y, exponent: (
        mul(t, mul(exponent, integer_pow(x, exponent - 1))) if exponent else None
    ),
)
