"""Numerical stabilisation: rewrite formulas that overflow or cancel, as the user's code is traced.

    log(1 + exp(x))    becomes    logaddexp(0, x)

Each rule sees operands that are stable already: by the time that `log(1 - 1/(1 + exp(-x)))`
reaches its `log`, the operand is `sigmoid(-x)`. No rule matches its own result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.graph import Var
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import Trace, Tracer, replay
from tracer.eager.interning import interned
from tracer.primitives import norms
from tracer.primitives.literals import literal
from tracer.primitives.matching import Rules, Term
from tracer.primitives.reductions import finite_peak, peak_of, unreduce
from tracer.transforms.rewriting import PICKS, DeepTerm, RewritingTrace, is_plain_call

# How far a rule looks into nested operations. It bounds the work done for each node.
_DEPTH = 4
# The rule of each key matches only if one of these made an operand, or a view or call hides which.
_LEADS: dict[Primitive, frozenset[Primitive]] = {
    prim.add: PICKS | {prim.exp, prim.neg},
    prim.sub: PICKS | {prim.exp, prim.sigmoid},
    prim.mul: PICKS | {prim.exp, norms.norm_p},
    prim.div: PICKS | {prim.add, prim.reduce_sum},
    prim.integer_pow_p: PICKS | {prim.add, norms.norm_p, prim.mul, prim.div},
    prim.pow: PICKS | {prim.add},
}
_CALL = Kind.CALL  # Reading an enum's member is slow, and this is read for every operation.

rules = Rules()
_rules_for = functools.cache(rules.of)


class StabilisingTrace(RewritingTrace):
    rewrote = False

    def record(
        self, primitive: Primitive, inputs: tuple[Var, ...], params: dict[str, Any]
    ) -> tuple[Var, ...]:
        """See at a glance that most operations match no rule, which spares making terms."""
        if leads := _LEADS.get(primitive):
            for var in inputs:
                node = self.producers.get(var)
                if node and node.primitive in PICKS:
                    node = self.producers.get(var := node.inputs[0])
                maker = node and node.primitive
                if maker in leads or (maker.kind is _CALL if maker else var in self.captures):
                    return super().record(primitive, inputs, params)
        elif primitive.kind is _CALL or _rules_for(primitive):
            return super().record(primitive, inputs, params)
        return Trace.record(self, primitive, inputs, params)

    def rewrite(
        self, primitive: Primitive, inputs: tuple[Var, ...], params: dict[str, Any]
    ) -> Array | Sequence[Array] | None:
        result: Array | Sequence[Array] | None = None
        if is_plain_call(primitive):
            result = self._call_with_formula(primitive, inputs, params)
        elif primitive.kind is not _CALL and inputs[0].type.dtype.kind == "f":
            (rule,) = _rules_for(primitive)
            result = rule(*[DeepTerm(self, var) for var in inputs], **params)
        self.rewrote |= result is not None
        return result

    def _call_with_formula(
        self, call: Primitive, inputs: tuple[Var, ...], params: dict[str, Any]
    ) -> list[Array] | None:
        """Call a new body that holds a whole formula, if an operand begins one that it ends."""
        if not any(_begins_formula(DeepTerm(self, var), _DEPTH) for var in inputs):
            return None
        with StabilisingTrace("call") as trial:
            body = trial.finish(replay(params["graph"], [Tracer(self, var) for var in inputs]))
        if not trial.rewrote:
            return None
        inputs = tuple(map(self.variable_of, trial.captures.values()))
        body = interned(body, same_lines=True)
        results = Trace.record(self, call, inputs, {**params, "graph": body})
        return [Tracer(self, var) for var in results]


def _begins_formula(x: DeepTerm, depth: int) -> bool:
    if depth and x.primitive in (prim.add, prim.sub, prim.neg, prim.mul, prim.div, prim.reduce_sum):
        return any(y.number == 1 or _begins_formula(y, depth - 1) for y in x.operands)
    return x.primitive in (prim.exp, prim.expm1, prim.sigmoid, norms.norm_p)


def _negated(x: DeepTerm) -> Array:
    return x.operands[0] if x.primitive is prim.neg else prim.neg(x)


def _one_minus(x: DeepTerm) -> Array | None:
    match x:
        case Term(prim.exp, [u]):
            return prim.sub(0, prim.expm1(u))  # `neg` would give -0.0 at 0
        case Term(prim.sigmoid, [u]):
            return prim.sigmoid(_negated(u))
    return None


@rules.on(prim.add)
def _add(a: DeepTerm, b: DeepTerm) -> Array | None:
    match a, b:
        case (Term(prim.exp, [u]), Term(number=-1)) | (Term(number=-1), Term(prim.exp, [u])):
            return prim.expm1(u)
        case (Term(prim.neg, [u]), Term(number=1)) | (Term(number=1), Term(prim.neg, [u])):
            return _one_minus(u)
    return None


@rules.on(prim.sub)
def _sub(a: DeepTerm, b: DeepTerm) -> Array | None:
    match a, b:
        case Term(prim.exp, [u]), Term(number=1):
            return prim.expm1(u)
    return _one_minus(b) if a.number == 1 else None


def _softplus_exponent(x: DeepTerm) -> DeepTerm | None:
    """Return `u`, if `x` is `1 + exp(u)`."""
    match x:
        case Term(prim.add, [Term(prim.exp, [u]), one] | [one, Term(prim.exp, [u])]):
            return u if one.number == 1 else None
    return None


@rules.on(prim.div)
def _div(a: DeepTerm, b: DeepTerm) -> Array | None:
    """Rewrite a sigmoid as one, and shift a softmax by its maximum."""
    match a, _softplus_exponent(b):
        case Term(prim.exp, [u]), Term() as exponent if u.matches(exponent):
            return prim.sigmoid(u)
        case _, Term() as exponent:
            reciprocal = prim.sigmoid(_negated(exponent))
            return reciprocal if a.number == 1 else prim.mul(a, reciprocal)
        case Term(prim.exp, [u]), _ if shifted := _shifted_sum(b, finite_peak, prim.sub):
            peak, total = shifted
            return prim.div(prim.exp(prim.sub(u, b.viewed(peak))), b.viewed(total))
    return None


def _times_reciprocal(a: DeepTerm, b: DeepTerm) -> tuple[DeepTerm, DeepTerm] | None:
    """Return `exp(u)` and `d`, if these are `exp(u)` and `1 / d` in either order."""
    for x, y in ((a, b), (b, a)):
        match x, y:
            case Term(prim.exp), Term(prim.div, [Term(number=1), divisor]):
                return x, divisor
    return None


@rules.on(prim.mul)
def _mul(a: DeepTerm, b: DeepTerm) -> Array | None:
    quotient = _times_reciprocal(a, b)
    return _div(*quotient) if quotient else _product_of_norms(a, b)


def _multiple_of_norm(x: DeepTerm) -> tuple[DeepTerm, Callable[[Array], Array]] | None:
    """Return a norm and the function that scales it to `x`, if `x` is a multiple of one."""
    match x:
        case Term(norms.norm_p):
            return x, lambda y: y
        case Term(prim.neg, [Term(norms.norm_p) as norm]):
            return norm, prim.neg
        case Term(prim.mul, [c, Term(norms.norm_p) as norm] | [Term(norms.norm_p) as norm, c]):
            return norm, lambda y: prim.mul(y, c)
        case Term(prim.div, [Term(norms.norm_p) as norm, c]):
            return norm, lambda y: prim.div(y, c)
    return None


def _product_of_norms(a: DeepTerm, b: DeepTerm) -> Array | None:
    """Rewrite a norm times itself as its sum of squares, which has no corner at zero."""
    if not ((first := _multiple_of_norm(a)) and (second := _multiple_of_norm(b))):
        return None
    (norm, scale), (other, scale_again) = first, second
    if not (
        norm.spelling() == other.spelling()
        and (norm.params, len(norm.operands)) == (other.params, len(other.operands))
        and all(map(_is_same, norm.operands, other.operands))
    ):
        return None
    squares = norm.viewed(norms.squared_norm(norm.operands, norm.params["axes"]))
    if a is norm and b is other:
        return squares
    # Away from zero the factors stay as written, since they may keep the square in range.
    is_zero = prim.equal(norm, 0)
    as_written = prim.mul(prim.select(is_zero, 0, a), b)
    return prim.select(is_zero, scale_again(scale(squares)), as_written)


def _is_same(a: DeepTerm, b: DeepTerm) -> bool:
    """Compare operands of `norm`, each call of which makes a divisor of its own, usually 1."""
    return a.matches(b) or a.number == b.number == 1


@rules.on(prim.integer_pow_p)
def _integer_pow(x: DeepTerm, exponent: int) -> Array | None:
    if exponent < 0 and (power := _softplus_exponent(x)) is not None:
        return prim.integer_pow(prim.sigmoid(_negated(power)), -exponent)
    if exponent > 0 and exponent % 2 == 0 and (square := _product_of_norms(x, x)) is not None:
        return prim.integer_pow(square, exponent // 2)
    return None


@rules.on(prim.pow)
def _pow(x: DeepTerm, exponent: DeepTerm) -> Array | None:
    return _integer_pow(x, -1) if exponent.number == -1 else None


def _shifted_sum(
    x: DeepTerm, find_peak: Callable[..., Array] = peak_of, minus: Callable[..., Array] = prim.lead
) -> tuple[Array, Array] | None:
    """For `sum(exp(u))`, return a peak `m` and `sum(exp(u - m))`, unless `u` is shifted already.

    By default an infinite peak leaves a total of 1 or more, whose logarithm has a finite slope.
    """
    match x:
        case Term(prim.reduce_sum, [Term(prim.exp, [u])], {"axes": axes}):
            is_difference = u.primitive in (prim.sub, prim.lead_p)
            if is_difference and _is_peak(u.operands[1], u.operands[0], axes):
                return None
            peak = find_peak(u, axes)
            return peak, prim.reduce_sum(prim.exp(minus(u, unreduce(peak, u.shape, axes))), axes)
    return None


def _is_peak(peak: DeepTerm, x: DeepTerm, axes: tuple[int, ...], depth: int = _DEPTH) -> bool:
    """Return whether `peak` is the maximum of `x` over `axes`, perhaps kept from infinities."""
    match peak:
        case Term(prim.reduce_max, [Term(prim.stop_gradient, [source]) | source]):
            return peak.params["axes"] == axes and source.matches(x)
        case Term(prim.stop_gradient | prim.select | prim.maximum | prim.minimum) if depth:
            return any(_is_peak(operand, x, axes, depth - 1) for operand in peak.operands)
    return False


def _exponents(x: DeepTerm, depth: int = _DEPTH) -> list[Array | float] | None:
    """Return the exponents of a sum of exponentials and ones."""
    match x:
        case Term(prim.exp, [u]):
            return [u]
        case Term(prim.add, [a, b]) if depth:
            left, right = _exponents(a, depth - 1), _exponents(b, depth - 1)
            return left + right if left and right else None
    return [0] if x.number == 1 else None


def _log_of_quotient(a: DeepTerm, b: DeepTerm) -> Array | None:
    """Rewrite the logarithm of a softmax, or of a mean of exponentials."""
    match a, b:
        case Term(prim.exp, [u]), Term(prim.reduce_sum, [Term(prim.exp)]):
            log_total = prim.log(DeepTerm(b.maker, b.source, b.call))
            return prim.sub(u, b.viewed(log_total))
        case Term(prim.reduce_sum, [Term(prim.exp)]), _ if (literal(b) or 0) >= 1:
            if shifted := _shifted_sum(a):
                peak, total = map(a.viewed, shifted)
                return prim.add(prim.log(prim.div(total, b)), peak)
    return None


@rules.on(prim.log)
def _log(x: DeepTerm) -> Array | None:
    """Rewrite the logarithm of a sum or quotient of exponentials, or of 1 plus anything."""
    if (exponents := _exponents(x)) and any(isinstance(u, Array) for u in exponents):
        zero = prim.full((), 0, x.dtype)
        arrays = [u if isinstance(u, Array) else zero for u in exponents]
        return functools.reduce(prim.logaddexp, arrays)
    match x:
        case Term(prim.sigmoid, [u]):
            return prim.neg(prim.logaddexp(0, _negated(u)))
        case Term(prim.reduce_sum) if shifted := _shifted_sum(x):
            return x.viewed(prim.add(prim.log(shifted[1]), shifted[0]))
        case Term(prim.div, [a, b]):
            return _log_of_quotient(a, b)
        case Term(prim.mul, [a, b]) if quotient := _times_reciprocal(a, b):
            return _log_of_quotient(*quotient)
        case Term(prim.add, [Term(number=1), u] | [u, Term(number=1)]):
            return prim.log1p(u)
        case Term(prim.sub, [Term(number=1), u]):
            return prim.log1p(_negated(u))
        case Term(prim.sub, [Term(number=0), Term(prim.expm1, [u])]):
            # Each form is accurate on its side of log(1/2), and spelt so that no rule matches it.
            near_zero = prim.log(prim.neg(prim.expm1(u)))
            far = prim.log1p(prim.mul(prim.exp(u), -1))
            return prim.select(prim.less(u, -math.log(2)), far, near_zero)
    return None


@rules.on(prim.log1p)
def _log1p(x: DeepTerm) -> Array | None:
    match x:
        case Term(prim.exp, [u]):
            return prim.logaddexp(0, u)
        case Term(prim.neg, [u]) if (complement := _one_minus(u)) is not None:
            return prim.log(complement)
    return None
