"""Shaping an `overlap_add` so that it computes no place in vain, and tests no index."""

import math
from typing import Any

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.primitive import Primitive
from tracer.passes.reassociation import Factor, as_written, factors_of
from tracer.passes.simplifier import is_shared, made_by, unbroadcast
from tracer.primitives.products import align
from tracer.primitives.views import Axes
from tracer.primitives.windows import Slide, Slides, overlap_add

# A deep product that zeros would lengthen by more than this is better added up tap by tap.
_MOST_WASTE = 1.2
_LEAST_DEPTH = 8


def rewrite(primitive: Primitive, operands: list[Array], params: dict[str, Any]) -> Array | None:
    if primitive.name == "slice":
        return _cropped(operands[0], **params)
    if primitive.name != "overlap_add":
        return None
    (y,), slides = operands, params["slides"]
    result = _before_broadcast(y, slides)
    return _with_zeros(y, slides) if result is None else result


def _cropped(x: Array, starts: Axes, sizes: Axes, steps: Axes) -> Array | None:
    if not (made := made_by(x, "overlap_add")) or is_shared(x):
        return None
    node, (y,) = made
    left, slides = list(starts), list(node.params["slides"])
    for number, slide in enumerate(slides):
        if steps[axis := slide.axis] == 1:
            slides[number] = slide._replace(size=sizes[axis], low=slide.low + starts[axis])
            left[axis] = 0
    if tuple(slides) == node.params["slides"]:
        return None
    return prim.slice(overlap_add(y, slides), left, sizes, steps)


def _before_broadcast(y: Array, slides: Slides) -> Array | None:
    """A mask is often the same for every channel."""
    source, places = unbroadcast(y)
    rank, slid = y.ndim - len(slides), [slide.axis for slide in slides]
    used = [a for a, n in enumerate(y.shape) if a in places or a in slid or a >= rank or n == 1]
    if len(used) == y.ndim:
        return None
    smaller = align(source, places, used, [y.shape[axis] for axis in used])
    total = overlap_add(smaller, [x._replace(axis=used.index(x.axis)) for x in slides])
    shape = list(y.shape[:rank])
    for slide in slides:
        shape[slide.axis] = slide.size
    return prim.broadcast(total, shape, used[: total.ndim])


def _opened(y: Array) -> tuple[list[Factor], bool]:
    """The factors of `y`, whose axes are its labels, and whether they may be rounded to TF32."""
    factors = factors_of(y, tuple(range(y.ndim)))
    if len(factors) > 1 or not (made := made_by(factors[0].array, "dot")):
        return factors, False
    node, operands = made
    *labels, out = node.params["labels"]
    names = dict(zip(out, factors[0].labels, strict=True))
    renamed = [tuple(names.get(label, y.ndim + label) for label in group) for group in labels]
    return list(map(Factor, operands, renamed)), node.params["tf32"]


def _with_zeros(y: Array, slides: Slides) -> Array | None:
    """Give a product all the windows that its places ask for, by padding the factors with them."""
    overhangs = {slide.axis: slide.overhang() for slide in slides}
    if not any(map(any, overhangs.values())):
        return None
    factors, tf32 = _opened(y)
    taps = range(y.ndim - len(slides), y.ndim)
    slid = [(s.axis, tap) for s, tap in zip(slides, taps, strict=True) if any(overhangs[s.axis])]
    if any(set(pair) <= set(factor.labels) for pair in slid for factor in factors):
        return None
    if not all(any(axis in factor.labels for factor in factors) for axis, _ in slid):
        return None
    sizes = {a: n for x, labels in factors for a, n in zip(labels, x.shape, strict=True)}
    depth = math.prod(size for label, size in sizes.items() if label >= y.ndim)
    if depth >= _LEAST_DEPTH and math.prod(map(_waste, slides)) > _MOST_WASTE:
        return None

    sizes |= enumerate(y.shape)
    padded = []
    for x, labels in factors:
        low, high = ([overhangs.get(label, (0, 0))[side] for label in labels] for side in (0, 1))
        padded.append(Factor(prim.pad(x, low, high), labels))
    wider = []
    for slide in slides:
        before, after = overhangs[slide.axis]
        sizes[slide.axis] = count = before + slide.number + after
        wider.append(slide._replace(number=count, low=slide.low + before * slide.stride))
    return overlap_add(as_written(padded, tuple(range(y.ndim)), sizes, tf32), wider)


def _waste(slide: Slide) -> float:
    terms = sum(len(x.windows) * len(x.taps) * x.terms for x in slide.phases())
    return terms / (slide.number * slide.width)
