"""Handing a call on host arrays straight to NumPy or SciPy, rather than composing it."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np
from numpy import asarray, ndarray

from tracer.core import dtypes
from tracer.core.array import Concrete
from tracer.core.dtypes import DType
from tracer.core.tracing import OPEN_TRACES, current_trace
from tracer.primitives.checks import FLOATS

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN_OPTIONS = frozenset({int, bool, float, str, tuple, type(None)})
_EXACT_DTYPES = {dtype.num: dtype for dtype in dtypes.SUPPORTED if dtype.kind != "f"}
_allocate = object.__new__


def at_once(
    theirs: Callable[..., Any],
    operands: int = 1,
    kinds: str = FLOATS,
    *,
    results: Callable[[Iterable[Any]], Any] | None = None,
) -> Callable[[Function], Function]:
    """Have a function of the vocabulary call `theirs` with its arguments, where that is safe.

    The first `operands` arguments are arrays, and the rest are options. The call is handed over
    only outside a trace, and only if

    - the operands are given by position, and are unplaced host arrays (ours or NumPy's), not weak,
      of one dtype whose kind is in `kinds`. Python numbers may stand beside floats;
    - each option is None, a Python number, a string or a tuple, and our signature has it.

    Our function runs after all if `theirs` raises, so that errors are ours; if a result is a float
    of another dtype than the operands'; or if it shares memory with a NumPy operand.

    Use it where `theirs` has our order of parameters and our defaults, writes to no operand, and
    for all such calls gives our values up to rounding, and raises wherever we do. Else narrow it
    with a lambda, whose TypeError for an option that it lacks also leads to our function. It pays
    to name a method or a ufunc (`np.ndarray.cumsum`), since `np.cumsum` adds a microsecond.
    Several results keep their container, unless `results` makes ours: a named tuple's `_make`.
    """
    accepted = {dtype.num: dtype for dtype in dtypes.SUPPORTED if dtype.kind in kinds}

    def decorate(ours: Function) -> Function:
        parameters = inspect.signature(ours).parameters.values()
        most = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        keywords = {p.name for p in parameters if p.kind != p.POSITIONAL_ONLY}

        # This is one function of plain loops since each further call would cost a tenth of it.
        @functools.wraps(ours)
        def function(*args: Any, **options: Any) -> Any:
            if (OPEN_TRACES and current_trace()) or not operands <= len(args) <= most:
                return ours(*args, **options)
            values: list[Any] = []
            dtype, left, is_borrowed, has_numbers = None, operands, False, False
            for value in args:
                kind = type(value)
                left -= 1
                if left < 0:
                    if kind not in _PLAIN_OPTIONS:
                        break
                elif kind is float or kind is int:
                    has_numbers = True
                else:
                    if kind is ndarray:
                        is_borrowed = True
                    elif kind is not Concrete or value.weak or (value := value._value) is None:
                        break
                    if dtype is None:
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
