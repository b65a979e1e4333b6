"""Plans memory: which results overwrite donated inputs, and where temporaries lie in the arena."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from .expressions import Buffer
from .stages import Stage

ALIGNMENT = 64


def overwrite_inputs(
    stages: Sequence[Stage], donated: Collection[Buffer], results: Sequence[Buffer]
) -> None:
    """Let each result overwrite a donated input of its type that is dead once it is written."""
    last_read = {b.storage: time for time, stage in enumerate(stages) for b in stage.reads}
    first_write = {b: time for time, stage in [*enumerate(stages)][::-1] for b in stage.writes}
    free = defaultdict(list)
    for buffer in donated:
        free[buffer.shape, buffer.dtype].append(buffer)

    def is_dead(buffer: Buffer, result: Buffer) -> bool:
        time = first_write[result]
        if last_read.get(buffer, -1) != time:
            return last_read.get(buffer, -1) < time
        (store,) = stages[time].stores
        loads = [access for access in stages[time].loads if access.buffer.storage is buffer]
        return all(x.buffer is buffer and x.indices == store.access.indices for x in loads)

    for result in filter(first_write.__contains__, results):
        candidates = free[result.shape, result.dtype]
        result.overwrites = next((x for x in candidates if is_dead(x, result)), None)
        if result.overwrites:
            candidates.remove(result.overwrites)


def plan_arena(
    uses: Sequence[Iterable[Buffer]], sizes: dict[Buffer, int]
) -> tuple[dict[Buffer, int], int]:
    """An offset for each buffer in `sizes`, and the bytes needed. `uses` lists what each step
    touches; buffers share memory if the steps from their first to their last do not overlap."""
    steps = [[buffer for buffer in step if buffer in sizes] for step in uses]
    last = {buffer: time for time, step in enumerate(steps) for buffer in step}
    arena = _Arena()
    offsets: dict[Buffer, int] = {}
    for time, step in enumerate(steps):
        for buffer in step:
            if buffer not in offsets:
                offsets[buffer] = arena.take(_aligned(sizes[buffer]))
        for buffer in dict.fromkeys(step):
            if last[buffer] == time:
                arena.give_back(offsets[buffer], _aligned(sizes[buffer]))
    return offsets, arena.size


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class _Arena:
    """Hands out the first gap that fits."""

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
