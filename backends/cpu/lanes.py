"""Moving values between lanes: transposing a block, and reducing along vectors."""

from collections.abc import Callable, Sequence

from ..builder import Kernel
from ..kernel import Value
from .schedule import lanes_for


def _padded(values: Sequence[Value], count: int) -> list[Value]:
    return [*values, *[values[-1]] * (count - len(values))]


def _pairs(values: Sequence[Value]) -> list[tuple[Value, Value]]:
    return list(zip(values[::2], values[1::2], strict=True))


def _alternate(k: Kernel, a: Value, b: Value, start: int) -> Value:
    return k.shuffle(a, b, range(start, 2 * a.lanes, 2))


def transpose(k: Kernel, rows: Sequence[Value], lanes: int) -> list[Value]:
    """The columns, of `lanes` each, of at most that many rows that are no wider."""
    width = rows[0].lanes
    vectors = _padded(rows, lanes)
    while vectors[0].lanes < lanes:
        vectors = [k.shuffle(a, b, range(2 * a.lanes)) for a, b in _pairs(vectors)]
    # Taking the even elements and then the odd ones moves one bit of the column to the front.
    for _ in range(width.bit_length() - 1):
        vectors = [_alternate(k, a, b, start) for start in (0, 1) for a, b in _pairs(vectors)]
    return vectors


def reduce_each(
    k: Kernel, vectors: Sequence[Value], combine: Callable[[Value, Value], Value]
) -> Value:
    """A vector whose lane `i` is the total of `vectors[i]`, always combined in the same order."""
    count = lanes_for(len(vectors))
    level = _padded(vectors, count)
    while len(level) > 1:
        level = [combine(_alternate(k, *x, 0), _alternate(k, *x, 1)) for x in _pairs(level)]
    (total,) = level
    while total.lanes > count:
        total = combine(*[k.shuffle(total, total, range(i, total.lanes, 2)) for i in (0, 1)])
    return total
