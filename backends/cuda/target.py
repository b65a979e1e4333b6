"""The GPU that we compile for."""

from dataclasses import dataclass

LANE_BITS = 5
WARP = 1 << LANE_BITS
THREADS = 256
"""In every block, so that any stages can share a launch."""
SHARED_BYTES = 48 * 1024
"""What a block may have on any GPU without asking."""
VECTOR_BYTES = 16
"""The widest access, to which every array is aligned."""


@dataclass(frozen=True)
class Target:
    capability: int
    """Such as 90 for compute capability 9.0."""
    processors: int
    """How many multiprocessors there are."""

    @property
    def has_tensor_cores(self) -> bool:
        """For TF32."""
        return self.capability >= 80

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can be started early, and then wait for the one before it."""
        return self.capability >= 90
