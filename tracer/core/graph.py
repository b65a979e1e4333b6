"""The graph IR: typed variables, and nodes that apply primitives to them, in program order."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tracer.core.dtypes import DType, short_name
from tracer.core.errors import InvalidIRError, Location, ShapeError

if TYPE_CHECKING:
    from tracer.core.primitive import Primitive

Shape: TypeAlias = tuple[int, ...]
Flags: TypeAlias = tuple[bool, ...]
NumpyArray: TypeAlias = np.ndarray[Any, Any]
Result = TypeVar("Result")

# Limits on what a program may be. Each is far above real use, and stops a runaway early.
MOST_AXES = 64  # as in NumPy
MOST_ELEMENTS = 2**60 - 1  # so that an array's bytes, and any place in it, fit an int64
MOST_OPERATIONS = 1_000_000


class Type(NamedTuple):
    """The static shape and dtype of a value."""

    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{short_name(self.dtype)}[{','.join(map(str, self.shape))}]"


@dataclass(eq=False, slots=True)
class Var:
    """A value that is assigned once. Inputs are named after the user's arguments."""

    type: Type
    name: str | None = None


@dataclass(eq=False, slots=True)
class Node:
    """One application of a primitive. A parameter may be a graph, or a tuple of graphs."""

    primitive: Primitive
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    params: dict[str, Any]
    location: Location

    @property
    def output(self) -> Var:
        (only,) = self.outputs
        return only

    @property
    def subgraphs(self) -> list[Graph]:
        return [graph for value in self.params.values() for graph in graphs_in(value)]

    @property
    def operations(self) -> int:
        """Return how many nodes this is, with those of the graphs that it holds."""
        if not self.primitive.holds_graphs:
            return 1
        return 1 + sum(graph.operations for graph in self.subgraphs)

    @property
    def has_effects(self) -> bool:
        """Return whether the node must run, in program order, even if its results are unused."""
        if self.primitive.has_effects or not self.primitive.holds_graphs:
            return self.primitive.has_effects
        return any(graph.has_effects for graph in self.subgraphs)


@dataclass(eq=False)
class Graph:
    """A closed function. It is never changed once built, so what is derived from it is kept."""

    inputs: Sequence[Var]
    nodes: Sequence[Node]
    outputs: Sequence[Var]
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if is_checking():
            check(self)

    def derive(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Return `compute()`, which is remembered under `key` for as long as this graph lives."""
        if key not in self._derived:
            self._derived[key] = compute()
        result: Result = self._derived[key]
        return result

    @property
    def input_types(self) -> list[Type]:
        return [var.type for var in self.inputs]

    @property
    def output_types(self) -> list[Type]:
        return [var.type for var in self.outputs]

    @property
    def producers(self) -> dict[Var, Node]:
        return self.derive(
            "producers", lambda: {var: node for node in self.nodes for var in node.outputs}
        )

    @property
    def has_effects(self) -> bool:
        return self.derive("effects", lambda: any(node.has_effects for node in self.nodes))

    @property
    def operations(self) -> int:
        """Return how many nodes there are, with those of a graph counted wherever it is held."""
        return self.derive("operations", lambda: sum(node.operations for node in self.nodes))

    @property
    def backends(self) -> frozenset[str]:
        """Return the devices that the calls at any depth ask for."""

        def find() -> frozenset[str]:
            holders = [node for node in self.nodes if node.primitive.holds_graphs]
            own = frozenset(node.params["backend"] for node in holders if "backend" in node.params)
            return own.union(*[inner.backends for node in holders for inner in node.subgraphs])

        return self.derive("backends", find)

    def __repr__(self) -> str:
        return "\n".join(_format_graph(self, {}))


def graphs_in(value: Any) -> list[Graph]:
    items = value if isinstance(value, tuple) else (value,)
    return [item for item in items if isinstance(item, Graph)]


def map_subgraphs(function: Callable[[Graph], Graph], params: dict[str, Any]) -> dict[str, Any]:
    """Return a node's parameters, with `function` applied to each graph among them."""

    def mapped(value: Any) -> Any:
        if isinstance(value, Graph):
            return function(value)
        return tuple(map(mapped, value)) if graphs_in(value) else value

    return {name: mapped(value) for name, value in params.items()}


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Var]) -> list[Node]:
    """Eliminate dead code (DCE): return the nodes that `outputs` need or that have effects."""
    needed = set(outputs)
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or node.has_effects:
            if node.primitive.prune:
                node = _pruned(node, tuple(var in needed for var in node.outputs))
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def _pruned(node: Node, used: Flags) -> Node:
    primitive = node.primitive
    assert primitive.prune is not None
    if primitive.keep:
        used = primitive.keep(used, **node.params)
    if all(used) and not primitive.is_control_flow:  # Simplifying leaves its operands unused.
        return node
    params, used_inputs = primitive.prune(used, **node.params)
    inputs, results = compress(node.inputs, used_inputs), compress(node.outputs, used)
    return Node(primitive, tuple(inputs), tuple(results), params, node.location)


def last_uses(graph: Graph) -> dict[Node, list[Var]]:
    """Return the variables that are not needed after each node."""
    last = {var: node for node in graph.nodes for var in node.inputs}
    outputs = set(graph.outputs)
    dying: dict[Node, list[Var]] = {}
    for var, node in last.items():
        if var not in outputs:
            dying.setdefault(node, []).append(var)
    return dying


def needed_inputs(graph: Graph, outputs: Flags) -> Flags:
    """Return which inputs the chosen outputs, or the effects, need."""

    def build() -> Flags:
        part = restricted(graph, (True,) * len(graph.inputs), outputs)
        read = {var for node in part.nodes for var in node.inputs}.union(part.outputs)
        return tuple(var in read for var in graph.inputs)

    return graph.derive(("needed inputs", outputs), build)


def restricted(graph: Graph, inputs: Flags, outputs: Flags) -> Graph:
    """Return the graph with only the chosen outputs, and the chosen inputs, which must suffice."""

    def build() -> Graph:
        results = list(compress(graph.outputs, outputs))
        nodes = live_nodes(graph.nodes, results)
        return Graph(list(compress(graph.inputs, inputs)), nodes, results)

    return graph if all(inputs + outputs) else graph.derive(("restricted", inputs, outputs), build)


def prune(graph: Graph) -> Graph:
    """Return the graph without its dead nodes."""
    return Graph(graph.inputs, live_nodes(graph.nodes, graph.outputs), graph.outputs)


def check(graph: Graph) -> None:
    """Raise unless every variable is defined once, before its use, with its primitive's type."""
    defined: set[Var] = set()

    def require(condition: bool, fault: str) -> None:
        if not condition:
            raise InvalidIRError(f"{fault}, in\n{graph}")

    def define(variables: Sequence[Var]) -> None:
        for var in variables:
            require(var not in defined, f"a {var.type} is defined twice")
            defined.add(var)

    define(graph.inputs)
    for node in graph.nodes:
        name = node.primitive.name
        require(defined.issuperset(node.inputs), f"{name} uses an undefined variable")
        expected = node.primitive.result_types([var.type for var in node.inputs], node.params)
        found = [var.type for var in node.outputs]
        require(list(expected) == found, f"{name} gives {expected}, not {found}")
        for subgraph in node.subgraphs:
            check(subgraph)
        define(node.outputs)
    require(defined.issuperset(graph.outputs), "an output is undefined")


def _format_graph(graph: Graph, names: dict[Var, str]) -> list[str]:
    """Return the lines that print a graph, and add its variables to `names`."""

    def declare(variables: Sequence[Var]) -> str:
        for var in variables:
            names.setdefault(var, var.name or f"%{len(names)}")
        return ", ".join(f"{names[var]}: {var.type}" for var in variables)

    def use(variables: Sequence[Var]) -> list[str]:
        return [names.get(var, "<undefined>") for var in variables]

    lines = [f"graph({declare(graph.inputs)}):"]
    for node in graph.nodes:
        params = [
            f"{key}={format_param(value)}"
            for key, value in node.params.items()
            if not graphs_in(value)
        ]
        call = f"{node.primitive.name}({', '.join(use(node.inputs) + params)})"
        lines.append(f"  {declare(node.outputs)} = {call}" if node.outputs else f"  {call}")
        for subgraph in node.subgraphs:
            lines += [f"    {line}" for line in _format_graph(subgraph, names)]
    return [*lines, f"  return {', '.join(use(graph.outputs))}"]


def format_param(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= 8 else "..."
    return short_name(value) if isinstance(value, np.dtype) else str(value)


def check_shape(name: str, shape: Shape) -> None:
    if len(shape) > MOST_AXES:
        raise ShapeError(f"An array has at most {MOST_AXES} axes, but {name} needs {len(shape)}.")
    # NumPy cannot describe even an empty array whose other axes are too long.
    if (size := math.prod(shape) or math.prod(filter(None, shape))) > MOST_ELEMENTS:
        raise MemoryError(
            f"An array has fewer than 2**60 elements, but {name} needs the shape {shape}, with "
            f"room for {size:,}."
        )


def turns(name: str, count: int) -> range:
    """Return the range of a loop that makes an operation in each turn, or raise if too long."""
    if count > MOST_OPERATIONS:
        raise MemoryError(
            f"A call makes at most {MOST_OPERATIONS:,} operations, but {name} needs one for each "
            f"of {count:,} steps or parts.\nCheck that number. To cut an array evenly, reshape it."
        )
    return range(count)


def too_many_operations(transform: str, count: int) -> MemoryError:
    return MemoryError(
        f"A program has at most {MOST_OPERATIONS:,} operations, but `{transform}` has traced "
        f"{count:,}.\nA Python loop is unrolled, and a jitted function counts at each call: write "
        "the loop with `lax.scan`, `lax.fori_loop` or `lax.while_loop`."
    )


def is_checking() -> bool:
    """Return whether the checking mode is on, in which the compiler and its code are verified."""
    setting = os.environ.get("TRACER_CHECK") or "0"
    if setting not in ("0", "1"):
        raise ValueError(
            f"TRACER_CHECK must be 0 or 1, got {setting!r}.\nUnset it to compile without checks."
        )
    return setting == "1"
