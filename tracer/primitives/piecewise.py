"""Comparisons and operations on bits. None has a derivative."""

import numpy as np

from tracer.core.array import Array
from tracer.primitives.elementwise import Elementwise, mul, neg, select
from tracer.primitives.type_rules import ANY, BITS, FLOATS, INTEGERS, NUMBERS
from tracer.primitives.views import full

equal = Elementwise("equal", np.equal, ANY, compares=True)
not_equal = Elementwise("not_equal", np.not_equal, ANY, compares=True)
less = Elementwise("less", np.less, ANY, compares=True)
less_equal = Elementwise("less_equal", np.less_equal, ANY, compares=True)

bitwise_and = Elementwise("bitwise_and", np.bitwise_and, BITS)
bitwise_or = Elementwise("bitwise_or", np.bitwise_or, BITS)
bitwise_xor = Elementwise("bitwise_xor", np.bitwise_xor, BITS)
shift_left = Elementwise("shift_left", np.left_shift, INTEGERS)
shift_right = Elementwise("shift_right", np.right_shift, INTEGERS)


# Elementwise functions with steps or corners: rounding, signs and extrema.


floor = Elementwise("floor", np.floor, FLOATS)
ceil = Elementwise("ceil", np.ceil, FLOATS)
round = Elementwise("round", np.rint, FLOATS)
trunc = Elementwise("trunc", np.trunc, FLOATS)
sign = Elementwise("sign", np.sign, NUMBERS)
floor_divide = Elementwise("floor_divide", np.floor_divide, NUMBERS)
remainder = Elementwise(
    "remainder",
    np.remainder,
    NUMBERS,
    lambda t, a, b, y: t,
    lambda t, a, b, y: mul(t, neg(floor_divide(a, b))),
)


def _scale_where(condition: Array, factor: float, tangent: Array) -> Array:
    return mul(tangent, select(condition, full((), factor, tangent.dtype), 1))


abs = Elementwise("abs", np.abs, NUMBERS, lambda t, x, y: _scale_where(less(x, 0), -1, t))
copysign: Elementwise = Elementwise(
    "copysign", np.copysign, FLOATS, lambda t, a, b, y: mul(t, mul(copysign(1, a), copysign(1, b)))
)


def _share(tangent: Array, loses: Array, a: Array, b: Array) -> Array:
    """An operand's part in an extremum: none where it loses, and half where it ties."""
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
