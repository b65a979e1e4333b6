"""Samplers that transform the uniform, normal or gamma variates of `continuous.py`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.core.graph import Shape
from tracer.jit.api import compiled
from tracer.numpy.arguments import ShapeLike, checked_shape, require_axes, require_choice
from tracer.numpy.normalisers import softmax
from tracer.numpy.promotion import ArrayLike
from tracer.random.continuous import (
    exponential,
    gamma,
    loggamma,
    normal,
    sample,
    standard,
    uniform,
)
from tracer.random.discrete import rademacher
from tracer.random.keys import checked_dtype, checked_key, floats, sample_shape, split

__all__ = [
    "ball", "cauchy", "chisquare", "dirichlet", "double_sided_maxwell", "f", "generalized_normal",
    "laplace", "logistic", "lognormal", "maxwell", "multivariate_normal", "orthogonal", "pareto",
    "rayleigh", "t", "triangular", "wald", "weibull_min",
]  # fmt: skip

OptionalShape = ShapeLike | None


def _positive(unit: Array) -> Array:
    return tnp.maximum(unit, float(np.finfo(unit.dtype).smallest_normal))


def _cauchy_from_unit(unit: Array) -> Array:
    eps = float(np.finfo(unit.dtype).eps)
    return tnp.tan(math.pi * (unit * (1 - eps) + eps - 0.5))


def _laplace_from_unit(unit: Array) -> Array:
    centred = 2 * unit + float(np.finfo(unit.dtype).epsneg - 1)
    return tnp.sign(centred) * tnp.log1p(-abs(centred))


def _logistic_from_unit(unit: Array) -> Array:
    return prim.logit(_positive(unit))


def cauchy(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Draw floats with density proportional to `1 / (1 + x * x)`."""
    return standard("cauchy", _cauchy_from_unit, key, shape, dtype)


def laplace(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Draw floats with density `exp(-abs(x)) / 2`."""
    return standard("laplace", _laplace_from_unit, key, shape, dtype)


def logistic(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Draw floats whose distribution function is the sigmoid."""
    return standard("logistic", _logistic_from_unit, key, shape, dtype)


@compiled
def _drawn(key: Array, *parameters: Array, shape: Shape, formula: Callable[..., Array]) -> Array:
    """Apply a formula, which takes a key, a shape, a dtype and then the parameters."""
    return formula(key, shape, parameters[0].dtype, *parameters)


def _sample(
    formula: Callable[..., Array], key: ArrayLike, shape: OptionalShape, dtype: Any, **given: Any
) -> Array:
    def draw(*arrays: Array, shape: Shape) -> Array:
        return _drawn(*arrays, shape=shape, formula=formula)

    return sample(formula.__name__[1:], draw, key, shape, dtype, **given)


def _lognormal(key: Array, shape: Shape, dtype: Any, sigma: Array) -> Array:
    return tnp.exp(normal(key, shape, dtype) * sigma)


def lognormal(
    key: ArrayLike, sigma: ArrayLike = 1.0, shape: OptionalShape = None, dtype: Any = None
) -> Array:
    """Draw floats whose logarithm is normal, with mean 0 and standard deviation `sigma`."""
    return _sample(_lognormal, key, shape, dtype, sigma=sigma)


def _pareto(key: Array, shape: Shape, dtype: Any, b: Array) -> Array:
    return tnp.exp(exponential(key, shape, dtype) / b)


def pareto(key: ArrayLike, b: ArrayLike, shape: OptionalShape = None, dtype: Any = None) -> Array:
    """Draw floats from 1 up, with density `b / x**(b + 1)`."""
    return _sample(_pareto, key, shape, dtype, b=b)


def _rayleigh(key: Array, shape: Shape, dtype: Any, scale: Array) -> Array:
    return scale * tnp.sqrt(-2 * tnp.log(_positive(uniform(key, shape, dtype))))


def rayleigh(
    key: ArrayLike, scale: ArrayLike, shape: OptionalShape = None, dtype: Any = None
) -> Array:
    """Draw the lengths of pairs of normals that have the standard deviation `scale`."""
    return _sample(_rayleigh, key, shape, dtype, scale=scale)


def _weibull_min(key: Array, shape: Shape, dtype: Any, scale: Array, power: Array) -> Array:
    return scale * exponential(key, shape, dtype) ** (1 / power)


def weibull_min(
    key: ArrayLike,
    scale: ArrayLike,
    concentration: ArrayLike,
    shape: OptionalShape = None,
    dtype: Any = None,
) -> Array:
    """Draw floats that exceed `x` with probability `exp(-(x / scale)**concentration)`."""
    return _sample(_weibull_min, key, shape, dtype, scale=scale, concentration=concentration)


def _triangular(
    key: Array, shape: Shape, dtype: Any, left: Array, mode: Array, right: Array
) -> Array:
    unit, width = uniform(key, shape, dtype), right - left
    rising = left + tnp.sqrt(unit * width * (mode - left))
    falling = right - tnp.sqrt((1 - unit) * width * (right - mode))
    return tnp.where(unit * width < mode - left, rising, falling)


def triangular(
    key: ArrayLike,
    left: ArrayLike,
    mode: ArrayLike,
    right: ArrayLike,
    shape: OptionalShape = None,
    dtype: Any = None,
) -> Array:
    """Draw floats whose density is a triangle from `left` to `right`, with its peak at `mode`."""
    return _sample(_triangular, key, shape, dtype, left=left, mode=mode, right=right)


def _wald(key: Array, shape: Shape, dtype: Any, mean: Array) -> Array:
    """Choose between the two roots of Michael, Schucany and Haas, without their cancellation."""
    first, second = split(key)
    half = mean * tnp.square(normal(first, shape, dtype)) / 2
    ratio = 1 + half + tnp.sqrt(half * (half + 2))
    is_lesser = uniform(second, shape, dtype) <= ratio / (1 + ratio)
    return tnp.where(is_lesser, mean / ratio, mean * ratio)


def wald(key: ArrayLike, mean: ArrayLike, shape: OptionalShape = None, dtype: Any = None) -> Array:
    """Draw inverse Gaussian floats, whose shape parameter is 1."""
    return _sample(_wald, key, shape, dtype, mean=mean)


def _chisquare(key: Array, shape: Shape, dtype: Any, df: Array) -> Array:
    return 2 * gamma(key, df / 2, shape, dtype)


def chisquare(
    key: ArrayLike, df: ArrayLike, shape: OptionalShape = None, dtype: Any = None
) -> Array:
    """Draw chi-squared floats with `df` degrees of freedom."""
    return _sample(_chisquare, key, shape, dtype, df=df)


def _f(key: Array, shape: Shape, dtype: Any, *dfs: Array) -> Array:
    above, below = (
        loggamma(k, df / 2, shape, dtype) for k, df in zip(split(key)[::-1], dfs, strict=True)
    )
    return tnp.exp(above - below) * (dfs[1] / dfs[0])


def f(
    key: ArrayLike,
    dfnum: ArrayLike,
    dfden: ArrayLike,
    shape: OptionalShape = None,
    dtype: Any = None,
) -> Array:
    """Draw ratios of two chi-squared variates, each over its degrees of freedom."""
    return _sample(_f, key, shape, dtype, dfnum=dfnum, dfden=dfden)


def _t(key: Array, shape: Shape, dtype: Any, df: Array) -> Array:
    first, second = split(key)
    return normal(first, shape, dtype) * tnp.sqrt(df / 2 / gamma(second, df / 2, shape, dtype))


def t(key: ArrayLike, df: ArrayLike, shape: OptionalShape = None, dtype: Any = None) -> Array:
    """Draw from Student's distribution with `df` degrees of freedom."""
    return _sample(_t, key, shape, dtype, df=df)


def _generalized_normal(key: Array, shape: Shape, dtype: Any, p: Array) -> Array:
    first, second = split(key)
    return rademacher(second, shape, dtype) * tnp.exp(loggamma(first, 1 / p, shape, dtype) / p)


def generalized_normal(
    key: ArrayLike, p: ArrayLike, shape: OptionalShape = None, dtype: Any = None
) -> Array:
    """Draw floats with density proportional to `exp(-abs(x)**p)`."""
    return _sample(_generalized_normal, key, shape, dtype, p=p)


def _ball(key: Array, shape: Shape, dtype: Any, p: Array) -> Array:
    first, second = split(key)
    x = generalized_normal(first, p, shape, dtype)
    total = tnp.sum(abs(x) ** p, -1) + exponential(second, shape[:-1], dtype)
    return x / total[..., None] ** (1 / p)


def ball(key: ArrayLike, d: int, p: float = 2, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Draw points of `d` coordinates, uniformly among those whose `p`-norm is below 1."""
    return _sample(_ball, key, (*checked_shape("ball", shape), d), dtype, p=p)


def _maxwell(key: Array, shape: Shape, dtype: Any, scale: Array) -> Array:
    return scale * tnp.sqrt(tnp.sum(tnp.square(normal(key, (*shape, 3), dtype)), -1))


def maxwell(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Draw the lengths of triples of standard normals."""
    return _sample(_maxwell, key, shape, dtype, scale=1)


def _double_sided_maxwell(key: Array, shape: Shape, dtype: Any, loc: Array, scale: Array) -> Array:
    first, second = split(key)
    return loc + rademacher(second, shape, dtype) * _maxwell(first, shape, dtype, scale)


def double_sided_maxwell(
    key: ArrayLike, loc: ArrayLike, scale: ArrayLike, shape: ShapeLike = (), dtype: Any = None
) -> Array:
    """Draw `loc + scale * maxwell` with a random sign. The parameters' axes follow `shape`."""
    own = np.broadcast_shapes(tnp.shape(loc), tnp.shape(scale))
    whole = (checked_shape("double_sided_maxwell", shape) or own) + own
    return _sample(_double_sided_maxwell, key, whole, dtype, loc=loc, scale=scale)


def _dirichlet(key: Array, shape: Shape, dtype: Any, alpha: Array) -> Array:
    return softmax(loggamma(key, alpha, shape, dtype), -1)


def dirichlet(
    key: ArrayLike, alpha: ArrayLike, shape: OptionalShape = None, dtype: Any = None
) -> Array:
    """Draw vectors of probabilities. The last axis of `alpha` counts them, and follows `shape`."""
    require_axes("dirichlet", weights := tnp.asarray(alpha), 1)
    whole = None if shape is None else checked_shape("dirichlet", shape) + weights.shape[-1:]
    return _sample(_dirichlet, key, whole, dtype, alpha=weights)


def multivariate_normal(
    key: ArrayLike,
    mean: ArrayLike,
    cov: ArrayLike,
    shape: OptionalShape = None,
    dtype: Any = None,
    method: str = "cholesky",
) -> Array:
    """Draw normal vectors along a last axis. A singular `cov` needs another `method`."""
    name = "multivariate_normal"
    require_choice(name, "method", method, ("cholesky", "eigh", "svd"))
    dtype = checked_dtype(name, dtype)
    centre, spread = floats(mean, dtype), floats(cov, dtype)
    if not centre.ndim or spread.shape[-2:] != centre.shape[-1:] * 2:
        raise ShapeError(
            f"{name} needs `mean` of shape (..., n) and `cov` of (..., n, n), got {centre.type} "
            f"and {spread.type}."
        )
    shape = sample_shape(name, shape, mean=centre.shape[:-1], cov=spread.shape[:-2])
    return _correlated(checked_key(name, key), centre, spread, shape=shape, method=method)


@compiled
def _correlated(key: Array, mean: Array, cov: Array, *, shape: Shape, method: str) -> Array:
    cov = cov / 2 + tnp.matrix_transpose(cov) / 2
    if method == "cholesky":
        factor = tnp.linalg.cholesky(cov)
    else:
        vectors, values = tnp.linalg.svd(cov)[:2] if method == "svd" else tnp.linalg.eigh(cov)[::-1]
        # Rounding may take an eigenvalue of 0 below that, but only a little.
        noise = (
            4 * cov.shape[-1] * float(np.finfo(cov.dtype).eps) * tnp.max(values, -1, keepdims=True)
        )
        factor = (
            vectors
            * tnp.sqrt(tnp.where((values < 0) & (values >= -noise), 0, values))[..., None, :]
        )
    return mean + tnp.matvec(factor, normal(key, shape + mean.shape[-1:], mean.dtype))


def orthogonal(
    key: ArrayLike, n: int, shape: ShapeLike = (), dtype: Any = None, m: int | None = None
) -> Array:
    """Draw `n` by `m` matrices, uniformly among those with orthonormal rows or columns."""
    columns = n if m is None else m
    tall = (*checked_shape("orthogonal", shape), max(n, columns), min(n, columns))
    q, r = tnp.linalg.qr(normal(key, tall, dtype))
    result: Array = q * tnp.sign(tnp.diagonal(r, 0, -2, -1))[..., None, :]
    return tnp.matrix_transpose(result) if n < columns else result
