"""Workloads, and the two kinds of program that they make, which hold NumPy arrays as inputs."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class Function:
    """A call is `function(*arguments)`, which gives one array."""

    function: Callable[..., Any]
    arguments: list[np.ndarray]
    has_loop: bool = False

    @property
    def inputs(self) -> list[np.ndarray]:
        return self.arguments


@dataclass(frozen=True)
class Training:
    """A call is one step: the value and gradient of `loss(parameters, *data)`, and SGD's update."""

    loss: Callable[..., Any]
    parameters: list[np.ndarray]
    data: list[np.ndarray]
    rate: float
    momentum: float = 0.0
    nesterov: bool = False
    has_loop: bool = False
    # Whether the loss looks up rows of a table. PyTorch's optimiser must be chosen to suit.
    has_lookup: bool = False

    @property
    def inputs(self) -> list[np.ndarray]:
        return [*self.parameters, *self.data]

    def descend(self, parameters: list, velocities: list, gradients: list) -> tuple[list, list]:
        """The next parameters and velocities, in any framework's arrays."""

        def accelerated(velocities):
            return [self.momentum * v + g for v, g in zip(velocities, gradients, strict=True)]

        directions = gradients
        if self.momentum:
            velocities = accelerated(velocities)
            directions = accelerated(velocities) if self.nesterov else velocities
        return [p - self.rate * d for p, d in zip(parameters, directions, strict=True)], velocities

    def initial_velocities(self) -> list[np.ndarray]:
        return [np.zeros_like(p) for p in self.parameters] if self.momentum else []


class Work(NamedTuple):
    """The least that a call does: operations of each width, and bytes. `floors.py` counts them."""

    float32: float
    float64: float
    read: int
    written: int
    held: int
    """The working set, in which what is updated in place counts once."""


@dataclass(frozen=True)
class Workload:
    make: Callable[[Any, np.random.Generator, int], Function | Training]
    standard: int
    sizes: tuple[int, ...]  # In order, with the standard one among them.
    # Widens the check of a step's moves. A relu whose input rounds to the other side of 0 changes
    # the gradient by far more than the rounding did. The loss is checked as tightly as ever.
    slack: float = 1.0

    @property
    def name(self) -> str:
        return self.make.__name__

    @property
    def scale(self) -> str:
        """What a size counts."""
        return list(inspect.signature(self.make).parameters)[-1]


def sized(
    standard: int, sweep: tuple[int, ...] = (), slack: float = 1.0
) -> Callable[[Any], Workload]:
    """Makes a workload of a function whose last parameter is its size."""
    return lambda make: Workload(make, standard, tuple(sorted([standard, *sweep])), slack)
