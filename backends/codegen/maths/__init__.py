"""Every elementwise primitive in the kernel IR, for any dtype, lanes and target.

Nothing here calls a maths library, and a lane's result depends on that lane alone.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tracer.core.dtypes import FLOAT64, DType

from ..builder import Kernel
from ..kernel_ir import Value
from . import arithmetic, error_functions, exponential, logarithm, power, special, trigonometric
from . import trigonometric as inverse_trigonometric

__all__ = ["apply", "cost"]


class _Operation(NamedTuple):
    build: Callable[..., Value]
    cost: int = 1
    float64_cost: int | None = None


def _instruction(op: str) -> Callable[..., Value]:
    return lambda k, *operands: k.operate(op, *operands)


_OPERATIONS = {
    "add": _Operation(_instruction("add")),
    "sub": _Operation(_instruction("sub")),
    "mul": _Operation(_instruction("mul")),
    "div": _Operation(_instruction("div"), 8, 12),
    "neg": _Operation(_instruction("neg")),
    "sqrt": _Operation(_instruction("sqrt"), 10, 18),
    "copysign": _Operation(_instruction("copysign")),
    "bitwise_and": _Operation(_instruction("and")),
    "bitwise_or": _Operation(_instruction("or")),
    "bitwise_xor": _Operation(_instruction("xor")),
    "bitwise_not": _Operation(lambda k, x: ~x),
    "equal": _Operation(_instruction("eq")),
    "not_equal": _Operation(_instruction("ne")),
    "less": _Operation(_instruction("lt")),
    "less_equal": _Operation(_instruction("le")),
    "select": _Operation(Kernel.select),
    "convert": _Operation(Kernel.convert),
    "bitcast": _Operation(Kernel.bitcast, 0),
    "stop_gradient": _Operation(lambda k, x: x, 0),
    "floor": _Operation(partial(arithmetic.to_whole, "floor")),
    "ceil": _Operation(partial(arithmetic.to_whole, "ceil")),
    "round": _Operation(partial(arithmetic.to_whole, "round")),
    "trunc": _Operation(partial(arithmetic.to_whole, "trunc")),
    "abs": _Operation(arithmetic.absolute),
    "sign": _Operation(arithmetic.sign, 3),
    "maximum": _Operation(arithmetic.maximum, 2),
    "minimum": _Operation(arithmetic.minimum, 2),
    "shift_left": _Operation(arithmetic.shift_left, 2),
    "shift_right": _Operation(arithmetic.shift_right, 2),
    "integer_pow": _Operation(power.integer_pow, 2),
    "exp": _Operation(exponential.exp, 14, 20),
    "sigmoid": _Operation(exponential.sigmoid, 18, 24),
    "tanh": _Operation(exponential.tanh, 18, 24),
    "log": _Operation(logarithm.log, 20, 26),
    "log10": _Operation(logarithm.log10, 22, 28),
    "log1p": _Operation(logarithm.log1p, 22, 28),
    "logaddexp": _Operation(logarithm.logaddexp, 26, 40),
    "expm1": _Operation(exponential.expm1, 18, 24),
    "sinh": _Operation(exponential.sinh, 22, 28),
    "cosh": _Operation(exponential.cosh, 18, 24),
    "erf": _Operation(exponential.erf, 24, 42),
    "asinh": _Operation(logarithm.asinh, 36, 50),
    "acosh": _Operation(logarithm.acosh, 34, 44),
    "atanh": _Operation(logarithm.atanh, 30, 38),
    "sin": _Operation(trigonometric.sin, 20, 26),
    "cos": _Operation(trigonometric.cos, 20, 26),
    "tan": _Operation(trigonometric.tan, 22, 30),
    "asin": _Operation(inverse_trigonometric.asin, 16, 24),
    "acos": _Operation(inverse_trigonometric.acos, 16, 24),
    "atan": _Operation(inverse_trigonometric.atan, 16, 30),
    "atan2": _Operation(inverse_trigonometric.atan2, 22, 36),
    "pow": _Operation(power.power, 80, 90),
    "floor_divide": _Operation(arithmetic.floor_divide, 30, 36),
    "remainder": _Operation(arithmetic.remainder, 20, 24),
    "xlogy": _Operation(logarithm.xlogy, 23, 29),
    "xlog1py": _Operation(logarithm.xlog1py, 25, 31),
    "log_ratio": _Operation(logarithm.log_ratio, 34, 44),
    "logit": _Operation(logarithm.logit, 34, 44),
    "gaussian": _Operation(error_functions.gaussian, 24, 30),
    "erfc": _Operation(error_functions.erfc, 36, 56),
    "erfcx": _Operation(error_functions.erfcx, 54, 78),
    "ndtr": _Operation(error_functions.ndtr, 38, 58),
    "log_ndtr": _Operation(error_functions.log_ndtr, 68, 96),
    "erfinv": _Operation(error_functions.erfinv, 38, 60),
    "erfcinv": _Operation(error_functions.erfcinv, 38, 60),
    "ndtri": _Operation(error_functions.ndtri, 42, 64),
    "gamma": _Operation(special.gamma, 120, 160),
    "gammaln": _Operation(special.gammaln, 60, 92),
    "polygamma": _Operation(special.polygamma, 60, 110),
    "i0e": _Operation(special.i0e, 44, 80),
    "i1e": _Operation(special.i1e, 46, 84),
}


def apply(k: Kernel, name: str, operands: Sequence[Value], **params: Any) -> Value:
    """The primitive `name` of `operands`. Scalars among them are widened to meet the vectors."""
    lanes = max(x.lanes for x in operands)
    return _OPERATIONS[name].build(k, *[k.splat(x, lanes) for x in operands], **params)


def cost(name: str, dtype: DType) -> int:
    """Roughly the time that a vector takes, where an addition takes 1."""
    operation = _OPERATIONS[name]
    return (dtype == FLOAT64 and operation.float64_cost) or operation.cost
