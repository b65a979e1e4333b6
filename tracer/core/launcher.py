"""What `mpiexec` or `srun` tells a process through its environment, before MPI has started."""

import os

# The innermost launcher comes first, since `mpiexec` in a Slurm job starts its helpers with `srun`.
# A batch script has Slurm's other counts too, but only the tasks of a step have this one.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def setting() -> str:
    value = os.environ.get("TRACER_MPI") or "1"
    if value not in ("0", "1", "host"):
        raise ValueError(f'TRACER_MPI must be "0", "1" or "host", got {value!r}.')
    return value


def launched_size() -> int:
    """How many processes were started together with this one, itself included."""
    return _first_of(_SIZES, 1)


def local_rank() -> int:
    """This process's number among those that were started on its machine."""
    return _first_of(_LOCAL_RANKS, 0)


def _first_of(names: tuple[str, ...], default: int) -> int:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), default)
