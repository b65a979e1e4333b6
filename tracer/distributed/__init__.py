"""Several processes that run one script, started by `mpiexec` or `srun`, and what they exchange."""

from tracer.distributed.collectives import all_gather, all_mean, all_sum, barrier, broadcast
from tracer.distributed.world import init, rank, size

__all__ = ["all_gather", "all_mean", "all_sum", "barrier", "broadcast", "init", "rank", "size"]
