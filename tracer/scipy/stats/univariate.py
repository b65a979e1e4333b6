"""The distributions of one number, each by the formulas of its standard form."""

import math
from collections.abc import Callable

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.numpy.normalisers import log1mexp
from tracer.scipy.special.basic import (
    LOG_ROOT_TWO_PI,
    is_never,
    log_beta,
    log_binomial,
    log_gamma_density,
    log_poisson,
)
from tracer.scipy.special.incomplete import beta_tails, gamma_tails
from tracer.scipy.stats.distribution import (
    Continuous,
    Density,
    Discrete,
    Tails,
    is_count,
    located,
    score,
)

__all__ = [
    "bernoulli", "beta", "betabinom", "binom", "cauchy", "chi2", "expon", "gamma", "gennorm",
    "geom", "gumbel_l", "gumbel_r", "invgamma", "laplace", "logistic", "lognorm", "nbinom", "norm",
    "pareto", "poisson", "t", "truncnorm", "uniform", "vonmises", "wrapcauchy",
]  # fmt: skip


def log_normal(x: Array) -> Array:
    return -0.5 * x * x - LOG_ROOT_TWO_PI


def _log1p_square(x: Array) -> Array:
    """Return `log(1 + x * x)`. The 1 is lost to rounding long before the square overflows."""
    is_huge = abs(x) > 1e16
    logarithm = tnp.log1p(tnp.where(is_huge, abs(x), x * x))
    return tnp.where(is_huge, 2 * logarithm, logarithm)


def _is_chance(p: Array) -> Array:
    return (p >= 0) & (p <= 1)


class _Normal(Continuous):
    """The normal distribution also has its distribution function and the inverse of that."""

    def __init__(self, name: str, form: Callable[..., Density]) -> None:
        super().__init__(name, form)
        self.pdf = located(self._pdf, "x")
        self.cdf = located(lambda x, loc, scale: prim.ndtr(score(x - loc, scale)), "x")
        self.sf = located(lambda x, loc, scale: prim.ndtr(score(loc - x, scale)), "x")
        self.logcdf = located(lambda x, loc, scale: prim.log_ndtr(score(x - loc, scale)), "x")
        self.logsf = located(lambda x, loc, scale: prim.log_ndtr(score(loc - x, scale)), "x")
        self.ppf = located(lambda q, loc, scale: loc + scale * prim.ndtri(q), "q")
        self.isf = located(lambda q, loc, scale: loc - scale * prim.ndtri(q), "q")

    def _pdf(self, x: Array, loc: Array, scale: Array) -> Array:
        return prim.gaussian(score(x - loc, scale), scale=-0.5) / (scale * math.sqrt(2 * math.pi))


def _beta(x: Array, a: Array, b: Array) -> Density:
    # The plain formula's terms cancel only if both shapes are large.
    logarithm = prim.xlogy(a - 1, x) + prim.xlog1py(b - 1, -x) - log_beta(a, b)
    if not is_never(is_peaked := (a > 10) & (b > 10)):
        peaked = log_binomial(a - 1, b - 1, x) + tnp.log(a + b - 1)
        logarithm = tnp.where(is_peaked, peaked, logarithm)
    return Density(logarithm, (x < 0) | (x > 1), (a > 0) & (b > 0))


def _t(x: Array, df: Array) -> Density:
    peak = -log_beta(df / 2, tnp.full_like(df, 0.5)) - tnp.log(df) / 2
    logarithm = peak - (df + 1) / 2 * _log1p_square(x / tnp.sqrt(df))
    return Density(tnp.where(df == math.inf, log_normal(x), logarithm), valid=df > 0)


def _nbinom(k: Array, n: Array, p: Array) -> Density:
    return Density(log_binomial(n, k, p) - tnp.log1p(k / n), valid=(n > 0) & (p > 0) & (p <= 1))


def _betabinom(k: Array, n: Array, a: Array, b: Array) -> Density:
    choices = -tnp.log1p(n) - log_beta(n - k + 1, k + 1)
    logarithm = choices + (log_beta(k + a, n - k + b) - log_beta(a, b))
    return Density(logarithm, k > n, is_count(n) & (a > 0) & (b > 0))


def _wrapcauchy(x: Array, c: Array) -> Density:
    below = 2 * math.pi * (tnp.square(1 - c) + 4 * c * tnp.square(tnp.sin(x / 2)))
    outside = (x < 0) | (x > 2 * math.pi)
    return Density(tnp.log((1 - c) * (1 + c) / below), outside, (c > 0) & (c < 1))


def _vonmises(x: Array, kappa: Array) -> Density:
    logarithm = -2 * kappa * tnp.square(tnp.sin(x / 2)) - tnp.log(2 * math.pi * prim.i0e(kappa))
    return Density(logarithm, tnp.isinf(x), kappa >= 0)


def _gumbel(x: Array) -> Density:
    return Density(-x - tnp.exp(-x), x == -math.inf)


def _from(least: float, x: Array) -> Array:
    """Return `x`, or the start of the support below that, where the tails are flat."""
    return tnp.where(x <= least, least, x)


def _by_hazard(hazard: Array) -> Tails:
    """Return the tails where the mass above is `exp(-hazard)`."""
    return Tails(log1mexp(hazard), -hazard, are_logs=True)


def _hazard(below: Array, above: Array) -> Array:
    """Return `-log(above)`."""
    return -Tails(below, above).logarithm(1)


def _swapped(tails: Tails) -> Tails:
    return tails._replace(below=tails.above, above=tails.below)


def _symmetric(x: Array, outer: Array, are_logs: bool = False) -> Tails:
    """Return the tails, given the mass that lies farther from 0 than `x` on its own side."""
    inner = log1mexp(-outer) if are_logs else 1 - outer
    return Tails(tnp.where(x < 0, outer, inner), tnp.where(x < 0, inner, outer), are_logs)


def _by_distance(below: Array, above: Array, distance: Callable[[Array], Array]) -> Array:
    """Return a symmetric distribution's quantile, given how far from 0 the lesser mass begins."""
    far = distance(tnp.where(below < above, below, above))
    return tnp.where(below < above, -far, far)


def _normal_tails(x: Array) -> Tails:
    return Tails(prim.log_ndtr(x), prim.log_ndtr(-x), are_logs=True)


def _normal_quantile(below: Array, above: Array) -> Array:
    return _by_distance(below, above, lambda mass: -prim.ndtri(mass))


def _log_normal_mass(a: Array, b: Array) -> Array:
    """Return the logarithm of the standard normal's mass from `a` to `b`."""
    # Mirrored to lie mostly below 0, neither end's mass is near 1 unless the difference is.
    low, high = (tnp.where(a > -b, *pair) for pair in ((-b, a), (-a, b)))
    whole = prim.log_ndtr(high)
    return tnp.where(a < b, whole + log1mexp(whole - prim.log_ndtr(score(low, 1))), -math.inf)


def _truncnorm_tails(x: Array, a: Array, b: Array) -> Tails:
    inside, whole = tnp.where(x <= a, a, tnp.where(x >= b, b, x)), _log_normal_mass(a, b)
    return Tails(_log_normal_mass(a, inside) - whole, _log_normal_mass(inside, b) - whole, True)


def _t_tails(x: Array, df: Array) -> Tails:
    # Each ratio keeps its digits where it is the lesser. At 0 the first has an infinite slope.
    square = x * x
    is_near = square < df
    shapes = (tnp.where(is_near, *pair) for pair in ((0.5, df / 2), (df / 2, 0.5)))
    below, above = beta_tails(*shapes, tnp.where(is_near, square, df) / (square + df))
    tails = _symmetric(x, tnp.where(is_near, above, below) / 2)
    rise = x * tnp.exp(_t(x, df).logarithm)
    return Tails(
        *[
            tnp.where(
                df == math.inf,
                prim.ndtr(sign * x),
                tnp.where(square < 1e-16, 0.5 + sign * rise, mass),
            )
            for sign, mass in zip((1, -1), tails, strict=False)
        ]
    )


def _gennorm_tails(x: Array, beta: Array) -> Tails:
    outer = gamma_tails(1 / beta, abs(x) ** beta)[1] / 2
    return _symmetric(
        x, tnp.where(x == 0, 0.5 - abs(x) * tnp.exp(_gennorm(x, beta).logarithm), outer)
    )


def _gennorm(x: Array, beta: Array) -> Density:
    return Density(tnp.log(beta / 2) - prim.gammaln(1 / beta) - abs(x) ** beta, valid=beta > 0)


def _counted(k: Array, greatest: Array | float, tails: Callable[[Array], Tails]) -> Tails:
    """Return the tails of a count up to `greatest`, from a formula for the whole numbers below."""
    whole = tnp.floor(k)
    below, above, _ = tails(whole)
    return Tails(
        *[
            tnp.where(whole < 0, side, tnp.where(whole >= greatest, 1 - side, mass))
            for side, mass in enumerate((below, above))
        ]
    )


norm = _Normal("norm", lambda x: Density(log_normal(x)))
truncnorm = Continuous(
    "truncnorm",
    lambda x, a, b: Density(log_normal(x) - _log_normal_mass(a, b), (x < a) | (x > b), a < b),
    _truncnorm_tails,
)
lognorm = Continuous(
    "lognorm",
    lambda x, s: Density(log_normal(tnp.log(x) / s) - tnp.log(x) - tnp.log(s), x <= 0, s > 0),
    lambda x, s: _normal_tails(score(tnp.log(_from(0, x)), s)),
    lambda below, above, s: tnp.exp(s * _normal_quantile(below, above)),
)
uniform = Continuous(
    "uniform",
    lambda x: Density(tnp.zeros_like(x), (x < 0) | (x > 1), ~tnp.isnan(x)),
    lambda x: Tails(tnp.clip(x, 0, 1), tnp.clip(1 - x, 0, 1)),
    lambda below, above: below,
)
expon = Continuous(
    "expon", lambda x: Density(-x, x < 0), lambda x: _by_hazard(_from(0, x)), _hazard
)
gamma = Continuous(
    "gamma",
    lambda x, a: Density(log_gamma_density(x, a), x < 0, a > 0),
    lambda x, a: Tails(*gamma_tails(a, _from(0, x))),
)
invgamma = Continuous(
    "invgamma",
    lambda x, a: Density(log_poisson(a, 1 / x) - prim.log_ratio(x, a), x <= 0, a > 0),
    lambda x, a: Tails(*gamma_tails(a, 1 / _from(0, x))[::-1]),
)
chi2 = Continuous(
    "chi2",
    lambda x, df: Density(log_gamma_density(x / 2, df / 2) - math.log(2), x < 0, df > 0),
    lambda x, df: Tails(*gamma_tails(df / 2, _from(0, x) / 2)),
)
beta = Continuous("beta", _beta, lambda x, a, b: Tails(*beta_tails(a, b, -_from(-1, -_from(0, x)))))
t = Continuous("t", _t, _t_tails)
gennorm = Continuous("gennorm", _gennorm, _gennorm_tails)
cauchy = Continuous(
    "cauchy",
    lambda x: Density(-math.log(math.pi) - _log1p_square(x)),
    lambda x: Tails(tnp.arctan2(1, -x) / math.pi, tnp.arctan2(1, x) / math.pi),
    lambda below, above: _by_distance(
        below, above, lambda p: tnp.sin(math.pi * (0.5 - p)) / tnp.sin(math.pi * p)
    ),
)
laplace = Continuous(
    "laplace",
    lambda x: Density(-math.log(2) - abs(x)),
    lambda x: _symmetric(x, -math.log(2) - abs(x), are_logs=True),
    lambda below, above: _by_distance(below, above, lambda p: -tnp.log(2 * p)),
)
logistic = Continuous(
    "logistic",
    lambda x: Density(-abs(x) - 2 * prim.logaddexp(-abs(x), 0)),
    lambda x: Tails(-prim.logaddexp(-x, 0), -prim.logaddexp(x, 0), are_logs=True),
    lambda below, above: _by_distance(below, above, lambda p: -prim.logit(p)),
)
pareto = Continuous(
    "pareto",
    lambda x, b: Density(tnp.log(b) - (b + 1) * tnp.log(x), x < 1, b > 0),
    lambda x, b: _by_hazard(b * tnp.log(_from(1, x))),
    lambda below, above, b: tnp.exp(_hazard(below, above) / b),
)
gumbel_r = Continuous(
    "gumbel_r",
    _gumbel,
    lambda x: _swapped(_by_hazard(tnp.exp(-x))),
    lambda below, above: -tnp.log(_hazard(above, below)),
)
gumbel_l = Continuous(
    "gumbel_l",
    lambda x: _gumbel(-x),
    lambda x: _by_hazard(tnp.exp(x)),
    lambda below, above: tnp.log(_hazard(below, above)),
)
vonmises = Continuous("vonmises", _vonmises)
wrapcauchy = Continuous("wrapcauchy", _wrapcauchy)

bernoulli = Discrete(
    "bernoulli",
    lambda k, p: Density(tnp.where(k == 1, tnp.log(p), tnp.log1p(-p)), k > 1, _is_chance(p)),
    lambda k, p: _counted(k, 1, lambda _: Tails(1 - p, p)),
    lambda below, above, p: tnp.where(below == 0, -1.0, (below > 1 - p) | (below == 1)),
)
binom = Discrete(
    "binom",
    lambda k, n, p: Density(log_binomial(k, n - k, p), k > n, is_count(n) & _is_chance(p)),
    lambda k, n, p: _counted(k, n, lambda k: Tails(*beta_tails(k + 1, n - k, p)[::-1])),
)
betabinom = Discrete("betabinom", _betabinom)
poisson = Discrete(
    "poisson",
    lambda k, mu: Density(log_poisson(k, mu), valid=mu >= 0),
    lambda k, mu: _counted(k, math.inf, lambda k: Tails(*gamma_tails(k + 1, mu)[::-1])),
)
geom = Discrete(
    "geom",
    lambda k, p: Density(prim.xlog1py(k - 1, -p) + tnp.log(p), k < 1, (p > 0) & (p <= 1)),
    lambda k, p: _by_hazard(-prim.xlog1py(_from(0, tnp.floor(k)), -p)),
)
nbinom = Discrete(
    "nbinom",
    _nbinom,
    lambda k, n, p: _counted(k, math.inf, lambda k: Tails(*beta_tails(n, k + 1, p))),
)
