"""Removes a copy by giving its two buffers one memory, if they never hold different live values.

This is what updates a loop's carry and a scatter's operand in place.
"""

from collections import defaultdict
from collections.abc import Sequence

from ..loop_ir.cost_model import LoopCosts
from ..loop_ir.expressions import Buffer, Role
from ..loop_ir.stages import Stage
from ..loop_ir.steps import Branch, Repeat, Step, While, all_stages, all_steps, own_buffers

# A smaller result is cheap to copy at the end, and a temporary may take any layout or a register.
_SMALLEST_RESULT = 32 * 1024


def coalesce(
    steps: Sequence[Step], results: Sequence[Buffer], costs: LoopCosts, may_swap: bool = True
) -> Sequence[Step]:
    pinned = {
        x for step in all_steps(steps) if not isinstance(step, Stage) for x in own_buffers(step)
    }

    def may_share(buffer: Buffer) -> bool:
        is_large_result = buffer.role is Role.RESULT and buffer.nbytes >= _SMALLEST_RESULT
        return is_large_result or (buffer.role is Role.TEMPORARY and buffer not in pinned)

    copies = [(x.copied, x.writes[0]) for x in _innermost_first(steps) if x.copied]
    copies = [pair for pair in copies if all(map(may_share, pair))]
    if not copies:
        return steps
    loops = [step for step in steps if may_swap and isinstance(step, Repeat | While)]
    repeated = {(stage.copied, stage.writes[0]) for stage in all_stages(loops)}
    analysis = _Liveness({buffer for pair in copies for buffer in pair})
    analysis.before(steps, analysis.tracked.intersection(results))

    shared = {buffer: [buffer] for buffer in analysis.tracked}
    # A loop's copy that stays can become a swap, but only of memory that is ours to move.
    stay_ours: set[Buffer] = set()
    for source, target in copies:
        a, b = sorted((shared[source], shared[target]), key=len)
        has_result = Role.RESULT in (a[0].role, b[0].role)
        if a is b or a[0].role is b[0].role is Role.RESULT:
            continue
        if any(shared[other] is b for buffer in a for other in analysis.conflicts[buffer]):
            stay_ours.update([source, target] if (source, target) in repeated else ())
        elif not has_result or stay_ours.isdisjoint([*a, *b]):
            place = 0 if a[0].role is Role.RESULT else len(b)
            b[place:place] = a
            shared.update(dict.fromkeys(a, b))
    return _rename(steps, {buffer: group[0] for buffer, group in shared.items()})


def _innermost_first(steps: Sequence[Step]) -> list[Stage]:
    """A copy in a loop costs more than one outside it, so it has the first claim."""
    nested = [step for step in steps if not isinstance(step, Stage)]
    inner = [x for step in nested for block in step.blocks for x in _innermost_first(block)]
    return inner + [step for step in steps if isinstance(step, Stage)]


class _Liveness:
    def __init__(self, tracked: set[Buffer]) -> None:
        self.tracked = tracked
        self.conflicts: dict[Buffer, set[Buffer]] = defaultdict(set)

    def before(self, steps: Sequence[Step], live: set[Buffer]) -> set[Buffer]:
        """What is live before `steps`, given what is live after them. Notes conflicts too."""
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
        (store,) = stage.stores
        target = store.access.buffer
        if target in self.tracked:
            others = {buffer for buffer in live if buffer.shape == target.shape}
            others.discard(stage.copied)
            others.update(x.buffer for x in stage.loads if not stage.overwrites_safely(x))
            for other in (others & self.tracked) - {target}:
                self.conflicts[other].add(target)
                self.conflicts[target].add(other)
            if stage.covers(store.access):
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
