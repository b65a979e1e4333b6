"""Copy coalescing: give a copy's two buffers one memory, unless their live ranges interfere.

    y = copy(x); y[i] = v           x[i] = v, if x is dead afterwards
    repeat: n = c + 1; c = copy(n)  repeat: c = c + 1

This is what updates a loop's carry and a scatter's operand in place.
"""

from collections import defaultdict
from collections.abc import Sequence

from ..loop_ir.cost_model import LoopCosts
from ..loop_ir.expressions import Buffer, Role
from ..loop_ir.stages import Stage
from ..loop_ir.steps import Branch, Repeat, Step, While, all_stages, all_steps, own_buffers


def coalesce(
    steps: Sequence[Step], results: Sequence[Buffer], costs: LoopCosts, may_swap: bool = True
) -> Sequence[Step]:
    """Remove the copies that can go. A target that `may_swap` double-buffers a loop's others."""
    pinned = {
        x for step in all_steps(steps) if not isinstance(step, Stage) for x in own_buffers(step)
    }

    def may_share(buffer: Buffer) -> bool:
        if buffer.role is Role.RESULT:  # Unlike a temporary, it has a fixed layout and no register.
            return buffer.nbytes >= costs.smallest_coalesced_result
        return buffer.role is Role.TEMPORARY and buffer not in pinned

    copies = [(x.copied, x.writes[0]) for x in _innermost_first(steps) if x.copied]
    copies = [pair for pair in copies if all(map(may_share, pair))]
    if not copies:
        return steps
    loops = [step for step in steps if may_swap and isinstance(step, Repeat | While)]
    repeated = {(stage.copied, stage.writes[0]) for stage in all_stages(loops)}
    liveness = _Liveness({buffer for pair in copies for buffer in pair})
    liveness.before(steps, liveness.tracked.intersection(results))

    shared = {buffer: [buffer] for buffer in liveness.tracked}
    # A loop's copy that stays can become a swap, but only of memory that is ours to move.
    stay_ours: set[Buffer] = set()
    for source, target in copies:
        a, b = sorted((shared[source], shared[target]), key=len)
        has_result = Role.RESULT in (a[0].role, b[0].role)
        if a is b or a[0].role is b[0].role is Role.RESULT:
            continue
        if any(shared[other] is b for buffer in a for other in liveness.interference[buffer]):
            stay_ours.update([source, target] if (source, target) in repeated else ())
        elif not has_result or stay_ours.isdisjoint([*a, *b]):
            place = 0 if a[0].role is Role.RESULT else len(b)
            b[place:place] = a
            shared.update(dict.fromkeys(a, b))
    return _rename(steps, {buffer: group[0] for buffer, group in shared.items()})


def _innermost_first(steps: Sequence[Step]) -> list[Stage]:
    """Return the stages, innermost first, since a copy in a loop has the first claim to go."""
    nested = [step for step in steps if not isinstance(step, Stage)]
    inner = [x for step in nested for block in step.blocks for x in _innermost_first(block)]
    return inner + [step for step in steps if isinstance(step, Stage)]


class _Liveness:
    """This backward liveness analysis builds the interference graph of the `tracked` buffers."""

    def __init__(self, tracked: set[Buffer]) -> None:
        self.tracked = tracked
        self.interference: dict[Buffer, set[Buffer]] = defaultdict(set)

    def before(self, steps: Sequence[Step], live: set[Buffer]) -> set[Buffer]:
        """Return what is live before `steps`, given what is live after them."""
        live = set(live)
        for step in reversed(steps):
            if isinstance(step, Stage):
                self.step_back(step, live)
            elif isinstance(step, Branch):
                live = set().union(*[self.before(block, live) for block in step.blocks])
            else:  # A loop may stop after any block, or go round again.
                body = [x for block in step.blocks for x in block]
                live |= self.before(body, set())
                after = live
                for block in reversed(step.blocks):
                    after = live | self.before(block, after)
        return live

    def step_back(self, stage: Stage, live: set[Buffer]) -> None:
        """Move `live` to before the stage, and note what its target interferes with."""
        (target,) = stage.writes
        if target in self.tracked:
            others = {buffer for buffer in live if buffer.shape == target.shape}
            others.discard(stage.copied)
            others.update(x.buffer for x in stage.loads if not stage.overwrites_safely(x))
            for other in (others & self.tracked) - {target}:
                self.interference[other].add(target)
                self.interference[target].add(other)
            if stage.covers(stage.stores[0].access):
                live.discard(target)
        live.update(self.tracked.intersection(stage.reads))


def _rename(steps: Sequence[Step], names: dict[Buffer, Buffer]) -> list[Step]:
    renamed: list[Step] = []
    for step in steps:
        if not isinstance(step, Stage):
            step = step.map_blocks(lambda block: _rename(block, names))
        elif any(access.buffer in names for access in step.accesses):
            step = step.with_accesses(lambda x: x._replace(buffer=names.get(x.buffer, x.buffer)))
            if step.copied is step.writes[0]:
                continue
        renamed.append(step)
    return renamed
