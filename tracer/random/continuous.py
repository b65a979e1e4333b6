"""Samplers of continuous distributions, mostly by inverse transform sampling.

Gamma and beta variates are by Marsaglia and Tsang's "A simple method for generating gamma
variables", with the derivatives of Figurnov et al.'s "Implicit reparameterization gradients".
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracer import lax
from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.autodiff.api import jvp
from tracer.autodiff.checkpoint import opaque
from tracer.autodiff.custom import custom_jvp
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT64, DType, canonical, real_of
from tracer.core.graph import Shape
from tracer.jit.api import compiled
from tracer.numpy.arguments import ShapeLike
from tracer.numpy.promotion import ArrayLike, cast
from tracer.random.keys import Words, checked_dtype, checked_key, floats, sample_shape, split
from tracer.scipy.special.incomplete import ASYMPTOTIC, gamma_expansions
from tracer.transforms.vmap import vmap

__all__ = [
    "beta",
    "exponential",
    "gamma",
    "gumbel",
    "loggamma",
    "normal",
    "truncated_normal",
    "uniform",
]

Sampler = Callable[..., Array]

_ROOT_TWO = math.sqrt(2)


def unit_from_bits(bits: Array) -> Array:
    """Return floats in [0, 1), whose digits are the leading bits, by way of a float past 1."""
    dtype = np.dtype(f"f{bits.dtype.itemsize}")
    one = np.ones((), dtype).view(bits.dtype).item()
    fraction = bits >> (8 * dtype.itemsize - np.finfo(dtype).nmant)
    return prim.bitcast(fraction | one, dtype) - 1


def draw_unit(key: Words, shape: Shape, dtype: DType) -> Array:
    return unit_from_bits(key.bits(shape, np.dtype(f"u{dtype.itemsize}")))


def normal_from_unit(unit: Array) -> Array:
    # The offset makes the values symmetric about 0 but for one step, and keeps them off -1.
    return _ROOT_TWO * prim.erfinv(2 * unit + float(np.finfo(unit.dtype).epsneg - 1))


def exponential_from_unit(unit: Array) -> Array:
    return -tnp.log1p(-unit)


def gumbel_from_unit(unit: Array) -> Array:
    return -tnp.log(-tnp.log(tnp.maximum(unit, float(np.finfo(unit.dtype).smallest_normal))))


def truncated_normal_from_unit(unit: Array, lower: Array, upper: Array) -> Array:
    """Invert the distribution in the centre and in each tail apart, to keep their digits."""
    info = np.finfo(unit.dtype)
    # Keeping off 0 keeps the sample finite, and its gradient too, where there is no lower bound.
    unit = tnp.maximum(unit, float(info.epsneg))

    def between(function: Callable[[Array], Array]) -> Array:
        return (1 - unit) * function(lower) + unit * function(upper)

    centred = between(lambda x: prim.erf(x / _ROOT_TWO))
    tail = tnp.where(centred < 0, between(prim.ndtr), between(lambda x: prim.ndtr(-x)))
    far = prim.ndtri(tnp.maximum(tail, float(info.smallest_normal)))
    far = tnp.where(centred < 0, far, -far)
    drawn = tnp.where(abs(centred) < 0.5, _ROOT_TWO * prim.erfinv(centred), far)
    drawn = tnp.clip(drawn, _just_above(lower), -_just_above(-upper))
    return tnp.where(lower <= upper, drawn, math.nan)


def _just_above(x: Array) -> Array:
    """Return a float one or two steps above `x`."""
    info = np.finfo(x.dtype)
    size = prim.stop_gradient(tnp.abs(x))
    return x + tnp.clip(size * float(info.eps), float(info.smallest_normal), float(info.max))


def uniform(
    key: ArrayLike,
    shape: ShapeLike = (),
    dtype: Any = None,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> Array:
    """Draw uniform floats in [minval, maxval). Rounding can reach `maxval` if `minval` is not 0."""
    dtype = checked_dtype("uniform", dtype)
    low, high = floats(minval, dtype), floats(maxval, dtype)
    shape = sample_shape("uniform", shape, minval=low.shape, maxval=high.shape)
    return _uniform(checked_key("uniform", key), low, high, shape=shape)


@compiled
def _uniform(key: Array, low: Array, high: Array, *, shape: Shape) -> Array:
    unit = draw_unit(Words.of(key), shape, low.dtype)
    # Halves, since the width itself can overflow. Other widths stay whole, as they can be denormal.
    scale = tnp.where(tnp.isinf(high - low), tnp.full((), 2, low.dtype), 1)
    start = low / scale
    return (unit * tnp.maximum(high / scale - start, 0) + start) * scale


def standard(name: str, invert: Sampler, key: ArrayLike, shape: ShapeLike, dtype: Any) -> Array:
    """Check the arguments of a sampler that has no parameters, and `invert` uniform floats."""
    shape, dtype = sample_shape(name, shape), checked_dtype(name, dtype)
    return _inverted(checked_key(name, key), invert=invert, shape=shape, dtype=dtype)


@compiled
def _inverted(key: Array, *, invert: Sampler, shape: Shape, dtype: DType) -> Array:
    return invert(draw_unit(Words.of(key), shape, dtype))


def normal(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Draw normal floats, or complex numbers, with mean 0 and variance 1."""
    if dtype is not None and (given := canonical(dtype)).kind == "c":
        parts = [normal(own, shape, real_of(given)) / _ROOT_TWO for own in split(key)]
        return prim.make_complex(*parts)
    return standard("normal", normal_from_unit, key, shape, dtype)


def exponential(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Draw exponential floats with mean 1."""
    return standard("exponential", exponential_from_unit, key, shape, dtype)


def gumbel(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Draw floats with the distribution function `exp(-exp(-x))`."""
    return standard("gumbel", gumbel_from_unit, key, shape, dtype)


def truncated_normal(
    key: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: Any = None,
) -> Array:
    """Draw standard normal floats, given that they lie strictly between `lower` and `upper`.

    Bounds may be infinite; those in the wrong order give NaN. An interval so far out that its
    probability underflows (past 37 in float64, or 12 in float32) gives its nearer end.
    """
    return sample("truncated_normal", _truncated, key, shape, dtype, lower=lower, upper=upper)


@compiled
def _truncated(key: Array, lower: Array, upper: Array, *, shape: Shape) -> Array:
    # Constant bounds would be folded with SciPy's erf, which rounds differently from ours.
    lower, upper = opaque([lower, upper])
    return truncated_normal_from_unit(draw_unit(Words.of(key), shape, lower.dtype), lower, upper)


class _Variate(NamedTuple):
    """A variate is `base * exp(exponent)`, kept apart since that underflows for a small shape."""

    base: Array
    exponent: Array

    def value(self) -> Array:
        return self.base * tnp.exp(self.exponent)

    def logarithm(self) -> Array:
        return tnp.log(self.base) + self.exponent


def gamma(key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None) -> Array:
    """Draw floats with density proportional to `x**(a - 1) * exp(-x)`. A negative `a` gives NaN."""
    return sample("gamma", _gamma, key, shape, dtype, a=a)


def loggamma(
    key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Draw the logarithm of `gamma`, which stays finite where a small `a` makes that underflow."""
    return sample("loggamma", _loggamma, key, shape, dtype, a=a)


def beta(
    key: ArrayLike, a: ArrayLike, b: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Draw floats in [0, 1] with density proportional to `x**(a - 1) * (1 - x)**(b - 1)`."""
    return sample("beta", _beta, key, shape, dtype, a=a, b=b)


def sample(
    name: str, draw: Sampler, key: ArrayLike, shape: ShapeLike | None, dtype: Any, **parameters: Any
) -> Array:
    """Check a sampler's arguments, and call `draw` with its parameters in `dtype`."""
    dtype = checked_dtype(name, dtype)
    arrays = {what: floats(x, dtype) for what, x in parameters.items()}
    shape = sample_shape(name, shape, **{what: x.shape for what, x in arrays.items()})
    return draw(checked_key(name, key), *arrays.values(), shape=shape)


@compiled
def _gamma(key: Array, a: Array, *, shape: Shape) -> Array:
    return _draw(Words.of(key), a, shape).value()


@compiled
def _loggamma(key: Array, a: Array, *, shape: Shape) -> Array:
    return _draw(Words.of(key), a, shape).logarithm()


@compiled
def _beta(key: Array, a: Array, b: Array, *, shape: Shape) -> Array:
    x, y = (_draw(Words.of(key).child(n), p, shape).logarithm() for n, p in enumerate([a, b]))
    return prim.sigmoid(x - y)


def _draw(key: Words, a: Array, shape: Shape) -> _Variate:
    """Draw each gamma variate with its own key, so that none depends on another's rejections."""
    keys = key.children((math.prod(shape),))
    variates = _draw_each(keys, tnp.ravel(prim.broadcast_to(a, shape)))
    return _Variate(*[prim.reshape(part, shape) for part in variates])


@custom_jvp
def _draw_each(keys: Words, a: Array) -> _Variate:
    return vmap(_draw_one)(keys, a)


@_draw_each.defjvp
def _draw_each_jvp(primals: Any, tangents: Any) -> tuple[_Variate, _Variate]:
    keys, a = primals
    variates = _draw_each(keys, a)
    wide = _Variate(*[cast(part, FLOAT64) for part in variates])
    slope = cast(_log_slope(cast(a, FLOAT64), wide.logarithm()), a.dtype)
    return variates, _Variate(tnp.zeros_like(a), slope * tangents[1])


def _draw_one(key: Words, a: Array) -> _Variate:
    """Draw by rejection. A shape below 1 is raised by 1, and the variate scaled by `u**(1 / a)`."""
    d = tnp.where(a < 1, a + 1, a) - 1 / 3
    c = (1 / 3) / tnp.sqrt(d)

    def propose(state: tuple[Words, Array]) -> tuple[Words, Array]:
        key, _ = state
        return key.child(0), normal_from_unit(draw_unit(key.child(1), (), a.dtype))

    def attempt(state: tuple[Words, Array, Array]) -> tuple[Words, Array, Array]:
        key, _, _ = state
        first = (key.child(1), tnp.full((), -math.inf, a.dtype))
        # A NaN leaves both loops at once.
        _, x = lax.while_loop(lambda proposal: 1 + proposal[1] * c <= 0, propose, first)
        square, root = x * x, 1 + x * c
        v = root * root * root
        u = draw_unit(key.child(2), (), a.dtype)
        outside_squeeze = u >= 1 - 0.0331 * square * square
        rejected = outside_squeeze & (tnp.log(u) >= square / 2 + d * (1 - v + tnp.log(v)))
        return key.child(0), v, rejected

    start = (key.child(0), tnp.ones_like(a), tnp.isfinite(c * d))
    _, v, _ = lax.while_loop(lambda state: state[2], attempt, start)
    decay = exponential_from_unit(draw_unit(key.child(1), (), a.dtype))
    exponent = tnp.where((a < 1) & (decay > 0), -decay / a, 0)
    return _Variate(tnp.where(a < 0, math.nan, d * v), exponent)


def _log_slope(a: Array, log_x: Array) -> Array:
    """Return the derivative of log(x) by `a`, when x moves so as to stay at its quantile.

    With f = x^a exp(-x) / Gamma(a), which is the density of log(x), the mass below x is f S / a for
    a series S, and that above is f C for a continued fraction C. The derivative of either mass by
    `a` is a multiple of f, which cancels.
    """
    x = tnp.exp(log_x)
    below, expansions = gamma_expansions(a, x)
    (series, fraction), (series_slope, fraction_slope) = jvp(expansions, (a,), (tnp.ones_like(a),))
    score = log_x - prim.polygamma(a, order=0)
    from_below = -((score - 1 / a) * series + series_slope) / a
    from_above = score * fraction + fraction_slope

    # The Cornish-Fisher expansion of the quantile, differentiated.
    excess = x / a - 1
    asymptotic = 1 + excess * (1 / 2 - excess * (1 / 6 - excess / 12)) + (2 + excess) / (12 * a)
    return tnp.where(a < ASYMPTOTIC, tnp.where(below, from_below, from_above), asymptotic / x)
