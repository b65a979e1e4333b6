"""The GPU that we compile for: the limits of its hardware, and how long a launch takes on it."""

import math
from dataclasses import dataclass, field

from .cost_model import CostModel

LANE_BITS = 5
WARP = 1 << LANE_BITS
THREADS = 256  # in every block, so that any stages can share a launch
SHARED_BYTES = 48 * 1024  # what a block may have on any GPU without asking
SCRATCH_BYTES = 8 * 1024  # the part of that in which its warps combine their totals
VECTOR_BYTES, VECTOR_LANES = 16, 4  # the widest access, to which every array is aligned
LINE, SECTOR = 128, 32  # the bytes of a cache line, and of the parts in which it moves
TENSOR_DEPTH = 8  # the terms that a tensor core takes at a time
PROCESSOR_SHARED_BYTES, PROCESSOR_REGISTERS, PROCESSOR_THREADS = 200 * 1024, 65_536, 2048


@dataclass(frozen=True)
class Target:
    """A kind of GPU. It is part of the compilation cache's key, with its cost model."""

    capability: int
    """The compute capability, such as 90 for 9.0."""
    processors: int
    """How many multiprocessors there are."""
    costs: CostModel = field(default_factory=CostModel)

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it can multiply matrices in TF32."""
        return self.capability >= 80

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can be started early, and then wait for the one before it."""
        return self.capability >= 90

    @property
    def private_bytes(self) -> int:
        """How much shared memory a chain's temporaries may take."""
        return min(self.costs.most_private_bytes, SHARED_BYTES - SCRATCH_BYTES)

    def issue_time(self, instructions: float, threads: float = THREADS) -> float:
        """Return the time for so many instructions in each of so many threads."""
        return instructions * math.ceil(threads / WARP) / self.costs.issue_rate

    def overlapped(self, *times: float) -> float:
        """Return the time of things that go on at once, and get a little in each other's way."""
        order, longest = max(1, self.costs.overlap), max(times) or 1  # Scaled, no power overflows.
        return float(longest * sum([(time / longest) ** order for time in times]) ** (1 / order))

    def slowdown(self, nbytes: float) -> float:
        """Return how many times longer a load waits in a stage that touches so many bytes."""
        return self.costs.miss_slowdown if nbytes > self.costs.l2_bytes else 1

    def resident_blocks(self, registers: int) -> int:
        """Return how many blocks fit a multiprocessor, if a thread would like so many registers."""
        return max(2, min(PROCESSOR_THREADS, PROCESSOR_REGISTERS // registers) // THREADS)

    def launch_time(
        self, blocks: int, resident: int, busy: float, latency: float, nbytes: float, piece: float
    ) -> float:
        """Return the time of blocks that each keep a multiprocessor `busy`, and take `latency`
        longer if alone there. Together they touch `nbytes`, in runs of about `piece` bytes."""
        costs, share = self.costs, -(-blocks // self.processors)
        in_turn = -(-share // resident) * (busy + latency) + share * costs.new_block
        moved = nbytes * (1 + costs.memory_piece / piece) * (nbytes > costs.l2_bytes)
        from_memory = moved / costs.memory_rate / self.processors
        return self.overlapped(share * (busy + costs.new_block), in_turn, from_memory)

    def finishing_time(self, nbytes: int) -> float:
        """Return the time to add up so many bytes of partial totals in another kernel."""
        return self.costs.split_launch + self.costs.partial_byte * nbytes / self.processors
