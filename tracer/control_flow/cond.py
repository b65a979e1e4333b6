"""The `cond` primitive, which runs the one of several graphs that an index picks, and its rules."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

from tracer import primitives as prim
from tracer.autodiff.jvp import JvpResult, Tangents, filled, jvp_graph, push_forward
from tracer.autodiff.partial_eval import Flagged, after_known_part, compute, known_part, separate
from tracer.autodiff.residuals import choose_residuals
from tracer.autodiff.transpose import Cotangents, Take, conformed, outline, passing_on, pull_back
from tracer.control_flow import builders, if_conversion
from tracer.core.array import Array
from tracer.core.dtypes import INT64
from tracer.core.errors import InvalidIRError
from tracer.core.graph import Flags, Graph, Type, Var, needed_inputs, restricted
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import replay
from tracer.primitives import cotangent
from tracer.primitives.cotangent import Cotangent
from tracer.transforms.vmap import batch_graph, stacked_type, widened

Branches = tuple[Graph, ...]


def _in_any(rows: Sequence[Sequence[bool]]) -> Flags:
    return tuple(map(any, zip(*rows, strict=True)))


def _infer(index: Type, *operands: Type, branches: Branches) -> list[Type]:
    expected = list(operands), branches[0].output_types
    found = [(graph.input_types, graph.output_types) for graph in branches]
    if index != Type((), INT64) or any(types != expected for types in found):
        raise InvalidIRError(f"cond got {[index, *operands]} for branches of types {found}.")
    return branches[0].output_types


def _jvp(primals: Sequence[Array], tangents: Tangents, branches: Branches) -> JvpResult:
    given = tuple(t is not None for t in tangents[1:])
    varying = _in_any([jvp_graph(graph, given)[1] for graph in branches])

    def branch(graph: Graph) -> Any:
        values, slopes = push_forward(graph, primals[1:], tangents[1:])
        return values, filled(slopes, varying, graph.output_types)

    values, slopes = builders.cond(primals[0], [partial(branch, graph) for graph in branches])
    return values, slopes


class _SplitBranch:
    """This partially evaluates one branch. All branches share the slots for their residuals."""

    def __init__(self, graph: Graph, unknown: set[Var], late: Flags, operands: Sequence[Array]):
        self.graph, self.unknown = graph, unknown
        self.inputs = dict(zip(graph.inputs, operands, strict=True))
        self.early = list(compress(graph.outputs, [not flag for flag in late]))
        self.late = list(compress(graph.outputs, late))
        self.slots: dict[tuple[Type, int], Var] = {}
        counts: Counter[Type] = Counter()
        for var in choose_residuals(graph, unknown, self.late, self.inputs):
            self.slots[var.type, counts[var.type]] = var
            counts[var.type] += 1

    def first(self, slots: Sequence[tuple[Type, int]]) -> tuple[list[Array], list[Array]]:
        wanted = [*self.early, *self.slots.values()]
        results = compute(known_part(self.graph, self.unknown), self.inputs, wanted, effects=True)
        saved = dict(zip(self.slots, results[len(self.early) :], strict=True))
        residuals = [saved[slot] if slot in saved else prim.zeros(slot[0]) for slot in slots]
        return results[: len(self.early)], residuals

    def second(self, saved: dict[tuple[Type, int], Array]) -> list[Array]:
        values = self.inputs | {var: saved[slot] for slot, var in self.slots.items()}
        return compute(after_known_part(self.graph, self.unknown), values, self.late, effects=True)


def _split(operands: Sequence[Array], given: Flags, branches: Branches) -> Flagged:
    """Partially evaluate to a `cond` of the known parts, and then a `cond` of the rest."""
    separated = [separate(graph, given[1:]) for graph in branches]
    late = _in_any([[var in unknown for var in graph.outputs] for graph, unknown in separated])
    parts = [_SplitBranch(graph, unknown, late, operands[1:]) for graph, unknown in separated]
    slots = list(dict.fromkeys(slot for part in parts for slot in part.slots))
    early, residuals = builders.cond(operands[0], [partial(part.first, slots) for part in parts])
    saved = dict(zip(slots, residuals, strict=True))
    rest = builders.cond(operands[0], [partial(part.second, saved) for part in parts])
    sources = iter(early), iter(rest)
    return [next(sources[flag]) for flag in late], late


def _transpose(
    cotangents: Cotangents, operands: Sequence[Any], take: Take, branches: Branches
) -> Cotangents:
    """Transpose each branch. An operand that the branch taken ignores is masked as a whole."""
    index, *operands = operands
    seeds = [*cotangents, *(take(1 + position) for position in range(len(operands)))]
    graphs = [passing_on(graph, len(operands)) for graph in branches]

    outlines = list(zip(*[outline(graph, operands, seeds) for graph in graphs], strict=True))

    def agreed(found: Cotangent | None, options: Cotangents, type: Type) -> Cotangent | None:
        if not any(options):
            return None
        has_mask = any(x is None or x.mask is not None for x in options)
        return conformed(found, has_mask, cotangent.common([x.level for x in options if x]), type)

    def branch(graph: Graph) -> Cotangents:
        return list(map(agreed, pull_back(graph, operands, seeds), outlines, graph.input_types))

    return [None, *builders.cond(index, [partial(branch, graph) for graph in graphs])]


def _batch(operands: Sequence[Array], batched: Sequence[bool], branches: Branches) -> Flagged:
    """Batch each branch, and if-convert them if the index differs between the examples."""
    size, flags = operands[batched.index(True)].shape[0], tuple(batched[1:])
    types = [stacked_type(type, size) for type in branches[0].output_types]
    wanted = (True,) * len(types)
    if not batched[0]:
        wanted = _in_any([batch_graph(graph, size, flags)[1] for graph in branches])

    def run(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        body, present = batch_graph(graph, size, flags)
        return widened(replay(body, inputs), present, wanted, size)

    def run_where(active: Array, graph: Graph, inputs: Sequence[Array]) -> Any:
        if if_conversion.is_plain(graph):
            return run(graph, inputs)

        def taken() -> list[Array]:
            return run(graph, if_conversion.borrowing(active, inputs, flags))

        is_taken = prim.convert(prim.reduce_max(active, (0,)), INT64)
        return builders.cond(is_taken, [lambda: list(map(prim.zeros, types)), taken])

    def program(index: Array, *inputs: Array) -> Any:
        if not batched[0]:
            return builders.cond(index, [partial(run, graph, inputs) for graph in branches])
        if if_conversion.must_serialise(branches, operands, batched):
            return if_conversion.serialised(cond, [index, *inputs], batched, branches=branches)
        results = run_where(prim.equal(index, 0), branches[0], inputs)
        for number, graph in enumerate(branches[1:], 1):
            active = prim.equal(index, number)
            pairs = zip(run_where(active, graph, inputs), results, strict=True)
            results = [if_conversion.where_active(active, new, old) for new, old in pairs]
        return results

    return builders.as_one_program(program, operands), wanted


def _prune(used: Flags, branches: Branches) -> tuple[dict[str, Any], Flags]:
    read = _in_any([needed_inputs(graph, used) for graph in branches])
    return {"branches": tuple(restricted(graph, read, used) for graph in branches)}, (True, *read)


cond: Primitive = Primitive(
    "cond",
    _infer,
    builders.evaluation("cond"),
    kind=Kind.CONTROL_FLOW,
    jvp=_jvp,
    batch=_batch,
    transpose=_transpose,
    split=_split,
    prune=_prune,
    accumulates=True,
    evaluates_arrays=True,
    multiple_results=True,
)
