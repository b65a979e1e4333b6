"""Sums of large log-gammas, with the terms that cancel taken out by Stirling's formula.

The densities follow Loader's "Fast and accurate computation of binomial probabilities".
"""

import math

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT32
from tracer.primitives.special import STIRLING_FROM, polynomial, stirling_terms
from tracer.primitives.type_rules import eager_value

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def _stirling_error(x: Array) -> Array:
    reciprocal = 1 / x
    return polynomial(reciprocal * reciprocal, stirling_terms(x.dtype)) * reciprocal


def is_never(condition: Array) -> bool:
    """Whether an eager call may leave out the branch that `condition` chooses."""
    return (known := eager_value(condition)) is not None and not np.count_nonzero(known)


def log_beta(a: Array, b: Array) -> Array:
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
    """count log(count / rate) + rate - count, which is a series in `v` where the two are close."""
    excess = count - rate
    v = (excess / 2) / (count / 2 + rate / 2)
    terms = [2 / (2 * n + 3) for n in range(6 if v.dtype == FLOAT32 else 13)]
    near = v * (excess + count * (v * v) * polynomial(v * v, terms))
    return tnp.where(abs(v) < 0.25, near, count * prim.log_ratio(count, rate) - excess)


def log_poisson(count: Array, rate: Array, shape: Array | None = None) -> Array:
    """log(rate^count exp(-rate) / count!), for any real count > -1.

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
    """The chance of two Poisson counts, given their sum."""
    n = successes + failures
    joint = log_poisson(successes, n * p) + (log_poisson(failures, n * (1 - p)) - log_poisson(n, n))
    result = tnp.where(successes == 0, prim.xlog1py(n, -p), joint)
    return tnp.where(failures == 0, prim.xlogy(n, p), result)
