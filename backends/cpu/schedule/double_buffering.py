"""Exchanges two buffers' memory in place of a copy between them.

A stencil's new grid cannot overwrite the old one, so its loop would end each turn with a copy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...loop_ir.expressions import Buffer, Role
from ...loop_ir.stages import Stage
from ...loop_ir.steps import Control, Step, all_steps, count_users

# A smaller copy takes less time than looking up addresses in each stage that uses them.
_SMALLEST = 4096


@dataclass(eq=False, kw_only=True)
class Swap(Control):
    """Its two results take each other's memory."""


def with_swaps(block: Sequence[Step], users: Mapping[Buffer, int]) -> list[Step]:
    """A loop's block, with a swap for each copy of a temporary that is then dead."""
    own = count_users(block)
    is_needed = {buffer: count < users[buffer] for buffer, count in own.items()}
    steps = list(block)
    for time, step in reversed([*enumerate(block)]):
        if isinstance(step, Stage):
            source, (target,) = step.copied, step.writes
            if source and not is_needed[source.storage] and _are_alike(source, target):
                steps[time] = Swap(
                    operands=[source], results=[source, target], origins=step.origins
                )
            is_needed[target.storage] = not step.covers(step.stores[0].access)
        else:
            is_needed |= {buffer.storage: True for buffer in step.writes}
        is_needed |= {buffer.storage: True for buffer in step.reads}
    return steps


def _are_alike(a: Buffer, b: Buffer) -> bool:
    are_ours = a.role is b.role is Role.TEMPORARY
    return are_ours and a.nbytes >= _SMALLEST and a.strides() == b.strides()


def swapped_groups(steps: Sequence[Step]) -> dict[Buffer, list[Buffer]]:
    """For each buffer that moves, all those whose memory it may come to have."""
    groups: dict[Buffer, list[Buffer]] = {}
    for step in all_steps(steps):
        if isinstance(step, Swap):
            group = list(dict.fromkeys(y for x in step.results for y in groups.get(x, [x])))
            groups |= dict.fromkeys(group, group)
    return groups
