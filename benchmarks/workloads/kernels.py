"""Single operations, whose speed can be set against the hardware's."""

import numpy as np

from ..programs import Function, sized
from .layers import normal, zeros

COLUMNS = 4096
ROW_BYTES = 4 * COLUMNS
ROWS = 2**30 // ROW_BYTES
SKINNY = (784, 10)

# Drawing a gigabyte takes seconds, so this many rows repeat. No tile's height is a multiple of it.
_DISTINCT_ROWS = 509


def _matrix(generator, rows):
    """Its values have a mean, so that their sums do not cancel."""
    return (1 + normal(generator, _DISTINCT_ROWS, COLUMNS))[np.arange(rows) % _DISTINCT_ROWS]


@sized(ROWS)
def copy(ops, generator, rows):
    return Function(ops.copy_into, [zeros(rows, COLUMNS), _matrix(generator, rows)])


@sized(ROWS)
def fused_elementwise(ops, generator, rows):
    arguments = [_matrix(generator, rows), _matrix(generator, rows)]
    return Function(lambda x, y: ops.relu(2 * x + y) * y, arguments)


@sized(ROWS)
def full_sum(ops, generator, rows):
    return Function(lambda x: x.sum(), [_matrix(generator, rows)])


@sized(ROWS)
def row_sums(ops, generator, rows):
    return Function(lambda x: x.sum(axis=1), [_matrix(generator, rows)])


@sized(ROWS)
def column_sums(ops, generator, rows):
    return Function(lambda x: x.sum(axis=0), [_matrix(generator, rows)])


@sized(ROWS)
def softmax(ops, generator, rows):
    return Function(lambda x: ops.softmax(x), [_matrix(generator, rows)])


@sized(ROWS)
def layer_norm(ops, generator, rows):
    gain, bias = normal(generator, 2, COLUMNS)
    return Function(ops.layer_norm, [_matrix(generator, rows), gain, bias])


@sized(ROWS)
def transpose(ops, generator, rows):
    return Function(ops.transposed, [_matrix(generator, rows)])


@sized(60_000)
def skinny_matmul(ops, generator, rows):
    arguments = [normal(generator, rows, SKINNY[0]), normal(generator, *SKINNY)]
    return Function(lambda a, b: a @ b, arguments)


# How many whole matrices each must read or write. Its vectors are too small to count.
PASSES = {
    copy: 2,
    fused_elementwise: 3,
    full_sum: 1,
    row_sums: 1,
    column_sums: 1,
    softmax: 2,
    layer_norm: 2,
    transpose: 2,
}
ALL = [*PASSES, skinny_matmul]
