"""Transposed convolution: shape an `overlap_add` to compute no place in vain, and test no index.

overlap_add(g * w)[1:-1]    becomes    overlap_add(pad(g) * w), of only the places that are kept
"""

import math

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.passes.reassociation import as_written, factors_of
from tracer.passes.simplifier import is_shared, simplifier
from tracer.primitives.matching import Factor, Rules, Term, term, unbroadcast
from tracer.primitives.products import align
from tracer.primitives.views import Axes
from tracer.primitives.windows import Slide, Slides, overlap_add

rules = Rules()


@rules.on(prim.slice_p)
def _cropped(x: Term, starts: Axes, sizes: Axes, steps: Axes) -> Array | None:
    """Add up only the places that a slice keeps."""
    if x.primitive is not prim.overlap_add_p or is_shared(x):
        return None
    left, slides = list(starts), list(x.params["slides"])
    for number, slide in enumerate(slides):
        if steps[axis := slide.axis] == 1:
            slides[number] = slide._replace(size=sizes[axis], low=slide.low + starts[axis])
            left[axis] = 0
    if tuple(slides) == x.params["slides"]:
        return None
    return prim.slice(overlap_add(x.operands[0], slides), left, sizes, steps)


@rules.on(prim.overlap_add_p)
def _before_broadcast(y: Array, slides: Slides) -> Array | None:
    """Add up before broadcasting, since a mask is often the same for every channel."""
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
    """Return the factors of `y`, whose axes are its labels, and whether TF32 may round them."""
    factors = factors_of(y)
    match [term(factor.array) for factor in factors]:
        case [Term(prim.dot_p, operands, {"labels": [*labels, out], "tf32": tf32})]:
            names = dict(zip(out, factors[0].labels, strict=True))
            renamed = [tuple(names.get(x, y.ndim + x) for x in group) for group in labels]
            return list(map(Factor, operands, renamed)), tf32
    return factors, False


@rules.on(prim.overlap_add_p)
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
    is_deep = depth >= (costs := simplifier().costs).smallest_deep_convolution
    if is_deep and math.prod(map(_waste, slides)) > costs.most_overhang_waste:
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
