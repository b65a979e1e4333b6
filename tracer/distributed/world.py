"""Joining the other ranks of a job, and taking a share of this machine's cores."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeVar

from tracer.core.backend import Link
from tracer.core.devices import backend
from tracer.core.process import imported, once
from tracer.distributed import launcher

Value = TypeVar("Value")

_TO_RUN_APART = "To run the processes as separate programs, set TRACER_MPI=0."


def init() -> None:
    """Join the other processes that `mpiexec` or `srun` has started, if there are any.

    It waits for all of them. The other functions here, and `train.fit`, call it if need be.
    """
    open_link()


def rank() -> int:
    """Return this process's number, from 0 to `size() - 1`."""
    return link.rank if (link := open_link()) else 0


def size() -> int:
    """Return how many processes the job has, which is 1 without a launcher."""
    return link.ranks if (link := open_link()) else 1


def from_each(purpose: str, value: Value) -> list[Value]:
    """Return every rank's `value`, which may be any small object that can be pickled."""
    return link.gather_objects(purpose, value) if (link := open_link()) else [value]


@once
def open_link() -> Link | None:
    """Return the link to the other ranks, or None if there are none."""
    expected = launcher.launched_size()
    # A script that has started MPI itself may be under a launcher that we do not know.
    if launcher.mpi_setting() == "0" or (expected == 1 and not _has_started_mpi()):
        return None
    mpi = _start_mpi(expected)
    if mpi.COMM_WORLD.Get_size() == 1:
        if expected == 1:
            return None
        raise RuntimeError(
            f"This is one of {expected} processes that were started together, but "
            f"{mpi.get_vendor()[0]}, which mpi4py has loaded, sees only this one.\n"
            "Use the `mpiexec` of that same MPI, or give `srun` the `--mpi=` option that it needs. "
            f"{_TO_RUN_APART}"
        )
    link = backend().connect(mpi, launcher.mpi_setting() != "host")
    launcher.watch(link)
    _share_cores(link)
    # A program that this rank starts inherits the launcher's variables, but is no rank.
    os.environ["TRACER_MPI"] = "0"
    return link


def _has_started_mpi() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()


def _start_mpi(expected: int) -> Any:
    try:
        mpi = imported("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # The second is for a missing MPI library.
        raise ImportError(
            f"This is one of {expected} processes that were started together, but it cannot reach "
            f"the others without mpi4py and an MPI library: {str(error).splitlines()[0]}.\n"
            'Install the `mpi` extra, as with `pip install -e ".[mpi]"`, and `pip install mpich` '
            f"if the machine has no MPI. {_TO_RUN_APART}"
        ) from error
    if not mpi.Is_initialized():
        raise RuntimeError(
            "mpi4py has been told not to start MPI.\nCall `MPI.Init_thread()` before this."
        )
    return mpi


def _share_cores(link: Link) -> None:
    own = os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))
    machine = link.communicator.Split_type(link.mpi.COMM_TYPE_SHARED)
    allowed = machine.allgather(own)
    machine.Free()
    backend().share_machine(fair_share(own, allowed), len(allowed))


def fair_share(own: set[int], allowed: Sequence[set[int]]) -> int:
    """Return a rank's number of threads, if each core is split among the ranks `allowed` on it."""
    users = Counter(core for cores in allowed for core in cores)
    return max(1, int(sum(Fraction(1, users[core]) for core in own)))
