"""`check`: raising an error for a value that is known only when the program runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.context import current_location
from tracer.core.dtypes import BOOL, INT64, UINT64, DType
from tracer.core.errors import CALLERS_LINE, DTypeError, Location, leading_to, show_checked
from tracer.core.graph import NumpyArray, Type
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import apply, current_trace
from tracer.primitives.elementary import bitwise_or, less, minimum
from tracer.primitives.elementwise import convert
from tracer.primitives.literals import constant_value
from tracer.primitives.matching import Term, term
from tracer.primitives.type_rules import describe
from tracer.primitives.views import with_batch_axis


@dataclass(frozen=True, repr=False)
class Fault:
    """Makes the error for a value. Unlike a closure, it lets equal checks compare equal."""

    make: Callable[..., Exception]
    details: tuple[Any, ...]
    location: Location = field(default=CALLERS_LINE, compare=False)

    def __call__(self, value: int) -> Exception:
        return leading_to(self.location, self.make(value, *self.details))

    def __repr__(self) -> str:
        return f"{self.make.__name__}({', '.join(map(str, self.details))})"


def check(bad: Array, value: Array, error: Callable[..., Exception], *details: Any) -> None:
    """When the program gets here, raise `error(v, *details)` for the greatest `bad` value `v`."""
    fault = Fault(error, details, current_location() if current_trace() else CALLERS_LINE)
    apply(check_p, [bad, convert(value, INT64)], {"fault": fault})


def _check_type(bad: Type, value: Type, fault: Fault) -> list[Type]:
    if (bad, value.dtype) != (Type(value.shape, BOOL), INT64):
        raise DTypeError(f"check needs a bool for each int64, got {describe([bad, value])}.")
    return []


def _check_values(bad: NumpyArray, value: NumpyArray, fault: Fault) -> list[Any]:
    if bad.any():
        raise fault(int(value[bad].max()))
    return []


check_p: Primitive = Primitive(
    "check",
    _check_type,
    _check_values,
    kind=Kind.EXTERNAL,
    batch=lambda operands, batched, **params: (
        apply(check_p, with_batch_axis(operands, batched), params),
        [],
    ),
    multiple_results=True,
    has_effects=True,
)


def check_fits(x: Array, dtype: DType) -> None:
    """Raise when the program gets here if `x`, made of Python integers, would wrap in `dtype`."""
    if not x.weak or x.dtype == dtype or x.dtype.kind not in "iu" or dtype.kind not in "iu":
        return
    limits, own = np.iinfo(dtype), np.iinfo(x.dtype)
    least, greatest = max(limits.min, own.min), min(limits.max, own.max)
    if not _is_surely_within(x, least, greatest):
        bad = bitwise_or(less(x, least), less(greatest, x))
        shown = minimum(x, 2**63 - 1) if x.dtype == UINT64 else x
        check(bad, shown, _overflow_error, dtype)


def _overflow_error(value: int, dtype: DType) -> OverflowError:
    return OverflowError(
        f"Python integer {show_checked(value)} is out of bounds for {dtype}, the dtype that it "
        "meets.\nConvert the array to a wider dtype first, as in `x.astype(int)`."
    )


def _is_surely_within(x: Array, least: int, greatest: int, depth: int = 4) -> bool:
    """Spare the likes of `where(x > 0, 1, 0)` a pass over all of their elements."""
    match term(x):
        case Term(prim.select, [_, *sources]) | Term(kind=Kind.VIEW, operands=sources) if depth:
            return all(_is_surely_within(y, least, greatest, depth - 1) for y in sources)
    known = constant_value(x)
    return known is not None and bool(np.all((least <= known) & (known <= greatest)))
