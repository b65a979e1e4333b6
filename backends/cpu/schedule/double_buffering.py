"""Double buffering: in a loop, exchange two buffers' memory in place of a copy between them.

    repeat: new = stencil(old); old = new    becomes    repeat: new = stencil(old); swap(old, new)

A stencil's new grid cannot overwrite the old one, so each turn would otherwise end with a copy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...loop_ir.expressions import Buffer, Role
from ...loop_ir.stages import Stage
from ...loop_ir.steps import Control, Repeat, Step, While, all_steps, count_users
from ..cost_model import CostModel


@dataclass(eq=False, kw_only=True)
class Swap(Control):
    """Gives each of its two results the other's memory, in place of the stage `copy`."""

    copy: Stage


def double_buffer(steps: Sequence[Step], model: CostModel) -> Sequence[Step]:
    """Put a swap in place of each copy in a loop whose source is a temporary that is then dead."""
    if not any(isinstance(step, Repeat | While) for step in all_steps(steps)):
        return steps
    users = count_users(steps)

    def visit(step: Step) -> Step:
        if isinstance(step, Repeat | While):
            step = step.map_blocks(lambda block: _with_swaps(block, users, model))
        return step if isinstance(step, Stage) else step.map_blocks(lambda x: [*map(visit, x)])

    return [*map(visit, steps)]


def _with_swaps(block: Sequence[Step], users: Mapping[Buffer, int], model: CostModel) -> list[Step]:
    """Return a loop's block with its swaps, which a backward liveness analysis finds."""
    is_live = {buffer: count < users[buffer] for buffer, count in count_users(block).items()}
    steps = list(block)
    for time, step in reversed([*enumerate(block)]):
        if isinstance(step, Stage):
            source, (target,) = step.copied, step.writes
            if source and not is_live[source.storage] and _can_swap(source, target, model):
                both = [source, target]
                steps[time] = Swap(operands=[source], results=both, origins=step.origins, copy=step)
            is_live[target.storage] = not step.covers(step.stores[0].access)
        else:
            is_live |= {buffer.storage: True for buffer in step.writes}
        is_live |= {buffer.storage: True for buffer in step.reads}
    return steps


def _can_swap(a: Buffer, b: Buffer, model: CostModel) -> bool:
    are_ours = a.role is b.role is Role.TEMPORARY
    return are_ours and a.nbytes >= model.smallest_swap and a.strides() == b.strides()


def with_copies(step: Step) -> Step:
    """Return a step with copies for the swaps inside it, since a tile cannot swap whole buffers."""
    if isinstance(step, Stage) or not step.blocks:
        return step
    return step.map_blocks(
        lambda block: [x.copy if isinstance(x, Swap) else with_copies(x) for x in block]
    )


def swapped_groups(steps: Sequence[Step]) -> dict[Buffer, list[Buffer]]:
    """Return, for each buffer that is swapped, all those whose memory it may come to have."""
    groups: dict[Buffer, list[Buffer]] = {}
    for step in all_steps(steps):
        if isinstance(step, Swap):
            group = list(dict.fromkeys(y for x in step.results for y in groups.get(x, [x])))
            groups |= dict.fromkeys(group, group)
    return groups
