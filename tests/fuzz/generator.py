"""Draws programs: which statements there are, how likely each is, and the transforms around."""

import math
from collections.abc import Callable
from typing import NamedTuple

from . import bodies, formulas, layouts, windows
from .drafts import Batch, Draft, Writer
from .formulas import Formulas

_DEEPEST_RANK = 6


class Kind(NamedTuple):
    write: Callable
    """`(writer, x) -> expression`"""
    weight: float
    dtypes: str = "fiub"
    """The kinds of dtype that `x` may have."""
    least_rank: int = 1
    grows: bool = False
    length: int = 1
    """How many plain statements take as long to compile."""


KINDS = (
    Kind(Formulas(formulas.UNARY), 5, "f", 0),
    Kind(Formulas(formulas.BINARY), 7, "f", 0),
    Kind(Formulas(formulas.MATHS), 3, "f", 0),
    Kind(Formulas(formulas.PITFALLS), 1, "f", 0),
    Kind(Formulas(formulas.COMPLEX), 2, "f", length=2),
    Kind(Formulas(formulas.ALONG_AN_AXIS), 3, "f"),
    Kind(Formulas(formulas.SHIFTS), 3, "f"),
    Kind(Formulas(formulas.REDUCTIONS), 6, "f"),
    Kind(Formulas(formulas.RUNNING), 1, "f"),
    Kind(Formulas(formulas.ORDERING), 1, "fiu"),
    Kind(Formulas(formulas.ANY_DTYPE), 2, least_rank=0),
    Kind(Formulas(formulas.MOVES), 2),
    Kind(Formulas(formulas.FROM_FLOATS), 2, "f", 0),
    Kind(Formulas(formulas.ON_INTEGERS), 4, "iu", 0),
    Kind(Formulas(formulas.ON_BOOLS), 1, "b", 0),
    Kind(Formulas(formulas.TO_FLOATS), 1.5, "iub", 0),
    Kind(Formulas(formulas.EXACT_REDUCTIONS), 1.5, "iub"),
    Kind(Formulas(formulas.CASTS), 1, "iub", 0),
    Kind(formulas.siblings, 8, length=2),
    Kind(formulas.siblings, 4, "iub", length=2),
    Kind(layouts.transpose, 3, least_rank=2),
    Kind(layouts.reshape, 2),
    Kind(layouts.index, 3),
    Kind(layouts.broadcast, 1, grows=True),
    Kind(layouts.pad, 2, grows=True),
    Kind(layouts.concatenate, 2, grows=True),
    Kind(layouts.product, 6),
    Kind(layouts.convolve, 0.5, "f"),
    Kind(layouts.matrices, 1, "f", length=3),
    Kind(layouts.gather, 2),
    Kind(layouts.scatter, 3),
    Kind(layouts.table, 3, length=2),
    Kind(layouts.segments, 0.5, "fiu"),
    Kind(layouts.block, 1.5),
    Kind(windows.convolution, 4, "fiu", length=2),
    Kind(windows.transposed_convolution, 1.5, "f", length=2),
    Kind(windows.pooling, 3, "fiu"),
    Kind(windows.network, 2, "f", length=5),
    Kind(bodies.iterated, 2, "f"),
    Kind(bodies.nested, 3, "f", 0, length=3),
)


def draw(seed, length, largest, kinds=KINDS):
    """A draft as dear as `length` plain statements, with arrays of about `largest` elements."""
    writer = Writer(seed, largest)
    transforms = _transforms(writer)
    writer.largest //= math.prod(x.size for x in transforms if isinstance(x, Batch))
    order = sum(x in ("gradient", "tangent") for x in transforms)
    writer.nesting -= order > 1  # Each derivative of a loop holds several loops.
    shape = writer.new_shape(writer.choose(1, 2, 2, 2, 3, 3, 4), writer.largest)
    writer.new_input(shape, writer.choose("float32", "float64"))
    # Each program favours a few kinds, since faults hide where the same few meet repeatedly.
    weights = [kind.weight * writer.random.expovariate(1) ** 2 for kind in kinds]
    while length > 0:
        (kind,) = writer.random.choices(kinds, weights)
        length -= kind.length * 2**order
        writer.add(kind.write(writer, _operand(writer, kind)))
    used = set().union(*[value.uses for value in writer.values])
    outputs = [x for x in writer.values if x.expression and x.name not in used]
    # Beside the results that nothing uses, return one that other statements may share.
    outputs.append(writer.pick(lambda x: True))
    return Draft(tuple(writer.values), tuple(x.name for x in outputs), transforms, seed)


def _transforms(writer):
    def batch():
        size = writer.choose(1, 2, 3, 3, 5, 9)
        axes = [writer.choose(0, 0, -1), *writer.random.choices((0, -1, None), k=2)]
        return Batch(size, tuple(axes))

    names = ("gradient", "gradient", "gradient", "tangent", "checkpoint", "jit", None, None)
    count = writer.choose(*[0] * 12, *[1] * 9, 2, 2, 2, 3)
    return tuple(writer.choose(*names) or batch() for _ in range(count))


def _operand(writer, kind):
    def fits(x):
        has_room = x.size <= writer.largest * (1 if kind.grows else 8)
        return (
            x.kind in kind.dtypes and kind.least_rank <= len(x.shape) < _DEEPEST_RANK and has_room
        )

    # An index is a poor operand, since it is small.
    earlier = writer.pick(lambda x: fits(x) and (x.expression or x.kind == "f"))
    if earlier:
        return earlier
    dtypes = {"f": [writer.values[0].dtype], "b": ["bool"]}.get(kind.dtypes[0], formulas.INTEGERS)
    shape = writer.values[0].shape
    if len(shape) < kind.least_rank:
        shape = writer.new_shape(kind.least_rank, writer.largest)
    return writer.new_input(shape, writer.choose(*dtypes))
