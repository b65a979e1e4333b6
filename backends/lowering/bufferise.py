"""Decides which elementwise values are stored. The others are computed wherever they are used."""

import math
from collections import Counter
from collections.abc import Sequence

from tracer.core.graph import Node, Shape, Var
from tracer.primitives import literals

from ..codegen import maths
from .views import merges_dimensions

VIEWS = literals.VIEWS | {"pad"}
REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    "reduce_max": "maximum",
    "reduce_min": "minimum",
}
_NEVER_INLINED = frozenset({*REDUCTIONS, "dot", "scatter", "overlap_add"})

# Storing a vector and loading it again costs about this many cycles.
_WORTH_RECOMPUTING = 4
# And this many if a tile's neighbours need it too, since all of it must then be stored first.
_WORTH_ANOTHER_PASS = 16
_SMALLEST_GRID = 2**15
# Expressions are built recursively, so their depth must stay well inside Python's limit.
_DEEPEST = 64
# Each roll of a roll doubles the cases in an expression. A cube's ghost border has this many.
_MOST_CASES = 27
_SMALLEST_INLINED_JOIN = 1024
_MOST_BORDER = 1.25


def is_view(node: Node) -> bool:
    return node.primitive.name in VIEWS and not merges_dimensions(node)


def stored_values(nodes: Sequence[Node], outputs: Sequence[Var]) -> set[Var]:
    """The results of elementwise operations and of views that get a buffer."""
    uses, repeated = _count_uses(nodes, outputs)
    last_uses = _last_uses(nodes, outputs)
    # A scatter can be in place only if all that is computed from its operand is stored by then.
    deadlines: dict[Var, float] = {
        node.inputs[0]: time for time, node in enumerate(nodes) if node.primitive.name == "scatter"
    }
    shifted = {x for node in nodes if _shifts(node) for x in node.inputs}
    stored = set()
    costs: dict[Var, int] = {}
    depths: dict[Var, int] = {}
    cases: dict[Var, int] = {}
    for node in nodes:
        name = node.primitive.name
        is_control = node.primitive.multiple_results
        if is_control or name in _NEVER_INLINED or not node.inputs or merges_dimensions(node):
            continue
        var, operands = node.output, set(node.inputs)
        nesting = len(node.inputs) if name == "concatenate" else 1
        depth = nesting + max(depths.get(x, 0) for x in operands)
        cost = sum(costs.get(x, 1) for x in operands)
        counts = [cases.get(x, 1) for x in node.inputs]
        count = sum(counts) if name == "concatenate" else max(counts)
        if name in VIEWS:
            cost = 0 if _expands(node) else cost + (name == "pad")
            too_dear = name == "pad" and var in repeated
        elif literals.widens_index(node):
            too_dear = False
        elif name == "concatenate" and (main := main_part(node)):
            cost = costs.get(main, 1)
            too_dear = var in repeated or (uses[var] > 1 and cost > _WORTH_RECOMPUTING)
            too_dear |= sum(costs.get(x, 1) for x in operands - {main}) > 2 * _WORTH_RECOMPUTING
        elif name == "concatenate":  # Inlined, every part is computed at every point.
            is_simple = cost <= _WORTH_RECOMPUTING and var.type.size >= _SMALLEST_INLINED_JOIN
            too_dear = not is_simple or var in repeated or uses[var] > 1
            cost += len(node.inputs)
        else:
            cost += 1 if name == "gather" else maths.cost(name, node.inputs[-1].type.dtype)
            is_cheap = cost <= _WORTH_RECOMPUTING or (
                var in shifted and cost * (uses[var] - 1) <= _WORTH_ANOTHER_PASS
            )
            too_dear = var in repeated or (uses[var] > 1 and not is_cheap)
        deadline = min(deadlines.get(x, math.inf) for x in operands)
        too_dear |= depth > _DEEPEST or count > _MOST_CASES
        if too_dear or (last_uses[var] >= deadline and not _expands(node)):
            stored.add(var)
        else:
            costs[var], depths[var], cases[var], deadlines[var] = cost, depth, count, deadline
    return stored


def _shifts(node: Node) -> bool:
    """Whether this takes a large array's elements a few places along, as a stencil does."""
    if node.primitive.name not in ("slice", "pad"):
        return False
    smaller, larger = sorted([node.inputs[0].type.size, node.output.type.size])
    return _SMALLEST_GRID <= larger <= _MOST_BORDER * smaller


def main_part(join: Node) -> Var | None:
    """The part that is nearly all of a large concatenation, such as a roll or a ghost border."""
    part, size = max(join.inputs, key=lambda var: var.type.size), join.output.type.size
    return part if _SMALLEST_INLINED_JOIN <= size <= _MOST_BORDER * part.type.size else None


def _last_uses(nodes: Sequence[Node], outputs: Sequence[Var]) -> Counter[Var]:
    """The last node to use each value. A broadcast is used when its result is."""
    last = Counter(dict.fromkeys(outputs, len(nodes)))
    for time, node in reversed([*enumerate(nodes)]):
        for var in node.inputs:
            last[var] = max(last[var], last[node.output] if _expands(node) else time)
    return last


def _count_uses(nodes: Sequence[Node], outputs: Sequence[Var]) -> tuple[Counter[Var], set[Var]]:
    """How many operations use each value, through views, and which values one uses repeatedly."""
    uses = Counter(outputs)
    repeated = set()
    for node in reversed(nodes):
        if is_view(node) or literals.widens_index(node):
            uses[node.inputs[0]] += uses[node.output]
            if _expands(node) or (node.output in repeated and node.primitive.name != "pad"):
                repeated.add(node.inputs[0])
            continue
        uses.update(set(node.inputs))
        repeated.update(_used_repeatedly(node))
    return uses, repeated


def _used_repeatedly(node: Node) -> Sequence[Var]:
    match node.primitive.name:
        case "dot":
            volume = math.prod(dot_sizes(node).values())
        case "gather":
            volume = node.output.type.size
        case "scatter":
            # Updates that may meet run one at a time, so their places are better found in vectors.
            most = node.inputs[1].type.size - node.params["distinct"]
            return [x for x in node.inputs[2:] if 1 < x.type.size <= most]
        case "scan" | "while" | "opaque":
            return node.inputs
        case "cond":  # A branch may use a value any number of times.
            return node.inputs[1:]
        case _:
            return ()
    return [var for var in node.inputs if var.type.size < volume]


def with_late_scatters(nodes: Sequence[Node]) -> list[Node]:
    """Each scatter moved down to its first use, past other readers of what it would overwrite."""
    ordered = []
    waiting: dict[Var, Node] = {}
    for node in nodes:
        ordered += [waiting.pop(var) for var in node.inputs if var in waiting]
        if node.primitive.name == "scatter":
            waiting[node.output] = node
        else:
            ordered.append(node)
    return [*ordered, *waiting.values()]


def _expands(node: Node) -> bool:
    if node.primitive.name == "windows":
        return any(
            slide.width > slide.tap_step for slide in node.params["slides"] if slide.number > 1
        )
    return node.primitive.name == "broadcast" and node.output.type.size > node.inputs[0].type.size


def overlapped_products(nodes: Sequence[Node], outputs: Sequence[Var]) -> set[Var]:
    """The products that only an `overlap_add` uses, which can then sum their terms itself."""
    uses = Counter([*outputs, *(var for node in nodes for var in node.inputs)])
    wanted: set[Var] = set()
    found = set()
    for node in reversed(nodes):
        name = node.primitive.name
        if name == "dot" and node.output in wanted and all(x.type.size for x in node.inputs):
            found.add(node.output)
        elif name == "overlap_add" or (_only_reorders(node) and node.output in wanted):
            wanted.update(var for var in node.inputs if uses[var] == 1)
    return found


def _only_reorders(node: Node) -> bool:
    if node.primitive.name != "reshape":
        return node.primitive.name == "transpose"
    old, new = ([n for n in var.type.shape if n != 1] for var in (node.inputs[0], node.output))
    return old == new


def summed_sizes(node: Node) -> Shape:
    kept = node.params["labels"][2]
    return tuple(size for label, size in dot_sizes(node).items() if label not in kept)


def dot_sizes(node: Node) -> dict[int, int]:
    """The size of each label of a product."""
    return {
        label: size
        for var, labels in zip(node.inputs, node.params["labels"], strict=False)
        for label, size in zip(labels, var.type.shape, strict=True)
    }
