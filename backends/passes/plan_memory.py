"""Memory planning: let buffers whose live ranges do not overlap share memory.

a = f(x); b = g(a); c = h(b)        in the arena, c takes the offset of a, which is dead
y = x + 1, where x is donated       y overwrites x (buffer donation)
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..loop_ir.expressions import Buffer
from ..loop_ir.stages import Stage
from ..loop_ir.steps import Control, Step, can_fail, count_users, own_buffers

ALIGNMENT = 64


def overwrite_inputs(
    steps: Sequence[Step], donated: Sequence[Buffer], results: Sequence[Buffer]
) -> list[Step]:
    """Let each result overwrite a donated input of its type that is dead once it is written.

    A failed call must lose nothing, so every step that can fail counts as reading them all.
    """
    steps = [
        replace(step, operands=[*step.operands, *donated])
        if isinstance(step, Control) and can_fail(step)
        else step
        for step in steps
    ]
    last_read = {b.storage: time for time, step in enumerate(steps) for b in step.reads}
    first_write = {b: time for time, step in [*enumerate(steps)][::-1] for b in step.writes}
    free = defaultdict(list)
    for buffer in donated:
        free[buffer.shape, buffer.dtype].append(buffer)

    def is_dead(buffer: Buffer, result: Buffer) -> bool:
        time = first_write[result]
        step = steps[time]
        if last_read.get(buffer, -1) != time or not isinstance(step, Stage):
            return last_read.get(buffer, -1) < time
        return all(step.overwrites_safely(x) for x in step.loads if x.buffer.storage is buffer)

    for result in filter(first_write.__contains__, results):
        candidates = free[result.shape, result.dtype]
        result.overwrites = next((x for x in candidates if is_dead(x, result)), None)
        if result.overwrites:
            candidates.remove(result.overwrites)
    return list(steps)


def _timeline(steps: Sequence[Step], users: Counter[Buffer]) -> Iterator[Sequence[Buffer]]:
    """Yield the buffers that are in use at each moment.

    Those that a block shares with the outside, or between its threads, are in use throughout it.
    """
    for step in steps:
        if isinstance(step, Stage):
            yield own_buffers(step)
            continue
        inside = count_users([step])
        shared = [x for x, count in inside.items() if step.is_concurrent or count < users[x]]
        lasting = own_buffers(step) + shared
        yield lasting
        for block in step.blocks:
            yield from _timeline(block, users)
        yield lasting


def plan_arena(
    program: Sequence[Step],
    sizes: dict[Buffer, int],
    together: Mapping[Buffer, Sequence[Buffer]] = {},
    margin: int = 0,
) -> tuple[dict[Buffer, int], int]:
    """Return an offset in one arena for each buffer in `sizes`, and the arena's bytes.

    Buffers share memory if the steps from their first use to their last do not overlap. To use
    one is to use all that it is `together` with. Each has `margin` bytes to itself on both sides.
    """
    sizes = {buffer: aligned(size) + 2 * margin for buffer, size in sizes.items()}
    steps = [
        [y for x in used if x in sizes for y in together.get(x, [x])]
        for used in _timeline(program, count_users(program))
    ]
    last = {buffer: time for time, step in enumerate(steps) for buffer in step}
    arena = _Arena()
    offsets: dict[Buffer, int] = {}
    for time, step in enumerate(steps):
        for buffer in step:
            if buffer not in offsets:
                offsets[buffer] = arena.take(sizes[buffer])
        for buffer in dict.fromkeys(step):
            if last[buffer] == time:
                arena.give_back(offsets[buffer], sizes[buffer])
    return {buffer: start + margin for buffer, start in offsets.items()}, arena.size


def aligned(size: int, step: int = ALIGNMENT) -> int:
    return -(-size // step) * step


class _Arena:
    """This first-fit allocator hands out offsets, and merges the gaps that come back."""

    def __init__(self) -> None:
        self.size = 0
        self.gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        for number, (start, end) in enumerate(self.gaps):
            if start + size <= end or end == self.size:
                self.gaps[number : number + 1] = [(start + size, end)] * (start + size < end)
                break
        else:
            start = self.size
        self.size = max(self.size, start + size)
        return start

    def give_back(self, start: int, size: int) -> None:
        end = start + size
        number = bisect.bisect(self.gaps, (start, end))
        if number < len(self.gaps) and self.gaps[number][0] == end:
            end = self.gaps.pop(number)[1]
        if number and self.gaps[number - 1][1] == start:
            number -= 1
            start = self.gaps.pop(number)[0]
        self.gaps.insert(number, (start, end))
