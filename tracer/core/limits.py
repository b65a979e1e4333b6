"""Limits on what a program may be. Each is far above real use, and stops a runaway early."""

import math

from tracer.core.errors import ShapeError
from tracer.core.graph import Shape

MOST_AXES = 64  # as in NumPy
MOST_ELEMENTS = 2**60 - 1
"""So that an array's bytes, and any place in it, fit an int64."""
MOST_OPERATIONS = 1_000_000


def check_shape(name: str, shape: Shape) -> None:
    if len(shape) > MOST_AXES:
        raise ShapeError(f"An array has at most {MOST_AXES} axes, but {name} needs {len(shape)}.")
    # NumPy cannot describe even an empty array whose other axes are too long.
    if (size := math.prod(shape) or math.prod(filter(None, shape))) > MOST_ELEMENTS:
        raise MemoryError(
            f"An array has fewer than 2**60 elements, but {name} needs the shape {shape}, with "
            f"room for {size:,}."
        )


def turns(name: str, count: int) -> range:
    """For a loop that makes an operation in each turn, and whose length an argument sets."""
    if count > MOST_OPERATIONS:
        raise MemoryError(
            f"A call makes at most {MOST_OPERATIONS:,} operations, but {name} needs one for each "
            f"of {count:,} steps or parts.\nCheck that number. To cut an array evenly, reshape it."
        )
    return range(count)


def too_many_operations(transform: str, count: int) -> MemoryError:
    return MemoryError(
        f"A program has at most {MOST_OPERATIONS:,} operations, but `{transform}` has traced "
        f"{count:,}.\nA Python loop is unrolled, and a jitted function counts at each call: write "
        "the loop with `lax.scan`, `lax.fori_loop` or `lax.while_loop`."
    )
