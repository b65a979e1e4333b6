"""Handing a call on host arrays straight to NumPy or SciPy, rather than composing it."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np
from numpy import asarray, ndarray

from tracer.core import dtypes
from tracer.core.array import Concrete
from tracer.core.dtypes import DType
from tracer.core.tracing import OPEN_TRACES, current_trace
from tracer.primitives.elementwise import Elementwise
from tracer.primitives.type_rules import FLOATS

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN_OPTIONS = frozenset({int, bool, float, str, tuple, type(None)})
_DTYPES = {dtype.num: dtype for dtype in dtypes.SUPPORTED}
_EXACT_DTYPES = {dtype.num: dtype for dtype in dtypes.SUPPORTED if dtype.kind != "f"}
_allocate = object.__new__


def at_once(
    theirs: Callable[..., Any],
    operands: int = 1,
    kinds: str = FLOATS,
    *,
    apart: tuple[int, str] = (-1, ""),
    results: Callable[[Iterable[Any]], Any] | None = None,
) -> Callable[[Function], Function]:
    """Have a function of the vocabulary call `theirs` with its arguments, where that is safe.

    The first `operands` arguments are arrays, and the rest are options. If our function takes
    `*args`, they are all arrays. The call is handed over only outside a trace, and only if

    - the operands are given by position, and are unplaced host arrays (ours or NumPy's), not weak,
      of one dtype whose kind is in `kinds`. Python numbers may stand beside floats. `apart`
      gives the position and the kinds of an operand with a dtype of its own, such as indices;
    - each option is None, a Python number, a string or a tuple, and our signature has it.

    Our function runs after all if `theirs` raises, so that errors are ours; if a result is a float
    of another dtype than the operands' (with none, the default); or if it shares memory with a
    NumPy operand.

    Use it where `theirs` has our order of parameters and our defaults, writes to no operand, and
    for all such calls gives our values up to rounding, and raises wherever we do. Else narrow it
    with a lambda, whose TypeError for an option that it lacks also leads to our function. It pays
    to name a method or a ufunc (`np.ndarray.cumsum`), since `np.cumsum` adds a microsecond.
    Several results keep their container, unless `results` makes ours: a named tuple's `_make`.
    """
    accepted = {dtype.num: dtype for dtype in dtypes.SUPPORTED if dtype.kind in kinds}
    first_dtype = None if operands else dtypes.DEFAULT_FLOAT
    left_after_apart, kinds_apart = operands - apart[0] - 1, apart[1]

    def decorate(ours: Function) -> Function:
        parameters = inspect.signature(ours).parameters.values()
        most = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        is_variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        most = sys.maxsize if is_variadic else most
        keywords = {p.name for p in parameters if p.kind != p.POSITIONAL_ONLY}

        # This is one function of plain loops since each further call would cost a tenth of it.
        @functools.wraps(ours)
        def function(*args: Any, **options: Any) -> Any:
            if (OPEN_TRACES and current_trace()) or not operands <= len(args) <= most:
                return ours(*args, **options)
            values: list[Any] = []
            dtype, is_borrowed, has_numbers = first_dtype, False, False
            left = most if is_variadic else operands
            for value in args:
                kind = type(value)
                left -= 1
                if left < 0:
                    if kind not in _PLAIN_OPTIONS:
                        break
                elif kind is float or kind is int:
                    has_numbers = True
                    if left == left_after_apart:
                        break
                else:
                    if kind is ndarray:
                        is_borrowed = True
                    elif kind is not Concrete or value.weak or (value := value._value) is None:
                        break
                    if left == left_after_apart:
                        if value.dtype.kind not in kinds_apart:
                            break
                    elif dtype is None:
                        dtype = value.dtype
                    elif value.dtype is not dtype:
                        break
                values.append(value)
            else:
                if (
                    dtype is not None
                    and accepted.get(dtype.num) is dtype
                    and not (has_numbers and dtype.kind != "f")
                    and (not options or _are_plain(options, keywords))
                ):
                    try:
                        result = theirs(*values, **options) if options else theirs(*values)
                        return _wrap(result, dtype, args if is_borrowed else (), results)
                    except Exception:
                        pass
            return ours(*args, **options)

        return cast(Function, function)

    return decorate


def ufunc_at_once(
    ufunc: np.ufunc, ours: Function, kinds: str, floating: bool = False, primitive: Any = None
) -> Function:
    """`at_once` for a ufunc of two operands, which may also be weak or of different dtypes.

    `kinds` are those of the dtype in which they meet, which is a float if `floating`. If `ours`
    only applies an elementwise `primitive` to floats, a trace goes straight to that.
    """
    record = primitive.record_now if type(primitive) is Elementwise else None
    plan_for = functools.cache(functools.partial(_plan, kinds, floating, "ff->?" in ufunc.types))

    @functools.wraps(ours)
    def function(x1: Any, x2: Any, /) -> Any:
        if OPEN_TRACES and (trace := current_trace()):
            traced = record(trace, (x1, x2), {}) if record else None
            return ours(x1, x2) if traced is None else traced
        a, b = x1, x2
        first: Any = type(a)
        second: Any = type(b)
        try:
            if first is Concrete:
                first = (a := a._value).dtype, x1.weak
            elif first is ndarray:
                first = a.dtype, False
            if second is Concrete:
                second = (b := b._value).dtype, x2.weak
            elif second is ndarray:
                second = b.dtype, False
            if plan := plan_for(first, second):
                signature, weak = plan
                result = asarray(ufunc(a, b, signature=signature) if signature else ufunc(a, b))
                dtype = result.dtype
                if _DTYPES[dtype.num] is dtype:
                    array = _allocate(Concrete)
                    array._value, array.weak = result, weak and dtype is not dtypes.BOOL
                    return array
        except Exception:
            pass
        return ours(x1, x2)

    return cast(Function, function)


def _plan(kinds: str, floating: bool, compares: bool, *operands: Any) -> tuple[Any, bool] | None:
    """The signature, if NumPy would choose another, and whether the result is weak.

    An operand is a dtype with its weakness, or else a Python type.
    """
    types = [dtypes.OF_SCALARS.get(operand, operand) for operand in operands]
    arrays = [operand[0] for operand in operands if type(operand) is tuple]
    if not arrays or not all(type(x) is tuple and x[0] in dtypes.SUPPORTED for x in types):
        return None
    dtype, weak = dtypes.promote(types)
    dtype, weak = dtypes.to_float(dtype, weak) if floating else (dtype, weak)
    if dtype.kind not in kinds:
        return None
    if all(x == dtype for x in arrays) and np.float64 not in operands:
        return None, weak
    if compares and dtype == dtypes.FLOAT32 and any(x.kind in "iu" for x in arrays):
        return None  # Wide integers must not be rounded before they are compared.
    # Integers of two dtypes take the long way, since they compare and overflow by other rules.
    is_float = dtype.kind == "f" and (floating or any(x.kind == "f" for x, _ in types))
    return ((dtype, dtype, None), weak) if is_float else None


def joined_at_once(theirs: Callable[..., Any]) -> Callable[[Function], Function]:
    """`at_once` for a function of a list of arrays, and perhaps of an axis."""

    def decorate(ours: Function) -> Function:
        @functools.wraps(ours)
        def function(*args: Any, **options: Any) -> Any:
            if args and (values := _values_of_one_dtype(args[0])):
                axes = (*args[1:], *options.values())
                if not axes or (len(axes) == 1 and type(options.get("axis", args[-1])) is int):
                    try:
                        return Concrete(theirs(values, *axes))
                    except (TypeError, ValueError):
                        pass
            return ours(*args, **options)

        return cast(Function, function)

    return decorate


def _values_of_one_dtype(arrays: Any) -> list[Any]:
    if type(arrays) not in (list, tuple) or (OPEN_TRACES and current_trace()):
        return []
    values: list[Any] = []
    for x in arrays:
        if type(x) is not Concrete or x.weak or (value := x._value) is None:
            return []
        if values and value.dtype is not values[0].dtype:
            return []
        values.append(value)
    return values


def reduced_at_once(reduce: Callable[..., Any], kinds: str) -> Callable[[Function], Function]:
    """`at_once` for `reduce(a, axis, keepdims=keepdims)`."""

    def theirs(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if axis is not None and not a.ndim:
            raise ValueError("Only NumPy lets a scalar have an axis.")
        return reduce(a, axis, keepdims=keepdims)

    return at_once(theirs, kinds=kinds)


def _are_plain(options: dict[str, Any], keywords: set[str]) -> bool:
    for name, value in options.items():
        if type(value) not in _PLAIN_OPTIONS or name not in keywords:
            return False
    return True


def _wrap(result: Any, dtype: DType, borrowed: tuple[Any, ...], container: Any) -> Any:
    """NumPy's result as ours. It raises for one that ours would not be."""
    if type(result) is not ndarray:
        if isinstance(result, tuple | list):
            container = container or getattr(result, "_make", type(result))
            return container([_wrap(item, dtype, borrowed, None) for item in result])
        result = asarray(result)
    if result.dtype is not dtype and result.dtype is not _EXACT_DTYPES[result.dtype.num]:
        raise TypeError("The result has a dtype that is equal to one of ours, but not the same.")
    for x in borrowed:
        if result is x or (result.base is not None and np.may_share_memory(result, x)):
            raise ValueError("The result is in the memory of a NumPy operand.")
    array = _allocate(Concrete)
    array._value, array.weak = result, False
    return array
