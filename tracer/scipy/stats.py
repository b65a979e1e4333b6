"""Densities and masses of the common distributions, with the parameters of `scipy.stats`.

A logarithm is -inf outside the support, and NaN where the parameters make no distribution.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array, Concrete
from tracer.core.errors import ShapeError
from tracer.numpy.promotion import ArrayLike, as_float, promote, promote_exactly
from tracer.scipy.linalg import solve_triangular
from tracer.scipy.special import (
    LOG_ROOT_TWO_PI,
    is_never,
    log_beta,
    log_binomial,
    log_gamma_density,
    log_poisson,
)

__all__ = [
    "bernoulli", "beta", "binom", "cauchy", "chi2", "dirichlet", "expon", "gamma", "geom",
    "invgamma", "laplace", "logistic", "lognorm", "multinomial", "multivariate_normal", "nbinom",
    "norm", "pareto", "poisson", "t", "uniform",
]  # fmt: skip

Method = Callable[..., Array]


class Density(NamedTuple):
    """A density is a formula for its logarithm, and the limits within which that holds."""

    logarithm: Any
    outside: Any = False
    """This is true where the argument lies outside the support."""
    valid: Any = True
    """This is true where the parameters make a distribution."""

    def value(self) -> Array:
        if self.outside is False:
            return _or_nan(self.valid, self.logarithm)
        return _or_nan(self.valid, tnp.where(self.outside, -math.inf, self.logarithm))


def _or_nan(valid: Any, value: Array) -> Array:
    return value if valid is True else tnp.where(valid, value, math.nan)


def _method(compute: Method, names: list[str], **defaults: float) -> Method:
    """Make a function of these parameters, which hands them to `compute` as floats of one dtype."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    required = [inspect.Parameter(name, kind) for name in names]
    optional = [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]
    signature = inspect.Signature(required + optional)

    @np.errstate(all="ignore")
    def method(*args: Any, **kwargs: Any) -> Array:
        if kwargs or not 0 <= len(args) - len(names) <= len(defaults):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args
        left_out = list(defaults.values())[len(args) - len(names) :]
        return compute(*promote(*args, *left_out, floating=True))

    method.__signature__ = signature  # type: ignore[attr-defined]
    return method


def _located(compute: Method, *names: str) -> Method:
    """Make a method that ends with `loc` and `scale`, and is NaN unless `scale` > 0."""
    return _method(lambda *xs: _or_nan(xs[-1] > 0, compute(*xs)), list(names), loc=0, scale=1)


def _exponential_of(logarithm: Method) -> Method:
    return functools.wraps(logarithm)(lambda *args, **kwargs: tnp.exp(logarithm(*args, **kwargs)))


class _Distribution:
    """A distribution has SciPy's methods, which are made from its standard `form`."""

    def __init__(self, name: str, form: Callable[..., Density]) -> None:
        self._form, form.__name__ = form, name
        self._names = list(inspect.signature(form).parameters)
        self.__doc__ = form.__doc__

    def __setattr__(self, name: str, value: Any) -> None:
        """Give each method the name by which pickle finds it."""
        if not name.startswith("_"):
            value.__module__, value.__qualname__ = self.__module__, f"{self._form.__name__}.{name}"
        super().__setattr__(name, value)

    def __reduce__(self) -> str:
        return self._form.__name__

    def __repr__(self) -> str:
        return f"tracer.scipy.stats.{self._form.__name__}"

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        method = "logpdf" if hasattr(self, "logpdf") else "logpmf"
        raise TypeError(
            f"{self!r} cannot be frozen with its parameters.\n"
            f"Pass them with the argument, as in `{self._form.__name__}.{method}(x, ...)`."
        )


class Continuous(_Distribution):
    """A continuous distribution is made from its density of `x` at `loc=0` and `scale=1`."""

    def __init__(self, name: str, form: Callable[..., Density]) -> None:
        super().__init__(name, form)
        self.logpdf = _located(self._logpdf, *self._names)
        self.pdf = _exponential_of(self.logpdf)

    def _logpdf(self, x: Array, *parameters: Array) -> Array:
        *shapes, loc, scale = parameters
        return self._form((x - loc) / scale, *shapes).value() - tnp.log(scale)


class Discrete(_Distribution):
    """A discrete distribution is made from its mass of a whole `k` >= 0 at `loc=0`."""

    def __init__(self, name: str, form: Callable[..., Density]) -> None:
        super().__init__(name, form)
        self.logpmf = _method(self._logpmf, self._names, loc=0)
        self.pmf = _exponential_of(self.logpmf)

    def _logpmf(self, k: Array, *parameters: Array) -> Array:
        *shapes, loc = parameters
        k = k - loc
        logarithm, outside, valid = self._form(k, *shapes)
        return Density(logarithm, ~_is_count(k) | outside, ~tnp.isnan(k) & valid).value()


class Multivariate(_Distribution):
    """A multivariate form takes SciPy's arguments as they are. `kind` is "pdf" or "pmf"."""

    def __init__(self, name: str, form: Callable[..., Density], kind: str) -> None:
        super().__init__(name, form)

        @functools.wraps(form)
        @np.errstate(all="ignore")
        def logarithm(*args: Any, **kwargs: Any) -> Array:
            return form(*args, **kwargs).value()

        setattr(self, f"log{kind}", logarithm)
        setattr(self, kind, _exponential_of(logarithm))


def _is_count(k: Array) -> Array:
    return (k >= 0) & (k < math.inf) & (tnp.floor(k) == k)


def _log_normal(x: Array) -> Array:
    return -0.5 * x * x - LOG_ROOT_TWO_PI


def _log1p_square(x: Array) -> Array:
    """Return `log(1 + x * x)`. The 1 is lost to rounding long before the square overflows."""
    is_huge = abs(x) > 1e16
    logarithm = tnp.log1p(tnp.where(is_huge, abs(x), x * x))
    return tnp.where(is_huge, 2 * logarithm, logarithm)


def _is_chance(p: Array) -> Array:
    return (p >= 0) & (p <= 1)


def _score(offset: Array, scale: Array) -> Array:
    """Return the z-score. An infinite one, as at an interval's open end, has no derivative."""
    score = offset / scale
    if type(score) is Concrete:
        return score
    return tnp.where(tnp.isinf(score), prim.stop_gradient(score), score)


class _Normal(Continuous):
    """The normal distribution also has its distribution function and the inverse of that."""

    def __init__(self, name: str, form: Callable[..., Density]) -> None:
        super().__init__(name, form)
        self.pdf = _located(self._pdf, "x")
        self.cdf = _located(lambda x, loc, scale: prim.ndtr(_score(x - loc, scale)), "x")
        self.sf = _located(lambda x, loc, scale: prim.ndtr(_score(loc - x, scale)), "x")
        self.logcdf = _located(lambda x, loc, scale: prim.log_ndtr(_score(x - loc, scale)), "x")
        self.logsf = _located(lambda x, loc, scale: prim.log_ndtr(_score(loc - x, scale)), "x")
        self.ppf = _located(lambda q, loc, scale: loc + scale * prim.ndtri(q), "q")
        self.isf = _located(lambda q, loc, scale: loc - scale * prim.ndtri(q), "q")

    def _pdf(self, x: Array, loc: Array, scale: Array) -> Array:
        return prim.gaussian(_score(x - loc, scale), scale=-0.5) / (scale * math.sqrt(2 * math.pi))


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
    return Density(tnp.where(df == math.inf, _log_normal(x), logarithm), valid=df > 0)


def _nbinom(k: Array, n: Array, p: Array) -> Density:
    return Density(log_binomial(n, k, p) - tnp.log1p(k / n), valid=(n > 0) & (p > 0) & (p <= 1))


def _is_off_simplex(p: Array, given: ArrayLike) -> Array:
    """Return where `p` is no probability vector, within the rounding of its `given` dtype."""
    eps = max(np.finfo(x.dtype).eps for x in (p, as_float(given)))
    return tnp.any(p < 0, -1) | (abs(tnp.sum(p, -1) - 1) > math.sqrt(eps))


def _drift(p: Array) -> Array:
    """Return zero, with the derivative of sum(p).

    Independent gamma or Poisson terms carry a factor exp(-total sum(p)). It is constant on the
    simplex, but would show in each partial derivative.
    """
    return tnp.sum(p - prim.stop_gradient(p), -1)


def _dirichlet(x: ArrayLike, alpha: ArrayLike) -> Density:
    """The components lie along the first axis of `x`, and the last may be left out."""
    given = x
    x, alpha = promote(x, alpha, floating=True)
    if alpha.ndim != 1 or x.ndim == 0 or len(alpha) - len(x) not in (0, 1):
        raise ShapeError(
            "dirichlet needs a vector `alpha`, and as many entries or one fewer along the first "
            f"axis of `x`. Got {x.type} and {alpha.type}.\nUse `vmap` for a batch of `alpha`."
        )
    if len(x) < len(alpha):
        x = tnp.concatenate([x, 1 - tnp.sum(x, 0, keepdims=True)])
    x, total = tnp.moveaxis(x, 0, -1), tnp.sum(alpha)
    joint = tnp.sum(log_gamma_density(total * x, alpha), -1) + total * _drift(x)
    logarithm = joint - log_gamma_density(total, total) + (len(alpha) - 1) * tnp.log(total)
    return Density(logarithm, _is_off_simplex(x, given), tnp.all(alpha > 0))


def _multinomial(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Density:
    """The categories lie along the last axes of `x` and `p`."""
    # In float32, large counts would not add up to `n`.
    (counts, trials), given = promote_exactly(x, n), p
    x, n, p = promote(x, n, p, floating=True)
    if x.ndim == 0 or x.shape[-1:] != p.shape[-1:]:
        raise ShapeError(
            f"multinomial needs `x` and `p` with last axes of one size, got {x.type} and {p.type}."
            "\nGive each category a count and a probability."
        )
    joint = tnp.sum(log_poisson(x, n[..., None] * p), -1) + n * _drift(p)
    outside = ~tnp.all(_is_count(x), -1) | (tnp.sum(counts, -1) != trials)
    valid = _is_count(n) & ~_is_off_simplex(p, given) & ~tnp.any(tnp.isnan(x + p), -1)
    return Density(joint - log_poisson(n, n), outside, valid)


def _multivariate_normal(x: ArrayLike, mean: ArrayLike = None, cov: ArrayLike = 1) -> Density:
    """The components lie along the last axis. `cov` is a variance, a diagonal, or matrices."""
    x, centre, cov = promote(x, 0 if mean is None else mean, cov, floating=True)
    size = (centre.shape[-1:] or cov.shape[-1:] or (1,))[0]
    if size == 1 and x.ndim < 2:
        x = x.reshape(-1, 1) if x.size != 1 else x.reshape(1)
    if x.shape[-1:] != (size,) or set(cov.shape[-2:]) - {size}:
        raise ShapeError(
            f"multivariate_normal needs {size} components along the last axes of `x` and `cov`, "
            f"got {x.type} and {cov.type}.\nGive `mean` an entry for each component."
        )
    offsets = x - centre
    if cov.ndim < 2:
        return Density(tnp.sum(norm.logpdf(offsets, scale=tnp.sqrt(cov)), -1))
    factor = tnp.linalg.cholesky(cov)
    if cov.ndim == 2:  # One solve serves every point.
        columns = offsets.reshape(math.prod(offsets.shape[:-1]), size).T
        whitened = solve_triangular(factor, columns, lower=True).T.reshape(offsets.shape)
    else:
        whitened = solve_triangular(factor, offsets[..., None], lower=True)[..., 0]
    return Density(tnp.sum(_log_normal(whitened) - tnp.log(tnp.diagonal(factor, 0, -2, -1)), -1))


norm = _Normal("norm", lambda x: Density(_log_normal(x)))
lognorm = Continuous(
    "lognorm",
    lambda x, s: Density(_log_normal(tnp.log(x) / s) - tnp.log(x) - tnp.log(s), x <= 0, s > 0),
)
uniform = Continuous(
    "uniform", lambda x: Density(tnp.zeros_like(x), (x < 0) | (x > 1), ~tnp.isnan(x))
)
expon = Continuous("expon", lambda x: Density(-x, x < 0))
gamma = Continuous("gamma", lambda x, a: Density(log_gamma_density(x, a), x < 0, a > 0))
invgamma = Continuous(
    "invgamma", lambda x, a: Density(log_poisson(a, 1 / x) - prim.log_ratio(x, a), x <= 0, a > 0)
)
chi2 = Continuous(
    "chi2", lambda x, df: Density(log_gamma_density(x / 2, df / 2) - math.log(2), x < 0, df > 0)
)
beta = Continuous("beta", _beta)
t = Continuous("t", _t)
cauchy = Continuous("cauchy", lambda x: Density(-math.log(math.pi) - _log1p_square(x)))
laplace = Continuous("laplace", lambda x: Density(-math.log(2) - abs(x)))
logistic = Continuous("logistic", lambda x: Density(-abs(x) - 2 * prim.logaddexp(-abs(x), 0)))
pareto = Continuous("pareto", lambda x, b: Density(tnp.log(b) - (b + 1) * tnp.log(x), x < 1, b > 0))

bernoulli = Discrete(
    "bernoulli",
    lambda k, p: Density(tnp.where(k == 1, tnp.log(p), tnp.log1p(-p)), k > 1, _is_chance(p)),
)
binom = Discrete(
    "binom", lambda k, n, p: Density(log_binomial(k, n - k, p), k > n, _is_count(n) & _is_chance(p))
)
poisson = Discrete("poisson", lambda k, mu: Density(log_poisson(k, mu), valid=mu >= 0))
geom = Discrete(
    "geom", lambda k, p: Density(prim.xlog1py(k - 1, -p) + tnp.log(p), k < 1, (p > 0) & (p <= 1))
)
nbinom = Discrete("nbinom", _nbinom)

dirichlet = Multivariate("dirichlet", _dirichlet, "pdf")
multinomial = Multivariate("multinomial", _multinomial, "pmf")
multivariate_normal = Multivariate("multivariate_normal", _multivariate_normal, "pdf")
