"""Running a body for a batch in which only some lanes are active.

Plain arithmetic runs on every lane, and `select` discards the rest, for derivatives too. Before
anything else, such as a loop, an index check or a product, an inactive lane borrows the operands of
an active one. So it ends when that does, raises nothing new, and meets no NaN of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress

from tracer import primitives as prim
from tracer.control_flow import builders
from tracer.core.array import Array
from tracer.core.dtypes import INT64
from tracer.core.graph import Graph, Node

# Masking a lane of this many elements costs about as much as one step that indexes it.
_LARGEST_MASKED = 64
_SHOWING = ("host_effect", "collective", "repeated_collective")


def _all_nodes(graphs: Sequence[Graph]) -> Iterator[Node]:
    """The nodes at any depth, and in the custom rules that a derivative may put in their place."""
    for graph in graphs:
        for node in graph.nodes:
            yield node
            yield from _all_nodes(node.subgraphs)
            if rule := node.params.get("rule"):
                yield from _all_nodes(rule.traced)


def _indexes(graphs: Sequence[Graph]) -> bool:
    return any(node.primitive.name in ("gather", "scatter") for node in _all_nodes(graphs))


def must_take_turns(
    graphs: Sequence[Graph], operands: Sequence[Array], batched: Sequence[bool]
) -> bool:
    """Whether the lanes run one by one: for effects that show, or to index large arrays cheaply."""
    if any(node.primitive.name in _SHOWING for node in _all_nodes(graphs)):
        return True
    lanes = list(compress(operands, batched))
    is_large = any(x.size > _LARGEST_MASKED * x.shape[0] for x in lanes)
    return (is_large and _indexes(graphs)) or lanes[0].shape[0] == 0


def in_turn(
    function: Callable[[list[Array]], list[Array]],
    operands: Sequence[Array],
    batched: Sequence[bool],
) -> list[Array]:
    """`function` of each lane's operands, stacked."""

    def step(carry: None, rows: list[Array | None]) -> tuple[None, list[Array]]:
        return None, function([x if y is None else y for x, y in zip(operands, rows, strict=True)])

    xs = [x if has_axis else None for x, has_axis in zip(operands, batched, strict=True)]
    results: list[Array]
    _, results = builders.scan(step, None, xs, operands[batched.index(True)].shape[0], False)
    return results


def is_plain(graph: Graph) -> bool:
    """Whether lanes that are discarded afterwards can do no harm in `graph`."""
    # A product sums over the lanes in a weight's gradient, where no mask reaches.
    return not any(x.primitive.multiple_results or x.primitive.name == "dot" for x in graph.nodes)


def where_active(active: Array, x: Array, otherwise: Array) -> Array:
    return prim.select(prim.broadcast(active, x.shape, (0,)), x, otherwise)


def borrowing(active: Array, operands: Sequence[Array], batched: Sequence[bool]) -> list[Array]:
    """The operands, with those of the first active lane in place of each inactive lane's."""
    (size,) = active.shape
    lender = prim.reduce_min(prim.select(active, prim.iota(size, INT64), size - 1), (0,))

    def borrow(x: Array) -> Array:
        return where_active(active, x, prim.gather(prim.stop_gradient(x), [lender], (0,), (1,)))

    return [borrow(x) if has_axis else x for x, has_axis in zip(operands, batched, strict=True)]
