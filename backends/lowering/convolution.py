"""Lowering of `overlap_add` (col2im), which with a product under it is a transposed convolution.

    y[window + tap] += (g @ w)[window, tap]     y[i] = sum(g[i - tap, c] * w[c, tap] for tap, c)

The product is never stored. A stride gives one such stage for each phase (polyphase decomposition).
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from tracer.core.dtypes import BOOL
from tracer.core.graph import Node, Shape
from tracer.core.primitive import Kind
from tracer.primitives.windows import Phase, Slide

from ..loop_ir.expressions import Access, Buffer, Expr, Index, constant, load
from ..loop_ir.stages import Stage, Store, map_stage, own_indices
from . import views
from .bufferise import is_view
from .elements import Elements, Home
from .views import Indices, summed_sizes

if TYPE_CHECKING:
    from .lower import Lowering


def lower_overlap_add(lowering: Lowering, node: Node) -> None:
    """Gather each place's taps, or scatter them where a gather would mask many of its terms."""
    slides: Sequence[Slide] = node.params["slides"]
    source = lowering.sources[node.inputs[0]]
    while isinstance(source, Node) and is_view(source):
        source = lowering.sources[source.inputs[0]]
    product = source if isinstance(source, Node) and source.primitive.kind is Kind.PRODUCT else None
    if product and lowering.program.accumulates and any(any(x.overhang()) for x in slides):
        return _scatter_taps(lowering, node, product)
    home = lowering.new_home(node.output).buffer
    if any(slide.has_gaps for slide in slides):
        _clear(lowering, home)
    for phases in itertools.product(*[slide.phases() for slide in slides]):
        _gather_taps(lowering, node, product, home, phases)


def _clear(lowering: Lowering, buffer: Buffer) -> None:
    lowering.steps.append(map_stage(buffer, lambda _: constant(0, buffer.dtype)))


def _gather_taps(
    lowering: Lowering, node: Node, product: Node | None, home: Buffer, phases: Sequence[Phase]
) -> None:
    """Add a stage in which each place of one phase sums the taps that lie on it."""
    (operand,), slides, rank = node.inputs, node.params["slides"], len(home.shape)
    shape = [*home.shape, *(len(phase.taps) for phase in phases)]
    for slide, phase in zip(slides, phases, strict=True):
        shape[slide.axis] = len(phase.windows)

    def first_term(indices: Indices) -> list[Index]:
        starts = [*[0] * rank, *(phase.taps.start for phase in phases)]
        for slide, phase in zip(slides, phases, strict=True):
            starts[slide.axis] = phase.windows.start
        return list(views.shifted(indices[: len(shape)], starts))

    def term(elements: Elements, indices: Indices) -> Expr:
        place, reduced = first_term(indices), indices[len(shape) :]
        for tap, (slide, turn) in enumerate(zip(slides, reduced, strict=False), rank):
            place[slide.axis] = Index.sum([(place[slide.axis], 1), (turn, -slide.window_step)])
            place[tap] = Index.sum([(place[tap], 1), (turn, slide.tap_step)])
        if product:
            elements.depth = reduced[len(slides) :]
            # The factors give zero for a window that is not there, unless they lack its axis.
            frame = tuple(max(size, 2) for size in operand.type.shape)
            return elements.within(operand, frame, tuple(place), None, constant(0, home.dtype))
        return elements.or_zero(operand, tuple(place))

    def locate(indices: Indices) -> Indices:
        return views.under_windows(tuple(first_term(indices)), slides)

    how = "maximum" if home.dtype == BOOL else "add"
    terms: Shape = (*(phase.terms for phase in phases), *(summed_sizes(product) if product else ()))
    indices, extents = own_indices(tuple(shape))
    if max(terms) == 1:
        value = term(lowering.elements(extents), indices + (Index(),) * len(terms))
    elif all(slide.stride == 1 for slide in slides):
        no_taps = (Index(),) * len(slides)
        return lowering.reduce(
            home, how, terms, lambda x, at: term(x, at[:rank] + no_taps + at[rank:]), product
        )
    else:  # Only a whole buffer can be a reduction's result. Fusion takes this one away again.
        sums = Buffer(tuple(shape), home.dtype)
        lowering.reduce(sums, how, terms, term, product)
        value = load(Access(sums, indices))
    lowering.steps.append(Stage(extents, [Store(Access(home, locate(indices)), value)]))


def _scatter_taps(lowering: Lowering, node: Node, product: Node) -> None:
    """Add a stage in which, tap after tap, each window adds its term to its place."""
    (operand,), slides, type = node.inputs, node.params["slides"], node.output.type
    shape, starts = list(type.shape), [0] * type.ndim
    for slide in slides:
        starts[slide.axis] = max(slide.low, 0)
        shape[slide.axis] = starts[slide.axis] + max(slide.size, slide.reach - slide.low)
    buffer = Buffer(tuple(shape), type.dtype)
    locate = tuple if buffer.shape == type.shape else partial(views.shifted, offsets=starts)
    lowering.sources[node.output] = Home(buffer, locate)
    _clear(lowering, buffer)

    indices, outer = own_indices(operand.type.shape)
    depth, inner = own_indices(summed_sizes(product), len(outer))
    elements = lowering.elements(outer + inner)
    elements.depth = depth
    total = elements.of(operand, indices)
    total = Expr("reduce", [total], type.dtype, "add") if inner else total
    place = Access(buffer, locate(views.under_windows(indices, slides)))
    store = Store(place, Expr("add", [load(place), total], type.dtype, {}))
    reduced = frozenset(range(len(outer), len(outer + inner)))
    taps = frozenset(x.axis for x in indices[type.ndim :] if x.axis is not None)
    lowering.steps.append(Stage(outer + inner, [store], reduced, ordered=taps))
