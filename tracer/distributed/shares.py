"""One rank's share of a batch that all the ranks train on together."""

from typing import Any, NamedTuple

from tracer.core import tree
from tracer.distributed import world
from tracer.distributed.collectives import all_sum


class Share(NamedTuple):
    """The `size` examples from `start`, in a batch of `total`."""

    start: int
    size: int
    total: int
    weight: float
    """What its means count for in those of the batch."""

    @staticmethod
    def of(total: int) -> "Share":
        """The lowest ranks get the odd examples. A rank that is left with none takes the first
        again, with no weight, so that it meets the others at each collective in the model."""
        rank, (least, odd) = world.rank(), divmod(total, world.size())
        start, size = rank * least + min(rank, odd), least + (rank < odd)
        return Share(start, size, total, size / total) if size else Share(0, 1, total, 0.0)

    def mean(self, means: Any) -> Any:
        """Means over the batch, from those over each rank's share."""
        return all_sum(tree.map(lambda x: x * self.weight, means))
