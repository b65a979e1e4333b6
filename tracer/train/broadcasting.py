"""Finding a loss that broadcasts one example against another by accident.

    mean((outputs - targets) ** 2)      with outputs f32[n,1] and targets f32[n]

The difference is an f32[n,n], so every output is drawn towards the mean of the targets. NumPy's
rules allow this, and only `fit` and `evaluate` know that both first axes count the examples.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tracer import tree
from tracer.core.graph import Graph, Type, Var
from tracer.primitives import Elementwise
from tracer.train.tasks import Function
from tracer.transforms.arguments import Arguments
from tracer.transforms.inspection import ShapeDtypeStruct, described_inputs
from tracer.transforms.staging import stage

Sources = frozenset[Var]
"""The arguments of the loss that a value depends on."""

# A loss is unlikely to have a size of its own that is one of these primes.
_TELLING_SIZES = 101, 211, 307


def crossed_operands(scorer: Function, outputs: Any, targets: Any, size: int) -> list[Type]:
    """Return two operands whose batch axes `scorer` broadcasts against each other, if any.

    `outputs` and `targets` describe a batch of `size` examples.
    """
    found = next(_crossings(_traced(scorer, (outputs, targets)), size), None) if size > 1 else None
    if found is None:
        return []
    # Another axis may be as long as the batch, so a batch of another size has the last word.
    sizes = {n for leaf in tree.leaves((outputs, targets)) for n in leaf.shape}
    other = next((n for n in _TELLING_SIZES if n not in sizes), size)

    def resized(x: ShapeDtypeStruct) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((other, *x.shape[1:]), x.dtype) if x.shape[:1] == (size,) else x

    try:
        graph = _traced(scorer, tree.map(resized, (outputs, targets)))
    except Exception:  # Its shapes agree only for this size of batch, which confirms the finding.
        return found
    is_confirmed = any(other not in wide.shape[1:] for wide, _ in _crossings(graph, other))
    return found if is_confirmed else []


def _traced(scorer: Function, shapes: tuple[Any, Any]) -> Graph:
    arguments = Arguments("eval_shape", scorer, shapes, {})
    return stage(arguments, described_inputs(arguments)).graph


def _crossings(
    graph: Graph, size: int, given: Sequence[Sources] | None = None
) -> Iterator[list[Type]]:
    """Yield each pair of operands of which broadcasting moves only the second's batch axis."""
    if given is None:
        given = [frozenset([var]) for var in graph.inputs]
    # A subgraph's inputs are the last operands of its node, after a `cond`'s index.
    sources = dict(zip(reversed(graph.inputs), reversed(given), strict=False))

    def origin(var: Var) -> tuple[Var, bool]:
        """Return a value as it was before broadcasting, and whether its first axis has moved."""
        node = graph.producers.get(var)
        if node is None or node.primitive.name != "broadcast":
            return var, False
        return node.inputs[0], node.params["axes"][:1] != (0,)

    def is_batch(var: Var) -> bool:
        return var.type.shape[:1] == (size,) and bool(sources.get(var))

    for node in graph.nodes:
        read = [sources.get(var, frozenset()) for var in node.inputs]
        sources |= dict.fromkeys(node.outputs, frozenset().union(*read))
        for subgraph in node.subgraphs:
            yield from _crossings(subgraph, size, read)
        if not isinstance(node.primitive, Elementwise):
            continue
        batches = [origin(var) for var in node.inputs if is_batch(origin(var)[0])]
        for (wide, wide_moved), (narrow, narrow_moved) in itertools.permutations(batches, 2):
            # A loss means to compare all pairs if it adds an axis itself, as `x[:, None]` does,
            # or if both operands come from the same arguments.
            is_meant = sources[wide] == sources[narrow] or all(
                wide.type.ndim > source.type.ndim for source in sources[wide]
            )
            if narrow_moved and not wide_moved and not is_meant:
                yield [wide.type, narrow.type]
