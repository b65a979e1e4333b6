"""The steps of a program that are not stages: loops, branches and calls out of the program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

from tracer.core.dtypes import BOOL
from tracer.core.graph import Node, NumpyArray, Type
from tracer.core.primitive import REGISTRY

from .expressions import Buffer
from .stages import Stage

WORLD = Buffer((0,), BOOL)
"""Stands for everything outside the program. Effects write it, and so keep their order."""

USUAL_TRIPS = 100
"""A guess at how long a `while` loop runs."""

CROWD = 500
"""In a block of more steps, such as an unrolled loop's, passes spend less time on small ones."""


class Callback(NamedTuple):
    """A Python function that takes NumPy arrays, its own to keep, and gives a sequence of them."""

    function: Callable[..., Any]
    operands: Sequence[Type]
    results: Sequence[Type]


@dataclass(frozen=True)
class Complaint:
    """Raises the error of a failed check, as the function of its callback."""

    fault: Callable[[int], Exception]

    def __call__(self, value: NumpyArray) -> None:
        raise self.fault(int(value))


@dataclass(frozen=True)
class Evaluation:
    """A primitive with its parameters. As a callback's function, it has the host evaluate that."""

    name: str
    params: dict[str, Any]

    def __call__(self, *values: NumpyArray) -> Any:
        return REGISTRY[self.name].evaluate(*values, **self.params)


class Job(NamedTuple):
    """Work for a native routine, which can neither fail nor have effects.

    Each of its arrays is C-contiguous, and is cut into `items` equal parts that are independent.
    """

    symbol: str
    address: int
    items: int
    sizes: tuple[int, ...]
    """What else the routine is told."""
    workspace: int
    """The bytes that an item needs meanwhile."""
    work: float
    """The time of an item, in the units of the CPU's cost model."""


@dataclass(eq=False, kw_only=True)
class Control:
    """A step that may hold blocks of others. This base class only orders what touches its
    buffers: it follows those that use `results`, and precedes those that write `operands`."""

    blocks: Sequence[Sequence[Step]] = ()
    operands: Sequence[Buffer] = ()
    results: Sequence[Buffer] = ()
    origins: tuple[Node, ...] = ()
    is_concurrent: ClassVar[bool] = False
    """Whether threads may be at different steps of it at one time."""

    @cached_property
    def reads(self) -> list[Buffer]:
        inner = [buffer for block in self.blocks for step in block for buffer in step.reads]
        return list(dict.fromkeys([*self.operands, *inner]))

    @cached_property
    def writes(self) -> list[Buffer]:
        inner = [buffer for block in self.blocks for step in block for buffer in step.writes]
        return list(dict.fromkeys([*self.results, *inner]))

    def map_blocks(self, function: Callable[[Sequence[Step]], Sequence[Step]]) -> Self:
        return replace(self, blocks=[function(block) for block in self.blocks])


@dataclass(eq=False, kw_only=True)
class Repeat(Control):
    """Runs its block `count` times. Its stages know the turn as the argument `counter`."""

    count: int
    counter: str


@dataclass(eq=False, kw_only=True)
class While(Control):
    """Runs its first block, and stops unless that sets its first operand; then its second."""

    is_masked: bool = False
    """Whether it runs while any of an array's flags is set, and leaves alone each row whose flag
    is not."""


@dataclass(eq=False, kw_only=True)
class Branch(Control):
    """Runs the block that its first operand numbers."""

    is_check: bool = False
    """Whether the last block is an error's."""


@dataclass(eq=False, kw_only=True)
class HostCall(Control):
    """Calls the program's callback of this number, which takes and fills `arrays`."""

    number: int
    arrays: Sequence[Buffer]


@dataclass(eq=False, kw_only=True)
class NativeCall(Control):
    """Runs a job on its operands and results. The last result is the workspace."""

    job: Job


Step: TypeAlias = Stage | Control


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Control):
            for block in step.blocks:
                yield from all_steps(block)


def all_stages(steps: Sequence[Step]) -> Iterator[Stage]:
    return (step for step in all_steps(steps) if isinstance(step, Stage))


def map_stages(steps: Sequence[Step], function: Callable[[Stage], Stage]) -> list[Step]:
    return [
        function(step)
        if isinstance(step, Stage)
        else step.map_blocks(lambda block: map_stages(block, function))
        for step in steps
    ]


def own_reads(step: Step) -> Sequence[Buffer]:
    """Return what a step reads itself, apart from the steps inside it."""
    return step.reads if isinstance(step, Stage) else step.operands


def own_buffers(step: Step) -> list[Buffer]:
    return [*own_reads(step), *(step.writes if isinstance(step, Stage) else step.results)]


def count_users(steps: Sequence[Step]) -> Counter[Buffer]:
    """Count the steps, at any depth, that use each buffer's memory."""
    used = [dict.fromkeys(x.storage for x in own_buffers(step)) for step in all_steps(steps)]
    return Counter(buffer for buffers in used for buffer in buffers)


def count_readers(steps: Sequence[Step]) -> Counter[Buffer]:
    return Counter(buffer for step in all_steps(steps) for buffer in own_reads(step))


def can_fail(step: Step) -> bool:
    """Tell whether a step may fail: a callback may raise, and a loop may be interrupted."""
    return any(isinstance(x, HostCall | Repeat | While) for x in all_steps([step]))


NativeCaller = Callable[[Node, list[Buffer], list[Buffer]], Step]
"""A target's step that runs a library's node on these operands and results."""


@dataclass
class Program:
    inputs: list[Buffer]
    results: list[Buffer]
    steps: Sequence[Step] = ()
    constants: list[NumpyArray] = field(default_factory=list)
    callbacks: list[Callback] = field(default_factory=list)
    native_caller: NativeCaller | None = None
    accumulates: bool = False
    """Whether the target likes a matmul that adds to memory, in turns, better than masks."""
    outlined: dict[Step, Step] = field(default_factory=dict)
    """For each step that outlining has moved to a function, the first step of that function."""
