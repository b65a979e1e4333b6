"""The regularised incomplete gamma and beta functions, which are the tails of many distributions.

Each is a density times a series or a continued fraction, from sections 8.7, 8.9 and 8.17 of the
DLMF. Those are summed from their far ends, to a depth that the parameters fix, since their
derivatives converge later than they do. All the work is in float64.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.autodiff.api import jvp
from tracer.autodiff.custom import SymbolicZero, custom_jvp
from tracer.control_flow.api import fori_loop
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT64, INT64
from tracer.numpy.promotion import ArrayLike, cast, promote
from tracer.primitives.fast_path import at_once
from tracer.primitives.special import from_scipy, polynomial
from tracer.scipy.special.basic import log_beta, log_binomial, log_gamma_density, log_poisson

__all__ = ["betainc", "gammainc", "gammaincc"]

Tails = tuple[Array, Array]
"""These are the masses below a point and above it, of which the lesser keeps its digits."""

ASYMPTOTIC = 1e5
"""From this shape on, expansions in its reciprocal take over from the series and the fraction."""
_GREATEST_BETA_SHAPE = 1e10
"""If both shapes are greater, the fraction is too long to sum, and the result is NaN."""
# These are the Taylor series of the first three coefficients in Temme's expansion (DLMF 8.12).
_TEMME = (
    (-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515, -571 / 261273600,
     -281 / 151559100, 163879 / 197522841600),
    (-1 / 540, -1 / 288, 1 / 378, -77 / 77760, 1 / 4860, -1 / 2488320, -2743 / 151559100),
    (25 / 6048, -139 / 51840, 1 / 1296),
)  # fmt: skip


def _greatest(x: Array, where: Array) -> Array:
    return tnp.max(tnp.where(where, prim.stop_gradient(x), 0), initial=0)


def gamma_expansions(a: Array, x: Array) -> tuple[Array, Callable[[Array], Tails]]:
    """Return where the series `S` serves, and a function from `a` to `S` and the fraction `C`.

    With `f = x**a * exp(-x) / gamma(a)`, the masses below and above are `f * S / a` and `f * C`.
    """
    # The terms that are needed grow with the standard deviation.
    depth = cast(30 + 9 * tnp.sqrt(_greatest(a, (a > 0) & (a < ASYMPTOTIC))), INT64)
    is_below = x < a + 4
    # Each form is given a point where it converges, whether or not it is the one that is used.
    near, far = tnp.where(is_below, x, a), tnp.where(is_below, a + 4, x)

    def expansions(a: Array) -> Tails:
        def step(index: Array, state: Tails) -> Tails:
            series, tail = state
            n = cast(depth - index, FLOAT64)
            return 1 + series * near / (a + n), n * (n - a) / (far - a + 2 * n + 1 - tail)

        series, tail = fori_loop(0, depth, step, (tnp.ones_like(a), tnp.zeros_like(a)))
        return series, 1 / (far - a + 1 - tail)

    return is_below, expansions


def _temme(a: Array, x: Array) -> Tails:
    # Beyond this excess, the lesser tail has underflowed.
    excess = tnp.clip((x - a) / a, -0.15, 0.15)
    eta = excess * tnp.sqrt(polynomial(-excess, [2 / (n + 2) for n in range(19)]))
    score = eta * tnp.sqrt(a)
    terms = [polynomial(eta, coefficients) for coefficients in _TEMME]
    density = prim.gaussian(score, scale=-0.5) / tnp.sqrt(2 * math.pi * a)
    rest = density * (terms[0] + (terms[1] + terms[2] / a) / a)
    return prim.ndtr(score) - rest, prim.ndtr(-score) + rest


def _gamma_tails(a: Array, x: Array) -> Tails:
    is_below, expansions = gamma_expansions(a, x)
    (series, fraction), weight = expansions(a), tnp.exp(log_poisson(a, x))
    below, above = tnp.minimum(weight * series, 1), weight * a * fraction
    plain = tnp.where(is_below, below, 1 - above), tnp.where(is_below, 1 - below, above)
    found = [tnp.where(a < ASYMPTOTIC, *pair) for pair in zip(plain, _temme(a, x), strict=True)]
    is_valid = (a >= 0) & (x >= 0) & ((a != x) | ((a > 0) & (a < math.inf)))
    return _with_ends(found, (x == 0) | (a == math.inf), (a == 0) | (x == math.inf), is_valid)


def _with_ends(tails: Any, is_start: Array, is_end: Array, is_valid: Array) -> Tails:
    below, above = (
        tnp.where(is_valid, tnp.where(is_start, n, tnp.where(is_end, 1 - n, tail)), math.nan)
        for n, tail in enumerate(tails)
    )
    return below, above


def _beta_tails(a: Array, b: Array, x: Array) -> Tails:
    lesser = tnp.minimum(a, b)
    is_valid = (lesser >= 0) & (a + b > 0) & (lesser <= _GREATEST_BETA_SHAPE) & (x >= 0) & (x <= 1)
    shallow = tnp.minimum(8 * tnp.sqrt(_greatest(a + b, is_valid)), 64)
    depth = cast(16 + shallow + tnp.sqrt(_greatest(lesser, is_valid)), INT64)
    # The fraction converges quickly below the mean, so above it the roles are swapped.
    is_below = x * (a + b + 2) < a + 1
    p, q, y = (tnp.where(is_below, *pair) for pair in ((a, b), (b, a), (x, 1 - x)))

    def step(index: Array, tail: Array) -> Array:
        m = cast(depth - index, FLOAT64)
        even = m / (p + 2 * m - 1) * ((q - m) / (p + 2 * m)) * y
        odd = (p + m - 1) / (p + 2 * m - 2) * ((p + q + m - 1) / (p + 2 * m - 1)) * y
        return 1 - odd * tail / (tail + even)

    near = (
        tnp.exp(log_binomial(a, b, x)) * (q / (a + b)) / fori_loop(0, depth, step, tnp.ones_like(y))
    )
    found = tnp.where(is_below, near, 1 - near), tnp.where(is_below, 1 - near, near)
    is_start = (x == 0) | (((a == math.inf) | (b == 0)) & (x < 1))
    return _with_ends(found, is_start, (x == 1) | (a == 0) | (b == math.inf), is_valid)


def _differentiable(tails: Callable[..., Tails], log_density: Callable[..., Array]) -> Any:
    """Give the tails their derivative by the point exactly, and by each shape in forward mode."""
    function = custom_jvp(np.errstate(all="ignore")(tails))

    def rule(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Tails, Tails]:
        (below, above), shares = function(*primals), []
        for position, tangent in enumerate(tangents):
            if isinstance(tangent, SymbolicZero):
                continue
            if position == len(primals) - 1:
                shares.append(tnp.exp(log_density(*primals)) * tangent)
                continue

            def by_one(shape: Array, position: int = position) -> Tails:
                return tails(*primals[:position], shape, *primals[position + 1 :])

            slopes = jvp(by_one, (primals[position],), (tnp.ones_like(tangent),))[1]
            shares.append(tnp.where(below < above, slopes[0], -slopes[1]) * tangent)
        total = sum(shares[1:], shares[0])
        return (below, above), (total, -total)

    function.defjvp(rule, symbolic_zeros=True)

    def of_any(*operands: ArrayLike) -> Tails:
        arrays = promote(*operands, floating=True)
        below, above = function(*tnp.broadcast_arrays(*[cast(x, FLOAT64) for x in arrays]))
        return cast(below, arrays[0].dtype, arrays[0].weak), cast(
            above, arrays[0].dtype, arrays[0].weak
        )

    return of_any


gamma_tails = _differentiable(_gamma_tails, lambda a, x: log_gamma_density(x, a))
beta_tails = _differentiable(
    _beta_tails, lambda a, b, x: prim.xlogy(a - 1, x) + prim.xlog1py(b - 1, -x) - log_beta(a, b)
)


@at_once(from_scipy("gammainc"), 2)
def gammainc(a: ArrayLike, x: ArrayLike, /) -> Array:
    """Return the mass below `x` of the gamma distribution that has the shape `a`."""
    below: Array = gamma_tails(a, x)[0]
    return below


@at_once(from_scipy("gammaincc"), 2)
def gammaincc(a: ArrayLike, x: ArrayLike, /) -> Array:
    """Return the mass above `x` of the gamma distribution that has the shape `a`."""
    above: Array = gamma_tails(a, x)[1]
    return above


@at_once(from_scipy("betainc"), 3, when=lambda *xs: np.result_type(*xs) == FLOAT64)
def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike, /) -> Array:
    """Return the mass below `x` of the beta distribution that has the shapes `a` and `b`."""
    # Only float64 goes to SciPy, whose float32 loses two digits.
    below: Array = beta_tails(a, b, x)[0]
    return below
