"""The pattern matcher of every graph rewrite: Python's `match`, over `Term`s.

    match term(x):
        case Term(prim.neg, [Term(prim.neg, [y])]):
            return y
        case Term(prim.reduce_sum, [y], {"axes": axes}): ...
        case Term(kind=Kind.VIEW) | Term(number=1): ...

A primitive with a function to call it, such as `dot`, is matched by its object, `dot_p`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.graph import Var
from tracer.core.primitive import Kind, Primitive, Rule
from tracer.core.tracing import Trace, Tracer, same
from tracer.primitives.views import Axes, inverse

Function = TypeVar("Function", bound=Rule)


class Term(Tracer):
    """A traced array that shows the `node` that made it, in the trace `maker`. An input has none.

    Its operands are terms too, so patterns nest, and what they capture can be computed with.
    """

    __slots__ = ("_operands", "kind", "maker", "node", "params", "primitive")
    __match_args__ = ("primitive", "operands", "params")

    def __init__(self, trace: Trace, var: Var) -> None:
        self.owner, self.variable, self.weak = trace, var, False
        self.shape, self.dtype = self.type = var.type
        while var in trace.captures and isinstance(outer := trace.captures[var], Tracer):
            trace, var = outer.owner, outer.variable
        self._show(trace.producers.get(var), trace)

    def _show(self, node: Any, maker: Trace) -> None:
        self.node, self.maker = node, maker
        self.primitive: Primitive | None = node and node.primitive
        self.kind: Kind | None = node and node.primitive.kind
        self.params: dict[str, Any] = node.params if node else {}
        self._operands: list[Any] | None = None if node else []

    def _operand(self, var: Var) -> Term:
        return Term(self.maker, var)

    @property
    def operands(self) -> list[Self]:
        if self._operands is None:
            self._operands = list(map(self._operand, self.node.inputs))
        return self._operands

    @property
    def number(self) -> Any:
        """Return the Python number that fills the array, or None if none is known to."""
        x, dtypes = self, []
        while x.kind is Kind.VIEW or x.primitive is prim.convert:
            dtypes.append(x.dtype)
            (x,) = x.operands
        if x.primitive is not prim.constant or (value := x.params["value"]).size != 1:
            return None
        for dtype in reversed(dtypes):
            value = value.astype(dtype, copy=False)
        return value.item()


def term(x: Array | None) -> Term | None:
    """Return `x` as a subject for `match`. What is not traced gives None, and matches no `Term`."""
    if type(x) is Term:
        return x
    return Term(x.owner, x.variable) if isinstance(x, Tracer) else None


class Rules:
    """The rewrite rules of one pass, each filed under the root of its pattern.

    A rule takes `(*operands, **params)`, and gives the replacement or None. One that is filed
    under a `Kind` takes the primitive first.
    """

    def __init__(self) -> None:
        self._rules: list[tuple[Primitive | Kind, Rule]] = []

    def on(self, *roots: Primitive | Kind) -> Callable[[Function], Function]:
        def register(rule: Function) -> Function:
            self._rules += [(root, rule) for root in roots]
            return rule

        return register

    def of(self, primitive: Primitive) -> list[Rule]:
        """Return the rules for `primitive`, in the order of their definitions."""
        return [
            rule if root is primitive else functools.partial(rule, primitive)
            for root, rule in self._rules
            if root is primitive or root is primitive.kind
        ]


class Factor(NamedTuple):
    """An array with a label for each of its axes, as in an einsum."""

    array: Array
    labels: Axes


def squeezed(x: Array) -> tuple[Array, Axes]:
    """Return `x` without its axes of size 1, and the axes that remain."""
    axes = tuple(axis for axis, size in enumerate(x.shape) if size != 1)
    return prim.reshape(x, [x.shape[axis] for axis in axes]), axes


def unbroadcast(x: Array) -> tuple[Array, Axes]:
    """Return the array of which `x` is a broadcast, and the axes of `x` along which that lies."""
    match term(x):
        case Term(prim.broadcast_p, [source], {"axes": axes}):
            return source, axes
        case Term(prim.reshape_p | prim.constant):
            return squeezed(x)
    return x, tuple(range(x.ndim))


def without_views(x: Array, labels: Sequence[int] | None = None) -> Factor:
    """Strip broadcasts, transposes and axes of size 1. The labels default to the axes of `x`."""
    labels = range(x.ndim) if labels is None else labels
    source: Array
    while True:
        match term(x):
            case Term(prim.transpose_p, [transposed], {"permutation": permutation}):
                source, axes = transposed, inverse(permutation)
            case Term(prim.broadcast_p, [repeated], {"axes": axes}):
                source = repeated
            case _:
                source, axes = squeezed(x)
        if same(source, x):
            return Factor(x, tuple(labels))
        x, labels = source, [labels[axis] for axis in axes]
