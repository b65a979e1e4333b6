"""`Loop`: a `scan` node with its operands, taken apart by role."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tracer.control import builders
from tracer.core.array import Array
from tracer.core.graph import Graph, Var
from tracer.transforms.partial import compute

Item = TypeVar("Item")
Values = dict[Var, Array]


class Loop:
    """`consts`, `carry` and `xs` map the inputs of `graph` to the operands that feed them."""

    def __init__(
        self,
        operands: Sequence[Any],
        graph: Graph,
        length: int,
        reverse: bool,
        consts: int,
        carries: int,
    ) -> None:
        self.graph, self.length, self.reverse = graph, length, reverse
        self.carried = range(consts, consts + carries)
        pairs = self.by_role(list(zip(graph.inputs, operands, strict=True)))
        self.consts: Values = dict(pairs[0])
        self.carry: Values = dict(pairs[1])
        self.xs: Values = dict(pairs[2])
        self.updates, self.ys = list(graph.outputs[:carries]), list(graph.outputs[carries:])

    def by_role(self, items: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
        """What belongs to the consts, to the carry and to the xs, of one item for each operand."""
        start, stop = self.carried.start, self.carried.stop
        return list(items[:start]), list(items[start:stop]), list(items[stop:])

    def scan(self, step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any) -> Any:
        """Another loop over the same steps."""
        return builders.scan(step, carry, xs, self.length, self.reverse)

    def run(
        self,
        carry: Values,
        xs: Values,
        ys: Sequence[Var],
        inputs: Callable[[Values], Values] | None = None,
    ) -> tuple[Values, Values]:
        """A loop over part of the body: the last value of each of `carry`, and each of `ys`.

        `xs` may give any variable, for every step. A step knows those rows and the consts, or else
        what `inputs` makes of the rows.
        """
        update_of = dict(zip(self.carry, self.updates, strict=True))
        updates, ys = [update_of[var] for var in carry], list(dict.fromkeys(ys))

        def step(state: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
            values = dict(zip(xs, rows, strict=True))
            values = inputs(values) if inputs else self.consts | values
            values |= zip(carry, state, strict=True)
            results = compute(self.graph, values, [*updates, *ys], effects=True)
            return results[: len(updates)], results[len(updates) :]

        last, stacks = self.scan(step, list(carry.values()), list(xs.values()))
        return dict(zip(carry, last, strict=True)), dict(zip(ys, stacks, strict=True))
