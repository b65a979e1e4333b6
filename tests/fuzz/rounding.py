"""Tells a wrong result from one that is only rounded differently.

No fixed tolerance can: cancellation magnifies rounding errors without limit, and a comparison turns
them into jumps. So the reference is run again with every inexact operation disturbed by a few units
in the last place, and each element may be out by a few times as much as that moves it.
"""

import functools

import numpy as np

import tracer
import tracer.numpy as tnp
from tests.checks import arrays
from tracer.core.graph import Type
from tracer.core.tracing import apply_node, replay
from tracer.transforms.rewriting import flattened
from tracer.transforms.staging import StagingTrace

from .programs import PLAIN_SCOPE

_EXACT = frozenset(
    {"constant", "iota", "broadcast", "reshape", "transpose", "slice", "pad", "concatenate"}
    | {"gather", "windows", "select", "sort", "swap_rows", "only_used", "stop_gradient", "opaque"}
    | {"bitcast", "neg", "abs", "sign", "copysign", "floor", "ceil", "round", "trunc"}
    | {"maximum", "minimum", "reduce_max", "reduce_min", "real", "imag", "complex"}
)
# In units in the last place. The maths is within 4, and so is NumPy's. What gathers many terms
# makes many errors, which depend on their order.
_ELEMENTWISE_ERROR = 8
_GATHERED_ERROR = 64
_MARGIN = 4
# A tie that one disturbance in two breaks is missed by all of them once in 2 ** 24 times.
_DISTURBANCES = 24
# A difference of so few units, of the element or of a typical one, needs no inquiry.
_NEGLIGIBLE = 16


class Reference:
    """A program's eager results."""

    def __init__(self, program):
        self.program = program
        self.arguments = program.arguments()
        self.results = self.at(self.arguments)
        self.spreads = [np.zeros(x.shape) for x in self.results]
        self.disturbances = 0
        self.has_excused = False
        """Whether some difference has passed that only a jump or a great cancellation explains."""

    def at(self, arguments):
        with np.errstate(all="ignore"):
            return arrays(self.program.define(PLAIN_SCOPE)(*map(tnp.asarray, arguments)))

    def check(self, results):
        found, expected = ([Type(x.shape, x.dtype) for x in xs] for xs in (results, self.results))
        assert found == expected, f"the results are {found}, but should be {expected}"
        with np.errstate(all="ignore"):
            for number, result in enumerate(results):
                self._check_result(number, result, self.results[number])

    def _check_result(self, number, found, expected):
        errors = _distance(found, expected)
        if not errors.any():
            return
        is_float = expected.dtype.kind == "f"
        unit = _unit(expected) if is_float else 0
        while (wrong := errors > _NEGLIGIBLE * unit + _MARGIN * self.spreads[number]).any():
            place = tuple(np.argwhere(wrong)[0].tolist())
            assert self.disturbances < _DISTURBANCES, (
                f"{wrong.sum()} of the {wrong.size} elements of result {number} are wrong: at "
                f"{place} is {found[place]!r} for {expected[place]!r}, which rounding moves by "
                f"{self.spreads[number][place]:.1e}"
            )
            self._disturb()
        self.has_excused |= bool((errors > 2**12 * unit).any())

    def _disturb(self):
        self.disturbances += 1
        graph, undisturbed = self._recorded
        step = functools.partial(_disturbed, np.random.default_rng(self.disturbances))
        disturbed = arrays(replay(graph, [*map(tnp.asarray, self.arguments)], step))
        for spread, old, new in zip(self.spreads, undisturbed, disturbed, strict=True):
            np.maximum(spread, _distance(new, old), out=spread)

    @functools.cached_property
    def _recorded(self):
        """The reference's operations as a graph, and what that gives."""
        arguments = [*map(tnp.asarray, self.arguments)]
        with _Recording("reference") as trace:
            inputs = [trace.new_input(x.type) for x in arguments]
            trace.differentiated = {x.variable: y for x, y in zip(inputs, arguments, strict=True)}
            results = self.program.define(PLAIN_SCOPE)(*inputs)
            graph = flattened(trace.finish(tracer.tree.leaves(results)))
        return graph, arrays(replay(graph, arguments))


class _Recording(StagingTrace):
    """Takes formulas as they are written, as eager mode does, and lets Python branch on inputs."""

    def rewrite(self, primitive, operands, params):
        self._recorded.clear()  # Two loops that sum the same terms may each round their own way.


def _distance(a, b):
    """Infinite between unequal values of which one is an integer, infinite or NaN."""
    is_same = (a == b) | ((a != a) & (b != b))
    if a.dtype.kind != "f":
        return np.where(is_same, 0, np.inf)
    gap = np.abs(a - b, dtype=np.float64)
    return np.where(is_same, 0, np.where(np.isnan(gap), np.inf, gap))


def typical(x):
    """The median size of the elements that are finite and not zero."""
    sizes = np.abs(x[np.isfinite(x) & (x != 0)])
    return np.median(sizes[:: sizes.size // 1000 + 1]) if sizes.size else 0


def _unit(x):
    limits = np.finfo(x.dtype)
    return limits.eps * (np.where(np.isfinite(x), np.abs(x), 0) + typical(x)) + limits.tiny


def _disturbed(rng, node, operands):
    """The operation on disturbed operands, with disturbed results."""
    name = node.primitive.name
    if name in _EXACT or node.params.get("combine", "add") not in ("add", "mul"):
        return apply_node(node, operands)
    if name in ("equal", "not_equal") and operands[0].dtype.kind == "f" and rng.random() < 0.5:
        # Rounding may also make a tie, which noise alone would hardly ever do.
        a, b = arrays(operands)
        is_tie = np.isclose(a, b, _GATHERED_ERROR * np.finfo(a.dtype).eps, 0)
        return [tnp.asarray(is_tie == (name == "equal"))]
    if not any(var.type.dtype.kind in "fc" for var in node.outputs):
        return apply_node(node, operands)

    def shaken(x, units, is_normwise=False):
        if x.dtype.kind not in "fc":
            return x
        x = np.asarray(x)
        sizes = np.abs(x).max(initial=0) if is_normwise else np.where(np.isfinite(x), x, 0)
        noise = (2 * rng.random(x.shape, np.float32) - 1) * (units * np.finfo(x.dtype).eps)
        if x.dtype.kind == "c":  # Each part's error is a share of the whole number.
            noise = noise * np.exp(2j * np.pi * rng.random(x.shape))
        return tnp.asarray(np.asarray(x + sizes * noise, x.dtype))

    is_matrix_routine = node.primitive.multiple_results or "solve" in name or name == "fft"
    keeps_shape = all(x.shape == node.outputs[0].type.shape for x in operands)
    gathers = is_matrix_routine or not keeps_shape or "combine" in node.params or name == "dot"
    units = _GATHERED_ERROR if gathers else _ELEMENTWISE_ERROR
    operands = [shaken(x, units) for x in operands]
    if name == "reduce_sum":
        # NumPy adds strided terms one after another, so its own error is measured, not modelled.
        wide = np.promote_types(operands[0].dtype, np.longdouble)
        total = np.add.reduce(np.asarray(operands[0]), node.params["axes"], wide)
        return [shaken(np.asarray(total, operands[0].dtype), units)]
    results = apply_node(node, operands)
    return [shaken(x, units, is_matrix_routine) for x in results]
