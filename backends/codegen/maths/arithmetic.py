"""The table of implementations, and the primitives that take one instruction or a few."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tracer.core.dtypes import BOOL, FLOAT32, FLOAT64, UINT64, DType

from ..builder import Kernel
from ..kernel_ir import Value
from .floats import LAYOUTS, at_least, at_most, copysign, halves, known, with_slow_path

_Build = TypeVar("_Build", bound=Callable[..., Value])
_IMPLEMENTATIONS: dict[str, Callable[..., Value]] = {}
_COSTS: dict[str, tuple[int, int]] = {}


def implements(name: str, cost: int = 1, float64_cost: int = 0) -> Callable[[_Build], _Build]:
    """Register `build(k, *operands, **params)` as a primitive. Costs count vector additions."""

    def register(build: _Build) -> _Build:
        _IMPLEMENTATIONS[name], _COSTS[name] = build, (cost, float64_cost or cost)
        return build

    return register


def cost(name: str, dtype: DType) -> int:
    """Return roughly how long an elementwise primitive takes on a vector, in vector additions."""
    return _COSTS[name][dtype == FLOAT64]


def apply(k: Kernel, name: str, operands: Sequence[Value], **params: Any) -> Value:
    """Generate the primitive `name`. Scalars among its operands are widened to meet the vectors."""
    lanes = max(x.lanes for x in operands)
    return _IMPLEMENTATIONS[name](k, *[k.splat(x, lanes) for x in operands], **params)


def _instruction(op: str) -> Callable[..., Value]:
    return lambda k, *operands: k.operate(op, *operands)


for _name in ("add", "sub", "mul", "neg", "copysign", "floor", "ceil", "round", "trunc"):
    implements(_name)(_instruction(_name))
for _name in ("and", "or", "xor"):
    implements(f"bitwise_{_name}")(_instruction(_name))
implements("div", cost=8, float64_cost=12)(_instruction("div"))
implements("sqrt", cost=10, float64_cost=18)(_instruction("sqrt"))
implements("equal")(_instruction("eq"))
implements("not_equal")(_instruction("ne"))
implements("less")(_instruction("lt"))
implements("less_equal")(_instruction("le"))
implements("bitwise_not")(lambda k, x: ~x)
implements("select")(Kernel.select)
implements("convert")(Kernel.convert)
implements("bitcast", cost=0)(Kernel.bitcast)
implements("stop_gradient", cost=0)(lambda k, x: x)


def _is_never_nan(x: Value) -> bool:
    return x.dtype.kind != "f" or (known(x) is not None and not math.isnan(known(x)))


def _extremum(k: Kernel, a: Value, b: Value, *, greatest: bool) -> Value:
    if _is_never_nan(a):
        a, b = b, a
    result = at_least(k, a, b) if greatest else at_most(k, a, b)
    return result if _is_never_nan(b) else k.select(b.differs(b), b, result)


@implements("maximum", cost=2)
def maximum(k: Kernel, a: Value, b: Value) -> Value:
    return a | b if a.dtype == BOOL else _extremum(k, a, b, greatest=True)


@implements("minimum", cost=2)
def minimum(k: Kernel, a: Value, b: Value) -> Value:
    return a & b if a.dtype == BOOL else _extremum(k, a, b, greatest=False)


@implements("abs")
def absolute(k: Kernel, x: Value) -> Value:
    return x if x.dtype.kind in "bu" else abs(x)


@implements("sign", cost=3)
def sign(k: Kernel, x: Value) -> Value:
    if x.dtype.kind in "bu":
        return k.convert(x.differs(0), x.dtype)
    if x.dtype.kind == "i":
        return at_most(k, at_least(k, x, -1), 1)
    return k.select(x > 0, 1, k.select(x < 0, -1, abs(x)))


def _as_unsigned(k: Kernel, x: Value) -> Value:
    return k.bitcast(x, np.dtype(f"u{x.dtype.itemsize}"))


@implements("shift_left", cost=2)
def shift_left(k: Kernel, x: Value, count: Value) -> Value:
    return _shift_or_zero(k, "shl", x, count)


@implements("shift_right", cost=2)
def shift_right(k: Kernel, x: Value, count: Value) -> Value:
    if x.dtype.kind == "u":
        return _shift_or_zero(k, "shr", x, count)
    return x >> k.bitcast(at_most(k, _as_unsigned(k, count), 8 * x.dtype.itemsize - 1), x.dtype)


def _shift_or_zero(k: Kernel, op: str, x: Value, count: Value) -> Value:
    width = 8 * x.dtype.itemsize
    if known(count) in range(width):
        return k.operate(op, x, count)
    return k.select(_as_unsigned(k, count) < width, k.operate(op, x, count & (width - 1)), 0)


# Division that rounds down, and its remainder, with NumPy's value in every case.


_LANES_WORTH_A_TEST = 8
_QUOTIENTS_OF_FLOATS = 2**48
"""Float64 division gives the exact quotient of integers below this."""


@implements("floor_divide", cost=30, float64_cost=36)
def floor_divide(k: Kernel, a: Value, b: Value) -> Value:
    if a.dtype.kind != "f":
        quotient = _integer_quotient(k, a, _safe_divisor(k, b))
        if a.dtype.kind == "i":
            quotient = k.select(b.equals(-1), -a, quotient)
        return k.select(b.equals(0), 0, quotient)

    # The steps are NumPy's, so that a quotient too large to be exact rounds the same way.
    rest = _truncated_remainder(k, a, b)
    estimate = (a - rest) / b
    estimate = k.select(_has_wrong_sign(rest, b), estimate - 1, estimate)
    floor = k.operate("floor", estimate)
    quotient = k.select(estimate - floor > 0.5, floor + 1, floor)
    return k.select(b.equals(0), a / b, copysign(k, quotient, a / b))


@implements("remainder", cost=20, float64_cost=24)
def remainder(k: Kernel, a: Value, b: Value) -> Value:
    if a.dtype.kind != "f":
        divisor = _safe_divisor(k, b)
        return a - _integer_quotient(k, a, divisor) * divisor
    rest = _truncated_remainder(k, a, b)
    return copysign(k, k.select(_has_wrong_sign(rest, b), rest + b, rest), b)


def _has_wrong_sign(rest: Value, b: Value) -> Value:
    return rest.differs(0) & ((rest < 0) ^ (b < 0))


def _safe_divisor(k: Kernel, b: Value) -> Value:
    """Put 1 in place of the divisors that can trap, which leave no remainder either."""
    if known(b) is not None:
        return k.constant(1, b.dtype, b.lanes) if known(b) in (0, -1) else b
    return k.select(b.equals(0) | b.equals(-1) if b.dtype.kind == "i" else b.equals(0), 1, b)


def _integer_quotient(k: Kernel, a: Value, b: Value) -> Value:
    """Return a // b by the quickest exact way for this width, these lanes and this divisor."""
    divisor = known(b)
    if divisor is not None and divisor > 0 and divisor.bit_count() == 1:
        return a >> (divisor.bit_length() - 1)
    # No processor divides vectors of integers, nor has the products that divide those of 64 bits.
    if a.dtype.itemsize == 8 and a.lanes >= _LANES_WORTH_A_TEST:
        size = k.bitcast(abs(a) if a.dtype.kind == "i" else a, UINT64)
        quotient = k.variable(a)
        with k.when(k.any(size >= _QUOTIENTS_OF_FLOATS)):
            quotient.set(_quotient_of_integers(k, a, b))
        with k.otherwise():
            quotient.set(_quotient_of_floats(k, a, b))
        return quotient.get()
    if divisor is None and a.lanes > 1 and a.dtype.itemsize < 8:
        return _quotient_of_floats(k, a, b)
    return _quotient_of_integers(k, a, b)


def _quotient_of_floats(k: Kernel, a: Value, b: Value) -> Value:
    """Divide in floats, adding half of the quotient's least step to outweigh the rounding.

    A divisor that stays the same through a loop is then inverted only once.
    """
    wide = FLOAT64 if a.dtype.itemsize >= 4 else FLOAT32
    reciprocal = 1 / k.convert(b, wide)
    quotient = k.fma(k.convert(a, wide), reciprocal, abs(reciprocal) * 0.5)
    return k.convert(k.operate("floor", quotient), a.dtype)


def _quotient_of_integers(k: Kernel, a: Value, b: Value) -> Value:
    if a.dtype.kind == "u":
        return a / b
    if (known(b) or 0) > 0:
        # For a < 0 the answer is ~(~a / b). LLVM divides by a constant with a product.
        flips = a >> (8 * a.dtype.itemsize - 1)
        return ((a ^ flips) / b) ^ flips
    quotient = a / b
    return quotient - k.convert(_has_wrong_sign(a - quotient * b, b), a.dtype)


def _exact_bits(k: Kernel, x: Value) -> int:
    """Return how many bits of quotient `_take_multiple` allows."""
    digits = LAYOUTS[x.dtype].digits
    return digits - 2 if k.module.has_fma else digits // 2 - 2


def _take_multiple(k: Kernel, a: Value, b: Value) -> Value:
    """Return the exact remainder of a >= 0 by a finite b > 0, where the quotient is short."""
    count = k.operate("trunc", a / b)
    if k.module.has_fma:
        rest = k.fma(-count, b, a)
    else:
        high, low = halves(k, b)
        rest = a - count * high - count * low
    return k.select(rest < 0, rest + b, rest)  # The division may have rounded up to a whole.


def _truncated_remainder(k: Kernel, a: Value, b: Value) -> Value:
    """Return the remainder that has the sign of `a`, as C's fmod does."""
    size, divisor = abs(a), abs(b)
    rest = k.select(size < divisor, size, _take_multiple(k, size, divisor))
    long = (size / divisor > 2.0 ** _exact_bits(k, a)) & (size < math.inf) & (divisor > 0)
    return copysign(k, with_slow_path(k, rest, long, "remainder", _long_division, size, divisor), a)


def _long_division(k: Kernel, a: Value, b: Value) -> Value:
    """Take off multiples of b 2^n, for ever smaller n, in at most a hundred steps."""
    step = 2.0 ** _exact_bits(k, a)
    rest, divisor = k.variable(a), k.variable(b)
    with k.forever():
        k.leave_if(divisor.get() * step > a)
        divisor.set(divisor.get() * step)
    with k.forever():
        rest.set(_take_multiple(k, rest.get(), divisor.get()))
        k.leave_if(divisor.get().equals(b))
        divisor.set(divisor.get() * (1 / step))
    return rest.get()
