"""Initialisers. Each is called as `init(key, shape, dtype)`, and gives float32 by default.

A weight's last axis counts its outputs and the one before its inputs. Any earlier axes are a
kernel's, and multiply both fans.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import random
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.promotion import ArrayLike

__all__ = [
    "constant",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "lecun_normal",
    "lecun_uniform",
    "normal",
    "ones",
    "uniform",
    "zeros",
]

Initializer = Callable[..., Array]


def constant(value: ArrayLike) -> Initializer:
    """Return an initialiser that broadcasts `value` to the shape."""
    return lambda key, shape, dtype=np.float32: tnp.full(shape, value, dtype)


def zeros(key: ArrayLike, shape: Sequence[int], dtype: Any = np.float32) -> Array:
    """Return zeros. This is an initialiser itself: write `init=zeros`."""
    return tnp.zeros(shape, dtype)


def ones(key: ArrayLike, shape: Sequence[int], dtype: Any = np.float32) -> Array:
    """Return ones. This is an initialiser itself: write `init=ones`."""
    return tnp.ones(shape, dtype)


def _sampled(sample: Initializer, scale: Callable[[Sequence[int]], float]) -> Initializer:
    def init(key: ArrayLike, shape: Sequence[int], dtype: Any = np.float32) -> Array:
        # A sampler is compiled for each shape. Rounding up lets most layers share a few programs.
        size = math.prod(shape)
        drawn = max(4096, 1 << (size - 1).bit_length()) if size < 2**20 else size
        return tnp.reshape(sample(key, (drawn,), dtype)[:size], shape) * float(scale(shape))

    return init


def _symmetric(key: ArrayLike, shape: Sequence[int], dtype: Any) -> Array:
    return random.uniform(key, shape, dtype, -1.0, 1.0)


def uniform(scale: float = 0.01) -> Initializer:
    """Return an initialiser that is uniform between `-scale` and `scale`."""
    return _sampled(_symmetric, lambda shape: scale)


def normal(stddev: float = 0.01) -> Initializer:
    """Return an initialiser that is normal, with mean 0."""
    return _sampled(random.normal, lambda shape: stddev)


def _variance_scaling(name: str, gain: int, fans: str) -> Callable[[], Initializer]:
    """Return the maker of initialisers that have the variance `gain / fans`."""
    is_uniform = name.endswith("uniform")

    def scale(shape: Sequence[int]) -> float:
        if len(shape) < 2 or not all(shape):
            raise ShapeError(
                f"An initialiser that scales by fans needs inputs and outputs, got the shape "
                f"{tuple(shape)}.\nUse `uniform`, `normal` or `zeros` for a vector."
            )
        units = shape[-2] if fans == "fan_in" else shape[-2] + shape[-1]
        variance = gain / (math.prod(shape[:-2]) * units)
        return math.sqrt(3 * variance if is_uniform else variance)

    def make() -> Initializer:
        return _sampled(_symmetric if is_uniform else random.normal, scale)

    make.__name__ = make.__qualname__ = name
    make.__doc__ = f"Return a {name.split('_')[1]} initialiser with variance `{gain} / {fans}`."
    return make


glorot_uniform = _variance_scaling("glorot_uniform", 2, "(fan_in + fan_out)")
glorot_normal = _variance_scaling("glorot_normal", 2, "(fan_in + fan_out)")
he_uniform = _variance_scaling("he_uniform", 2, "fan_in")
he_normal = _variance_scaling("he_normal", 2, "fan_in")
lecun_uniform = _variance_scaling("lecun_uniform", 1, "fan_in")
lecun_normal = _variance_scaling("lecun_normal", 1, "fan_in")
