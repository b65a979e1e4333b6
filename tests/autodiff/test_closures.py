"""Closures under derivatives: conversion, rules that are closures, and functions as pytrees."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, assert_same, eager_and_compiled
from tracer import ShapeDtypeStruct, ShapeError, grad, jit, lax, vmap
from tracer.custom_derivatives import SymbolicZero

X = np.array([0.5, -1.0, 2.0])


@eager_and_compiled
def test_a_converted_closure_lets_a_rule_reach_what_it_captured(run):
    def doubled_slope(scale, count):
        converted, values = tracer.closure_convert(lambda x: x * scale * count, X)
        assert len(values) == 1 + isinstance(count, tracer.Array) * (run is jit)
        function = tracer.custom_jvp(lambda *values: converted(X, *values).sum())
        function.defjvp(lambda p, t: (function(*p), 2 * tracer.jvp(function.fun, p, t)[1]))
        return function(*values)

    assert run(grad(doubled_slope))(2.0, 3) == 9


def test_a_converted_closure_takes_only_its_examples_types():
    converted, values = tracer.closure_convert(tnp.sin, ShapeDtypeStruct((3,), float))
    assert_same(converted(X, *values), np.sin(X))
    with pytest.raises(ShapeError, match=r"must be f64\[3\]"):
        converted(np.ones(2))


@eager_and_compiled
def test_custom_gradient(run):
    one = tracer.custom_gradient(lambda x: (x * x, lambda g: g * x))
    two = tracer.custom_gradient(lambda x, y: (x * y, lambda g: (g * x, 5 * g)))
    assert run(grad(one))(3.0) == 3
    assert run(grad(two, (0, 1)))(3.0, 4.0) == (3, 5)
    assert_same(run(vmap(grad(grad(one))))(X), np.ones(3))


@eager_and_compiled
def test_a_linear_function_is_transposed_as_written(run):
    def linear(x, scale):
        running = lax.scan(lambda total, y: (total / 2 + y, total), 0.0, x["a"])[1]
        return jit(tnp.cumsum)(running) * scale, x["a"][::2] - x["b"]

    def both(scale, cotangent):
        primal = {"a": X, "b": 1.0}
        described = tracer.eval_shape(lambda x: x, primal)
        transposed = tracer.linear_transpose(lambda x: linear(x, scale), described)
        return transposed(cotangent), tracer.vjp(lambda x: linear(x, scale), primal)[1](cotangent)

    assert_close(*run(both)(X, (X + 1, X[:2])), 1e-15)


def test_only_a_linear_function_has_a_transpose():
    with pytest.raises(TypeError, match=r"Only a linear function.*`sin`"):
        tracer.linear_transpose(tnp.sin, 1.0)(1.0)
    with pytest.raises(tracer.DTypeError, match="float arguments"):
        tracer.linear_transpose(tnp.negative, 1)


@pytest.mark.parametrize("transform", [tracer.vjp, tracer.linearize])
def test_a_derivatives_function_passes_out_of_jit_and_back_in(transform):
    forward, backward = jit(lambda x: transform(tnp.sin, x)), jit(lambda f, t: f(t))
    for x in X, X + 1:
        value, derivative = forward(x)
        assert_close(
            (value, derivative(X), backward(derivative, X)),
            (np.sin(x), *[X * np.cos(x)] * 2),
            1e-15,
        )


def test_a_batch_of_derivatives_must_be_mapped_again():
    _, derivatives = vmap(lambda x: tracer.vjp(tnp.sin, x))(X)
    assert_close(vmap(lambda f: f(1.0))(derivatives), np.cos(X), 1e-15)
    with pytest.raises(ShapeError, match="now holds"):
        derivatives(1.0)


@eager_and_compiled
def test_a_forward_rule_learns_which_tangents_are_zero(run):
    power = tracer.custom_jvp(lambda x, n: x**n)

    def rule(primals, tangents):
        if not isinstance(tangents[1], SymbolicZero):
            raise NotImplementedError("by the exponent")
        return power(*primals), primals[1] * power(primals[0], primals[1] - 1) * tangents[0]

    power.defjvp(rule, symbolic_zeros=True)
    assert_close(run(grad(lambda x: vmap(grad(power), (0, None))(x, 3.0).sum()))(X), 6 * X, 1e-15)
    with pytest.raises(NotImplementedError, match="by the exponent"):
        run(grad(power, 1))(2.0, 3.0)


@eager_and_compiled
def test_a_reverse_rule_learns_which_arguments_vary(run):
    total = tracer.custom_vjp(lambda x, y: x + y)
    total.defvjp(
        lambda x, y: (x.value + y.value, y.perturbed),
        lambda both, g: (g * (5 if both else 2), g if both else SymbolicZero((), g.dtype)),
        symbolic_zeros=True,
    )
    assert run(grad(total))(1.0, 1.0) == 2
    assert run(grad(total, (0, 1)))(1.0, 1.0) == (5, 1)
