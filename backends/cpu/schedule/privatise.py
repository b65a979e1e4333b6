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
    Buffer,
    Index,
    argument,
)
from ...loop_ir.stages import Stage
from ...loop_ir.steps import Step, all_steps, count_users, map_stages
from ...passes.split_reduction import Partials
from .chains import CHUNK, TURN, Chain, form_chains
from .work import Machine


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
    chunk = (Index.of(argument(CHUNK)),)

    def partials_of(whole: Buffer, how: str) -> Partials:
        # Threads must not write to one cache line.
        return Partials(whole, how, (chain.chunks,), chunk, -(-CACHE_LINE // whole.nbytes))

    scattered = {x: partials_of(x, how) for x, how in shared.items()}
    merges: list[Step] = [copies.added_to_whole() for copies in scattered.values()]

    def on_copies(stage: Stage) -> Stage:
        target = stage.writes[0]
        if stage.tile_axis in stage.reduced:
            copies = partials_of(target, stage.reductions[0].attribute)
            merges.append(copies.totalled())
            return copies.summed_by(stage, argument(TURN))
        return stage.with_accesses(scattered[target].own) if target in scattered else stage

    starts = [[copies.cleared() for copies in scattered.values()]] if scattered else []
    return replace(chain, blocks=[*starts, map_stages(chain.blocks[0], on_copies)]), merges
