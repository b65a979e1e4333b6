"""Operations that lie close to the primitives: they neither broadcast nor widen their operands."""

from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.control_flow.api import cond, fori_loop, map, scan, switch, while_loop
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.context import Precision
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.errors import explain_missing as _explain_missing
from tracer.lax.convolution import (
    ConvDimensionNumbers,
    conv_general_dilated,
    conv_transpose,
    reduce_window,
)
from tracer.lax.slicing import (
    dynamic_index_in_dim,
    dynamic_slice,
    dynamic_slice_in_dim,
    dynamic_update_index_in_dim,
    dynamic_update_slice,
    dynamic_update_slice_in_dim,
)
from tracer.numpy import add
from tracer.numpy import maximum as max
from tracer.numpy import minimum as min
from tracer.numpy.cumulative import associative_scan, cumlogsumexp, cummax, cummin
from tracer.numpy.cumulative import lax_cumprod as cumprod
from tracer.numpy.cumulative import lax_cumsum as cumsum
from tracer.numpy.promotion import ArrayLike, operand, promote
from tracer.numpy.sorting import lax_sort as sort
from tracer.numpy.sorting import top_k
from tracer.primitives.fast_path import at_once
from tracer.primitives.type_rules import ANY

__all__ = [
    "ConvDimensionNumbers",
    "Precision",
    "add",
    "associative_scan",
    "cond",
    "conv_general_dilated",
    "conv_transpose",
    "cumlogsumexp",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "dynamic_index_in_dim",
    "dynamic_slice",
    "dynamic_slice_in_dim",
    "dynamic_update_index_in_dim",
    "dynamic_update_slice",
    "dynamic_update_slice_in_dim",
    "fori_loop",
    "map",
    "max",
    "min",
    "reduce_window",
    "scan",
    "select",
    "sort",
    "stop_gradient",
    "switch",
    "top_k",
    "while_loop",
]


def stop_gradient(x: Any) -> Any:
    """Return the tree `x`, whose leaves every derivative treats as constants."""
    return tree.map(lambda leaf: prim.stop_gradient(operand(leaf)), x)


def _numpy_select(pred: Any, on_true: Any, on_false: Any) -> Any:
    if not pred.shape == on_true.shape == on_false.shape:
        raise ValueError("NumPy would broadcast.")
    return np.where(pred, on_true, on_false)


@at_once(_numpy_select, 3, ANY, apart=(0, "b"))
def select(pred: ArrayLike, on_true: ArrayLike, on_false: ArrayLike) -> Array:
    """Return `on_true` where `pred` holds and `on_false` elsewhere. `pred` may be a scalar."""
    condition, x, y = (operand(value, borrow=True) for value in (pred, on_true, on_false))
    got = f"got {condition.type}, {x.type} and {y.type}.\nUse `numpy.where`, which"
    if condition.dtype.kind != "b" or not (x.dtype == y.dtype or x.weak or y.weak):
        raise DTypeError(f"select needs a bool and two cases of one dtype, {got} promotes.")
    if x.shape != y.shape or condition.shape not in ((), x.shape):
        raise ShapeError(f"select needs operands of one shape, {got} broadcasts.")
    return prim.select(condition, *promote(on_true, on_false))


_explain_missing(globals())
