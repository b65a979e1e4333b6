"""Affine index maps: find which element of its operand an element of a view is.

transpose(x)[i, j]          x[j, i]
x[3::2][i]                  x[3 + 2 i]
reshape(x, (2, 5))[i, j]    x[5 i + j]
"""

import math
from collections.abc import Iterator, Sequence

from tracer import primitives as prim
from tracer.core.graph import Node, Shape, Var
from tracer.primitives.windows import Slide

from ..loop_ir.expressions import Index

Indices = tuple[Index, ...]
Group = tuple[range, range]


def operand_indices(node: Node, indices: Indices) -> Indices:
    """Return the indices into a view's operand. A reshape may only split dimensions."""
    shape, params = node.inputs[0].type.shape, node.params
    match node.primitive:
        case prim.broadcast_p:
            pairs = zip(params["axes"], shape, strict=True)
            return tuple(Index() if size == 1 else indices[axis] for axis, size in pairs)
        case prim.transpose_p:
            return tuple(indices[params["permutation"].index(axis)] for axis in range(len(shape)))
        case prim.slice_p:
            parts = zip(indices, params["starts"], params["steps"], strict=True)
            return tuple(Index.sum([(index, step)], start) for index, start, step in parts)
        case prim.windows_p:
            return under_windows(indices, params["slides"])
    result = [Index()] * len(shape)
    for old, new in reshape_groups(shape, node.output.type.shape):
        result[old.start] = merged(indices, node.output.type.shape, new)
    return tuple(result)


def under_windows(indices: Indices, slides: Sequence[Slide]) -> Indices:
    """Return the place on which a tap of a window lies."""
    rank = len(indices) - len(slides)
    place = list(indices[:rank])
    for slide, tap in zip(slides, indices[rank:], strict=True):
        parts = [(place[slide.axis], slide.stride), (tap, slide.dilation)]
        place[slide.axis] = Index.sum(parts, -slide.low)
    return tuple(place)


def shifted(indices: Indices, offsets: Sequence[int]) -> Indices:
    return tuple(Index(x.terms, x.offset + by) for x, by in zip(indices, offsets, strict=True))


def placed_parts(node: Node) -> Iterator[tuple[Var, Sequence[int]]]:
    """Yield each operand of a `pad` or a `concatenate`, and where it starts in the result."""
    if "low" in node.params:
        yield node.inputs[0], node.params["low"]
        return
    axis, start = node.params["axis"], 0
    for part in node.inputs:
        yield part, [start * (dimension == axis) for dimension in range(part.type.ndim)]
        start += part.type.shape[axis]


def merged(indices: Indices, shape: Shape, group: range) -> Index:
    """Return the row-major position within a group of neighbouring dimensions."""
    return Index.sum((indices[axis], math.prod(shape[axis + 1 : group.stop])) for axis in group)


def reshape_groups(old: Shape, new: Shape) -> list[Group]:
    """Return the shortest runs of dimensions that hold the same elements in both shapes.

    No run starts or ends with a size of 1.
    """
    groups: list[Group] = []
    i = j = 0
    while True:
        while i < len(old) and old[i] == 1:
            i += 1
        while j < len(new) and new[j] == 1:
            j += 1
        if i == len(old):
            return groups
        first_old, first_new = i, j
        i, j = i + 1, j + 1
        while (before := math.prod(old[first_old:i])) != (after := math.prod(new[first_new:j])):
            i, j = (i + 1, j) if before < after else (i, j + 1)
        groups.append((range(first_old, i), range(first_new, j)))


def merges_dimensions(node: Node) -> bool:
    """Return whether this is a reshape whose operand's indices would need a division."""
    if node.primitive is not prim.reshape_p or not node.output.type.size:
        return False
    groups = reshape_groups(node.inputs[0].type.shape, node.output.type.shape)
    return any(len(old) > 1 for old, _ in groups)


def dot_sizes(node: Node) -> dict[int, int]:
    """Return the size of each label of a product."""
    a, b, _ = node.params["labels"]
    return dict(zip((*a, *b), node.inputs[0].type.shape + node.inputs[1].type.shape, strict=True))


def summed_sizes(node: Node) -> Shape:
    kept = node.params["labels"][2]
    return tuple(size for label, size in dot_sizes(node).items() if label not in kept)
