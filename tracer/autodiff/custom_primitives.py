"""The primitives behind custom derivatives.

`custom` computes a graph, and takes its derivative from a forward rule. A reverse rule is a forward
rule too, whose tangents come from `custom_linear`: a linear map that is known by its transpose.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from tracer import primitives as prim
from tracer.autodiff.jvp import JvpResult, Tangents, push_forward, spread, with_zeros
from tracer.autodiff.masks import replay_with_masks
from tracer.autodiff.partial_eval import Flagged, after_known_part, separate, unknown_outputs
from tracer.autodiff.transpose import Cotangents, conformed, pull_back
from tracer.core.array import Array
from tracer.core.context import context, overriding
from tracer.core.errors import NonlinearError
from tracer.core.graph import Flags, Graph, Node, Type, prune
from tracer.core.primitive import Kind
from tracer.core.tracing import Trace, apply, apply_node, build_graph, replay
from tracer.primitives.cotangent import Cotangent
from tracer.primitives.literals import literal
from tracer.transforms.staging import Staged, call_primitive
from tracer.transforms.vmap import batch_wholly, ensure_batched

# Like a view, these give zero if their first operand is zero.
_KEEP_ZERO = {prim.neg, prim.div, prim.convert, prim.pad_p, prim.gather_p, prim.reduce_sum}
_KEEP_ZERO |= {prim.real_p, prim.imag_p}


@dataclass(frozen=True, eq=False, repr=False)
class ForwardRule:
    name: str
    arguments: int
    """So many operands are arguments. The others are values that the functions closed over."""
    graph: Callable[[Flags], Graph]
    """This makes the graph of `(*operands, *arguments' tangents) -> (*results, *tangents)`.

    It is told which arguments vary, and may ignore the tangents of the others.
    A rule may call its own function, so the graph of a deeper order is made only on demand.
    """
    traced: tuple[Graph, ...]
    """This holds the rule if it was traced at the call, to tell what a derivative may do."""

    def __repr__(self) -> str:
        return self.name


def custom(operands: Sequence[Array], graph: Graph, rule: ForwardRule) -> list[Array]:
    return apply(_custom, operands, {"graph": graph, "rule": rule})


def _jvp(
    primals: Sequence[Array], tangents: Tangents, graph: Graph, rule: ForwardRule
) -> JvpResult:
    if any(t is not None for t in tangents[rule.arguments :]):
        raise TypeError(
            f"`{rule}` has a custom derivative, which covers only its arguments, but it is being "
            "differentiated by a value that it or its rule closes over.\n"
            "Pass that value as an argument, or call `lax.stop_gradient` on it."
        )
    given = tuple(t is not None for t in tangents[: rule.arguments])
    whole = rule.graph(given)
    joint, varying = whole.derive(("given", given), lambda: _for_tangents(whole, given, rule.name))
    outputs = replay(joint, [*primals, *(t for t in tangents if t is not None)])
    return outputs[: len(varying)], spread(outputs[len(varying) :], varying)


def _for_tangents(rule: Graph, given: Flags, name: str) -> tuple[Graph, Flags]:
    """Specialise a rule to the `given` tangents, and return it in the form of `jvp_graph`."""
    first_tangent, count = len(rule.inputs) - len(given), len(rule.outputs) // 2
    with Trace("jvp") as trace:
        present = (True,) * first_tangent + given
        inputs = [trace.new_input(type) for type in compress(rule.input_types, present)]
        outputs = replay(rule, spread(inputs, present), _skip_zeros)
        results = with_zeros(outputs[:count], rule.output_types[:count])
        varying = tuple(t is not None and literal(t) != 0 for t in outputs[count:])
        joint = trace.finish([*results, *compress(outputs[count:], varying)])
    joint, unknown = separate(joint, (False,) * first_tangent + (True,) * sum(given))
    if not unknown.isdisjoint(joint.outputs[:count]):
        raise TypeError(
            f"The rule of `{name}` gave a result that depends on the tangents.\n"
            "Return the result first, and then its tangent."
        )
    return joint, varying


def _skip_zeros(node: Node, operands: list[Array | None]) -> Sequence[Array | None]:
    """Apply a rule's node, where None is a symbolic zero: it costs no work, and meets no inf."""
    primitive, zero = node.primitive, [x is None for x in operands]
    if any(zero):
        if all(zero) and primitive in (prim.add, prim.sub, prim.concatenate_p):
            return [None]
        if zero[0] and (primitive.kind is Kind.VIEW or primitive in _KEEP_ZERO):
            return [None]
        if primitive is prim.mul or primitive.kind is Kind.PRODUCT:
            return [None]
        if primitive is prim.add or (primitive is prim.sub and zero[1]):
            return [operands[zero.index(False)]]
        if primitive is _custom_linear and all(zero[node.params["rule"].residuals :]):
            return [None] * len(node.outputs)
    return apply_node(node, with_zeros(operands, [var.type for var in node.inputs]))


def _batch(
    operands: Sequence[Array], batched: Sequence[bool], graph: Graph, rule: ForwardRule
) -> Flagged:
    size, flags, axis = operands[batched.index(True)].shape[0], tuple(batched), context.batched_axis

    def batched_rule(varying: Flags) -> Graph:
        whole = rule.graph(varying)
        with overriding("batched_axis", axis):
            return batch_wholly(whole, size, flags + flags[: rule.arguments])

    results = custom(operands, batch_wholly(graph, size, flags), replace(rule, graph=batched_rule))
    return results, (True,) * len(results)


def _split(operands: Sequence[Array], given: Flags, graph: Graph, rule: ForwardRule) -> Flagged:
    """Inline a function that a rule applies to tangents, so that it is transposed as written."""
    return replay(separate(graph, given)[0], operands), unknown_outputs(graph, given)


_custom = call_primitive("custom", jvp=_jvp, batch=_batch, split=_split)


@dataclass(frozen=True, eq=False, repr=False)
class ReverseRule:
    """A rule hides its graph from the node, since its effects belong to the backward pass."""

    name: str
    residuals: int
    graph: Graph
    """This maps `(*residuals, *cotangents of the results)` to the cotangents of the tangents."""

    @classmethod
    def of(cls, name: str, backward: Staged) -> "ReverseRule":
        """Make the rule from a function of the cotangents, whose captures are the residuals."""
        graph = backward.graph
        count = len(graph.inputs) - len(backward.captures)
        inputs = [*graph.inputs[count:], *graph.inputs[:count]]
        return cls(name, len(backward.captures), Graph(inputs, graph.nodes, graph.outputs))

    @property
    def traced(self) -> tuple[Graph, ...]:
        return (self.graph,)

    @property
    def result_types(self) -> list[Type]:
        return self.graph.input_types[self.residuals :]

    def __repr__(self) -> str:
        return self.name


def custom_linear(operands: Sequence[Array], rule: ReverseRule) -> list[Array]:
    """Apply to `(*residuals, *tangents)` the linear function whose transpose is `rule`."""
    return apply(_custom_linear, operands, {"rule": rule})


def _forward_graph(rule: ReverseRule) -> Graph:
    """Return the transpose of a reverse rule, for forward mode, or raise if it is not linear."""
    linear = (False,) * rule.residuals + (True,) * len(rule.result_types)

    def forward(*inputs: Array) -> list[Array]:
        graph, _ = separate(prune(after_known_part(rule.graph, set())), linear)
        residuals, tangents = inputs[: rule.residuals], inputs[rule.residuals :]
        found = pull_back(graph, [*residuals, *rule.result_types], list(map(Cotangent, tangents)))
        values = [x.value if x else None for x in found[rule.residuals :]]
        return with_zeros(values, rule.result_types)

    types = rule.graph.input_types[: rule.residuals] + rule.graph.output_types
    try:
        return rule.graph.derive("forward", lambda: build_graph(forward, types))
    except NonlinearError:
        raise NonlinearError(
            f"`{rule}` has no forward-mode derivative, since the backward function of its "
            "`custom_vjp` is not linear in the cotangents.\n"
            "Use `grad`, `vjp` or `jacrev`, or define it with `custom_jvp`."
        ) from None


def _transpose_linear(
    cotangents: Cotangents, operands: Sequence[Any], rule: ReverseRule
) -> Cotangents:
    pairs = zip(cotangents, rule.result_types, strict=True)
    seeds = [x or conformed(None, True, None, type) for x, type in pairs]
    found = replay_with_masks(rule.graph, [*operands[: rule.residuals], *seeds])
    return [*[None] * rule.residuals, *found]


def _batch_linear(operands: Sequence[Array], batched: Sequence[bool], rule: ReverseRule) -> Flagged:
    """Give each example its own cotangents. The transpose of a broadcast sums shared ones."""
    size, count = operands[batched.index(True)].shape[0], rule.residuals
    graph = batch_wholly(rule.graph, size, (*batched[:count], *[True] * len(rule.result_types)))
    pairs = zip(operands[count:], batched[count:], strict=True)
    tangents = [ensure_batched(*pair, size) for pair in pairs]
    results = custom_linear([*operands[:count], *tangents], replace(rule, graph=graph))
    return results, (True,) * len(results)


_custom_linear = call_primitive(
    "custom_linear",
    _forward_graph,
    lambda *operands, rule: rule.result_types,
    jvp=lambda primals, tangents, rule: push_forward(_forward_graph(rule), primals, tangents),
    batch=_batch_linear,
    transpose=_transpose_linear,
)
