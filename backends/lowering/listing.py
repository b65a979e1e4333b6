"""Describe a compiled program in the user's terms: its kernels, their lines, and its memory."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracer import primitives as prim
from tracer.core.errors import CALLERS_LINE, Location, describe_location
from tracer.core.graph import Graph, Node, Type, Var
from tracer.core.primitive import Kind

from ..loop_ir.expressions import Buffer, Role
from ..loop_ir.stages import Stage, describe
from ..loop_ir.steps import Control, Program, Step, all_steps
from .lower import STAGED_KINDS


class Memory(NamedTuple):
    """This counts the bytes that one call needs."""

    arguments: int
    constants: int
    results: int
    """A result that takes the memory of a donated argument is not counted."""
    temporaries: int
    """The scratch memory of every thread is included."""

    @property
    def total(self) -> int:
        return sum(self)

    def __str__(self) -> str:
        rows = {**self._asdict(), "total": self.total}
        return "\n".join(f"{name:<12}{size:>16,} bytes" for name, size in rows.items())


def memory_of(program: Program, temporaries: int) -> Memory:
    return Memory(
        sum(x.nbytes for x in program.inputs),
        sum(x.nbytes for x in program.constants),
        sum(x.nbytes for x in program.results if not x.overwrites),
        temporaries,
    )


class Listing:
    """A listing names the steps of a program, and traces them back to the nodes of `graph`."""

    def __init__(self, program: Program, graph: Graph, argument_names: Sequence[str]) -> None:
        self.program, self.graph = program, graph
        self._argument_names = argument_names
        steps = list(all_steps(program.steps))
        counts: Counter[str] = Counter()
        self.names: dict[Step, str] = {}
        for step in steps:
            counts[kind := _kind_of(step)] += 1
            self.names[step] = f"{kind} {counts[kind]}"
        self.parents = {
            inner: step for step in steps for block in _blocks_of(step) for inner in block
        }
        self._producers = _producers_in(graph)
        self._stored = {var for step in steps for node in step.origins for var in node.outputs}
        self._writers = {x: step for step in steps if step.origins for x in step.writes}
        self._readers = {x: step for step in steps[::-1] if step.origins for x in step.reads}

    def nodes(self, step: Step) -> list[Node]:
        """Return the nodes that a step was lowered from, each after those inlined into it."""
        if not isinstance(step, Stage):
            return list(step.origins)
        found: dict[Node, None] = {}

        def visit(node: Node) -> None:
            for var in node.inputs:
                inlined = None if var in self._stored else self._producers.get(var)
                if inlined and inlined not in found and inlined.primitive.kind in STAGED_KINDS:
                    visit(inlined)
            found[node] = None

        for origin in step.origins:
            visit(origin)
        return list(found)

    def operations(self, step: Step) -> list[str]:
        nodes = [node for x in all_steps([step]) for node in self.nodes(x)]
        names = [node.primitive.name for node in nodes if _does_work(node) and not node.subgraphs]
        return list(dict.fromkeys(names)) or ["total" if _is_total(step) else "copy"]

    def lines(self, step: Step) -> list[str]:
        """Return a step's source lines. One that a pass made has those of the step it serves."""
        nodes = [node for x in all_steps([step]) for node in self.nodes(x)]
        if not nodes:
            writers = [self._writers.get(x) for x in step.reads]
            readers = [self._readers.get(x) for x in step.writes]
            served = writers + readers if _is_total(step) else readers + writers
            nodes = next((list(x.origins) for x in served if x), [])
        nodes = list(filter(_does_work, nodes)) or nodes
        around = [x.location for outer in self.ancestors(step) for x in outer.origins]
        caller = next((place for place in around if place.line), CALLERS_LINE)
        places = [node.location.within(caller) for node in nodes] or [caller]
        return list(dict.fromkeys(_describe(x) for x in places if x.line))

    def ancestors(self, step: Step) -> Iterator[Step]:
        while step in self.parents:
            step = self.parents[step]
            yield step

    def title(self, step: Step) -> str:
        """Return the step's name, and those of the chains, launches and loops that hold it."""
        return " in ".join(self.names[x] for x in (step, *self.ancestors(step)))

    def groups(self) -> dict[Var, str]:
        """Return, for each value, the title of the first kernel that computes it."""
        stages = [step for step in self.names if isinstance(step, Stage)]
        return {
            node.output: self.title(stage)
            for stage in reversed(stages)
            for node in self.nodes(stage)
            if node.primitive.kind in STAGED_KINDS
        }

    def __str__(self) -> str:
        numbers: defaultdict[Buffer, int] = defaultdict(lambda: len(numbers))

        def name_of(buffer: Buffer) -> str:
            if buffer.role is Role.INPUT:
                return self._argument_names[buffer.position]
            number = numbers[buffer] if buffer.role is Role.TEMPORARY else buffer.position
            return f"{buffer.role.value}{number}:{Type(buffer.shape, buffer.dtype)}"

        def text(steps: Sequence[Step]) -> Iterator[str]:
            for step in steps:
                yield f"{self.names[step]}: {self._summary(step)}".rstrip(": ")
                if isinstance(step, Stage):
                    yield from (f"  {line}" for line in describe(step, name_of).splitlines())
                    yield from (f"  schedule: {x}" for x in str(step.schedule or "").splitlines())
                for number, block in enumerate(_blocks_of(step)):
                    if len(_blocks_of(step)) > 1:
                        yield f"  block {number}:"
                    margin = "  " * (1 + (len(_blocks_of(step)) > 1))
                    yield from (margin + line for line in text(block))

        return "\n".join(text(self.program.steps))

    def _summary(self, step: Step) -> str:
        if not _blocks_of(step):
            lines = ", ".join(self.lines(step))
            return ", ".join(self.operations(step)) + (lines and f" at {lines}")
        fields = {field.name: getattr(step, field.name) for field in dataclasses.fields(step)}
        return ", ".join(f"{name}={x}" for name, x in fields.items() if type(x) is int)


def _does_work(node: Node) -> bool:
    return (
        node.primitive.kind not in (Kind.GENERATOR, Kind.VIEW) and node.primitive is not prim.pad_p
    )


def _is_total(step: Step) -> bool:
    return isinstance(step, Stage) and bool(step.reduced)


def _describe(location: Location) -> str:
    return describe_location(location) + " (backward)" * location.is_backward


def _blocks_of(step: Step) -> Sequence[Sequence[Step]]:
    return step.blocks if isinstance(step, Control) else ()


def _kind_of(step: Step) -> str:
    name = {Stage: "Kernel", Control: "Barrier"}.get(type(step), type(step).__name__)
    return re.sub("(?<=.)([A-Z])", r" \1", name).lower()


def _producers_in(graph: Graph) -> dict[Var, Node]:
    producers = dict(graph.producers)
    for inner in {inner for node in graph.nodes for inner in node.subgraphs}:
        producers |= _producers_in(inner)
    return producers
