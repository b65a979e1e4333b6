"""Whether products of float32 arrays may round their operands to TF32, as tensor cores need."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager

from tracer.core.contexts import Mode


class Precision(enum.Enum):
    """`HIGHEST` is full precision, which products have unless told. The others allow TF32."""

    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2


PrecisionLike = Precision | str | None

_FULL = ("highest", "float32")
_REDUCED = ("high", "tensorfloat32", "default", "bfloat16", "fastest")

_TF32 = Mode("default_matmul_precision")


def allows_tf32(precision: PrecisionLike = None) -> bool:
    """What `precision` says, or if it is None, what this thread's innermost context does."""
    if precision is None:
        return bool(_TF32.here.value)
    if isinstance(precision, Precision):
        return precision is not Precision.HIGHEST
    is_name = isinstance(precision, str)
    if is_name and precision in _FULL + _REDUCED:
        return precision in _REDUCED
    raise (ValueError if is_name else TypeError)(
        f"precision must be None, a `lax.Precision` or the name of one, got {precision!r:.60}.\n"
        f"Use one of {_FULL} for full precision, or of {_REDUCED} to allow TF32."
    )


@contextmanager
def default_matmul_precision(precision: PrecisionLike) -> Iterator[None]:
    """Within this, on this thread, `@` and the products that name no precision have this one.

    None restores full precision. A jitted function is traced once for each setting.
    """
    with _TF32.set_to(precision is not None and allows_tf32(precision)):
        yield
