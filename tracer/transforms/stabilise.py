"""Rewrites of textbook formulas that overflow or cancel, applied as the user's code is traced.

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
from tracer.core.primitive import Primitive
from tracer.core.tracing import Trace, Tracer, replay
from tracer.eager.interning import interned
from tracer.primitives.literals import literal
from tracer.primitives.norms import squared_norm
from tracer.primitives.reductions import finite_peak, peak_of, unreduce
from tracer.transforms.matching import PICKS, Term, term_of
from tracer.transforms.rewriting import RewritingTrace

# How far a rule looks into nested operations. It bounds the work done for each node.
_DEPTH = 4


class StabilisingTrace(RewritingTrace):
    rewrote = False

    def record(
        self, primitive: Primitive, inputs: tuple[Var, ...], params: dict[str, Any]
    ) -> tuple[Var, ...]:
        """Most operations are seen at a glance to match no rule, which spares making terms."""
        if primitive.name in _ALWAYS_TRIED:
            return super().record(primitive, inputs, params)
        if leads := _LEADS.get(primitive.name):
            for var in inputs:
                node = self.producers.get(var)
                if node and node.primitive.name in PICKS:
                    node = self.producers.get(var := node.inputs[0])
                if node.primitive.name in leads if node else var in self.captures:
                    return super().record(primitive, inputs, params)
        return Trace.record(self, primitive, inputs, params)

    def rewrite(
        self, primitive: Primitive, operands: list[Array], params: dict[str, Any]
    ) -> Array | Sequence[Array] | None:
        result: Array | Sequence[Array] | None = None
        if primitive.name == "call":
            result = self._call_with_formula(primitive, operands, params)
        elif (rule := _RULES.get(primitive.name)) and operands[0].dtype.kind == "f":
            result = rule(*map(term_of, operands), **params)
        self.rewrote |= result is not None
        return result

    def _call_with_formula(
        self, call: Primitive, operands: list[Array], params: dict[str, Any]
    ) -> list[Array] | None:
        """A call's body is stable on its own, but may finish a formula that an operand begins.

        The call is then made of a new body, which holds the whole formula.
        """
        if not any(_begins_formula(term_of(operand), _DEPTH) for operand in operands):
            return None
        with StabilisingTrace("call") as trial:
            body = trial.finish(replay(params["graph"], operands))
        if not trial.rewrote:
            return None
        inputs = tuple(map(self.variable_of, trial.captures.values()))
        body = interned(body, same_lines=True)
        results = Trace.record(self, call, inputs, {**params, "graph": body})
        return [Tracer(self, var) for var in results]


def _begins_formula(x: Term, depth: int) -> bool:
    if x.name in ("exp", "expm1", "sigmoid", "norm"):
        return True
    if depth == 0 or x.name not in ("add", "sub", "neg", "mul", "div", "reduce_sum"):
        return False
    return any(y.equals(1) or _begins_formula(y, depth - 1) for y in x.operands)


def _negated(x: Term) -> Array:
    opposite = x.argument_of("neg")
    return opposite.array() if opposite else prim.neg(x.array())


def _one_minus(x: Term) -> Array | None:
    if power := x.argument_of("exp"):
        return prim.sub(0, prim.expm1(power.array()))  # `neg` would give -0.0 at 0
    if logit := x.argument_of("sigmoid"):
        return prim.sigmoid(_negated(logit))
    return None


def _add(a: Term, b: Term) -> Array | None:
    for x, y in ((a, b), (b, a)):
        if x.name == "exp" and y.equals(-1):
            return prim.expm1(x.operands[0].array())
        if x.name == "neg" and y.equals(1):
            return _one_minus(x.operands[0])
    return None


def _sub(a: Term, b: Term) -> Array | None:
    if a.name == "exp" and b.equals(1):
        return prim.expm1(a.operands[0].array())
    return _one_minus(b) if a.equals(1) else None


def _exponents(x: Term, depth: int = _DEPTH) -> list[Term | None] | None:
    """The exponents of a sum of exponentials. That of a summand of 1 is None."""
    if x.name == "exp":
        return [x.operands[0]]
    if x.name == "add" and depth:
        left, right = (_exponents(operand, depth - 1) for operand in x.operands)
        return left + right if left and right else None
    return [None] if x.equals(1) else None


def _softplus_exponent(x: Term) -> Term | None:
    """`u`, if `x` is `1 + exp(u)`."""
    exponents = _exponents(x, 1)
    if exponents and len(exponents) == 2 and None in exponents:
        return exponents[0] or exponents[1]
    return None


def _div(a: Term, b: Term) -> Array | None:
    power = a.argument_of("exp")
    if exponent := _softplus_exponent(b):
        if power and power.matches(exponent):
            return prim.sigmoid(power.array())
        reciprocal = prim.sigmoid(_negated(exponent))
        return reciprocal if a.equals(1) else prim.mul(a.array(), reciprocal)
    if power and (shifted := _shift_sum_of_exponentials(b, finite_peak, prim.sub)):
        peak, total = map(b.viewed, shifted)
        return prim.div(prim.exp(prim.sub(power.array(), peak)), total)
    return None


def _quotient(x: Term) -> tuple[Term, Term] | None:
    """`a` and `b`, if `x` is `a / b` or `a * (1 / b)`."""
    if x.name not in ("div", "mul"):
        return None
    a, b = x.operands
    return (a, b) if x.name == "div" else _times_reciprocal(a, b)


def _times_reciprocal(a: Term, b: Term) -> tuple[Term, Term] | None:
    for x, y in ((a, b), (b, a)):
        if x.name == "exp" and y.name == "div" and y.operands[0].equals(1):
            return x, y.operands[1]
    return None


def _mul(a: Term, b: Term) -> Array | None:
    quotient = _times_reciprocal(a, b)
    return _div(*quotient) if quotient else _product_of_norms(a, b)


def _multiple_of_norm(x: Term) -> tuple[Term, Callable[[Array], Array]] | None:
    """Return a norm and the function that scales it to `x`, if `x` is a multiple of one."""
    if x.name == "norm":
        return x, lambda y: y
    if x.name == "neg" and x.operands[0].name == "norm":
        return x.operands[0], prim.neg
    if x.name in ("mul", "div"):
        a, b = x.operands
        a, b = (b, a) if x.name == "mul" and b.name == "norm" else (a, b)
        if a.name == "norm":
            return a, lambda y: (prim.mul if x.name == "mul" else prim.div)(y, b.array())
    return None


def _product_of_norms(a: Term, b: Term) -> Array | None:
    """Rewrite a norm times itself as its sum of squares, which has no corner at zero."""
    if not ((first := _multiple_of_norm(a)) and (second := _multiple_of_norm(b))):
        return None
    (norm, scale), (other, scale_again) = first, second
    if not (
        norm.matches(other._replace(var=norm.var, call=norm.call))
        and (norm.params, len(norm.operands)) == (other.params, len(other.operands))
        and all(map(_is_same, norm.operands, other.operands))
    ):
        return None
    squares = norm.viewed(squared_norm([x.array() for x in norm.operands], norm.params["axes"]))
    if a.name == b.name == "norm":
        return squares
    # Away from zero the factors stay as written, since they may keep the square in range.
    is_zero = prim.equal(norm.array(), 0)
    as_written = prim.mul(prim.select(is_zero, 0, a.array()), b.array())
    return prim.select(is_zero, scale_again(scale(squares)), as_written)


def _is_same(a: Term, b: Term) -> bool:
    """Each call of `norm` makes a divisor of its own, which is usually 1."""
    return a.matches(b) or (a.equals(1) and b.equals(1))


def _integer_pow(x: Term, exponent: int) -> Array | None:
    if exponent < 0 and (power := _softplus_exponent(x)):
        return prim.integer_pow(prim.sigmoid(_negated(power)), -exponent)
    if exponent > 0 and exponent % 2 == 0 and (square := _product_of_norms(x, x)) is not None:
        return prim.integer_pow(square, exponent // 2)
    return None


def _pow(x: Term, exponent: Term) -> Array | None:
    return _integer_pow(x, -1) if exponent.equals(-1) else None


def _summed_exponent(x: Term) -> Term | None:
    """`u`, if `x` is `sum(exp(u))`."""
    summand = x.argument_of("reduce_sum")
    return summand.argument_of("exp") if summand else None


def _shift_sum_of_exponentials(
    x: Term, find_peak: Callable[..., Array] = peak_of, minus: Callable[..., Array] = prim.lead
) -> tuple[Array, Array] | None:
    """For `sum(exp(u))`, a peak `m` and `sum(exp(u - m))`, unless `u` is shifted already.

    By default an infinite peak leaves a total of 1 or more, whose logarithm has a finite slope.
    """
    exponent = _summed_exponent(x)
    if exponent is None:
        return None
    axes = x.params["axes"]
    is_difference = exponent.name in ("sub", "lead")
    if is_difference and _is_peak(exponent.operands[1], exponent.operands[0], axes):
        return None
    values = exponent.array()
    peak = find_peak(values, axes)
    shifted = minus(values, unreduce(peak, values.shape, axes))
    return peak, prim.reduce_sum(prim.exp(shifted), axes)


def _is_peak(peak: Term, x: Term, axes: tuple[int, ...], depth: int = _DEPTH) -> bool:
    """Whether `peak` is the maximum of `x` over `axes`, perhaps guarded against infinities."""
    if peak.name == "reduce_max":
        (source,) = peak.operands
        source = source.argument_of("stop_gradient") or source
        return bool(peak.params["axes"] == axes) and source.matches(x)
    if depth and peak.name in ("stop_gradient", "select", "maximum", "minimum"):
        return any(_is_peak(operand, x, axes, depth - 1) for operand in peak.operands)
    return False


def _log_one_minus_exp(x: Array) -> Array:
    """Each form is accurate on its own side of log(1/2), and spelt so that no rule matches it."""
    near_zero = prim.log(prim.neg(prim.expm1(x)))
    far = prim.log1p(prim.mul(prim.exp(x), -1))
    return prim.select(prim.less(x, -math.log(2)), far, near_zero)


def _log_softmax(weight: Term, total: Term) -> Array | None:
    if not _summed_exponent(total):
        return None
    log_total = prim.log(total._replace(views=()).array())
    return prim.sub(weight.operands[0].array(), total.viewed(log_total))


def _log_mean(total: Term, count: Term) -> Array | None:
    if not _summed_exponent(total) or not (literal(count.array()) or 0) >= 1:
        return None
    if shifted := _shift_sum_of_exponentials(total):
        peak, total_below = map(total.viewed, shifted)
        return prim.add(prim.log(prim.div(total_below, count.array())), peak)
    return None


def _log(x: Term) -> Array | None:
    if logit := x.argument_of("sigmoid"):
        return prim.neg(prim.logaddexp(0, _negated(logit)))
    if (exponents := _exponents(x)) and any(exponents):
        zero = prim.full((), 0, x.var.type.dtype)
        return functools.reduce(prim.logaddexp, [u.array() if u else zero for u in exponents])
    if shifted := _shift_sum_of_exponentials(x):
        peak, total = shifted
        return x.viewed(prim.add(prim.log(total), peak))
    if quotient := _quotient(x):
        return _log_softmax(*quotient) if quotient[0].name == "exp" else _log_mean(*quotient)
    if x.name not in ("add", "sub"):
        return None
    a, b = x.operands
    if a.equals(1):
        return prim.log1p(b.array() if x.name == "add" else _negated(b))
    if x.name == "add" and b.equals(1):
        return prim.log1p(a.array())
    if x.name == "sub" and a.equals(0) and b.name == "expm1":
        return _log_one_minus_exp(b.operands[0].array())
    return None


def _log1p(x: Term) -> Array | None:
    if power := x.argument_of("exp"):
        return prim.logaddexp(0, power.array())
    if (opposite := x.argument_of("neg")) and (complement := _one_minus(opposite)) is not None:
        return prim.log(complement)
    return None


_RULES: dict[str, Callable[..., Array | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "div": _div,
    "integer_pow": _integer_pow,
    "pow": _pow,
    "log": _log,
    "log1p": _log1p,
}
# These rules match only if one of these operations made an operand, or may hide what did.
_HIDING = PICKS | {"call"}
_LEADS = {
    "add": _HIDING | {"exp", "neg"},
    "sub": _HIDING | {"exp", "sigmoid"},
    "mul": _HIDING | {"exp", "norm"},
    "div": _HIDING | {"add", "reduce_sum"},
    "integer_pow": _HIDING | {"add", "norm", "mul", "div"},
    "pow": _HIDING | {"add"},
}
_ALWAYS_TRIED = {"call", *_RULES}.difference(_LEADS)
