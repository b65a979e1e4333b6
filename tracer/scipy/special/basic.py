"""The special functions that are primitives, or short formulas of those.

Sums of large log-gammas have the terms that cancel taken out by Stirling's formula. The densities
made of them follow Loader's "Fast and accurate computation of binomial probabilities".
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT32, FLOAT64
from tracer.numpy import floating_point, normalisers
from tracer.numpy.arguments import Axes, checked_axes
from tracer.numpy.promotion import ArrayLike, as_float, cast, promote
from tracer.primitives.fast_path import at_once, eager_value
from tracer.primitives.reductions import peak_of
from tracer.primitives.special import (
    STIRLING_FROM,
    bernoulli,
    from_scipy,
    polynomial,
    stirling_terms,
)

__all__ = [
    "beta", "betaln", "boxcox", "boxcox1p", "comb", "digamma", "entr", "erf", "erfc", "erfcinv",
    "erfcx", "erfinv", "expit", "factorial", "gamma", "gammaln", "gammasgn", "i0", "i0e", "i1",
    "i1e", "kl_div", "log_expit", "log_ndtr", "log_softmax", "logit", "logsumexp", "multigammaln",
    "ndtr", "ndtri", "polygamma", "psi", "rel_entr", "softmax", "xlog1py", "xlogy", "zeta",
]  # fmt: skip

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_HIGHEST_ORDER = 100
"""Not far beyond this, the factorials in `polygamma` overflow."""


def _stirling_error(x: Array) -> Array:
    reciprocal = 1 / x
    return polynomial(reciprocal * reciprocal, stirling_terms(x.dtype)) * reciprocal


def is_never(condition: Array) -> bool:
    """Return whether an eager call may leave out the branch that `condition` chooses."""
    return (known := eager_value(condition)) is not None and not np.count_nonzero(known)


def log_beta(a: Array, b: Array) -> Array:
    """Return `log(abs(beta(a, b)))`, by Stirling's series for each argument that is large."""
    # Unlike an extremum, a choice has the right second derivatives where the two are equal.
    lesser, greater = tnp.where(a < b, a, b), tnp.where(a < b, b, a)
    total, first = a + b, prim.gammaln(lesser)
    small = first + (prim.gammaln(greater) - prim.gammaln(total))
    if is_never(greater > STIRLING_FROM):
        return small
    log_total, growth = prim.log(total), prim.log1p(lesser / greater)
    shared = _stirling_error(greater) - _stirling_error(total) - (greater - 0.5) * growth
    one_large = first - lesser * (log_total - 1)
    both_large = (lesser - 0.5) * prim.log(lesser / total) - log_total / 2 + LOG_ROOT_TWO_PI
    large = tnp.where(lesser > STIRLING_FROM, both_large + _stirling_error(lesser), one_large)
    result = tnp.where((greater > STIRLING_FROM) & (total > STIRLING_FROM), large + shared, small)
    return tnp.where((greater == math.inf) & (lesser > 0), -math.inf, result)


def _deviance(count: Array, rate: Array) -> Array:
    """Return count log(count / rate) + rate - count, by a series where the two are close."""
    excess = count - rate
    v = (excess / 2) / (count / 2 + rate / 2)
    terms = [2 / (2 * n + 3) for n in range(6 if v.dtype == FLOAT32 else 13)]
    near = v * (excess + count * (v * v) * polynomial(v * v, terms))
    return tnp.where(abs(v) < 0.25, near, count * prim.log_ratio(count, rate) - excess)


def log_poisson(count: Array, rate: Array, shape: Array | None = None) -> Array:
    """Return log(rate^count exp(-rate) / count!), for any real count > -1.

    That is also the gamma density at `rate`, whose `shape` is count + 1 but may hold more digits.
    """
    result = prim.xlogy(count, rate) - rate - prim.gammaln(count + 1 if shape is None else shape)
    if not is_never(is_large := count > STIRLING_FROM):
        peak = -(prim.log(count) / 2 + LOG_ROOT_TWO_PI + _stirling_error(count))
        result = tnp.where(is_large, peak - _deviance(count, rate), result)
    return tnp.where(rate == math.inf, -math.inf, result)


def log_gamma_density(x: Array, shape: Array) -> Array:
    return log_poisson(shape - 1, x, shape)


def log_binomial(successes: Array, failures: Array, p: Array) -> Array:
    """Return the chance of two Poisson counts, given their sum."""
    n = successes + failures
    joint = log_poisson(successes, n * p) + (log_poisson(failures, n * (1 - p)) - log_poisson(n, n))
    result = tnp.where(successes == 0, prim.xlog1py(n, -p), joint)
    return tnp.where(failures == 0, prim.xlogy(n, p), result)


def _named(name: str, function: Callable[..., Array]) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Compute `{name}` elementwise, as `scipy.special.{name}` does."
    return function


def _unary(name: str, compute: Callable[[Array], Array]) -> Callable[..., Array]:
    return _named(name, lambda x, /: compute(as_float(x)))


def _binary(name: str, compute: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return _named(name, lambda x, y, /: compute(*promote(x, y, floating=True)))


def _has_negative_gamma(x: Array) -> Array:
    return (x < 0) & (prim.floor(x) != 2 * prim.floor(x / 2))


def _gamma_sign(x: Array) -> Array:
    signs = tnp.where(_has_negative_gamma(x) | (x == 0), prim.copysign(1, prim.stop_gradient(x)), 1)
    return tnp.where(tnp.isnan(x) | ((x < 0) & (prim.floor(x) == x)), math.nan, signs)


@np.errstate(all="ignore")
def _beta(a: Array, b: Array) -> Array:
    size = prim.exp(log_beta(a, b))
    is_negative = _has_negative_gamma(a) ^ _has_negative_gamma(b) ^ _has_negative_gamma(a + b)
    return tnp.where(is_negative, -size, size)


@np.errstate(all="ignore")
def _choices(n: Array, k: Array) -> Array:
    """Return the binomial coefficient, which is rounded to be whole for whole arguments."""
    wide_n, wide_k = cast(n, FLOAT64), cast(k, FLOAT64)
    count = prim.exp(-log_beta(wide_n - wide_k + 1, wide_k + 1)) / (wide_n + 1)
    is_whole = (prim.floor(n) == n) & (prim.floor(k) == k) & (count < 2**53)
    count = count + tnp.where(is_whole, prim.stop_gradient(prim.round(count) - count), 0)
    return cast(tnp.where((k < 0) | (k > n), 0, count), n.dtype, n.weak)


@np.errstate(all="ignore")
def _box_cox(logarithm: Array, power: Array) -> Array:
    """Return `expm1(power * logarithm) / power`, by its series where the product is small."""
    product = power * logarithm
    series = logarithm * polynomial(product, [1 / math.factorial(n + 1) for n in range(12)])
    result = tnp.where(abs(product) < 0.125, series, prim.expm1(product) / power)
    return tnp.where((power == 0) & tnp.isinf(logarithm), logarithm, result)


@np.errstate(all="ignore")
def _divergence(x: Array, y: Array) -> Array:
    result = tnp.where(x == 0, y, _deviance(x, y))
    return tnp.where((x < 0) | (y < 0), _relative_entropy(x, y), result)


@np.errstate(all="ignore")
def _relative_entropy(x: Array, y: Array) -> Array:
    result = tnp.where(x == 0, 0, x * prim.log_ratio(x, y))
    result = tnp.where((x < 0) | (y < 0) | ((y == 0) & (x > 0)), math.inf, result)
    return tnp.where(tnp.isnan(x) | tnp.isnan(y), math.nan, result)


erf = _unary("erf", prim.erf)
erfc = _unary("erfc", prim.erfc)
erfcx = _unary("erfcx", prim.erfcx)
erfinv = _unary("erfinv", prim.erfinv)
erfcinv = _unary("erfcinv", prim.erfcinv)
ndtr = _unary("ndtr", prim.ndtr)
log_ndtr = _unary("log_ndtr", prim.log_ndtr)
ndtri = _unary("ndtri", prim.ndtri)

gamma = _unary("gamma", prim.gamma)
gammaln = _unary("gammaln", prim.gammaln)
digamma = psi = _unary("digamma", lambda x: prim.polygamma(x, order=0))
beta = _binary("beta", _beta)
betaln = _binary("betaln", np.errstate(all="ignore")(log_beta))

i0 = _unary("i0", floating_point.i0)
i1 = _unary("i1", floating_point.i1)
i0e = _unary("i0e", prim.i0e)
i1e = _unary("i1e", prim.i1e)

expit = _unary("expit", prim.sigmoid)
logit = _unary("logit", prim.logit)
log_expit = at_once(from_scipy("log_expit"))(_unary("log_expit", lambda x: -prim.logaddexp(-x, 0)))
xlogy = _binary("xlogy", prim.xlogy)
xlog1py = _binary("xlog1py", prim.xlog1py)
entr = at_once(from_scipy("entr"))(
    _unary("entr", lambda x: tnp.where(x < 0, -math.inf, -prim.xlogy(x, x)))
)
rel_entr = at_once(from_scipy("rel_entr"), 2)(_binary("rel_entr", _relative_entropy))
kl_div = _binary("kl_div", _divergence)
gammasgn = _unary("gammasgn", _gamma_sign)
factorial = _unary("factorial", lambda n: tnp.where(n < 0, 0, prim.gamma(n + 1)))
comb = _binary("comb", _choices)
boxcox = _binary("boxcox", lambda x, power: _box_cox(prim.log(x), power))
boxcox1p = _binary("boxcox1p", lambda x, power: _box_cox(prim.log1p(x), power))


def multigammaln(a: ArrayLike, d: int) -> Array:
    """Return the logarithm of the gamma function of `d` by `d` matrices."""
    x, size = as_float(a), operator.index(d)
    terms = prim.gammaln(x[..., None] - tnp.arange(size, dtype=x.dtype).with_weak(x.weak) / 2)
    return tnp.sum(terms, -1) + size * (size - 1) / 4 * math.log(math.pi)


@np.errstate(all="ignore")
def zeta(x: ArrayLike, q: ArrayLike = None) -> Array:
    """Return the sum of `(q + k)**-x` over `k` from 0. It is NaN unless `x >= 1` and `q > 0`.

    After the first terms, the Euler-Maclaurin formula gives the rest.
    """
    power, start = promote(x, 1 if q is None else q, floating=True)
    count, corrections = (6, 4) if power.dtype == FLOAT32 else (10, 9)
    end = start + count
    # Where the terms fall so fast that the formula diverges, the rest is lost to rounding anyway.
    tame, series = tnp.minimum(power, 6 * end), tnp.zeros_like(power)
    for n in range(2 * corrections, 0, -2):
        rise = (tame + (n - 1)) / end * ((tame + n) / end)
        series = float(bernoulli(n) / math.factorial(n)) + rise * series
    total = end**-power * (end / (power - 1) + 0.5 + tame / end * series)
    for k in reversed(range(count)):
        total = total + (start + k) ** -power
    return tnp.where((power >= 1) & (start > 0), total, math.nan)


def polygamma(n: Any, x: ArrayLike) -> Array:
    """Return the `n`th derivative of `digamma`. `n` is one integer that is known while tracing."""
    n = int(n) if isinstance(n, float) and n.is_integer() else n
    if np.ndim(n) or not 0 <= operator.index(n) <= _HIGHEST_ORDER:
        raise ValueError(
            f"polygamma needs one order from 0 to {_HIGHEST_ORDER}, got {n}.\n"
            "For several orders, call it once for each."
        )
    return prim.polygamma(as_float(x), order=operator.index(n))


def logsumexp(
    a: ArrayLike,
    axis: Axes = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike = None,
) -> Any:
    """Return `log(sum(b * exp(a)))`, or with `return_sign`, the log of its size and its sign."""
    a = a if where is None else normalisers.masked(a, where)
    if b is None and not return_sign:
        return normalisers.logsumexp(a, axis, keepdims=keepdims)
    x, weights = tnp.broadcast_arrays(*promote(a, 1 if b is None else b, floating=True))
    axes = sorted(checked_axes("logsumexp", axis, x.ndim))
    largest = float(np.finfo(x.dtype).max)
    peak = tnp.minimum(peak_of(tnp.where(weights == 0, -math.inf, x), axes), largest)
    spread = tnp.expand_dims(peak, axes)
    with np.errstate(all="ignore"):
        shifted = prim.lead(x, spread)
        # A term without weight adds nothing, yet that weight has a derivative if it is finite.
        is_void = (weights == 0) & ~(shifted < math.floor(math.log(largest)))
        # Where all terms are zero, the shifted ones share out the gradient, and must not cancel.
        weights = tnp.where(spread == -math.inf, abs(weights), weights)
        terms = weights * tnp.exp(tnp.where(is_void, -math.inf, shifted))
        total = tnp.sum(terms, axis, keepdims=keepdims)
        peak = prim.reshape(peak, total.shape)
        result = tnp.log(abs(total) if return_sign else total) + peak
    return (result, tnp.where(peak == -math.inf, 0, tnp.sign(total))) if return_sign else result


def softmax(x: ArrayLike, axis: Axes = None) -> Array:
    """Return `exp(x) / sum(exp(x))`, over all axes unless told otherwise."""
    return normalisers.softmax(x, axis)


def log_softmax(x: ArrayLike, axis: Axes = None) -> Array:
    """Return `x - logsumexp(x)`, over all axes unless told otherwise."""
    return normalisers.log_softmax(x, axis)
