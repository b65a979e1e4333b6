"""Running a graph as native code."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tracer.core.array import Concrete
from tracer.core.graph import Graph, NumpyArray, Type


@functools.cache
def backend() -> Any:
    """The back end, loaded on first use because LLVM is slow to import."""
    try:
        return importlib.import_module("tracer.backends.cpu.backend")
    except ModuleNotFoundError as error:
        if error.name == "tracer.backends":
            error.add_note(
                "tracer was imported from a clone, where `backends/` is found only through an "
                "editable install.\nRun `pip install -e .` there, or start Python elsewhere."
            )
        raise


def executable(graph: Graph, donated: tuple[int, ...] = ()) -> Any:
    """The graph compiled, with leave to overwrite the inputs at the `donated` positions."""
    return graph.derive(("executable", donated), lambda: backend().compile_graph(graph, donated))


def run(
    graph: Graph, values: Sequence[NumpyArray | Concrete], donated: tuple[int, ...] = ()
) -> list[NumpyArray]:
    """The graph's outputs, which alias nothing. A `Concrete` that is donated is invalidated."""
    return graph.derive(("runner", donated), lambda: _runner(graph, donated))(*values)


def _runner(graph: Graph, donated: tuple[int, ...]) -> Callable[..., list[NumpyArray]]:
    plan = backend().flat_plan(executable(graph, donated), donated)
    runner: Callable[..., list[NumpyArray]]
    runner = backend().dispatcher([plan], functools.partial(_refuse, graph.input_types))
    return runner


def _refuse(expected: list[Type], *values: Any) -> NoReturn:
    given = [Type(value.shape, value.dtype) for value in values]
    raise TypeError(f"A compiled graph needs plain arrays of types {expected}, got {given}.")
