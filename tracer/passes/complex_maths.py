"""Complex arithmetic and the elementary functions, on pairs of real arrays.

Branch cuts, signed zeros and infinities are those of C99's Annex G, as in NumPy. The formulas are
from Kahan's "Branch cuts for complex elementary functions", and Smith's for division.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.primitive import Primitive
from tracer.primitives import copysign, select
from tracer.primitives.norms import norm


@dataclass(frozen=True, eq=False)
class Pair:
    """This is a complex array, as its real and imaginary parts."""

    re: Array
    im: Array

    def map(self, function: Callable[[Array], Array]) -> Pair:
        return Pair(function(self.re), function(self.im))

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.re + other.re, self.im + other.im)

    def __mul__(self, other: Pair) -> Pair:
        re = self.re * other.re - self.im * other.im
        return Pair(re, self.re * other.im + self.im * other.re)

    def like(self, re: float, im: float = 0.0) -> Pair:
        return Pair(*[prim.full(self.re.shape, x, self.re.dtype) for x in (re, im)])

    def turned(self, quarters: int) -> Pair:
        """Multiply by `1j` or by `-1j`, exactly."""
        return Pair(-self.im, self.re) if quarters > 0 else Pair(self.im, -self.re)

    @property
    def is_nan(self) -> Array:
        return (self.re != self.re) | (self.im != self.im)

    @property
    def is_zero(self) -> Array:
        return (self.re == 0) & (self.im == 0)

    @property
    def reach(self) -> Array:
        """Return the size of the greater part, which is infinite if either is, even beside NaN."""
        a, b = abs(self.re), abs(self.im)
        return select((a == math.inf) | (b == math.inf), math.inf, prim.maximum(a, b))


def chosen(condition: Array, x: Pair, otherwise: Pair) -> Pair:
    return Pair(select(condition, x.re, otherwise.re), select(condition, x.im, otherwise.im))


def _limits(x: Array) -> tuple[float, float]:
    """Return a size beside whose square 1 is lost to rounding, and the dtype's greatest."""
    info = np.finfo(x.dtype)
    return 4 / math.sqrt(float(info.eps)), float(info.max)


def _equal(x: Pair, y: Pair) -> Array:
    return (x.re == y.re) & (x.im == y.im)


def _ordered(compare: Callable[[Array, Array], Array]) -> Callable[[Pair, Pair], Array]:
    """Compare by the real parts, and then by the imaginary ones."""

    def ordered(x: Pair, y: Pair) -> Array:
        is_before = (x.re < y.re) | ((x.re == y.re) & compare(x.im, y.im))
        return is_before & ~(x.is_nan | y.is_nan)

    return ordered


_less_equal = _ordered(prim.less_equal)


def _divide(x: Pair, y: Pair) -> Pair:
    is_flat = abs(y.re) >= abs(y.im)
    # Turning both by a quarter makes the divisor's real part the greater.
    top, bottom = (chosen(is_flat, z, z.turned(-1)) for z in (x, y))
    ratio = select(y.is_zero, 0, bottom.im / bottom.re)
    size = select(y.is_zero, 0, bottom.re + bottom.im * ratio)
    return Pair((top.re + top.im * ratio) / size, (top.im - top.re * ratio) / size)


def integer_power(x: Pair, exponent: int) -> Pair:
    if exponent <= 0:
        return _divide(x.like(1), integer_power(x, -exponent)) if exponent else x.like(1)
    if exponent == 1:
        return x
    half = integer_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _power(x: Pair, y: Pair) -> Pair:
    at_zero = chosen(y.re > 0, x.like(0), x.like(math.nan, math.nan))
    return chosen(y.is_zero, x.like(1), chosen(x.is_zero, at_zero, _exp(y * _log(x))))


def _rotated(along: Array, across: Array, scale: Array, angle: Array) -> Pair:
    """Return `(along * cos + 1j * across * sin) * scale`. A zero stays, and so does an infinity."""
    is_lost = ~(abs(angle) < math.inf)
    re = select(is_lost & ((along == 0) | (abs(along) == math.inf)), along, along * prim.cos(angle))
    im = select(is_lost & (across == 0), across, across * prim.sin(angle))
    return Pair(re * scale, select(angle == 0, angle * copysign(1, across), im * scale))


def _split_growth(x: Array) -> tuple[Array, Array]:
    """Return a lesser exponent, and the factor that makes up for it, if `exp(x)` is huge."""
    limit = math.log(_limits(x)[1]) / 2
    is_large = (x > limit) & (x < math.inf)
    return select(is_large, x / 2, x), select(is_large, prim.exp(x / 2), 1)


def _exp(x: Pair) -> Pair:
    exponent, scale = _split_growth(x.re)
    size = prim.exp(exponent)
    return _rotated(size, size, scale, x.im)


def _expm1(x: Pair) -> Pair:
    whole, half_sine = _exp(x), prim.sin(x.im / 2)
    near = prim.expm1(x.re) * prim.cos(x.im) - 2 * half_sine * half_sine
    return Pair(select((abs(x.re) < 1) & ~x.is_zero, near, whole.re - 1), whole.im)


def _hyperbolic(x: Pair, is_sine: bool) -> Pair:
    size, scale = _split_growth(abs(x.re))
    sinh, cosh = copysign(prim.sinh(size), x.re), prim.cosh(size)
    return _rotated(sinh, cosh, scale, x.im) if is_sine else _rotated(cosh, sinh, scale, x.im)


def _tanh(x: Pair) -> Pair:
    tangent, sinh = prim.tan(x.im), prim.sinh(x.re)
    secant_squared = 1 + tangent * tangent
    divisor = 1 + secant_squared * sinh * sinh
    near = Pair(secant_squared * prim.cosh(x.re) * sinh / divisor, tangent / divisor)
    tail = 4 * tangent / secant_squared * prim.exp(-2 * abs(x.re))
    tail = select((abs(x.re) == math.inf) & ~(abs(x.im) < math.inf), copysign(0, x.im), tail)
    is_far = (abs(x.re) > math.log(_limits(x.re)[0])) & (tail == tail)
    result = chosen(is_far, Pair(copysign(1, x.re), tail), near)
    return Pair(select(x.re == 0, x.re, result.re), select(x.im == 0, x.im, result.im))


def _log_size(x: Pair) -> Array:
    """Return `log(abs(x))`, which neither overflows nor loses the digits of a size near 1."""
    great, small = x.reach, prim.minimum(abs(x.re), abs(x.im))
    ratio = select((great == 0) | (great == math.inf), 0, small / great)
    is_near = (great > 0.5) & (great < 2)
    excess = select(is_near, (great - 1) * (great + 1) + small * small, ratio * ratio)
    return select(is_near, 0, prim.log(great)) + prim.log1p(excess) / 2


def _log(x: Pair) -> Pair:
    return Pair(_log_size(x), prim.atan2(x.im, x.re))


def _log1p(x: Pair) -> Pair:
    whole = _log(Pair(1 + x.re, x.im))
    near = prim.log1p(x.re * (2 + x.re) + x.im * x.im) / 2
    return Pair(select(x.reach < 0.5, near, whole.re), whole.im)


def _sqrt(x: Pair) -> Pair:
    # Scaling by a square keeps the sum below from overflowing, and subnormal digits from rounding.
    is_large = x.reach > 1
    scaled = x.map(lambda part: part * select(is_large, prim.full((), 0.25, part.dtype), 2.0**60))
    root = prim.sqrt((abs(scaled.re) + norm([scaled.re, scaled.im], ())) / 2)
    root = select(x.reach == math.inf, math.inf, select(is_large, root * 2, root * 2.0**-30))
    other = select(root == 0, 0, abs(x.im) / (2 * root))
    other = select(abs(x.im) == math.inf, math.inf, other)
    return Pair(select(x.re < 0, other, root), copysign(select(x.re < 0, root, other), x.im))


def _arc_parts(x: Pair) -> tuple[Array, Array]:
    """Return the `c` for which `asin(x).real` is `atan2(x.real, c)`, and `asin(x).imag`."""
    below, above = _sqrt(Pair(1 - x.re, -x.im)), _sqrt(Pair(1 + x.re, x.im))
    cosine = below.re * above.re - below.im * above.im
    height = prim.asinh(below.re * above.im - below.im * above.re)
    is_far = x.reach > _limits(x.re)[0]
    far = copysign(_log_size(x) + math.log(2), x.im)
    return select(is_far, abs(x.im), cosine), select(is_far, far, height)


def _asin(x: Pair) -> Pair:
    cosine, height = _arc_parts(x)
    return Pair(select(x.re == 0, x.re, prim.atan2(x.re, cosine)), height)


def _acos(x: Pair) -> Pair:
    cosine, height = _arc_parts(x)
    return Pair(select(x.re == 0, math.pi / 2, prim.atan2(cosine, x.re)), -height)


def _acosh(x: Pair) -> Pair:
    angle = _acos(x)
    return Pair(abs(angle.im), copysign(angle.re, x.im))


def _atanh(x: Pair) -> Pair:
    a, b = abs(x.re), x.im
    gap = Pair(1 - a, b)
    # Beside the pole the gap's square may underflow, and there is nothing to cancel.
    beside = (_log_size(Pair(1 + a, b)) - _log_size(gap)) / 2
    re = select(gap.reach < 0.5, beside, prim.log1p(4 * a / (gap.re * gap.re + b * b)) / 4)
    im = prim.atan2(2 * b, (1 - a) * (1 + a) - b * b) / 2
    is_far = x.reach > _limits(a)[0] ** 2
    far = select(x.reach == math.inf, 0, _divide(x.like(0.5), Pair(a / 2, b / 2)).re)
    re, im = select(is_far, far, re), select(is_far & (b == b), copysign(math.pi / 2, b), im)
    return Pair(select(a == 0, x.re, copysign(re, x.re)), im)


def _sideways(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """Make `function(1j * x) / 1j`, which takes a circular function to a hyperbolic one."""
    return lambda x: function(x.turned(1)).turned(-1)


FORMULAS: dict[Primitive, Callable[..., Pair | Array]] = {
    prim.real_p: lambda x: x.re,
    prim.imag_p: lambda x: x.im,
    prim.make_complex: Pair,
    prim.equal: _equal,
    prim.not_equal: lambda x, y: ~_equal(x, y),
    prim.less: _ordered(prim.less),
    prim.less_equal: _less_equal,
    prim.maximum: lambda x, y: chosen(_less_equal(y, x) | x.is_nan, x, y),
    prim.minimum: lambda x, y: chosen(_less_equal(x, y) | x.is_nan, x, y),
    prim.mul: Pair.__mul__,
    prim.div: _divide,
    prim.integer_pow_p: integer_power,
    prim.pow: _power,
    prim.sqrt: _sqrt,
    prim.exp: _exp,
    prim.expm1: _expm1,
    prim.log: _log,
    prim.log1p: _log1p,
    prim.sinh: lambda x: _hyperbolic(x, True),
    prim.cosh: lambda x: _hyperbolic(x, False),
    prim.tanh: _tanh,
    prim.sin: _sideways(lambda x: _hyperbolic(x, True)),
    prim.cos: lambda x: _hyperbolic(x.turned(1), False),
    prim.tan: _sideways(_tanh),
    prim.asin: _asin,
    prim.acos: _acos,
    prim.atan: _sideways(_atanh),
    prim.asinh: _sideways(_asin),
    prim.acosh: _acosh,
    prim.atanh: _atanh,
}
"""This has the formula of each elementwise primitive that does not treat the parts alike."""
