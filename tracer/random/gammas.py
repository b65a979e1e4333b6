"""Gamma and beta variates, by Marsaglia and Tsang's "A simple method for generating gamma
variables", with the derivatives of Figurnov et al.'s "Implicit reparameterization gradients".
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tracer import lax
from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.autodiff.api import jvp
from tracer.autodiff.custom import custom_jvp
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT64, INT64
from tracer.core.graph import Shape
from tracer.jit.api import compiled
from tracer.numpy.arguments import ShapeLike
from tracer.numpy.promotion import ArrayLike, cast
from tracer.random.arguments import checked_dtype, checked_key, floats, sample_shape, words_of
from tracer.random.continuous import draw_unit, exponential_from_unit, normal_from_unit
from tracer.random.threefry import Words, child, children
from tracer.transforms.vmap import vmap

__all__ = ["beta", "gamma", "loggamma"]

_ASYMPTOTIC = 1e5
"""From this shape on, the derivative's expansion in 1 / a is good to ten digits."""


class _Variate(NamedTuple):
    """`base * exp(exponent)`, kept apart since the product underflows for a small shape."""

    base: Array
    exponent: Array

    def value(self) -> Array:
        return self.base * tnp.exp(self.exponent)

    def logarithm(self) -> Array:
        return tnp.log(self.base) + self.exponent


def gamma(key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None) -> Array:
    """Floats with density proportional to `x**(a - 1) * exp(-x)`. A negative `a` gives NaN."""
    return _sample("gamma", _gamma, key, shape, dtype, a=a)


def loggamma(
    key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """The logarithm of `gamma`, which stays finite where a small `a` makes that underflow."""
    return _sample("loggamma", _loggamma, key, shape, dtype, a=a)


def beta(
    key: ArrayLike, a: ArrayLike, b: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Floats in [0, 1] with density proportional to `x**(a - 1) * (1 - x)**(b - 1)`."""
    return _sample("beta", _beta, key, shape, dtype, a=a, b=b)


def _sample(
    name: str,
    sampler: Callable[..., Array],
    key: ArrayLike,
    shape: ShapeLike | None,
    dtype: Any,
    **parameters: ArrayLike,
) -> Array:
    arrays = {what: floats(x, checked_dtype(name, dtype)) for what, x in parameters.items()}
    shape = sample_shape(name, shape, **{what: x.shape for what, x in arrays.items()})
    return sampler(checked_key(name, key), *arrays.values(), shape=shape)


@compiled
def _gamma(key: Array, a: Array, *, shape: Shape) -> Array:
    return _draw(words_of(key), a, shape).value()


@compiled
def _loggamma(key: Array, a: Array, *, shape: Shape) -> Array:
    return _draw(words_of(key), a, shape).logarithm()


@compiled
def _beta(key: Array, a: Array, b: Array, *, shape: Shape) -> Array:
    x, y = (_draw(child(words_of(key), n), p, shape).logarithm() for n, p in enumerate([a, b]))
    return prim.sigmoid(x - y)


def _draw(key: Words, a: Array, shape: Shape) -> _Variate:
    """Each element has a key of its own, so none depends on how often another is rejected."""
    keys = children(key, (math.prod(shape),))
    variates = _draw_each(keys, tnp.ravel(prim.broadcast_to(a, shape)))
    return _Variate(*[prim.reshape(part, shape) for part in variates])


@custom_jvp
def _draw_each(keys: Words, a: Array) -> _Variate:
    variates: _Variate = vmap(_draw_one)(keys, a)
    return variates


@_draw_each.defjvp
def _draw_each_jvp(primals: Any, tangents: Any) -> tuple[_Variate, _Variate]:
    keys, a = primals
    variates = _draw_each(keys, a)
    wide = _Variate(*[cast(part, FLOAT64) for part in variates])
    slope = cast(_log_slope(cast(a, FLOAT64), wide.logarithm()), a.dtype)
    return variates, _Variate(tnp.zeros_like(a), slope * tangents[1])


def _draw_one(key: Words, a: Array) -> _Variate:
    """A shape below 1 is raised by 1, and the variate then scaled by a uniform to the 1 / a."""
    d = tnp.where(a < 1, a + 1, a) - 1 / 3
    c = (1 / 3) / tnp.sqrt(d)

    def propose(state: tuple[Words, Array]) -> tuple[Words, Array]:
        key, _ = state
        return child(key, 0), normal_from_unit(draw_unit(child(key, 1), (), a.dtype))

    def attempt(state: tuple[Words, Array, Array]) -> tuple[Words, Array, Array]:
        key, _, _ = state
        first = (child(key, 1), tnp.full((), -math.inf, a.dtype))
        # A NaN leaves both loops at once.
        _, x = lax.while_loop(lambda proposal: 1 + proposal[1] * c <= 0, propose, first)
        square, root = x * x, 1 + x * c
        v = root * root * root
        u = draw_unit(child(key, 2), (), a.dtype)
        outside_squeeze = u >= 1 - 0.0331 * square * square
        rejected = outside_squeeze & (tnp.log(u) >= square / 2 + d * (1 - v + tnp.log(v)))
        return child(key, 0), v, rejected

    start = (child(key, 0), tnp.ones_like(a), tnp.isfinite(c * d))
    _, v, _ = lax.while_loop(lambda state: state[2], attempt, start)
    decay = exponential_from_unit(draw_unit(child(key, 1), (), a.dtype))
    exponent = tnp.where((a < 1) & (decay > 0), -decay / a, 0)
    return _Variate(tnp.where(a < 0, math.nan, d * v), exponent)


def _log_slope(a: Array, log_x: Array) -> Array:
    """The derivative of log(x) by `a`, when x moves so as to stay at its quantile.

    With f = x^a exp(-x) / Gamma(a), which is the density of log(x), the mass below x is f S / a for
    a series S, and that above is f C for a continued fraction C. The derivative of either mass by
    `a` is a multiple of f, which cancels.
    """
    x = tnp.exp(log_x)
    # The terms that are needed grow with the standard deviation.
    largest = tnp.max(tnp.where(a < _ASYMPTOTIC, prim.stop_gradient(a), 0), initial=0)
    depth = cast(30 + 9 * tnp.sqrt(largest), INT64)
    below = x < a + 4
    # Each form is given a point where it converges, whether or not it is the one that is used.
    near, far = tnp.where(below, x, a), tnp.where(below, a + 4, x)

    def expansions(a: Array) -> tuple[Array, Array]:
        def step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            series, tail = state
            n = cast(depth - index, FLOAT64)
            return 1 + series * near / (a + n), n * (n - a) / (far - a + 2 * n + 1 - tail)

        series, tail = lax.fori_loop(0, depth, step, (tnp.ones_like(a), tnp.zeros_like(a)))
        return series, 1 / (far - a + 1 - tail)

    (series, fraction), (series_slope, fraction_slope) = jvp(expansions, (a,), (tnp.ones_like(a),))
    score = log_x - prim.polygamma(a, order=0)
    from_below = -((score - 1 / a) * series + series_slope) / a
    from_above = score * fraction + fraction_slope

    # The Cornish-Fisher expansion of the quantile, differentiated.
    excess = x / a - 1
    asymptotic = 1 + excess * (1 / 2 - excess * (1 / 6 - excess / 12)) + (2 + excess) / (12 * a)
    return tnp.where(a < _ASYMPTOTIC, tnp.where(below, from_below, from_above), asymptotic / x)
