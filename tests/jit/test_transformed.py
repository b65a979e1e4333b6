"""Transforms of a jitted function, with no `jit` around them."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.jit.counting import Counted, python_calls
from tracer import grad, jit, vmap
from tracer.eager.execution import backend
from tracer.jit import program_cache as programs

X = np.array([0.5, 2.0])


def cubes(x, power=3):
    return (x**power).sum()


@pytest.mark.parametrize(
    "transform", [grad, tracer.value_and_grad, vmap, tracer.hessian, lambda f: vmap(grad(f))]
)
def test_it_is_one_program_that_a_fresh_transform_finds_again(transform, monkeypatch):
    function = jit(lambda x: cubes(x))
    whole = transform(function)
    tracer.tree.map(np.testing.assert_allclose, whole(X), transform(cubes)(X))
    assert python_calls(whole, X) == []
    monkeypatch.delattr(backend(), "compile_graph")
    tracer.tree.map(np.testing.assert_array_equal, transform(function)(X), whole(X))


def test_options_and_static_arguments_are_told_apart():
    product = jit(lambda x, y: (x * y * y).sum())
    assert grad(product, 1)(3.0, 2.0) == 12
    assert grad(product, (1,))(3.0, 2.0) == (12,)
    assert grad(product)(3.0, 2.0) == 4
    gradient = grad(jit(cubes, static_argnames="power"))
    assert [gradient(2.0, 2), gradient(2.0, power=4), gradient(2.0)] == [4, 32, 12]


@pytest.mark.parametrize("transform", [grad, tracer.jacfwd, lambda f, axes: vmap(f, (axes, 0))])
def test_a_later_change_to_a_list_of_options_reaches_no_program(transform):
    def product(xs, y):
        return (xs[0] * y * y).sum()

    arguments, option = ([np.outer(X, X + 1)], np.outer(X, X)), [0]
    first = transform(jit(product), option)
    option[0] = 1
    for function in first, transform(jit(product), [0]):
        expected = transform(product, [0])(*arguments)
        tracer.tree.map(np.testing.assert_allclose, function(*arguments), expected)


def test_guards_hold_and_nothing_is_donated():
    scale, x = 2.0, tnp.asarray(X)
    gradient = grad(jit(lambda x: scale * x.sum(), donate_argnums=0))
    assert gradient(x).tolist() == [2, 2]
    scale = 3.0
    assert gradient(x).tolist() == [3, 3]


def test_errors_are_those_of_the_transform():
    gradient = grad(jit(cubes))
    with pytest.raises(TypeError, match="`grad` cannot trace the argument `x`"):
        gradient("two")
    with pytest.raises(tracer.DTypeError, match="`grad` needs float arguments"):
        gradient(2)


def test_python_runs_it_under_disable_jit():
    counted = Counted(cubes)
    gradient = grad(jit(counted))
    gradient(X)
    with tracer.disable_jit():
        assert gradient(X).tolist() == [0.75, 12]
    assert counted.traces == 2


@pytest.mark.filterwarnings("error")
def test_batches_of_many_sizes_are_no_cause_for_a_warning(monkeypatch):
    monkeypatch.setattr(programs, "RETRACES_BEFORE_WARNING", 1)
    mapped = vmap(jit(lambda x: x + 1))
    assert [len(mapped(np.ones(size))) for size in (1, 2, 3)] == [1, 2, 3]


def test_a_transposed_argument_is_copied_by_native_code():
    x = np.arange(24_000.0).reshape(20, 30, 40).transpose(2, 0, 1)
    negative = jit(lambda x: -x)
    for given in (x, x, x[::-1]):
        np.testing.assert_array_equal(negative(given), -given)
    assert "run_compiled" in python_calls(negative, x)
