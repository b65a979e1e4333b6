"""A stage is one loop nest: axes, and what to store at each point. Its schedule says how to run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from tracer.core.dtypes import short_name
from tracer.core.graph import Node, Shape

from .expressions import (
    AFTER_REDUCTION,
    Access,
    Buffer,
    Expr,
    Index,
    factors_of,
    load,
    position,
    walk,
)


class Store(NamedTuple):
    """A store of a reduction's total runs once for each total, any other at every point."""

    access: Access
    value: Expr

    @property
    def operands(self) -> list[Expr]:
        return [*self.access.operands, self.value]

    @property
    def is_late(self) -> bool:
        return self.value.axes == AFTER_REDUCTION


@dataclass(eq=False)
class Stage:
    """A loop nest in which, at each point, everything is loaded before anything is stored."""

    extents: Shape
    stores: Sequence[Store]
    reduced: frozenset[int] = frozenset()
    vector_axis: int | None = None
    tile_axis: int | None = None
    outer_tile_axes: frozenset[int] = frozenset()
    """Axes that the tiles run on through, once `tile_axis` ends."""
    ordered: frozenset[int] = frozenset()
    """The axes along which two points may store to one element, so that they run in turn."""
    allows_tf32: bool = False
    origins: tuple[Node, ...] = ()
    """The nodes that it was lowered from, apart from those inlined. Only reports use them."""
    schedule: Any = None
    """The target's own `Schedule`, which passes choose, generators obey and `str` shows."""

    @cached_property
    def exprs(self) -> list[Expr]:
        return list(walk(operand for store in self.stores for operand in store.operands))

    @cached_property
    def body(self) -> list[Expr]:
        """The expressions that are computed at every point."""
        early = [x for store in self.early_stores for x in store.operands]
        return list(walk([*(total.operands[0] for total in self.reductions), *early]))

    @cached_property
    def early_stores(self) -> list[Store]:
        return [store for store in self.stores if not store.is_late]

    @cached_property
    def terms(self) -> dict[Expr, Sequence[Expr]]:
        """What each reduction takes at a point, which for a sum of products is the factors."""
        return {total: factors_of(total) for total in self.reductions}

    @cached_property
    def generated_body(self) -> list[Expr]:
        """The expressions of `body`, without the products that sums take in a multiply-add."""
        stored = [x for store in self.early_stores for x in store.operands]
        return list(walk([*(x for factors in self.terms.values() for x in factors), *stored]))

    @cached_property
    def epilogue(self) -> list[Expr]:
        """The expressions that are computed once for each total."""
        late = [x for store in self.stores if store.is_late for x in store.operands]
        return list(walk(late, without=self.reductions))

    @cached_property
    def loads(self) -> list[Access]:
        return list(dict.fromkeys(expr.attribute for expr in self.exprs if expr.op == "load"))

    @cached_property
    def accesses(self) -> list[Access]:
        return [*self.loads, *(store.access for store in self.stores)]

    @cached_property
    def reductions(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "reduce"]

    @cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(access.buffer for access in self.loads))

    @cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(store.access.buffer for store in self.stores))

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(access.buffer for access in self.accesses))

    @property
    def unchanging(self) -> frozenset[Buffer]:
        """The buffers whose memory this stage does not write."""
        written = {buffer.storage for buffer in self.writes}
        return frozenset(buffer for buffer in self.reads if buffer.storage not in written)

    @cached_property
    def arguments(self) -> list[str]:
        return list(dict.fromkeys(expr.attribute for expr in self.exprs if expr.op == "argument"))

    @property
    def parallel(self) -> list[int]:
        return [axis for axis in range(len(self.extents)) if axis not in self.reduced]

    @property
    def volume(self) -> int:
        return math.prod(self.extents)

    @property
    def totals(self) -> int:
        return self.points(AFTER_REDUCTION)

    def points(self, axes: int) -> int:
        """Count the different values that an expression with these axes takes."""
        counted = self.parallel if axes == AFTER_REDUCTION else range(len(self.extents))
        return math.prod([self.extents[axis] for axis in counted if axes >> axis & 1])

    @cached_property
    def factors(self) -> tuple[Expr, ...]:
        """The two values that a matmul multiplies, each many times. Other stages have none."""
        if len(self.reductions) == 1 and (term := self.reductions[0].operands[0]).op == "mul":
            a, b = term.operands
            reduced = sum(1 << axis for axis in self.reduced)
            if a.axes & ~b.axes & ~reduced and b.axes & ~a.axes & ~reduced:
                return a, b
        return ()

    @cached_property
    def copied(self) -> Buffer | None:
        """The source, if all that this stage does is copy one whole buffer to another."""
        access, value = self.stores[0]
        if len(self.stores) == 1 and value.op == "load" and self.covers(access):
            source: Access = value.attribute
            if source.is_same_element(access):
                return source.buffer
        return None

    @cached_property
    def combiner(self) -> str | None:
        """The operation, if this stage only combines values into a buffer, in any order."""
        (access, value), *others = self.stores
        if others or self.reduced or value.op not in ("add", "maximum", "minimum"):
            return None
        old, new = value.operands
        others_read = [x.attribute.buffer for x in walk([new, *access.operands]) if x.op == "load"]
        is_update = old.op == "load" and old.attribute == access
        return value.op if is_update and access.buffer not in others_read else None

    def covers(self, access: Access) -> bool:
        """Tell whether a store, with any to other parts of its buffer, writes each element once."""
        parts = {x.access for x in self.stores if x.access.buffer is access.buffer}
        is_static = not self.ordered and not any(part.operands for part in parts)
        written = sum(self.points(part.axes) for part in parts)
        return is_static and written == math.prod(access.buffer.shape)

    def overwrites_safely(self, access: Access) -> bool:
        """Tell whether a load would be right if its buffer were the one that the stage writes."""
        if self.stores[0].access.mask is None:
            access = access._replace(mask=None)
        is_stored = any(access.is_same_element(store.access) for store in self.stores)
        return is_stored and not self.reduced and not self.ordered

    def with_accesses(self, change: Callable[[Access], Access]) -> Stage:
        return replace(self, stores=rewrite(self, on_access=change))

    def __repr__(self) -> str:
        return describe(self, repr)


def own_indices(shape: Shape, first: int = 0) -> tuple[tuple[Index, ...], Shape]:
    """Return indices that cover `shape`, and their extents: an axis for each size but 1."""
    extents = tuple(size for size in shape if size != 1)
    axes = iter(range(first, first + len(extents)))
    return tuple(Index() if size == 1 else Index.of(next(axes)) for size in shape), extents


def map_stage(target: Buffer, element: Callable[[tuple[Index, ...]], Expr]) -> Stage:
    indices, extents = own_indices(target.shape)
    return Stage(extents, [Store(Access(target, indices), element(indices))])


def copy_stage(source: Buffer, target: Buffer) -> Stage:
    return map_stage(target, lambda indices: load(Access(source, indices)))


def rewrite(
    stage: Stage,
    axes: Mapping[int, Index] | None = None,
    on_access: Callable[[Access], Access] = lambda access: access,
    known: Mapping[Access, Expr] | None = None,
    replaced: Mapping[Expr, Expr] | None = None,
    shared: Iterable[Expr] = (),
) -> list[Store]:
    """Return the stage's stores, with `axes` substituted and then each access passed through
    `on_access`. A load that is then `known` is replaced by that value, and an expression
    that is `replaced` by that one, as it stands. One that equals any of `shared` becomes it."""
    new: dict[Expr, Expr] = {}
    indices: dict[Index, Index] = {}
    loaded = dict(known or {})
    equal = {expr.key(): expr for expr in shared}

    def unique(expr: Expr) -> Expr:
        return equal.get(expr.key(), expr) if equal else expr

    def term_of(term: int | Expr) -> Index:
        if isinstance(term, Expr):
            return Index.of(new[term])
        return axes[term] if axes and term in axes else Index.of(term)

    def index_of(index: Index) -> Index:
        if index not in indices:  # Most accesses of a stage have the same few.
            parts = [(term_of(term), scale) for term, scale in index.terms]
            indices[index] = Index.sum(parts, index.offset)
        return indices[index]

    def access_of(access: Access) -> Access:
        place = tuple(map(index_of, access.indices))
        return on_access(Access(access.buffer, place, access.mask and new[access.mask]))

    for expr in stage.exprs:
        if replaced and expr in replaced:
            new[expr] = replaced[expr]
        elif expr.op == "load":
            access = access_of(expr.attribute)
            if access not in loaded:
                loaded[access] = unique(load(access))
            new[expr] = loaded[access]
        elif expr.op == "position":
            new[expr] = unique(position(index_of(expr.attribute), expr.dtype))
        elif expr.operands:
            operands = [new[x] for x in expr.operands]
            new[expr] = unique(Expr(expr.op, operands, expr.dtype, expr.attribute))
        else:
            new[expr] = unique(expr)
    return [Store(access_of(access), new[value]) for access, value in stage.stores]


def describe(stage: Stage, name_of: Callable[[Buffer], str]) -> str:
    """Print all that a stage does, so that stages with one description can share their code."""
    names = {expr: f"e{number}" for number, expr in enumerate(stage.exprs)}

    def show_index(index: Index) -> str:
        terms = [
            ("" if scale == 1 else f"{scale}*") + (f"i{x}" if isinstance(x, int) else names[x])
            for x, scale in index.terms
        ]
        return " + ".join(terms + [str(index.offset)] * bool(index.offset or not terms))

    def show_access(access: Access) -> str:
        mask = f" if {names[access.mask]}" if access.mask else ""
        return f"{name_of(access.buffer)}[{', '.join(map(show_index, access.indices))}]{mask}"

    def show(expr: Expr) -> str:
        if expr.op in ("load", "position"):
            return (show_access if expr.op == "load" else show_index)(expr.attribute)
        arguments: Iterable[str] = [names[x] for x in expr.operands]
        details = [] if expr.attribute == {} else [str(expr.attribute)]
        return f"{expr.op}({', '.join([*arguments, *details])})"

    def show_loop(axis: int) -> str:
        kinds = {"reduce": stage.reduced, "ordered": stage.ordered, "vector": [stage.vector_axis]}
        words = [kind for kind, axes in kinds.items() if axis in axes]
        return " ".join([*words, f"i{axis} < {stage.extents[axis]}"])

    loops = map(show_loop, range(len(stage.extents)))
    lines = [f"{names[expr]}: {short_name(expr.dtype)} = {show(expr)}" for expr in stage.exprs]
    lines += [f"{show_access(a)} = {names[value]}" for a, value in stage.stores]
    return "\n  ".join([f"for {', '.join(loops)}:", *lines])
