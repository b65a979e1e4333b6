"""Bufferisation: choose which values get memory. The rest are recomputed at each use.

    y = exp(x); z = y * y       y is inlined into z's loop
    y = exp(x); z = y @ w       y gets a buffer, since the matmul reads each element many times
    y = exp(x); z = x.at[i].set(0); return y + z
                                y gets a buffer first, so that the scatter can overwrite x
    y = exp(x); stack([y + 1, y - 1])
                                y needs no buffer if one loop writes both parts (loop jamming)

Reductions, products and scatters are always stored, so the choice is made for the others.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from tracer import primitives as prim
from tracer.control_flow import cond
from tracer.core.graph import Node, Var
from tracer.core.primitive import Kind, Primitive
from tracer.primitives import literals

from ..codegen import maths
from ..loop_ir.cost_model import LoopCosts
from .views import dot_sizes, merges_dimensions

# Expressions are built recursively, so their depth must stay well inside Python's limit.
_DEEPEST = 64


def is_view(node: Node) -> bool:
    """Return whether the node only reads its operand at an affine index, perhaps under a mask."""
    is_affine = node.primitive.kind is Kind.VIEW or node.primitive is prim.pad_p
    return is_affine and not merges_dimensions(node)


def _can_inline(node: Node) -> bool:
    is_elementwise = node.primitive.kind is Kind.ELEMENTWISE
    return is_elementwise or node.primitive in (prim.concatenate_p, prim.gather_p) or is_view(node)


def jammed_values(nodes: Sequence[Node], outputs: Sequence[Var], model: LoopCosts) -> set[Var]:
    """Return the concatenations whose parts share a loop, and the values that only they use.

    Such parts have one shape, and have arithmetic in common, as the outputs of a butterfly do.
    """
    owners: dict[Var, Var | None] = dict.fromkeys(outputs)
    uses: Counter[Var] = Counter()
    interiors: dict[Var, list[Var]] = {}
    for node in reversed(nodes):
        owner = None
        if node.primitive is prim.concatenate_p and len({x.type for x in node.inputs}) == 1:
            owner = node.output
            interiors[owner] = []
        elif node.primitive.kind is Kind.ELEMENTWISE and (owner := owners.get(node.output)):
            interiors[owner].append(node.output)
        elif node.primitive in (prim.reshape_p, prim.broadcast_p) and _keeps_sizes(node):
            owner = owners.get(node.output)
        for var in set(node.inputs):
            owners[var] = owner if owners.get(var, owner) is owner else None
            uses[var] += 1
    return {
        var
        for owner, values in interiors.items()
        if sum(uses[x] > 1 for x in values) >= model.fewest_jammed_values
        if len(values) <= model.longest_jammed_body
        for var in (owner, *values)
    }


def stored_values(
    nodes: Sequence[Node], outputs: Sequence[Var], model: LoopCosts, jammed: Collection[Var] = ()
) -> set[Var]:
    """Return the values that could be inlined, but are better off in a buffer."""
    uses, repeated = _count_uses(nodes, outputs)
    last_uses = _last_uses(nodes, outputs)
    # A scatter can be in place only if all that is computed from its operand is stored by then.
    deadlines: dict[Var, float] = {
        node.inputs[0]: time for time, node in enumerate(nodes) if node.primitive is prim.scatter_p
    }
    grids = {x for node in nodes if _is_stencil_shift(node, model) for x in node.inputs}
    stored, cheap = set(), model.recompute_cost
    # For each inlined value: the additions that an element takes, the depth of its expression,
    # and how many concatenated parts that chooses from. Each roll of a roll doubles those.
    costs: dict[Var, int] = {}
    depths: dict[Var, int] = {}
    cases: dict[Var, int] = {}
    for node in filter(_can_inline, nodes):
        primitive, var, operands = node.primitive, node.output, set(node.inputs)
        cost = sum(costs.get(x, 1) for x in operands)
        counts = [cases.get(x, 1) for x in node.inputs]
        nesting, count, too_dear = 1, max(counts), var in repeated
        if node.primitive.kind is Kind.VIEW or literals.widens_index(node):
            cost, too_dear = 0 if _repeats_elements(node) else cost, False
        elif primitive is prim.pad_p:
            cost += 1
        elif primitive is prim.concatenate_p:
            nesting, count = len(counts), sum(counts)
            if var in jammed:
                too_dear = True
            elif main := main_part(node, model):
                cost = costs.get(main, 1)
                too_dear |= uses[var] > 1 and cost > cheap
                too_dear |= sum(costs.get(x, 1) for x in operands - {main}) > 2 * cheap
            else:  # Inlined, every part is computed at every point.
                is_small = var.type.size < model.smallest_inlined_concatenation
                too_dear |= is_small or cost > cheap or uses[var] > 1
                cost += len(node.inputs)
        else:
            dtype = node.inputs[-1].type.dtype
            cost += 1 if primitive is prim.gather_p else maths.cost(primitive.name, dtype)
            saves_a_pass = var in grids and cost * (uses[var] - 1) <= model.stencil_recompute_cost
            too_dear |= uses[var] > 1 and cost > cheap and not (saves_a_pass or var in jammed)
        depth = nesting + max(depths.get(x, 0) for x in operands)
        deadline = min(deadlines.get(x, math.inf) for x in operands)
        too_dear |= depth > _DEEPEST or count > model.most_inlined_cases
        if too_dear or (last_uses[var] >= deadline and not _repeats_elements(node)):
            stored.add(var)
        else:
            costs[var], depths[var], cases[var], deadlines[var] = cost, depth, count, deadline
    return stored


def _is_stencil_shift(node: Node, model: LoopCosts) -> bool:
    """Return whether the node moves a large array's elements a few places along."""
    if node.primitive not in (prim.slice_p, prim.pad_p):
        return False
    smaller, larger = sorted([node.inputs[0].type.size, node.output.type.size])
    return model.smallest_stencil_grid <= larger <= model.most_border_ratio * smaller


def main_part(concatenation: Node, model: LoopCosts) -> Var | None:
    """Return the part that is nearly all of a large concatenation, as in a roll or a border."""
    part = max(concatenation.inputs, key=lambda var: var.type.size)
    least, most = model.smallest_inlined_concatenation, model.most_border_ratio * part.type.size
    return part if least <= concatenation.output.type.size <= most else None


def _last_uses(nodes: Sequence[Node], outputs: Sequence[Var]) -> Counter[Var]:
    """Return the position of each value's last use. A broadcast is used when its result is."""
    last = Counter(dict.fromkeys(outputs, len(nodes)))
    for time, node in reversed([*enumerate(nodes)]):
        for var in node.inputs:
            last[var] = max(last[var], last[node.output] if _repeats_elements(node) else time)
    return last


def _count_uses(nodes: Sequence[Node], outputs: Sequence[Var]) -> tuple[Counter[Var], set[Var]]:
    """Return how many operations use each value through views, and the values read repeatedly."""
    uses = Counter(outputs)
    repeated = set()
    for node in reversed(nodes):
        if is_view(node) or literals.widens_index(node):
            uses[node.inputs[0]] += uses[node.output]
            if _repeats_elements(node) or (
                node.output in repeated and node.primitive is not prim.pad_p
            ):
                repeated.add(node.inputs[0])
            continue
        uses.update(set(node.inputs))
        repeated.update(_used_repeatedly(node))
    return uses, repeated


def _used_repeatedly(node: Node) -> Sequence[Var]:
    """Return the operands of which the node reads each element more than once."""
    match node.primitive:
        case prim.dot_p:
            volume = math.prod(dot_sizes(node).values())
        case prim.gather_p:
            volume = node.output.type.size
        case prim.scatter_p:
            # Updates that may meet run one at a time, so their places are better found in vectors.
            most = node.inputs[1].type.size - node.params["distinct"]
            return [x for x in node.inputs[2:] if 1 < x.type.size <= most]
        case cond.cond:  # A branch may use a value any number of times.
            return node.inputs[1:]
        case Primitive(kind=Kind.CONTROL_FLOW | Kind.MARKER):
            return node.inputs
        case _:
            return ()
    return [var for var in node.inputs if var.type.size < volume]


def sink_scatters(nodes: Sequence[Node]) -> list[Node]:
    """Move each scatter down to its first use, past other readers of what it would overwrite."""
    ordered = []
    waiting: dict[Var, Node] = {}
    for node in nodes:
        ordered += [waiting.pop(var) for var in node.inputs if var in waiting]
        if node.primitive is prim.scatter_p:
            waiting[node.output] = node
        else:
            ordered.append(node)
    return [*ordered, *waiting.values()]


def _repeats_elements(node: Node) -> bool:
    if node.primitive is prim.windows_p:
        return any(
            slide.width > slide.tap_step for slide in node.params["slides"] if slide.number > 1
        )
    return node.primitive is prim.broadcast_p and node.output.type.size > node.inputs[0].type.size


def overlapped_products(nodes: Sequence[Node], outputs: Sequence[Var]) -> set[Var]:
    """Return the products that only an `overlap_add` uses, which can sum their terms itself."""
    uses = Counter([*outputs, *(var for node in nodes for var in node.inputs)])
    wanted: set[Var] = set()
    found = set()
    for node in reversed(nodes):
        is_product = node.primitive is prim.dot_p
        if is_product and node.output in wanted and all(x.type.size for x in node.inputs):
            found.add(node.output)
        elif node.primitive is prim.overlap_add_p or (
            _only_reorders(node) and node.output in wanted
        ):
            wanted.update(var for var in node.inputs if uses[var] == 1)
    return found


def _only_reorders(node: Node) -> bool:
    is_reshape = node.primitive is prim.reshape_p
    return _keeps_sizes(node) if is_reshape else node.primitive is prim.transpose_p


def _keeps_sizes(node: Node) -> bool:
    """Return whether the result has its operand's shape, but for dimensions of size 1."""
    old, new = ([n for n in var.type.shape if n != 1] for var in (node.inputs[0], node.output))
    return old == new
