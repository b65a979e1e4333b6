import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, assert_same, eager_and_compiled
from tests.control_flow.flow import (
    check_every_transform,
    count_compilations,
    names,
    samples,
    simplified,
)
from tracer import lax


def python_cond(pred, true_fun, false_fun, *operands):
    return (true_fun if pred else false_fun)(*operands)


def plain(cond, p, x):
    return cond(p > 0, lambda x: (tnp.sin(x) * p, x, 1.0), lambda x: (x * x, x, tnp.exp(p)), x)


def with_product(cond, w, x):
    return cond(x[0] > 0, lambda: {"y": tnp.tanh(w @ x)}, lambda: {"y": tnp.exp(x)})


def nested(cond, a, b):
    def inner(c):
        return cond(b > 0, lambda: tnp.sin(c * b), lambda: a)

    return cond(a > 0, inner, lambda c: lax.fori_loop(0, 3, lambda _, y: tnp.cos(y * b), c), a * b)


def in_a_loop(cond, a, xs):
    def step(c, x):
        return lax.cond(x > c, lambda: tnp.sin(c * a), lambda: c * x + a), c

    return cond(a > -0.9, lambda: lax.scan(step, a, xs), lambda: (a, xs))


PROGRAMS = {
    plain: [(), (2,)],
    with_product: [(2, 2), (2,)],
    nested: [(), ()],
    in_a_loop: [(), (4,)],
}
each_program = pytest.mark.parametrize("program", PROGRAMS, ids=lambda f: f.__name__)


@each_program
@eager_and_compiled
def test_a_cond_is_pythons_if(program, run):
    function = run(lambda *xs: program(lax.cond, *xs))
    for seed in range(4):
        args = samples(PROGRAMS[program], seed)
        assert_close(function(*args), program(python_cond, *map(tnp.asarray, args)), 1e-13)


@each_program
def test_every_transform(program):
    check_every_transform(lambda *xs: program(lax.cond, *xs), PROGRAMS[program])


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_switch_takes_the_nearest_branch(dtype):
    def function(i):
        return lax.switch(i, [lambda x: x, lambda x: 2 * x, lambda x: 3 * x], 1.0)

    indices = np.array([np.iinfo(dtype).min, 0, 1, 2, np.iinfo(dtype).max], dtype)
    expected = np.array([1.0, 1, 2, 3, 3])
    assert_same(np.array([function(i) for i in indices]), expected)
    assert_same(tracer.vmap(function)(indices), expected)


def test_a_number_is_a_predicate():
    assert [int(lax.cond(x, lambda: 1, lambda: 0)) for x in (0, -2, 0.5)] == [0, 1, 1]


def test_a_weak_result_takes_the_dtype_of_the_other_branch():
    assert_same(lax.cond(True, lambda: 0, lambda: np.float32(1)), np.float32(0))
    assert lax.cond(True, lambda: 0, lambda: 1.0).weak


def test_a_predicate_that_is_not_batched_stays_a_branch():
    def function(p, x):
        return lax.cond(p, tnp.sin, tnp.cos, x)

    assert "cond" in names(simplified(tracer.vmap(function, (None, 0)), True, np.ones(3)))
    assert "cond" not in names(simplified(tracer.vmap(function), np.ones(3, bool), np.ones(3)))
    assert names(simplified(lambda x: function(True, x), 1.0)) == ["sin"]


@pytest.mark.parametrize("size", [3, 100])
@pytest.mark.parametrize("axis", [None, 0])
def test_an_index_in_a_branch_not_taken_is_not_checked(size, axis):
    function = tracer.vmap(lambda x, i: lax.cond(i < size, lambda: x[i], lambda: -1.0), (axis, 0))
    x = tnp.ones(size if axis is None else (2, size))
    assert_same(function(x, np.array([size, 1])), np.array([-1.0, 1.0]))
    assert_same(function(x, np.array([size, size])), np.array([-1.0, -1.0]))
    with pytest.raises(IndexError, match="Index -200"):
        function(x, np.array([size, -200]))


def test_a_loop_in_a_branch_not_taken_does_not_run():
    def count(n):
        return lax.while_loop(lambda c: c[0] != 0, lambda c: (c[0] - 1, c[1] + 2), (n, 0))[1]

    def function(n):
        return lax.cond(n >= 0, count, lambda n: n, n)

    ns = np.array([[2.0, -1.5], [-0.5, -2.5]])
    expected = np.array([[4.0, -1.5], [-0.5, -2.5]])
    found = tracer.vmap(tracer.vmap(lambda n: function(tnp.floor(n).astype(int)) + n % 1))(ns)
    assert_same(found, expected)


@pytest.mark.parametrize("scale", [lambda x, w: x * w[0], lambda x, w: x @ w], ids=["mul", "dot"])
def test_a_nan_in_a_branch_not_taken_reaches_no_derivative(scale):
    def function(w, x):
        return lax.cond(x[0] > 0, lambda: scale(tnp.sqrt(x), w), lambda: x).sum()

    def total(w, xs):
        return tracer.vmap(function, (None, 0))(w, xs).sum()

    w, xs = np.ones((1, 1)), np.array([[-1.0], [0.0], [4.0]])
    slopes = np.array([[1], [1], [0.25]])
    assert_same(tracer.value_and_grad(total, (0, 1))(w, xs), (1.0, np.array([[2.0]]), slopes))
    assert_same(tracer.vmap(tracer.grad(function, 1), (None, 0))(w, xs), slopes)
    assert tracer.jvp(total, (w, xs), (w, np.ones((3, 1))))[1] == 4.25
    curvature = tracer.grad(lambda xs: tracer.grad(total, 1)(w, xs).sum())(xs)
    assert_same(curvature, np.array([[0], [0], [-1 / 32]]))


def test_an_operand_that_the_branch_taken_ignores_gives_no_nan():
    def function(x):
        return lax.cond(x > 0, lambda root: root, lambda root: x, tnp.sqrt(x))

    assert [float(tracer.grad(function)(x)) for x in (-1.0, 4.0)] == [1, 0.25]
    assert np.isnan(tracer.grad(lambda x: lax.cond(x < 0, tnp.sqrt, tnp.sin, x))(-1.0))


def test_the_same_branches_are_compiled_once(monkeypatch):
    compilations = count_compilations(monkeypatch)
    found = [int(lax.cond(x > 1, lambda y: y + 71, lambda y: -y, x)) for x in (1, 2)]
    assert (found, len(compilations)) == ([-1, 73], 1)


MISUSES = {
    r"`result\['a'\]` is f64\[3\] from `false_fun` and f64\[2\] from `true_fun`": (
        lambda: lax.cond(True, lambda: {"a": np.ones(2)}, lambda: {"a": np.ones(3)})
    ),
    r"`result\[0\]` is f32\[\] from `branches\[0\]` and i32\[\] from `branches\[1\]`": (
        lambda: lax.switch(0, [lambda: [np.float32(1)], lambda: [np.int32(1)]])
    ),
    "same containers": lambda: lax.cond(True, lambda: (1, 2), lambda: 1),
    r"scalar `pred`, got bool\[2\]": lambda: lax.cond(np.ones(2, bool), int, int),
    "integer `index`": lambda: lax.switch(1.0, [int]),
    "at least one branch": lambda: lax.switch(0, []),
    "needs a function": lambda: lax.cond(True, 1.0, 2.0),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_explained(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISUSES[message]()


def test_one_operand_may_be_given_by_name():
    assert lax.cond(True, lambda _: 1, lambda _: 2, operand=None) == 1
    assert lax.switch(1, [abs, lambda x: -x], operand=3) == -3
    with pytest.raises(TypeError, match="got both"):
        lax.cond(True, abs, abs, 1, operand=2)
