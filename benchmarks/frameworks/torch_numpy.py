"""PyTorch's functions, with NumPy's meaning for the few whose names or arguments differ."""

from itertools import chain
from types import SimpleNamespace

import torch
from torch.nn import functional


def _maximum(x, y):
    return torch.maximum(x, y) if isinstance(y, torch.Tensor) else torch.clamp(x, min=y)


def _minimum(x, y):
    return torch.minimum(x, y) if isinstance(y, torch.Tensor) else torch.clamp(x, max=y)


def _pad(x, widths, mode="constant"):
    """`widths` has a pair for each axis. A mode but "constant" is for matrices."""
    flat = list(chain(*reversed(widths)))
    if mode == "constant":
        return functional.pad(x, flat)
    return functional.pad(x[None], flat, {"edge": "replicate", "reflect": "reflect"}[mode])[0]


_DIFFERENT = {
    "equal": torch.eq,
    "flip": lambda x, axis: torch.flip(x, (axis,)),
    "max": torch.amax,
    "maximum": _maximum,
    "min": torch.amin,
    "minimum": _minimum,
    "pad": _pad,
    "sort": lambda x, axis=-1: torch.sort(x, axis).values,
    "take_along_axis": lambda x, indices, axis: torch.take_along_dim(x, indices, axis),
    "transpose": torch.permute,
}

NUMPY = SimpleNamespace(**vars(torch) | _DIFFERENT)
