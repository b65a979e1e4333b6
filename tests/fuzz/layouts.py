"""Statements that move, join, index and multiply arrays. Each gives an expression in `x`."""

import math

from .drafts import SIZES
from .formulas import MATRICES, Formulas


def transpose(writer, x):
    return f"{x}.transpose({writer.random.sample(range(len(x.shape)), len(x.shape))})"


def reshape(writer, x):
    size, sizes = x.size, []
    for _ in range(writer.random.randint(0, 3)):
        sizes.append(writer.choose(*[n for n in SIZES if size % n == 0]))
        size //= sizes[-1]
    sizes.insert(writer.random.randint(0, len(sizes)), size)
    return f"{x}.reshape({sizes})"


def index(writer, x):
    def subscript(size):
        start = writer.random.randrange(size)
        ranges = (f"{start // 2}:", f":{start + 1}", "::2", f"{start // 3}::3", f"{start}::-3")
        return writer.choose(":", ":", ":", f"{start}", *ranges)

    return f"{x}[{', '.join(map(subscript, x.shape))}]"


def broadcast(writer, x):
    count = writer.choose(1, 2, 5) if len(x.shape) < 4 else 1
    if count == 1:
        return f"tnp.repeat({x}, 2, {writer.axis(x)})"
    return f"tnp.broadcast_to({x}, {(count, *x.shape)})"


def pad(writer, x):
    widths = [tuple(writer.random.choices((0, 0, 1, 3), k=2)) for _ in x.shape]
    options = writer.choose("", "", "", ", constant_values=1", ", 'edge'")
    return f"tnp.pad({x}, {widths}{options})"


def concatenate(writer, x):
    axis = writer.axis(x)
    before, after = x.shape[:axis], x.shape[axis + 1 :]

    def fits(other):
        return len(other) == len(x.shape) and (other[:axis], other[axis + 1 :]) == (before, after)

    shape = (*before, writer.random.randint(1, min(x.shape[axis], 17)), *after)
    pieces = [writer.partner(shape, x.dtype, fits) for _ in range(writer.random.randint(1, 2))]
    pieces.insert(writer.random.randint(0, 1), x)
    return f"tnp.concatenate([{', '.join(piece.name for piece in pieces)}], {axis})"


def product(writer, x):
    *stack, depth = x.shape
    rows = math.prod(stack)
    room = min(writer.largest // max(depth, rows), 300)
    columns = writer.size(room)
    form = writer.choose("plain", "plain", "transposed", "batched", "vector", "gram", "leading")
    if form == "gram" and stack and rows * stack[-1] <= writer.largest:
        return f"{x} @ {writer.partner(x.shape, x.dtype)}.mT"
    if form == "leading" and stack and depth**2 <= writer.largest:
        return (
            f"tnp.tensordot({x}, {writer.partner(x.shape, x.dtype)}, [{[*range(len(stack))]}] * 2)"
        )
    if form == "transposed":
        return f"{x} @ {writer.partner((columns, depth), x.dtype)}.T"
    if form == "batched" and math.prod(stack[:-1]) * depth * columns <= writer.largest:
        return f"{x} @ {writer.partner((*stack[:-1], depth, columns), x.dtype)}"
    if form == "vector":
        return f"{x} @ {writer.partner((depth,), x.dtype)}"

    def fits(other):
        return len(other) == 2 and other[0] == depth and other[1] <= room

    return f"{x} @ {writer.partner((depth, columns), x.dtype, fits)}"


def convolve(writer, x):
    taps = writer.partner((writer.size(33),), x.dtype)
    mode = writer.choose("full", "same", "valid")
    return f"tnp.{writer.choose('convolve', 'correlate')}({x}.ravel(), {taps}, '{mode}')"


def matrices(writer, x):
    size = writer.size(min(math.isqrt(x.size), 33))
    count = writer.size(min(x.size // size**2, 5))
    shape = (count, size, size)[count == 1 :]
    square = writer.add(f"{x}.ravel()[:{count * size**2}].reshape({shape})")
    return Formulas(MATRICES)(writer, square)


def _key(writer, x):
    """A subscript with traced integers, which names at most twice the elements that `x` has."""
    axes = {writer.axis(x) for _ in range(writer.choose(1, 1, 2))}
    room = 2 * math.prod(x.shape[axis] for axis in axes) * (x.size <= writer.largest)
    shape = writer.new_shape(writer.choose(0, 1, 1, 2), min(room, 300))
    return ", ".join(
        writer.integers(shape, writer.choose(-size, 0), size)
        if axis in axes
        else writer.choose(":", ":", ":", f"{size // 2}:", "::-2", "0")
        for axis, size in enumerate(x.shape)
    )


def gather(writer, x):
    return f"{x}[{_key(writer, x)}]"


def scatter(writer, x):
    key = _key(writer, x)
    shape = writer.evaluate(f"{x}[{key}]").shape
    updates = writer.partner(writer.choose(shape, shape, shape[-1:]), x.dtype, shape.__eq__)
    method = writer.choose("set", "set", "add", "add", "multiply", "min", "max")
    if method == "multiply" and x.kind == "f":
        updates = f"tnp.tanh({updates})"
    if method == "add" and x.kind == "f" and writer.chance(0.3):  # As an embedding's step is
        return f"{x} - 0.5 * tnp.zeros_like({x}).at[{key}].add({updates})"
    updated = f"{x}.at[{key}].{method}({updates})"
    if x.shape and writer.chance(0.2):  # The update holds for some rows, or for all.
        rows = f"tnp.arange({x.shape[0]}).reshape({(-1,) + (1,) * (len(x.shape) - 1)})"
        return f"tnp.where({writer.choose(f'{rows} % 3 > 0', f'{x}.size > 5')}, {updated}, {x})"
    return updated


def table(writer, x):
    """Look up or update a small table's rows, once for each row of `x`, as an embedding does."""
    rows = writer.size(max(x.shape[0] // 4, 3))
    start = writer.partner((rows, *x.shape[1:]), x.dtype)
    key = writer.integers(x.shape[:1], writer.choose(-rows, 0), rows)
    method = writer.choose("get", "set", "add", "add", "max")
    return f"{start}.at[{key}].{method}({'' if method == 'get' else x.name})"


def segments(writer, x):
    return f"ops.segment_sum({x}, {writer.integers(x.shape[:1], -1, 4)}, 3, mode='drop')"


def block(writer, x):
    sizes = tuple(writer.choose(size, writer.random.randint(1, size)) for size in x.shape)
    pairs = zip(x.shape, sizes, strict=True)
    starts = ", ".join(writer.integers((), 0, whole - size + 1) for whole, size in pairs)
    if writer.chance(0.5):
        return f"lax.dynamic_slice({x}, [{starts}], {sizes})"
    return f"lax.dynamic_update_slice({x}, {writer.partner(sizes, x.dtype)}, [{starts}])"
