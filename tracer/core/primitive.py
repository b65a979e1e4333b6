"""`Primitive`: an operation of the graph, together with all of its rules."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracer.core.errors import is_internal
from tracer.core.graph import Type

Rule = Callable[..., Any]

REGISTRY: dict[str, Primitive] = {}


class Kind(enum.Enum):
    """What a pass may assume of a primitive without knowing which one it is."""

    GENERATOR = enum.auto()
    """It has no operands: `constant` and `iota`."""
    ELEMENTWISE = enum.auto()
    """Each element of the result depends on the same element of each operand."""
    VIEW = enum.auto()
    """It reads its one operand through an affine index, as `transpose` and `slice` do."""
    MOVEMENT = enum.auto()
    """It moves elements in a way that no view can, as `concatenate` and `gather` do."""
    REDUCTION = enum.auto()
    """It combines the elements of its one operand along `axes`."""
    PRODUCT = enum.auto()
    """It sums products of its two operands: `dot` and `convolve`."""
    ALGORITHM = enum.auto()
    """It expands into loops before it is compiled, as `sort` does."""
    LIBRARY = enum.auto()
    """A native routine computes it, as for a factorisation."""
    MARKER = enum.auto()
    """It guides differentiation, and gives way to plain arithmetic before it is compiled."""
    CALL = enum.auto()
    """It holds a graph that runs once, and is inlined before it is compiled."""
    CONTROL_FLOW = enum.auto()
    """It holds graphs that run any number of times: `scan`, `while` and `cond`."""
    EXTERNAL = enum.auto()
    """It leaves the program, to call Python, to raise an error or to send a message."""


@dataclass(eq=False, repr=False)
class Primitive:
    """An operation. Every rule takes the node's parameters, which are hashable, by keyword."""

    name: str
    kind: Kind = field(kw_only=True)
    infer: Rule
    """`(*types) -> Type`, which raises if the operands do not fit."""
    evaluate: Rule
    """`(*NumPy arrays) -> NumPy array`, which never writes to its operands."""
    jvp: Rule | None = None
    """`(primals, tangents) -> (result, tangent)`, where a tangent of None is zero."""
    batch: Rule | None = None
    """`(operands, batched) -> result`, where the batch axis of a batched value is its first.

    A result that all examples share has no such axis. With `multiple_results` the rule gives the
    results and which of them are batched.
    """
    transpose: Rule | None = None
    """`(cotangent, operands) -> cotangents`, for a primitive that is linear in some operands.

    Those operands are given as their `Type`, and the others get a cotangent of None.
    """
    split: Rule | None = None
    """`(operands, unknown) -> (results, unknown)`, as two nodes, of which one needs no unknowns.

    A primitive needs this if its `jvp` mixes values and tangents in one node.
    """
    keep: Rule | None = None
    """`(used results) -> those, and any that they need`, as one carry of a loop needs another."""
    prune: Rule | None = None
    """`(used results) -> (parameters, used operands)`, to compute only some of the results."""
    simplify: Rule | None = None
    """`(operands) -> results` from plainer primitives, or None. It replaces the passes' rules."""
    accumulates: bool = False
    """Whether `transpose` also gets a `Take`, so that a sparse share costs no pass over zeros."""
    body: Rule | None = None
    """`() -> Graph`, which takes the node's place once all differentiation is over."""
    expand: Rule | None = None
    """`(*operands, platform) -> result` from other primitives, to compile for "cpu" or "gpu".

    It gives None where that platform's back end runs the node itself.
    """
    evaluates_arrays: bool = False
    """Whether `evaluate` takes and gives `Array`s instead, and so chooses its own device."""
    multiple_results: bool = False
    """Whether it can have other than one result, so that its rules give sequences."""
    has_effects: bool = False
    repeated: Primitive | None = None
    """For one with effects and results, its twin that runs again only if those are needed."""

    def __post_init__(self) -> None:
        REGISTRY[self.name] = self
        # The name of any other does not tell another process what its rules are.
        self.is_built_in = is_internal(sys._getframe(2))

    @property
    def holds_graphs(self) -> bool:
        return self.kind is Kind.CALL or self.kind is Kind.CONTROL_FLOW

    @property
    def is_control_flow(self) -> bool:
        return self.kind is Kind.CONTROL_FLOW

    @property
    def is_opaque(self) -> bool:
        """Whether it is more than arithmetic: it may fail, never end, or stand as a barrier."""
        return self.holds_graphs or self.kind in (Kind.LIBRARY, Kind.MARKER, Kind.EXTERNAL)

    def result_types(self, operands: Sequence[Type], params: dict[str, Any]) -> Sequence[Type]:
        return self.as_results(self.infer(*operands, **params))

    def as_results(self, result: Any) -> tuple[Any, ...]:
        """Return what one of its rules gave as a tuple, with an item for each result."""
        return tuple(result) if self.multiple_results else (result,)

    def __repr__(self) -> str:
        return self.name
