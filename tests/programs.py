"""Randomly composed programs, written out as Python so that a failure can be read and rerun.

Values stay near 1 in size, and jumps depend only on exact inputs, so that rounding errors stay
small whatever the order of evaluation.
"""

import math
import random
import re
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

import tracer.numpy as tnp
from tests import references
from tests.program_loops import Bodies
from tracer import lax, nn, ops

SCOPE = {"tnp": tnp, "nn": nn, "lax": lax, "ops": ops}
# Loops and branches of `lax` are always compiled, so the reference runs them in Python instead.
UNROLLED = SCOPE | {"lax": SimpleNamespace(**vars(lax) | references.CONTROL_FLOW)}

SIZES = (1, 2, 3, 4, 5, 7, 8, 10, 15, 16, 17, 31, 33, 64, 65, 100, 128, 257, 784, 1031, 4099, 70001)

UNARY = (
    "tnp.tanh({0})",
    "tnp.sin({0})",
    "tnp.exp(-{0} ** 2)",
    "tnp.log(1 + {0} * {0})",
    "tnp.sqrt({0} ** 2 + 1)",
    "tnp.clip({0}, -0.45, 0.7)",
    "abs({0})",
    "0.3 - {0}",
    "{0} ** 3",
    "1 / (1 + tnp.exp(-{0}))",
    "nn.relu({0})",
    "nn.softplus({0})",
)
BINARY = (
    "{0} + {1}",
    "{0} - {1}",
    "{0} * {1}",
    "{0} / (1.5 + tnp.cos({1}))",
    "tnp.maximum({0}, {1})",
    "tnp.logaddexp({0}, {1})",
    "tnp.where({0} < {1}, {0}, {1})",
)
ALONG_AN_AXIS = (
    "nn.softmax({0}, {1})",
    "nn.log_softmax({0}, {1})",
    "({0} - {0}.mean({1}, keepdims=True)) / tnp.sqrt(tnp.var({0}, {1}, keepdims=True) + 1)",
    "tnp.flip({0}, {1})",
    "tnp.roll({0}, 2, {1})",
)
REDUCTIONS = ("tnp.sum", "tnp.sum", "tnp.mean", "tnp.max", "tnp.min", "tnp.var", "nn.logsumexp")


@dataclass(frozen=True)
class Program:
    source: str
    shapes: list

    @property
    def function(self):
        return self.defined_in(dict(SCOPE))

    @property
    def unrolled(self):
        return self.defined_in(dict(UNROLLED))

    def defined_in(self, scope):
        exec(self.source, scope)
        return scope["program"]

    def arguments(self, dtype, rng):
        return [rng.standard_normal(shape).astype(dtype) for shape in self.shapes]

    def __repr__(self):
        return f"\n# shapes = {self.shapes}\n{self.source}"


class Writer:
    """Adds statements one at a time, running each to learn its shape and magnitude."""

    def __init__(self, seed, largest):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.largest = largest
        self.values = {}
        self.inputs, self.lines, self.unused = [], [], []

    def new_shape(self, ndim, room):
        shape = []
        for axes_left in range(ndim, 0, -1):
            fitting = [size for size in SIZES if size * math.prod(shape) <= max(room, 1)]
            # The last size drawn is large, so that arrays fill the room that they are given.
            shape.append(self.random.choice(fitting[-3:] if axes_left == 1 else fitting))
        self.random.shuffle(shape)
        return tuple(shape)

    def new_input(self, shape):
        name = f"x{len(self.inputs)}"
        self.inputs.append(name)
        self.values[name] = tnp.asarray(self.rng.standard_normal(shape))
        return name

    def pick(self, fits=lambda shape: True):
        """A value whose shape fits, more likely a recent one, or None."""
        names = [name for name, value in self.values.items() if fits(value.shape)]
        weights = [(i + 1) ** 2 for i in range(len(names))]
        return self.random.choices(names, weights)[0] if names else None

    def partner(self, fits, shape):
        """An earlier value whose shape fits, or else a new input of `shape`."""
        return (self.random.random() < 0.7 and self.pick(fits)) or self.new_input(shape)

    def axis(self, shape):
        return self.random.randrange(len(shape))

    def broadcastable(self, shape):
        def fits(other):
            try:
                return math.prod(np.broadcast_shapes(shape, other)) <= self.largest
            except ValueError:
                return False

        ending = shape[self.random.randint(0, len(shape)) // 2 :]
        return self.partner(fits, tuple(self.random.choice((size, size, 1)) for size in ending))

    def unary(self, x, shape):
        return self.random.choice(UNARY).format(x)

    def binary(self, x, shape):
        operands = [x, self.broadcastable(shape)]
        self.random.shuffle(operands)
        return self.random.choice(BINARY).format(*operands)

    def masked(self, x, shape):
        mask = f"({self.new_input(shape[-1:])} > 0.1)"
        return self.random.choice((f"tnp.where({mask}, {x}, -0.5)", f"{x} * {mask}"))

    def constant(self, x, shape):
        if len(shape) > 1 and self.random.random() < 0.5:
            return f"tnp.tril({x}, {self.random.randint(-1, 1)})"
        return f"{x} + tnp.arange({shape[-1]}) / {shape[-1]}"

    def along_an_axis(self, x, shape):
        return self.random.choice(ALONG_AN_AXIS).format(x, self.axis(shape))

    def reduction(self, x, shape):
        axes = tuple({self.axis(shape) for _ in range(self.random.choice((1, 1, 3)))})
        keepdims = self.random.random() < 0.5
        return f"{self.random.choice(REDUCTIONS)}({x}, {axes}, keepdims={keepdims})"

    def transpose(self, x, shape):
        return f"{x}.transpose({self.random.sample(range(len(shape)), len(shape))})"

    def reshape(self, x, shape):
        size, sizes = math.prod(shape), []
        for _ in range(self.random.randint(0, 3)):
            sizes.append(self.random.choice([n for n in SIZES if size % n == 0]))
            size //= sizes[-1]
        sizes.insert(self.random.randint(0, len(sizes)), size)
        return f"{x}.reshape({sizes})"

    def index(self, x, shape):
        def subscript(size):
            start = self.random.randrange(size)
            return self.random.choice(
                (":", ":", f"{start}", f"{start // 2}:", f":{start + 1}", "::2", f"{start}::-3")
            )

        return f"{x}[{', '.join(map(subscript, shape))}]"

    def broadcast(self, x, shape):
        count = self.random.choice((1, 2, 5)) if len(shape) < 4 else 1
        if count == 1:
            return f"tnp.repeat({x}, 2, {self.axis(shape)})"
        return f"tnp.broadcast_to({x}, {(count, *shape)})"

    def pad(self, x, shape):
        widths = [tuple(self.random.choices((0, 0, 1, 3), k=2)) for _ in shape]
        return f"tnp.pad({x}, {widths})"

    def concatenate(self, x, shape):
        axis = self.axis(shape)
        before, after = shape[:axis], shape[axis + 1 :]

        def fits(other):
            return len(other) == len(shape) and (other[:axis], other[axis + 1 :]) == (before, after)

        size = self.random.randint(1, min(shape[axis], 17))
        pieces = [
            self.partner(fits, (*before, size, *after)) for _ in range(self.random.randint(1, 2))
        ]
        pieces.insert(self.random.randint(0, 1), x)
        return f"tnp.concatenate([{', '.join(pieces)}], {axis})"

    def product(self, x, shape):
        depth, rows = shape[-1], math.prod(shape[:-1])
        room = min(self.largest // max(depth, rows), 300)
        columns = self.random.choice([size for size in SIZES if size <= max(room, 1)])
        form = self.random.choice(("plain", "plain", "transposed", "batched", "vector", "gram"))
        if form == "gram" and len(shape) > 1 and rows * shape[-2] <= self.largest:
            right = f"{self.partner(shape.__eq__, shape)}.mT"
        elif form == "transposed":
            right = f"{self.new_input((columns, depth))}.T"
        elif form == "batched" and math.prod(shape[:-2]) * depth * columns <= self.largest:
            right = self.new_input((*shape[:-2], depth, columns))
        elif form == "vector":
            right = self.partner((depth,).__eq__, (depth,))
        else:
            right = self.partner(
                lambda other: len(other) == 2 and other[0] == depth and other[1] <= room,
                (depth, columns),
            )
        return f"{x} @ {right}"

    def integers(self, shape, low, high):
        """Traced integers in `range(low, high)`, with repeats, from the signs of an input."""
        signs = f"({self.new_input(shape)} > 0)" if shape else f"({self.new_input((5,))} > 0).sum()"
        spread = f" + tnp.arange({shape[-1]}) ** 2" if shape else ""
        return f"(({signs} * {self.random.choice((1, 7, 101))}{spread}) % {high - low} + {low})"

    def key(self, shape):
        """A subscript with traced integers, which names no more elements than `shape` has."""
        axes = {self.axis(shape) for _ in range(self.random.choice((1, 1, 2)))}
        room = 2 * math.prod(shape[axis] for axis in axes) * (math.prod(shape) <= self.largest)
        indices = self.new_shape(self.random.choice((0, 1, 1, 2)), min(room, 300))
        items = [
            self.integers(indices, -size, size)
            if axis in axes
            else self.random.choice((":", ":", ":", f"{size // 2}:", "::-2", "0"))
            for axis, size in enumerate(shape)
        ]
        return ", ".join(items)

    def gather(self, x, shape):
        return f"{x}[{self.key(shape)}]"

    def scatter(self, x, shape):
        key = self.key(shape)
        chosen = self.evaluate(f"{x}[{key}]").shape
        updates = self.partner(chosen.__eq__, self.random.choice((chosen, chosen, chosen[-1:])))
        method = self.random.choice(("set", "set", "add", "add", "multiply", "min", "max"))
        if method == "multiply":
            updates = f"tnp.tanh({updates})"
        return f"{x}.at[{key}].{method}({updates})"

    def segments(self, x, shape):
        ids = self.integers(shape[:1], -1, 4)
        return f"ops.segment_sum({x}, {ids}, 3, mode='drop')"

    def window(self, x, shape):
        sizes = tuple(self.random.choice((size, self.random.randint(1, size))) for size in shape)
        starts = [self.integers((), 0, n - size + 1) for n, size in zip(shape, sizes, strict=True)]
        if self.random.random() < 0.5:
            return f"lax.dynamic_slice({x}, [{', '.join(starts)}], {sizes})"
        block = self.partner(sizes.__eq__, sizes)
        return f"lax.dynamic_update_slice({x}, {block}, [{', '.join(starts)}])"

    def control_flow(self, x, shape):
        bodies = Bodies(self, shape, UNARY, BINARY)
        return bodies.control_flow([x, self.partner(shape.__eq__, shape)], [], depth=2)

    def evaluate(self, expression):
        return eval(expression, UNROLLED | self.values)

    def add_statement(self):
        x = self.pick()
        shape = self.values[x].shape
        kinds = [self.unary, self.binary, self.binary, self.control_flow]
        if shape:
            kinds += [self.unary, self.masked, self.constant, self.along_an_axis, self.reduction]
            kinds += [self.reduction, self.transpose, self.reshape, self.index]
            kinds += [self.product] * 3
            kinds += [self.gather, self.scatter, self.scatter, self.window, self.segments]
            kinds += [self.control_flow]
        if shape and math.prod(shape) <= self.largest:
            kinds += [self.broadcast, self.pad, self.concatenate]
        expression = self.random.choice(kinds)(x, shape)

        value = self.evaluate(expression)
        magnitude = math.ceil(abs(value).max().item() / 4)
        if magnitude > 2:
            expression, value = f"({expression}) / {magnitude}", value / magnitude
        name = f"v{len(self.lines)}"
        self.values[name] = value
        self.lines.append(f"{name} = {expression}")
        used = set(re.findall(r"v\d+", expression))
        self.unused = [*(other for other in self.unused if other not in used), name]


def random_program(seed, length, largest):
    """A program of `length` statements, whose arrays have up to about `largest` elements.

    A shorter program from the same seed is the start of a longer one, so failures shrink.
    """
    writer = Writer(seed, largest)
    writer.new_input(writer.new_shape(writer.random.choice((1, 2, 2, 2, 3, 3, 4)), largest))
    for _ in range(length):
        writer.add_statement()
    # Beside the results that nothing uses, return one that other statements may share.
    outputs = [*writer.unused, writer.pick()]
    lines = [*writer.lines, f"return [{', '.join(outputs)}]"]
    source = "\n    ".join([f"def program({', '.join(writer.inputs)}):", *lines])
    return Program(source, [writer.values[name].shape for name in writer.inputs])
