"""Loops, branches and XLA's operations, by their names in JAX.

Where NumPy's or SciPy's function has the same meaning, it serves under the other name. It then also
broadcasts and promotes operands that JAX would refuse.
"""

# ruff: noqa: F403

from tracer.autodiff.implicit import custom_linear_solve, custom_root
from tracer.control_flow.api import cond, fori_loop, map, scan, switch, while_loop
from tracer.core.context import Precision, PrecisionLike
from tracer.core.errors import explain_missing as _explain_missing
from tracer.lax import (
    convolution,
    elementwise,
    fourier,
    gathering,
    linalg,
    parallel,
    reductions,
    shapes,
    slicing,
)
from tracer.lax.convolution import *
from tracer.lax.elementwise import *
from tracer.lax.fourier import *
from tracer.lax.gathering import *
from tracer.lax.parallel import *
from tracer.lax.reductions import *
from tracer.lax.shapes import *
from tracer.lax.slicing import *
from tracer.numpy import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    broadcast_shapes,
    cbrt,
    ceil,
    conj,
    cos,
    cosh,
    empty,
    exp,
    exp2,
    expm1,
    floor,
    full,
    full_like,
    imag,
    log,
    log1p,
    nextafter,
    pow,
    real,
    reciprocal,
    sin,
    sinh,
    sqrt,
    square,
    stack,
    tan,
    tanh,
    tile,
    unstack,
)  # fmt: skip
from tracer.numpy import equal as eq
from tracer.numpy import fmod as rem
from tracer.numpy import greater as gt
from tracer.numpy import greater_equal as ge
from tracer.numpy import isfinite as is_finite
from tracer.numpy import left_shift as shift_left
from tracer.numpy import less as lt
from tracer.numpy import less_equal as le
from tracer.numpy import maximum as max
from tracer.numpy import minimum as min
from tracer.numpy import multiply as mul
from tracer.numpy import negative as neg
from tracer.numpy import not_equal as ne
from tracer.numpy import result_type as dtype
from tracer.numpy import subtract as sub
from tracer.numpy.cumulative import associative_scan, cumlogsumexp, cummax, cummin
from tracer.numpy.cumulative import lax_cumprod as cumprod
from tracer.numpy.cumulative import lax_cumsum as cumsum
from tracer.numpy.sorting import lax_sort as sort
from tracer.numpy.sorting import top_k
from tracer.scipy.special import betainc, digamma, erf, erfc, polygamma, zeta
from tracer.scipy.special import erfinv as erf_inv
from tracer.scipy.special import expit as logistic
from tracer.scipy.special import gammainc as igamma
from tracer.scipy.special import gammaincc as igammac
from tracer.scipy.special import gammaln as lgamma
from tracer.scipy.special import i0e as bessel_i0e
from tracer.scipy.special import i1e as bessel_i1e

__all__ = [
    "Precision",
    "PrecisionLike",
    "abs",
    "acos",
    "acosh",
    "add",
    "asin",
    "asinh",
    "associative_scan",
    "atan",
    "atan2",
    "atanh",
    "bessel_i0e",
    "bessel_i1e",
    "betainc",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "broadcast_shapes",
    "cbrt",
    "ceil",
    "cond",
    "conj",
    "cos",
    "cosh",
    "cumlogsumexp",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "custom_linear_solve",
    "custom_root",
    "digamma",
    "dtype",
    "empty",
    "eq",
    "erf",
    "erf_inv",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "fori_loop",
    "full",
    "full_like",
    "ge",
    "gt",
    "igamma",
    "igammac",
    "imag",
    "is_finite",
    "le",
    "lgamma",
    "linalg",
    "log",
    "log1p",
    "logistic",
    "lt",
    "map",
    "max",
    "min",
    "mul",
    "ne",
    "neg",
    "nextafter",
    "polygamma",
    "pow",
    "real",
    "reciprocal",
    "rem",
    "scan",
    "shift_left",
    "sin",
    "sinh",
    "sort",
    "sqrt",
    "square",
    "stack",
    "sub",
    "switch",
    "tan",
    "tanh",
    "tile",
    "top_k",
    "unstack",
    "while_loop",
    "zeta",
]  # fmt: skip
__all__ += convolution.__all__
__all__ += elementwise.__all__
__all__ += fourier.__all__
__all__ += gathering.__all__
__all__ += parallel.__all__
__all__ += reductions.__all__
__all__ += shapes.__all__
__all__ += slicing.__all__

_explain_missing(globals())
