"""The pattern matcher, on terms as they were traced and on those that see through views."""

import numpy as np
from numpy.testing import assert_allclose

import tracer.numpy as tnp
from tracer import jit
from tracer import primitives as prim
from tracer.core.primitive import Kind
from tracer.core.tracing import current_trace, same
from tracer.primitives.matching import Rules, Term, term
from tracer.transforms.rewriting import DeepTerm

X = np.arange(6.0).reshape(2, 3)


def test_a_pattern_captures_operands_and_parameters():
    def function(x):
        match term(prim.reduce_sum(x * 2, (1,))):
            case Term(prim.reduce_sum, [Term(prim.mul, [y, Term(number=2)])], {"axes": (1,)}):
                assert same(x, y) and y.primitive is None
                return y + 1
        raise AssertionError

    assert_allclose(jit(function)(X), X + 1)


def test_only_a_deep_term_matches_through_views_and_calls():
    def function(x):
        y = jit(lambda x: tnp.exp(tnp.sin(x)))(x).T
        assert term(y).kind is Kind.VIEW
        recorded = len(current_trace().nodes)
        match DeepTerm(y.owner, y.variable):
            case Term(prim.exp, [Term(prim.sin) as u]):
                assert (u.shape, len(current_trace().nodes)) == ((3, 2), recorded)
                return prim.neg(u)
        raise AssertionError

    assert_allclose(jit(function)(X), -np.sin(X).T)


def test_what_is_not_traced_matches_nothing():
    assert term(tnp.asarray(X)) is None


def test_rules_are_found_by_primitive_and_by_kind_in_their_order():
    rules = Rules()
    rules.on(Kind.ELEMENTWISE)(lambda primitive, x: primitive.name)
    rules.on(prim.neg, prim.dot_p)(lambda x: x)
    assert [rule("x") for rule in rules.of(prim.neg)] == ["neg", "x"]
    assert rules.of(prim.reduce_sum) == []
