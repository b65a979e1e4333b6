"""Devices: their names, which one an operation runs on, and loading their back ends."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, overload

from tracer.core.process import imported

if TYPE_CHECKING:
    from tracer.core.backend import CpuBackend, Executable, GpuBackend, Inspector, Stub

_NAME = re.compile(r"cpu|gpu(:(0|[1-9][0-9]*))?")
_DLPACK_GPUS = (2, 13)  # CUDA's device memory, and its managed memory
# Launchers number the processes on each machine. The innermost launcher comes first.
_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


@dataclass(frozen=True)
class Device:
    """The CPU, or one GPU."""

    platform: str
    """It is either "cpu" or "gpu"."""
    id: int = 0

    def __str__(self) -> str:
        return "cpu" if self.platform == "cpu" else f"gpu:{self.id}"

    def __repr__(self) -> str:
        return f"Device({self})"


CPU = Device("cpu")


def checked_name(option: str, given: Any) -> str:
    """Return a device's name. A bare "gpu" is the arguments' GPU, or else this process's own."""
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
    """Return 0, unless a launcher has started several processes here, which take GPUs in turn."""
    number = number_in_environment(_LOCAL_RANKS, 0)
    return number and number % backend("gpu").device_count()


def number_in_environment(names: Sequence[str], default: int) -> int:
    """Return the value of the first of these environment variables that holds a number."""
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), default)


_DEFAULT = checked_name("TRACER_BACKEND", os.environ.get("TRACER_BACKEND") or "cpu")


@functools.cache
def default_device() -> Device:
    """Return where compiled code runs if nothing says otherwise."""
    return named(_DEFAULT)


def choose_default(option: str, given: Any) -> None:
    """Set the default device, unless another is in use, for which calls may have been compiled."""
    global _DEFAULT
    name = checked_name(option, given)
    if not default_device.cache_info().currsize:
        _DEFAULT = name
    elif name not in (default_device().platform, str(default_device())):
        raise RuntimeError(
            f"{option} cannot become {name!r}, since {default_device()} is already in use.\n"
            "Set it at the start of the program, or set TRACER_BACKEND."
        )


def common_device(
    subject: str,
    placements: Sequence[Device | None],
    describe: Callable[[int], str],
    backends: Collection[str] = (),
) -> Device | None:
    """Return the one device that the placed arguments are on and that `backends` name, if any.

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
    """Return the GPU on which another library's array says that it lies, if it speaks DLPack."""
    if not hasattr(type(value), "__dlpack_device__"):
        return None
    kind, number = value.__dlpack_device__()
    return Device("gpu", int(number)) if kind in _DLPACK_GPUS else None


def is_foreign_gpu_array(value: Any) -> bool:
    return dlpack_gpu(value) is not None or hasattr(value, "__cuda_array_interface__")


@overload
def backend(platform: Literal["cpu"] = "cpu") -> CpuBackend[Executable, Stub]: ...
@overload
def backend(platform: Literal["gpu"]) -> GpuBackend: ...
@functools.cache
def backend(platform: str = "cpu") -> Any:
    """Return a back end, which is loaded on first use: LLVM and PyCUDA are slow to import."""
    return _load(platform, "backend")


def inspector(platform: str) -> Inspector:
    """Return what lowers a graph for people to read. The GPU's needs no card and no PyCUDA."""
    return _load(platform, "inspection").Inspection


def _load(platform: str, module: str) -> Any:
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
