"""Listing devices, and moving arrays between them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer.core import tree
from tracer.core.array import Array, placed
from tracer.core.devices import CPU, Device, backend, checked_name, default_device, named
from tracer.core.tracing import Tracer, resumed
from tracer.jit.api import jit
from tracer.transforms.arguments import named_array


def default_backend() -> str:
    """Return where compiled code runs by default: "cpu", unless TRACER_BACKEND is set."""
    return default_device().platform


def devices(backend: str | None = None) -> list[Device]:
    """Return the devices of "cpu" or "gpu", or by default those of the default back end."""
    platform = default_backend() if backend is None else backend
    if platform not in ("cpu", "gpu"):
        raise ValueError(f'`backend` must be "cpu", "gpu" or None, got {backend!r:.60}.')
    return [CPU] if platform == "cpu" else _gpus()


def device_count(backend: str | None = None) -> int:
    """Return how many `devices` there are."""
    return len(devices(backend))


def _gpus() -> list[Device]:
    return [Device("gpu", number) for number in range(backend("gpu").device_count())]


def device_put(x: Any, device: Device | str | None = None) -> Any:
    """Return the pytree `x` with its arrays on `device`, which operations on them then follow.

    With None, an array that has been placed stays, and others go to the default device. With
    "gpu", one that is on a GPU stays. A traced array does not move: it binds its program to
    `device`, as `jit(..., backend=device)` would.
    """
    name = None if device is None else checked_name("`device`", device)
    leaves, structure = tree.flatten(x)
    paths = tree.leaf_paths(structure)
    return structure.unflatten([_put(*pair, name) for pair in zip(leaves, paths, strict=True)])


def _put(leaf: Any, path: str, name: str | None) -> Array:
    if isinstance(leaf, Tracer):
        return leaf if name is None else _identity_on(name)(leaf)
    device = default_device() if name is None else named(name)
    with resumed(None):
        subject = f"`device_put` cannot move `x{path}`"
        x = named_array(leaf, subject, "Pass only arrays and numbers.", borrow=device != CPU)
    if x.placement is None:
        stays = name is None and device == CPU
    else:
        stays = name in (None, x.placement.platform, str(x.placement))
    return x.new_handle(x.weak) if stays else placed(x.known_value("`device_put`"), x.weak, device)


@functools.cache
def _identity_on(name: str) -> Callable[[Array], Array]:
    def device_put(x: Array) -> Array:
        return x

    return jit(device_put, backend=name)


def device_get(x: Any) -> Any:
    """Return the pytree `x` with a NumPy array for each `Array`, once they are computed."""
    return tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, Array) else leaf, x)
