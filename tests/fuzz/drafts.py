"""A program in the making: its values, and the choices that statements make among them."""

import math
import random
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

import tracer.numpy as tnp

from .programs import PLAIN_SCOPE, Program, cycled, random_array

# On both sides of every vector width and unrolling, of the blocks of a sum, and of a tile
SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 10, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 128, 129, 257)
SIZES += (784, 1024, 1031, 4099, 70001)


class Value(NamedTuple):
    """An argument, or the result of a statement."""

    name: str
    shape: tuple
    dtype: str
    expression: str = ""

    @property
    def kind(self):
        return np.dtype(self.dtype).kind

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def uses(self):
        return set(re.findall(r"\b[xv]\d+\b", self.expression))

    def __format__(self, _):
        return self.name


class Batch(NamedTuple):
    """A `vmap` around the program, as `batched` makes it."""

    size: int
    axes: tuple

    def shapes(self, shapes):
        return [
            {None: shape, 0: (self.size, *shape), -1: (*shape, self.size)}[axis]
            for shape, axis in zip(shapes, cycled(self.axes, len(shapes)), strict=True)
        ]

    def __str__(self):
        return f"batched(vmap, {', '.join(map(str, self.axes))})"


@dataclass(frozen=True)
class Draft:
    values: tuple
    outputs: tuple
    transforms: tuple
    """The decorators, from the innermost."""
    seed: int

    @property
    def live(self):
        """The values that the outputs need, and the first, so that there is a float argument."""
        needed = {self.values[0].name, *self.outputs}
        for value in reversed(self.values):
            needed |= value.uses if value.name in needed else set()
        return [value for value in self.values if value.name in needed]

    @property
    def program(self):
        inputs = [value for value in self.live if not value.expression]
        shapes = [x.shape for x in inputs]
        for transform in self.transforms:
            shapes = transform.shapes(shapes) if isinstance(transform, Batch) else shapes
        lines = [f"@{transform}" for transform in reversed(self.transforms)]
        lines.append(f"def program({', '.join(x.name for x in inputs)}):")
        lines += [f"    {x} = {x.expression}" for x in self.live if x.expression]
        lines.append(f"    return [{', '.join(self.outputs)}]")
        types = {x.name: (shape, x.dtype) for x, shape in zip(inputs, shapes, strict=True)}
        return Program("\n".join(lines), types, self.seed)

    def simpler(self):
        """Drafts with less in them: one result, a transform fewer, or a statement made an input."""
        statements = [value for value in self.live if value.expression]
        for value in statements:
            if (value.name,) != self.outputs:
                yield replace(self, outputs=(value.name,))
        for number in range(len(self.transforms)):
            yield replace(self, transforms=self.transforms[:number] + self.transforms[number + 1 :])
        for value in reversed(statements):
            values = [x._replace(expression="") if x is value else x for x in self.values]
            yield replace(self, values=tuple(values))


class Writer:
    """Holds the values so far. It runs each statement, to learn its type and its magnitude."""

    def __init__(self, seed, largest):
        self.seed, self.largest = seed, largest
        self.random = random.Random(seed)
        self.nesting = 2
        """How deep loops, branches and transforms may nest in a statement."""
        self.values = []
        self.arrays = {}

    def choose(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def size(self, most):
        return self.random.choice([size for size in SIZES if size <= max(most, 1)])

    def new_shape(self, ndim, room):
        shape = []
        for axes_left in range(ndim, 0, -1):
            fitting = [size for size in SIZES if size * math.prod(shape) <= max(room, 1)]
            # The last size drawn is large, so that arrays fill the room that they are given.
            shape.append(self.random.choice(fitting[-3:] if axes_left == 1 else fitting))
            if self.chance(0.2):  # A tail may have any length.
                shape[-1] = self.random.randint(-(-shape[-1] // 2), shape[-1])
        self.random.shuffle(shape)
        return tuple(shape)

    def new_input(self, shape, dtype):
        value = Value(f"x{len(self.values)}", tuple(shape), dtype)
        self.values.append(value)
        self.arrays[value.name] = tnp.asarray(random_array(*value[:3], self.seed))
        return value

    def evaluate(self, expression):
        with np.errstate(all="ignore"):
            return eval(expression, PLAIN_SCOPE | self.arrays)

    def add(self, expression):
        """A statement. Floats are scaled to stay near 1, where no function is flat or overflows."""
        array = self.evaluate(expression)
        if array.dtype.kind == "f" and (scale := math.ceil(np.abs(array).max().item() / 4)) > 2:
            expression, array = f"({expression}) / {scale:.1e}", array / float(f"{scale:.1e}")
        if array.weak:  # It would take the dtype of whatever it met.
            expression = f"({expression}).astype('{array.dtype}')"
            array = array.astype(array.dtype)
        value = Value(f"v{len(self.values)}", array.shape, array.dtype.name, expression)
        self.values.append(value)
        self.arrays[value.name] = array
        return value

    def pick(self, fits):
        """A value that fits, more likely a recent one or a statement's, or None."""
        fitting = list(filter(fits, self.values))
        weights = [(i + 1) ** 2 * (4 if x.expression else 1) for i, x in enumerate(fitting)]
        return self.random.choices(fitting, weights)[0] if fitting else None

    def partner(self, shape, dtype, fits=None):
        """An earlier value of this dtype whose shape fits, or else a new input of `shape`."""
        fits = fits or tuple(shape).__eq__
        earlier = self.chance(0.7) and self.pick(lambda x: x.dtype == dtype and fits(x.shape))
        return earlier or self.new_input(shape, dtype)

    def broadcastable(self, shape, dtype):
        def fits(other):
            try:
                return math.prod(np.broadcast_shapes(shape, other)) <= self.largest
            except ValueError:
                return False

        ending = shape[self.random.randint(0, len(shape)) // 2 :]
        return self.partner([self.choose(size, size, 1) for size in ending], dtype, fits)

    def axis(self, x):
        return self.random.randrange(len(x.shape))

    def integers(self, shape, low, high):
        """Traced integers in `range(low, high)`, with repeats."""
        dtypes = ["int32", "int64", "int64"] + ["int8"] * (high - low < 128)
        dtypes += ["uint8", "uint64"] * (low == 0 and high < 256)
        source = self.partner(shape, self.choose(*dtypes))
        return f"({source} % {high - low}{f' - {-low}' if low else ''})"
