"""The cotangents that a loop carries backwards: those of its carry, and totals for its consts."""

from collections.abc import Sequence

from tracer.core.array import Array
from tracer.core.graph import Graph, Type
from tracer.primitives.cotangent import Cotangent
from tracer.transforms.reverse import Cotangents, Take, conformed, outline, passing_on, pull_back


class Backward:
    """The transpose of a body, whose inputs are `consts` consts, a carry, and perhaps rows.

    `operands` stand for those inputs, with a type for each linear one, and `rows` for the
    cotangents of the outputs after the carry. The loop that runs backwards begins from `start`.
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
        """The state before a step, given that after it, and the cotangents of its rows."""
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
        """`start`, able to hold `later` too. It is the same object if it can already."""
        if start is None and later is None:
            return None
        is_masked = any(x is None or x.mask is not None for x in (start, later))
        if start and is_masked == (start.mask is not None):
            return start
        return conformed(start, is_masked, later.level if later else None, type)
