"""If-conversion (predication): batch a branch or a loop whose examples go different ways.

    vmap of cond(p, f, g, x)        select(p, f(x), g(x))
    vmap of while c(x): x = f(x)    while any(active): x = select(active, f(x), x); active &= c(x)

Plain arithmetic runs on every example, and `select` discards the rest, for derivatives too. Before
anything else, such as a loop, an index check or a product, an inactive example borrows the operands
of an active one. So it ends when that does, raises nothing new, and meets no NaN of its own.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

from tracer import primitives as prim
from tracer.control_flow import builders
from tracer.core.array import Array
from tracer.core.dtypes import INT64
from tracer.core.graph import Graph, Node
from tracer.core.primitive import Primitive
from tracer.core.tracing import apply

# Masking an example of this many elements costs about as much as one step that indexes it.
_LARGEST_MASKED = 64
_VISIBLE_EFFECTS = {"host_effect", "collective", "repeated_collective", "all_examples"}
# `dot` sums over the batch in a weight's gradient, where no mask reaches. The others are dear.
_GUARDED_NAMES = {"dot", "sort", "true_places"}


def _all_nodes(graphs: Sequence[Graph]) -> Iterator[Node]:
    """Yield the nodes at any depth, and those of custom rules that a derivative may bring in."""
    for graph in graphs:
        for node in graph.nodes:
            yield node
            yield from _all_nodes(node.subgraphs)
            if rule := node.params.get("rule"):
                yield from _all_nodes(rule.traced)


def must_serialise(
    graphs: Sequence[Graph], operands: Sequence[Array], batched: Sequence[bool]
) -> bool:
    """Return whether examples run one by one: for visible effects, or to index large arrays."""
    names = {node.primitive.name for node in _all_nodes(graphs)}
    stacks = list(compress(operands, batched))
    is_large = any(x.size > _LARGEST_MASKED * x.shape[0] for x in stacks)
    indexes_large = is_large and not names.isdisjoint(("gather", "scatter"))
    return indexes_large or not names.isdisjoint(_VISIBLE_EFFECTS) or stacks[0].shape[0] == 0


def serialised(
    primitive: Primitive, operands: Sequence[Array], batched: Sequence[bool], **params: Any
) -> Any:
    """Apply `primitive` to one example after another, by a scan, and stack the results."""

    def step(carry: None, rows: list[Array | None]) -> tuple[None, list[Array]]:
        inputs = [x if row is None else row for x, row in zip(operands, rows, strict=True)]
        return None, apply(primitive, inputs, params)

    xs = [x if has_axis else None for x, has_axis in zip(operands, batched, strict=True)]
    return builders.scan(step, None, xs, operands[batched.index(True)].shape[0], False)[1]


def is_plain(graph: Graph) -> bool:
    """Return whether examples that are discarded afterwards can do no harm in `graph`."""
    primitives = {node.primitive for node in graph.nodes}
    return not any(x.is_opaque or x.name in _GUARDED_NAMES for x in primitives)


def where_active(active: Array, x: Array, otherwise: Array) -> Array:
    return prim.select(prim.broadcast(active, x.shape, (0,)), x, otherwise)


def borrowing(active: Array, operands: Sequence[Array], batched: Sequence[bool]) -> list[Array]:
    """Return the operands, with the first active example's in place of each inactive one's."""
    (size,) = active.shape
    lender = prim.reduce_min(prim.select(active, prim.iota(size, INT64), size - 1), (0,))

    def borrow(x: Array) -> Array:
        return where_active(active, x, prim.gather(prim.stop_gradient(x), [lender], (0,), (1,)))

    return [borrow(x) if has_axis else x for x, has_axis in zip(operands, batched, strict=True)]
