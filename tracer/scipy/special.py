"""The functions of `scipy.special` that models need, accurate far into their tails."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.eager.fast_path import at_once
from tracer.numpy import bessel, normalisers
from tracer.numpy.arguments import Axes, checked_axes
from tracer.numpy.promotion import ArrayLike, as_float, promote_pair
from tracer.primitives.reductions import peak_of
from tracer.primitives.special import from_scipy
from tracer.scipy.stirling import log_beta

__all__ = [
    "beta", "betaln", "digamma", "entr", "erf", "erfc", "erfcinv", "erfcx", "erfinv", "expit",
    "gamma", "gammaln", "i0", "i0e", "i1", "i1e", "log_expit", "log_ndtr", "log_softmax", "logit",
    "logsumexp", "ndtr", "ndtri", "polygamma", "psi", "rel_entr", "softmax", "xlog1py", "xlogy",
]  # fmt: skip

_HIGHEST_ORDER = 100
"""Not far beyond this, the factorials in `polygamma` overflow."""


def _named(name: str, function: Callable[..., Array]) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Elementwise `{name}`, as `scipy.special.{name}`."
    return function


def _unary(name: str, compute: Callable[[Array], Array]) -> Callable[..., Array]:
    return _named(name, lambda x, /: compute(as_float(x)))


def _binary(name: str, compute: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return _named(name, lambda x, y, /: compute(*promote_pair(x, y, floating=True)))


@np.errstate(all="ignore")
def _beta(a: Array, b: Array) -> Array:
    def is_negative(x: Array) -> Array:
        return (x < 0) & (prim.floor(x) != 2 * prim.floor(x / 2))

    size = prim.exp(log_beta(a, b))
    return tnp.where(is_negative(a) ^ is_negative(b) ^ is_negative(a + b), -size, size)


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

i0 = _unary("i0", bessel.i0)
i1 = _unary("i1", bessel.i1)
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


def polygamma(n: Any, x: ArrayLike) -> Array:
    """The `n`th derivative of `digamma`, where `n` is one integer that is known while tracing."""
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
) -> Any:
    """`log(sum(b * exp(a)))`. With `return_sign`, the logarithm of the sum's size, and its sign."""
    if b is None and not return_sign:
        return normalisers.logsumexp(a, axis, keepdims=keepdims)
    x, weights = tnp.broadcast_arrays(*promote_pair(a, 1 if b is None else b, floating=True))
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
    """`exp(x) / sum(exp(x))`, over all axes unless told otherwise."""
    return normalisers.softmax(x, axis)


def log_softmax(x: ArrayLike, axis: Axes = None) -> Array:
    """`x - logsumexp(x)`, over all axes unless told otherwise."""
    return normalisers.log_softmax(x, axis)
