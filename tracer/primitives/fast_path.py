"""The fast path: the one gate that hands an eager call on host arrays straight to NumPy or SciPy.

A gated function has a table from the types of its arguments to a route. The first call with some
types fills in their entry, from `dtypes.promote`:

    add(f32[3], 2.0)       np.add(a, 2.0)
    add(f32[3], i64[3])    np.add(a, b, signature=(f32, f32, None))
    add(i8[3], u8[3])      no route, so our own `add` composes primitives
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
from numpy import asarray, ndarray

from tracer.core import dtypes
from tracer.core.array import Concrete
from tracer.core.context import OPEN_TRACES
from tracer.core.dtypes import DType
from tracer.core.graph import NumpyArray
from tracer.core.tracing import current_trace
from tracer.primitives.type_rules import FLOATS, INEXACT

Function = TypeVar("Function", bound=Callable[..., Any])
Route = tuple[Callable[..., Any], DType, bool]
"""What to call, the dtype in which the operands meet, and whether a result of that is weak."""

_PLAIN_OPTIONS = frozenset({int, bool, float, str, tuple, type(None)})
_EXACT_DTYPES = {dtype.num: dtype for dtype in (dtypes.BOOL, *dtypes.INTEGERS)}
_NUMBERS_BESIDE = {"f": {int, float}, "c": {int, float, complex}}
_ROUTES_KEPT = 256
_allocate = object.__new__


@dataclass(frozen=True)
class at_once:
    """Have the decorated function call `theirs` with its arguments, where that is safe.

    The first `operands` arguments are arrays, or all of them if our function takes `*args`. They
    must be unplaced host arrays (ours or NumPy's), given by position and outside a trace, not
    weak, and of one dtype whose kind is in `kinds`. Python numbers may stand beside floats. Each
    other argument must be None, a Python number, a string or a tuple.

    Our function runs after all if `theirs` raises, so that errors are ours; if a result is a float
    of another dtype than the operands' (with none, the default); or if it shares memory with a
    NumPy operand.

    Use it where `theirs` has our order of parameters and our defaults, writes to no operand, and
    for all such calls gives our values up to rounding, and raises wherever we do. Else narrow it
    with a lambda, whose TypeError for an option that it lacks also leads to our function. It pays
    to name a method or a ufunc (`np.ndarray.cumsum`), since `np.cumsum` adds a microsecond.
    """

    theirs: Any
    operands: int = 1
    kinds: str = FLOATS
    apart: tuple[int, str] | None = None
    """The position and the kinds of an operand with a dtype of its own, such as indices."""
    when: Callable[..., Any] | None = None
    """A further test, which takes the arguments as `theirs` does."""
    results: Callable[[Iterable[Any]], Any] | None = None
    """What makes our container of several results, such as a named tuple's `_make`."""
    joins: bool = False
    """Whether the first operand may be a list of arrays."""
    keeps_weak: bool = False
    """Whether operands may be weak, and the result is weak if all are, as for a primitive."""
    promotes: bool = False
    """Whether `theirs` is a ufunc whose operands may be weak, or of different dtypes."""

    def __call__(self, ours: Function) -> Function:
        route_for: Any = functools.lru_cache(_ROUTES_KEPT)(functools.partial(self._route, ours))
        when, results, joins = self.when, self.results, self.joins

        # This is one function of plain loops since each further call would cost a tenth of it.
        @functools.wraps(ours)
        def function(*args: Any, **options: Any) -> Any:
            if OPEN_TRACES and current_trace():
                return ours(*args, **options)
            values: list[Any] = []
            types: list[Any] = []
            borrowed: tuple[Any, ...] = ()
            try:
                for x in args:
                    kind: Any = type(x)
                    if kind is Concrete:
                        weak, x = x.weak, x._value  # A donated array has None, which raises.
                        kind = (x.dtype, True) if weak else x.dtype
                    elif kind is ndarray:
                        kind, borrowed = x.dtype, args
                    elif joins and not types and kind in (list, tuple):
                        (kind,) = {type(y) is Concrete and not y.weak and y.value.dtype for y in x}
                        x = [y._value for y in x]
                    values.append(x)
                    types.append(kind)
                if options:
                    route = route_for(*types, **{name: type(y) for name, y in options.items()})
                else:
                    route = route_for(*types)
                if route and (when is None or when(*values, **options)):
                    call, dtype, weak = route
                    result = call(*values, **options) if options else call(*values)
                    if borrowed or type(result) is not ndarray or result.dtype is not dtype:
                        return _wrap(result, dtype, weak, borrowed, results)
                    array = _allocate(Concrete)
                    array._value, array.weak = result, weak
                    return array
            except Exception:
                pass
            return ours(*args, **options)

        return cast(Function, function)

    def _route(self, ours: Callable[..., Any], /, *types: Any, **options: type) -> Route | None:
        """Return the table's entry for arguments of these types, or None if ours must run.

        An array's type is its dtype, or `(dtype, True)` if it is weak. Any other is Python's.
        """
        signature = inspect.signature(ours)
        signature.bind(*types, **options)
        is_variadic = any(p.kind == p.VAR_POSITIONAL for p in signature.parameters.values())
        given = list(types if is_variadic else types[: self.operands])
        others = {*types[len(given) :], *options.values()}
        if len(given) < self.operands or not others <= _PLAIN_OPTIONS:
            return None
        if self.apart:
            own = given.pop(self.apart[0])
            if not isinstance(own, np.dtype) or own.kind not in self.apart[1]:
                return None
        if not given:
            return self.theirs, dtypes.DEFAULT_FLOAT, False

        numbers = {x for x in given if isinstance(x, type) and x in dtypes.OF_SCALARS}
        arrays = [x if type(x) is tuple else (x, False) for x in given if x not in numbers]
        if not arrays or not {dtype for dtype, _ in arrays} <= set(dtypes.SUPPORTED):
            return None
        if self.promotes:
            return self._promoting_route(arrays, numbers)
        dtype, weak = dtypes.promote(arrays)
        fits = all(own == dtype and (self.keeps_weak or not is_weak) for own, is_weak in arrays)
        takes_numbers = numbers <= _NUMBERS_BESIDE.get(dtype.kind, set())
        is_plain = fits and takes_numbers and dtype.kind in self.kinds
        return (self.theirs, dtype, weak) if is_plain else None

    def _promoting_route(self, arrays: list[tuple[DType, bool]], numbers: set[Any]) -> Route | None:
        """Return a ufunc's route, which names the dtype if NumPy would choose another."""
        types = [*arrays, *[dtypes.OF_SCALARS[number] for number in numbers]]
        dtype, weak = dtypes.promote(types)
        of_floats = self.kinds in (FLOATS, INEXACT)
        dtype, weak = dtypes.to_float(dtype, weak) if of_floats else (dtype, weak)
        if dtype.kind not in self.kinds:
            return None
        if all(own == dtype for own, _ in arrays) and numbers.isdisjoint(
            (np.float64, np.complex128)
        ):
            return self.theirs, dtype, weak
        compares = "ff->?" in self.theirs.types
        is_single = dtypes.real_of(dtype) == dtypes.FLOAT32
        if compares and is_single and any(own.kind in "iu" for own, _ in arrays):
            return None  # Wide integers must not be rounded before they are compared.
        if not of_floats and not any(dtypes.is_inexact(own) for own, _ in types):
            return None  # Integers of two dtypes compare and overflow by other rules.
        return functools.partial(self.theirs, signature=(dtype, dtype, None)), dtype, weak


def _wrap(result: Any, dtype: DType, weak: bool, borrowed: tuple[Any, ...], container: Any) -> Any:
    """Return NumPy's result as ours, or raise if ours would be another."""
    if type(result) is not ndarray:
        if isinstance(result, (tuple, list)):
            container = container or getattr(result, "_make", type(result))
            return container([_wrap(item, dtype, weak, borrowed, None) for item in result])
        result = asarray(result)
    if result.dtype is not dtype:
        if result.dtype is not _EXACT_DTYPES.get(result.dtype.num):
            raise TypeError("The result is another float, or only equals one of our dtypes.")
        weak = False
    for x in borrowed:
        if result is x or (result.base is not None and np.may_share_memory(result, x)):
            raise ValueError("The result is in the memory of a NumPy operand.")
    array = _allocate(Concrete)
    array._value, array.weak = result, weak
    return array


def eager_value(x: object) -> NumpyArray | None:
    """Return the values of `x` if it is an unplaced host array outside a trace, or else None."""
    if type(x) is not Concrete or (OPEN_TRACES and current_trace()):
        return None
    return x._value
