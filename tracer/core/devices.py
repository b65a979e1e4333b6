"""Devices: their names, which one an operation runs on, and loading their back ends."""

import functools
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from tracer.core.locking import imported

_NAME = re.compile(r"cpu|gpu(:(0|[1-9][0-9]*))?")
_DLPACK_GPUS = (2, 13)  # CUDA's device memory, and its managed memory


@dataclass(frozen=True)
class Device:
    """The CPU, or one GPU."""

    platform: str
    """Either "cpu" or "gpu"."""
    id: int = 0

    def __str__(self) -> str:
        return "cpu" if self.platform == "cpu" else f"gpu:{self.id}"

    def __repr__(self) -> str:
        return f"Device({self})"


CPU = Device("cpu")


def checked_name(option: str, given: Any) -> str:
    """A device's name, or "gpu", which is the one that the arguments are on, or else its own."""
    name = str(given) if isinstance(given, Device) else given
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise (ValueError if isinstance(name, str) else TypeError)(
            f'{option} must be "cpu", "gpu", a GPU such as "gpu:1", or one of '
            f"`tracer.devices()`, got {given!r:.60}."
        )
    return name


def named(name: str) -> Device:
    platform, _, number = name.partition(":")
    return Device(platform, _own_gpu() if name == "gpu" else int(number or 0))


def _own_gpu() -> int:
    """The first, unless a launcher has started several processes here, which take them in turn."""
    number = local_rank()
    return number and number % int(backend("gpu").device_count())


_DEFAULT = checked_name("TRACER_BACKEND", os.environ.get("TRACER_BACKEND") or "cpu")


@functools.cache
def default_device() -> Device:
    """Where compiled code runs if nothing says otherwise."""
    return named(_DEFAULT)


def common_device(
    subject: str,
    placements: Sequence[Device | None],
    describe: Callable[[int], str],
    backends: Collection[str] = (),
) -> Device | None:
    """The one device that the placed arguments are on and that `backends` name, if any do.

    `describe` gives the words for an argument, by its position.
    """
    device, first = None, 0
    for position, placement in enumerate(placements):
        if device is None:
            device, first = placement, position
        elif placement is not None and placement is not device and placement != device:
            raise ValueError(
                f"{subject} needs its arrays on one device, but {describe(first)} is on {device} "
                f"and {describe(position)} is on {placement}.\n"
                f'Move one of them, as with `tracer.device_put(x, "{device}")`.'
            )
    if not backends:
        return device
    if device is None:
        device = named(max(sorted(backends), key=len))
        if any(name not in (device.platform, str(device)) for name in backends):
            raise ValueError(
                f"{subject} is one program, but its parts ask for the devices {sorted(backends)}."
                "\nLeave out `backend=` or `device_put` inside it, or call its parts in turn."
            )
    for name in backends:
        if name not in (device.platform, str(device)):
            raise ValueError(
                f'{subject} is to run on "{name}", but {describe(first)} is on {device}.\n'
                f'Move it first, with `tracer.device_put(x, "{name}")` outside any transform, or '
                "leave out `backend=` to follow it."
            )
    return device


def dlpack_gpu(value: Any) -> Device | None:
    """The GPU on which another library's array says that it lies, if it speaks DLPack."""
    if not hasattr(type(value), "__dlpack_device__"):
        return None
    kind, number = value.__dlpack_device__()
    return Device("gpu", int(number)) if kind in _DLPACK_GPUS else None


def is_foreign_gpu_array(value: Any) -> bool:
    return dlpack_gpu(value) is not None or hasattr(value, "__cuda_array_interface__")


@functools.cache
def backend(platform: str = "cpu", module: str = "backend") -> Any:
    """A back end's module, loaded on first use because LLVM and PyCUDA are slow to import."""
    folder = "cuda" if platform == "gpu" else platform
    try:
        return imported(f"tracer.backends.{folder}.{module}")
    except ModuleNotFoundError as error:
        if error.name == "tracer.backends":
            error.add_note(
                "tracer was imported from a clone, where `backends/` is found only through an "
                "editable install.\nRun `pip install -e .` there, or start Python elsewhere."
            )
        raise


# What `mpiexec` or `srun` tells a process through its environment, before MPI has started.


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
