"""Split-K and privatisation: give each chunk of a chain its own copy of what all tiles add to.

    for tile: s += sum(x[tile])    becomes    for tile: p[chunk] += sum(x[tile]); s = sum(p)

A scatter's array is copied likewise. The copies are merged in order, so any number of threads
gives the same bits.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...codegen.host import CACHE_LINE
from ...loop_ir.expressions import (
    Access,
    Buffer,
    Expr,
    Index,
    argument,
    constant,
    identity_of,
    load,
    unless_first,
)
from ...loop_ir.stages import Stage, Store, own_indices
from ...loop_ir.steps import Step, all_steps, count_users, map_stages
from .chains import CHUNK, TURN, Chain, form_chains
from .work import Machine

_OWN_CHUNK = Index.of(argument(CHUNK))


def privatise(steps: Sequence[Step], machine: Machine) -> Sequence[Step]:
    """Privatise each chain's totals and scatters, and merge the copies after it."""
    if not any(isinstance(step, Chain) for step in all_steps(steps)):
        return steps
    users, model = count_users(steps), machine.model

    def in_block(steps: Sequence[Step], copies: float = math.inf) -> list[Step]:
        """A long merge is chained in its turn, but only of fewer `copies`, so that this ends."""
        done: list[Step] = []
        for step in steps:
            if not isinstance(step, Chain):
                done.append(step if isinstance(step, Stage) else step.map_blocks(in_block))
                continue
            chain, merges = _privatised(step)
            if machine.work(merges) > model.long_merge * model.fork and chain.chunks < copies:
                merges = in_block(form_chains(merges, machine, users), chain.chunks)
            done += [chain, *merges]
        return done

    return in_block(steps)


def _privatised(chain: Chain) -> tuple[Chain, list[Step]]:
    """Return the chain as it works on private copies, and the stages that merge those."""
    shared = chain.scattered if chain.chunks > 1 else {}
    scattered = {x: PrivateCopies(x, how, chain.chunks) for x, how in shared.items()}
    merges: list[Step] = [copies.added_to_whole() for copies in scattered.values()]

    def on_copies(stage: Stage) -> Stage:
        target = stage.writes[0]
        if stage.tile_axis in stage.reduced:
            copies = PrivateCopies(target, stage.reductions[0].attribute, chain.chunks)
            merges.append(copies.totalled())
            return copies.summed_by(stage)
        return stage.with_accesses(scattered[target].own) if target in scattered else stage

    starts = [[copies.cleared() for copies in scattered.values()]] if scattered else []
    return replace(chain, blocks=[*starts, map_stages(chain.blocks[0], on_copies)]), merges


class PrivateCopies:
    """A copy of `whole` for each chunk, and the stages that use them. It decides nothing."""

    def __init__(self, whole: Buffer, how: str, chunks: int) -> None:
        self.whole, self.how, self.chunks = whole, how, chunks
        self.spacing = -(-CACHE_LINE // whole.nbytes)  # Threads must not write to one cache line.
        order = (0, *(d + 1 for d in whole.order or range(len(whole.shape))))
        self.copies = Buffer((chunks * self.spacing, *whole.shape), whole.dtype, order=order)
        indices, self.extents = own_indices(whole.shape)
        self.element = Access(whole, indices)
        axes = range(len(self.extents))
        self.vector_axis = min(axes, key=self.element.flat().coefficient, default=None)

    def own(self, access: Access, chunk: Index = _OWN_CHUNK) -> Access:
        """Return the access, moved to a chunk's copy if it is to the whole."""
        if access.buffer is not self.whole:
            return access
        place = Index.sum([(chunk, self.spacing)]), *access.indices
        return Access(self.copies, place, access.mask)

    def combined(self, a: Expr, b: Expr) -> Expr:
        return Expr(self.how, [a, b], self.whole.dtype, {})

    def summed_by(self, stage: Stage) -> Stage:
        """Return a reduction that adds its tile to the chunk's totals, or starts them."""
        ((access, total),) = stage.stores
        so_far = unless_first(argument(TURN), load(self.own(access)), self.how)
        return replace(stage, stores=[Store(self.own(access), self.combined(so_far, total))])

    def totalled(self) -> Stage:
        """Return a stage that reduces the chunks' totals into the whole."""
        chunk = len(self.extents)
        term = load(self.own(self.element, Index.of(chunk)))
        store = Store(self.element, Expr("reduce", [term], self.whole.dtype, self.how))
        return Stage((*self.extents, self.chunks), [store], frozenset({chunk}), self.vector_axis)

    def cleared(self) -> Stage:
        """Return a stage that fills a chunk's copy with the operation's identity."""
        dtype = self.whole.dtype
        # Only -0.0 leaves every float as it is.
        is_float_sum = self.how == "add" and dtype.kind == "f"
        start = constant(-0.0 if is_float_sum else identity_of(self.how, dtype), dtype)
        store = Store(self.own(self.element), start)
        return Stage(self.extents, [store], vector_axis=self.vector_axis)

    def added_to_whole(self) -> Stage:
        """Return a stage that merges the copies term by term: a reduction would lose a -0.0."""
        total = load(self.element)
        for chunk in range(self.chunks):
            total = self.combined(total, load(self.own(self.element, Index((), chunk))))
        return Stage(self.extents, [Store(self.element, total)], vector_axis=self.vector_axis)
