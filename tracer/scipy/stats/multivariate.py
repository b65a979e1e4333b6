"""The distributions of vectors."""

import math

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.promotion import ArrayLike, as_float, promote, promote_exactly
from tracer.scipy.linalg import solve_triangular
from tracer.scipy.special.basic import log_gamma_density, log_poisson
from tracer.scipy.stats.distribution import Density, Multivariate, is_count
from tracer.scipy.stats.univariate import log_normal, norm

__all__ = ["dirichlet", "multinomial", "multivariate_normal"]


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
    outside = ~tnp.all(is_count(x), -1) | (tnp.sum(counts, -1) != trials)
    valid = is_count(n) & ~_is_off_simplex(p, given) & ~tnp.any(tnp.isnan(x + p), -1)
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
    return Density(tnp.sum(log_normal(whitened) - tnp.log(tnp.diagonal(factor, 0, -2, -1)), -1))


dirichlet = Multivariate("dirichlet", _dirichlet, "pdf")
multinomial = Multivariate("multinomial", _multinomial, "pmf")
multivariate_normal = Multivariate("multivariate_normal", _multivariate_normal, "pdf")
