"""What the rules of loops share: a `scan` taken apart by role, and a transposed loop body."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tracer.autodiff.partial_eval import compute
from tracer.autodiff.transpose import Cotangents, Take, conformed, outline, passing_on, pull_back
from tracer.control_flow import builders
from tracer.core.array import Array
from tracer.core.graph import Graph, Type, Var
from tracer.primitives.cotangent import Cotangent

Item = TypeVar("Item")
Values = dict[Var, Array]


class Loop:
    """This is a `scan`, whose `consts`, `carry` and `xs` map the body's inputs to its operands."""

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
        """Split one item for each operand into those of the consts, the carry and the xs."""
        start, stop = self.carried.start, self.carried.stop
        return list(items[:start]), list(items[start:stop]), list(items[stop:])

    def scan(self, step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any) -> Any:
        """Record another loop over the same steps."""
        return builders.scan(step, carry, xs, self.length, self.reverse)

    def run(
        self,
        carry: Values,
        xs: Values,
        ys: Sequence[Var],
        inputs: Callable[[Values], Values] | None = None,
    ) -> tuple[Values, Values]:
        """Loop over part of the body, and return the last `carry` and the stacked `ys`.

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


class TransposedBody:
    """This transposes a body whose inputs are `consts` consts, a carry, and perhaps rows.

    `operands` stand for those inputs, with a type for each linear one, and `rows` for the
    cotangents of the outputs after the carry. The backward loop's state is an accumulator for each
    const and then the carry's cotangents, and begins as `start`.
    """

    def __init__(
        self,
        body: Graph,
        consts: int,
        operands: Sequence[Array | Type],
        take: Take,
        carry: Cotangents,
        rows: Cotangents = (),
    ) -> None:
        self._graph, self._consts = passing_on(body, consts), consts
        self._types = body.input_types
        self.start = [
            seed and self._widened(seed.settled(), seed, type)
            for seed, type in zip([*map(take, range(consts)), *carry], self._types, strict=False)
        ]
        # Every step must give what it takes, so make room for whatever any of them may give.
        while True:
            found = outline(self._graph, operands, self._seeds(self.start, rows))
            wider = list(map(self._widened, self.start, found, self._types))
            if wider == self.start:
                break
            self.start = wider

    def step(
        self, operands: Sequence[Array | Type], state: Cotangents, rows: Cotangents = ()
    ) -> tuple[Cotangents, Cotangents]:
        """Return the state before a step, given that after it, and the cotangents of its rows."""
        found = pull_back(self._graph, operands, self._seeds(state, rows))
        columns = zip(found, state, self._types, strict=False)
        return [
            like and conformed(x, like.mask is not None, like.level, type)
            for x, like, type in columns
        ], found[len(state) :]

    def _seeds(self, state: Cotangents, rows: Cotangents) -> Cotangents:
        return [*state[self._consts :], *rows, *state[: self._consts]]

    def _widened(
        self, start: Cotangent | None, later: Cotangent | None, type: Type
    ) -> Cotangent | None:
        """Return `start`, able to hold `later` too. It is the same object if it can already."""
        if start is None and later is None:
            return None
        is_masked = any(x is None or x.mask is not None for x in (start, later))
        if start and is_masked == (start.mask is not None):
            return start
        return conformed(start, is_masked, later.level if later else None, type)
