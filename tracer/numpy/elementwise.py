"""Elementwise mathematics: arithmetic, bit operations, divisors and the elementary functions."""

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.control_flow.api import while_loop
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.errors import DTypeError
from tracer.numpy.arguments import named, refuse, refuse_out
from tracer.numpy.manipulation import broadcast_arrays
from tracer.numpy.promotion import (
    ArrayLike,
    as_float,
    as_inexact,
    cast,
    needs_no_promotion,
    operand,
    owned,
    promote,
)
from tracer.primitives import norms
from tracer.primitives.fast_path import Function, at_once
from tracer.primitives.type_rules import ANY, BITS, FLOATS, INEXACT, NUMBERS, REALS
from tracer.transforms.vmap import vmap

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan",
    "arctan2", "arctanh", "around", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and",
    "bitwise_count", "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "ceil", "clip", "copysign", "cos", "cosh", "deg2rad",
    "degrees", "divide", "divmod", "exp", "exp2", "expm1", "fabs", "fix", "floor", "floor_divide",
    "fmod", "gcd", "hypot", "invert", "lcm", "left_shift", "log", "log1p", "log2", "log10",
    "logaddexp", "maximum", "minimum", "mod", "multiply", "negative", "positive", "pow", "power",
    "rad2deg", "radians", "reciprocal", "remainder", "right_shift", "rint", "round", "sign", "sin",
    "sinh", "sqrt", "square", "subtract", "tan", "tanh", "true_divide", "trunc",
]  # fmt: skip


Unary = Callable[[ArrayLike], Array]
Binary = Callable[[ArrayLike, ArrayLike], Array]

_INT8 = np.dtype(np.int8)
_NEGATIVE_POWER = (
    "An integer has no negative integer power, got the exponent {}.\n"
    "Write the exponent as a float, {}.0."
)
# Up to here every whole number is a float32, so an exponent means the same in either form.
_LARGEST_WHOLE_EXPONENT = 2**24


def as_ufunc(name: str, function: Function) -> Function:
    """Name a generated function after the NumPy ufunc that it stands for."""
    return named(name, f"Compute `{name}` of each element, as `numpy.{name}` does.", function)


def _of_float(name: str, primitive: Unary, theirs: Any = None) -> Unary:
    return at_once(theirs or getattr(np, name))(as_ufunc(name, lambda x: primitive(as_float(x))))


def _analytic(name: str, primitive: Unary, numpy_kinds: str = INEXACT) -> Unary:
    function = as_ufunc(name, lambda x: primitive(as_inexact(x)))
    return at_once(getattr(np, name), kinds=numpy_kinds)(function)


def _arithmetic(
    name: str, primitive: Binary, on_bools: Binary | None = None, kinds: str = ANY
) -> Binary:
    """Make a function of two numbers. Unless `on_bools` is given, two bools count as int8."""
    takes_numbers = isinstance(primitive, prim.Elementwise)

    def function(x1: ArrayLike, x2: ArrayLike, /) -> Array:
        if takes_numbers and needs_no_promotion(x1, x2):
            return primitive(x1, x2)
        x, y = promote(x1, x2, floating=kinds == FLOATS, inexact=kinds == INEXACT)
        if x.dtype.kind == "b":
            return on_bools(x, y) if on_bools else primitive(cast(x, _INT8), cast(y, _INT8))
        return primitive(x, y)

    return at_once(getattr(np, name), 2, kinds, promotes=True)(as_ufunc(name, function))


def _bitwise(name: str, primitive: Binary, on_bools: Binary | None = None) -> Binary:
    def on_numbers(x: Array, y: Array) -> Array:
        _refuse_float(name, x)
        return primitive(x, y)

    return _arithmetic(name, on_numbers, on_bools, BITS)


def _rounding(name: str, primitive: Unary) -> Unary:
    def function(x: ArrayLike, /) -> Array:
        values = operand(x)
        return primitive(values) if values.dtype.kind in INEXACT else values

    return at_once(getattr(np, name))(as_ufunc(name, function))


def _refuse_float(name: str, x: Array) -> None:
    if x.dtype.kind == "f":
        raise DTypeError(
            f"{name} needs integers or bools, got operands that meet in {x.dtype}.\n"
            "Put comparisons in parentheses, as in `(x > 0) & (x < 1)`, or convert with `astype`."
        )


def _number(name: str, value: ArrayLike, *, borrow: bool = True) -> Array:
    x = operand(value, borrow=borrow)
    if x.dtype.kind == "b":
        raise DTypeError(
            f"{name} needs numbers, got {x.type}.\n"
            "Use `~` and `^` for logic, or convert with `.astype(int)`."
        )
    return x


def _times_log_two(x: Array) -> Array:
    return prim.by_parts(lambda part: part * math.log(2), x)


add = _arithmetic("add", prim.add, on_bools=prim.bitwise_or)
subtract = _arithmetic("subtract", prim.sub, on_bools=lambda x, y: _number("subtract", x))
multiply = _arithmetic("multiply", prim.mul, on_bools=prim.bitwise_and)
divide = true_divide = _arithmetic("divide", prim.div, kinds=INEXACT)
floor_divide = _arithmetic("floor_divide", prim.floor_divide)
remainder = mod = _arithmetic("remainder", prim.remainder)
maximum = _arithmetic("maximum", prim.maximum, on_bools=prim.maximum)
minimum = _arithmetic("minimum", prim.minimum, on_bools=prim.minimum)
copysign = _arithmetic("copysign", prim.copysign, kinds=FLOATS)

bitwise_and = _bitwise("bitwise_and", prim.bitwise_and, on_bools=prim.bitwise_and)
bitwise_or = _bitwise("bitwise_or", prim.bitwise_or, on_bools=prim.bitwise_or)
bitwise_xor = _bitwise("bitwise_xor", prim.bitwise_xor, on_bools=prim.bitwise_xor)
left_shift = _bitwise("left_shift", prim.shift_left)
right_shift = _bitwise("right_shift", prim.shift_right)

fabs = _of_float("fabs", prim.abs)
sqrt = _analytic("sqrt", prim.sqrt)
exp = _analytic("exp", prim.exp)
exp2 = _analytic(
    "exp2", lambda x: prim.exp(_times_log_two(x)) if x.dtype.kind == "c" else prim.pow(2.0, x)
)
expm1 = _analytic("expm1", prim.expm1, FLOATS)
log = _analytic("log", prim.log)
log1p = _analytic("log1p", prim.log1p, FLOATS)
logaddexp = _arithmetic("logaddexp", prim.logaddexp, kinds=FLOATS)
sin = _analytic("sin", prim.sin)
cos = _analytic("cos", prim.cos)
tan = _analytic("tan", prim.tan)
arcsin = asin = _analytic("arcsin", prim.asin)
arccos = acos = _analytic("arccos", prim.acos)
arctan = atan = _analytic("arctan", prim.atan)
arctan2 = atan2 = _arithmetic("arctan2", prim.atan2, kinds=FLOATS)
sinh = _analytic("sinh", prim.sinh)
cosh = _analytic("cosh", prim.cosh)
tanh = _analytic("tanh", prim.tanh)
arcsinh = asinh = _analytic("arcsinh", prim.asinh)
arccosh = acosh = _analytic("arccosh", prim.acosh)
arctanh = atanh = _analytic("arctanh", prim.atanh)
deg2rad = radians = _of_float("deg2rad", lambda x: prim.mul(x, math.pi / 180))
rad2deg = degrees = _of_float("rad2deg", lambda x: prim.mul(x, 180 / math.pi))
reciprocal = _analytic("reciprocal", lambda x: prim.div(1.0, x))

floor = _rounding("floor", prim.floor)
ceil = _rounding("ceil", prim.ceil)
trunc = _rounding("trunc", prim.trunc)
rint = _analytic("rint", lambda x: prim.by_parts(prim.round, x))


@at_once(np.divmod, 2, NUMBERS)
def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[Array, Array]:
    """Return the floored quotient and the remainder."""
    return floor_divide(x1, x2), remainder(x1, x2)


@at_once(np.negative, kinds=NUMBERS)
def negative(x: ArrayLike, /) -> Array:
    """Return `-x`."""
    return prim.neg(_number("negative", x))


def positive(x: ArrayLike, /) -> Array:
    """Return `+x`."""
    return _number("positive", x, borrow=False)


@at_once(np.sign, kinds=REALS)
def sign(x: ArrayLike, /) -> Array:
    """Return -1, 0 or 1, and NaN for NaN. That of a complex number is `x / abs(x)`, or 0."""
    values = _number("sign", x)
    if values.dtype.kind != "c":
        return prim.sign(values)
    size = absolute(values)
    return prim.by_parts(
        lambda part: prim.select(size == 0, 0, part / prim.select(size == 0, 1, size)), values
    )


@at_once(np.absolute, kinds=REALS)
def absolute(x: ArrayLike, /) -> Array:
    """Return `abs(x)`."""
    values = operand(x, borrow=True)
    if values.dtype.kind == "c":
        return hypot(*prim.parts_of(values))
    return operand(x) if values.dtype.kind == "b" else prim.abs(values)


@at_once(np.invert, kinds=BITS)
def invert(x: ArrayLike, /) -> Array:
    """Return `~x`: each bit flipped, which for bools is `not`."""
    values = operand(x, borrow=True)
    _refuse_float("invert", values)
    return prim.bitwise_not(values)


@at_once(np.square, kinds=NUMBERS)
def square(x: ArrayLike, /) -> Array:
    """Return `x * x`."""
    values = operand(x, borrow=True)
    return prim.integer_pow(cast(values, _INT8) if values.dtype.kind == "b" else values, 2)


def _checked_pow(base: Array, exponent: Array) -> Array:
    if exponent.dtype.kind == "i" and base.size:
        refuse(prim.less(exponent, 0), exponent, _NEGATIVE_POWER)
    return prim.pow(base, exponent)


_general_power = _arithmetic("power", _checked_pow)


def _numpy_power(x1: Any, x2: Any) -> Any:
    if type(x2) is np.ndarray or (x2 % 1 and x2 != 0.5):
        return np.power(x1, x2)
    return {2: np.square, 0.5: np.sqrt}[x2](x1)


@at_once(_numpy_power, 2)
def power(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return `x1 ** x2`. A plain whole exponent multiplies, and 0.5 takes the square root."""
    if isinstance(x2, bool) or not isinstance(x2, int | float | np.integer | np.floating):
        return _general_power(x1, x2)
    base, exponent = promote(x1, x2)
    base = base.with_weak(base.weak and exponent.weak)
    if x2 == 1 or base.size == 0:
        return owned(base)
    if base.dtype.kind not in INEXACT:
        if x2 < 0:
            raise ValueError(_NEGATIVE_POWER.replace("{}", str(x2)))
        return prim.integer_pow(base, int(x2))
    if x2 == 0.5:
        return prim.sqrt(base)
    if builtins.abs(float(x2)) <= _LARGEST_WHOLE_EXPONENT and x2 == int(x2):
        return prim.integer_pow(base, int(x2))
    return prim.pow(base, exponent)


@at_once(lambda a, low, high: np.minimum(np.maximum(a, low), high), 3, NUMBERS)
def clip(
    a: ArrayLike,
    min: ArrayLike = None,
    max: ArrayLike = None,
    out: None = None,
    *,
    a_min: ArrayLike = None,
    a_max: ArrayLike = None,
) -> Array:
    """Return `a` limited to a range, either end of which may be None."""
    refuse_out("clip", out)
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise TypeError("clip takes each bound once, got one under both of its names.")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    x = operand(a, borrow=True)
    if x.dtype.kind in "iu":
        # A bound beyond the dtype's range limits nothing, and must not overflow.
        limits = np.iinfo(x.dtype)
        low = _limited(low, int(limits.min), builtins.max, maximum)
        high = _limited(high, int(limits.max), builtins.min, minimum)
    if low is None and high is None:
        return operand(a)
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _limited(bound: ArrayLike, limit: int, of_ints: Callable[..., int], of_arrays: Binary) -> Any:
    if isinstance(bound, Array) and bound.weak and bound.dtype == dtypes.INT64:
        return of_arrays(bound, builtins.min(limit, 2**63 - 1))
    return of_ints(bound, limit) if type(bound) is int else bound


@at_once(lambda a, decimals=0: a.round(decimals))
def round(a: ArrayLike, decimals: int = 0, out: None = None) -> Array:
    """Return `a` rounded to `decimals` places, with halves going to the even neighbour."""
    refuse_out("round", out)
    x, decimals = operand(a), operator.index(decimals)
    if x.dtype.kind == "c":
        return prim.by_parts(lambda part: round(part, decimals), x)
    if x.dtype.kind != "f":
        if decimals >= 0:
            return x
        return cast(round(cast(x, dtypes.FLOAT64), decimals), x.dtype, x.weak)
    if decimals == 0:
        return prim.round(x)
    scale = 10.0 ** builtins.abs(decimals)
    if decimals > 0:
        return prim.div(prim.round(prim.mul(x, scale)), scale)
    return prim.mul(prim.round(prim.div(x, scale)), scale)


def _logarithm(x: Array, base: int) -> Array:
    """Divide logarithms, and nudge the result to be whole at powers of `base`, for `floor`.

    Formulas are stabilised by way of `log`, with which `log10` shares nearly all of its code.
    """
    if x.dtype.kind == "c":
        return prim.by_parts(lambda part: part / math.log(base), prim.log(x))
    quotient = prim.div(prim.log(x), math.log(base))
    estimate = prim.stop_gradient(quotient)
    whole = prim.round(estimate)
    with np.errstate(all="ignore"):
        nudge = prim.sub(whole, estimate)
        matches = _lacks_fraction(x) if base == 2 else prim.equal(prim.log10(x), whole)
        # The second test leaves out infinities, and denormals too coarse to be true powers.
        is_power = prim.bitwise_and(matches, prim.less(prim.abs(nudge), 1e-4))
    return prim.add(quotient, prim.select(is_power, nudge, 0.0))


def _lacks_fraction(x: Array) -> Array:
    """Return whether the significand is 1, which is far quicker to find than a power of 2."""
    digits, x = np.finfo(x.dtype).nmant, prim.stop_gradient(x)
    normal = prim.select(prim.less(x, 1.0), prim.mul(x, 2.0**digits), x)
    bits = prim.bitcast(normal, np.dtype(f"i{x.dtype.itemsize}"))
    return prim.equal(prim.bitwise_and(bits, 2**digits - 1), 0)


log2 = _analytic("log2", lambda x: _logarithm(x, 2))
log10 = at_once(prim.log10.evaluate)(as_ufunc("log10", lambda x: _logarithm(as_inexact(x), 10)))


@at_once(np.hypot, 2)
def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return `sqrt(x1**2 + x2**2)`, without overflow or underflow in the squares."""
    x, y = promote(x1, x2, floating=True)
    # An infinite side makes the result infinite, even beside a NaN.
    sides = [prim.select(prim.equal(prim.abs(b), math.inf), b, a) for a, b in ((x, y), (y, x))]
    return norms.norm(sides, ())


abs, around, fix, pow = absolute, round, trunc, power
bitwise_invert = bitwise_not = invert
bitwise_left_shift, bitwise_right_shift = left_shift, right_shift


@at_once(np.fmod, 2, "iuf")
def fmod(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return the remainder that has the sign of `x1`, as in C."""
    x, y = promote(x1, x2)
    if x.dtype.kind == "f":
        return prim.copysign(prim.remainder(prim.abs(x), prim.abs(y)), x)
    floored = remainder(x, y)
    return prim.select((floored != 0) & ((x < 0) != (y < 0)), floored - y, floored)


def _integers(name: str, *values: ArrayLike) -> list[Array]:
    operands = promote(*values)
    if operands[0].dtype.kind not in "iu":
        raise DTypeError(
            f"{name} needs integers, got operands that meet in {operands[0].dtype}.\n"
            "Convert them with `.astype(int)`."
        )
    return operands


def _magnitude(x: Array) -> Array:
    """Return `abs(x)` without a sign bit, so that the least integer has one too."""
    return cast(prim.abs(x), np.dtype(f"u{x.dtype.itemsize}"))


def _euclid(x: Array, y: Array) -> Array:
    divisor: Array = while_loop(
        lambda pair: pair[1] != 0, lambda pair: (pair[1], pair[0] % pair[1]), (x, y)
    )[0]
    return divisor


def _common_divisor(x: Array, y: Array) -> Array:
    # Batching the loop, unlike looping over whole arrays, lets each element stop when it is done.
    x, y = broadcast_arrays(_magnitude(x), _magnitude(y))
    return prim.reshape(vmap(_euclid)(*[prim.reshape(z, (z.size,)) for z in (x, y)]), x.shape)


@at_once(np.gcd, 2, "iu")
def gcd(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return the greatest common divisor."""
    x, y = _integers("gcd", x1, x2)
    return cast(_common_divisor(x, y), x.dtype, x.weak)


@at_once(np.lcm, 2, "iu")
def lcm(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return the least common multiple."""
    x, y = _integers("lcm", x1, x2)
    multiple = _magnitude(x) // prim.maximum(_common_divisor(x, y), 1) * _magnitude(y)
    return cast(multiple, x.dtype, x.weak)


@at_once(np.bitwise_count, 1, "iu")
def bitwise_count(x: ArrayLike, /) -> Array:
    """Return how many bits of `abs(x)` are set."""
    word = _magnitude(*_integers("bitwise_count", x))
    bits = word.dtype.itemsize * 8
    ones = 2**bits - 1
    # Fields of 2, 4 and then 8 bits come to hold their counts, and a product sums the last.
    word -= (word >> 1) & (ones // 3)
    word = (word & (ones // 5)) + ((word >> 2) & (ones // 5))
    word = (word + (word >> 4)) & (ones // 17)
    return cast((word * (ones // 255)) >> (bits - 8), dtypes.UINT8)
