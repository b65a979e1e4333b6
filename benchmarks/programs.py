"""The two kinds of program that a workload can be. Both hold their inputs as NumPy arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Function:
    """A call is `function(*arguments)`, which gives one array."""

    function: Callable[..., Any]
    arguments: list[np.ndarray]
    has_loop: bool = False


@dataclass(frozen=True)
class Training:
    """A call is one step: the value and gradient of `loss(parameters, *data)`, and SGD's update."""

    loss: Callable[..., Any]
    parameters: list[np.ndarray]
    data: list[np.ndarray]
    rate: float
    momentum: float = 0.0
    has_loop: bool = False
    # Whether the loss looks up rows of a table. PyTorch's optimiser must be chosen to suit.
    has_lookup: bool = False

    def descend(self, parameters: list, velocities: list, gradients: list) -> tuple[list, list]:
        """The next parameters and velocities, in any framework's arrays."""
        if self.momentum:
            velocities = [self.momentum * v + g for v, g in zip(velocities, gradients, strict=True)]
        directions = velocities if self.momentum else gradients
        return [p - self.rate * d for p, d in zip(parameters, directions, strict=True)], velocities

    def initial_velocities(self) -> list[np.ndarray]:
        return [np.zeros_like(p) for p in self.parameters] if self.momentum else []
