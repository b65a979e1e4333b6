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
from tracer.numpy.arguments import Axes, checked_axes, checked_axis, require_choice
from tracer.numpy.promotion import ArrayLike

__all__ = [
    "Initializer", "constant", "delta_orthogonal", "glorot_normal", "glorot_uniform", "he_normal",
    "he_uniform", "kaiming_normal", "kaiming_uniform", "lecun_normal", "lecun_uniform", "normal",
    "ones", "orthogonal", "truncated_normal", "uniform", "variance_scaling", "xavier_normal",
    "xavier_uniform", "zeros",
]  # fmt: skip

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


def _sampled(
    sample: Initializer, scale: Callable[[Sequence[int]], float], default: Any
) -> Initializer:
    def init(key: ArrayLike, shape: Sequence[int], dtype: Any = default) -> Array:
        # A sampler is compiled for each shape. Rounding up lets most layers share a few programs.
        size = math.prod(shape)
        drawn = max(4096, 1 << (size - 1).bit_length()) if size < 2**20 else size
        return tnp.reshape(sample(key, (drawn,), dtype)[:size], shape) * float(scale(shape))

    return init


def _symmetric(key: ArrayLike, shape: Sequence[int], dtype: Any) -> Array:
    return random.uniform(key, shape, dtype, -1.0, 1.0)


def _truncated(lower: float, upper: float) -> Initializer:
    return lambda key, shape, dtype: random.truncated_normal(key, lower, upper, shape, dtype)


def uniform(scale: float = 0.01, dtype: Any = np.float32) -> Initializer:
    """Return an initialiser that is uniform between `-scale` and `scale`."""
    return _sampled(_symmetric, lambda shape: scale, dtype)


def normal(stddev: float = 0.01, dtype: Any = np.float32) -> Initializer:
    """Return an initialiser that is normal, with mean 0."""
    return _sampled(random.normal, lambda shape: stddev, dtype)


def truncated_normal(
    stddev: float = 0.01, dtype: Any = np.float32, lower: float = -2.0, upper: float = 2.0
) -> Initializer:
    """Return an initialiser of standard normals between the bounds, times `stddev`."""
    return _sampled(_truncated(lower, upper), lambda shape: stddev, dtype)


_FANS: dict[str, Callable[[int, int], float]] = {
    "fan_in": lambda inputs, outputs: inputs,
    "fan_out": lambda inputs, outputs: outputs,
    "fan_avg": lambda inputs, outputs: (inputs + outputs) / 2,
    "fan_geo_avg": lambda inputs, outputs: math.sqrt(inputs * outputs),
}
_DISTRIBUTIONS: dict[str, tuple[Initializer, float]] = {
    "normal": (random.normal, 1),
    "truncated_normal": (_truncated(-2, 2), 1 / 0.87962566103423978**2),
    "uniform": (_symmetric, 3),
}
"""Each has a sampler, and the reciprocal of that sampler's variance."""


def variance_scaling(
    scale: float,
    mode: str,
    distribution: str,
    in_axis: Axes = -2,
    out_axis: Axes = -1,
    batch_axis: Axes = (),
    dtype: Any = np.float32,
) -> Initializer:
    """Return an initialiser whose variance is `scale` over the fan that `mode` names."""
    require_choice("variance_scaling", "mode", mode, _FANS)
    require_choice("variance_scaling", "distribution", distribution, _DISTRIBUTIONS)
    sample, factor = _DISTRIBUTIONS[distribution]

    def deviation(shape: Sequence[int]) -> float:
        if len(shape) < 2 - (in_axis != -2) or not all(shape):
            raise ShapeError(
                f"An initialiser that scales by fans needs inputs and outputs, got the shape "
                f"{tuple(shape)}.\nUse `uniform`, `normal` or `zeros` for a vector."
            )
        inputs, outputs, batch = (
            math.prod(shape[axis] for axis in checked_axes("variance_scaling", axes, len(shape)))
            for axes in (in_axis, out_axis, batch_axis)
        )
        taps = math.prod(shape) / (inputs * outputs * batch)
        return math.sqrt(factor * (scale / (taps * _FANS[mode](inputs, outputs))))

    return _sampled(sample, deviation, dtype)


def _scaled_by(name: str, scale: int, mode: str) -> Callable[..., Initializer]:
    distribution = name.split("_")[1]

    def make(
        in_axis: Axes = -2, out_axis: Axes = -1, batch_axis: Axes = (), dtype: Any = np.float32
    ) -> Initializer:
        return variance_scaling(scale, mode, distribution, in_axis, out_axis, batch_axis, dtype)

    make.__name__ = make.__qualname__ = name
    make.__doc__ = f"Return a {distribution} initialiser with variance `{scale} / {mode}`."
    return make


glorot_uniform = xavier_uniform = _scaled_by("glorot_uniform", 1, "fan_avg")
glorot_normal = xavier_normal = _scaled_by("glorot_normal", 1, "fan_avg")
he_uniform = kaiming_uniform = _scaled_by("he_uniform", 2, "fan_in")
he_normal = kaiming_normal = _scaled_by("he_normal", 2, "fan_in")
lecun_uniform = _scaled_by("lecun_uniform", 1, "fan_in")
lecun_normal = _scaled_by("lecun_normal", 1, "fan_in")


def orthogonal(scale: float = 1.0, column_axis: int = -1, dtype: Any = np.float32) -> Initializer:
    """Return an initialiser of orthonormal columns, or rows if they are fewer, times `scale`."""

    def init(key: ArrayLike, shape: Sequence[int], dtype: Any = dtype) -> Array:
        if len(shape) < 2:
            raise ShapeError(f"orthogonal needs two axes or more, got the shape {tuple(shape)}.")
        rows = list(shape)
        columns = rows.pop(checked_axis("orthogonal", column_axis, len(shape)))
        matrix = random.orthogonal(key, math.prod(rows), (), dtype, columns)
        return scale * tnp.moveaxis(tnp.reshape(matrix, (*rows, columns)), -1, column_axis)

    return init


def delta_orthogonal(
    scale: float = 1.0, column_axis: int = -1, dtype: Any = np.float32
) -> Initializer:
    """Return an initialiser of kernels that are orthogonal at their centre, and zero elsewhere."""

    def init(key: ArrayLike, shape: Sequence[int], dtype: Any = dtype) -> Array:
        if len(shape) < 3 or shape[-1] < shape[-2]:
            raise ShapeError(
                "delta_orthogonal needs a kernel with at least as many outputs as inputs, got the "
                f"shape {tuple(shape)}."
            )
        centre = tuple((width - 1) // 2 for width in shape[:-2])
        matrix = orthogonal(scale, column_axis)(key, shape[-2:], dtype)
        kernel: Array = tnp.zeros(shape, dtype).at[centre].set(matrix)
        return kernel

    return init
