import operator

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, assert_same, eager_and_compiled

X = np.array([[3, 1, 2], [4, 6, 5], [1, 1, 7]])
OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift eq ne lt le gt ge"


@pytest.mark.parametrize("function", [divmod, *(getattr(operator, n) for n in OPERATORS.split())])
def test_operators_work_from_either_side(function):
    for other in (2, np.int64(2), X.T, [1, 2, 3]):
        for pair, plain in (
            ((tnp.asarray(X), other), (X, other)),
            ((other, tnp.asarray(X)), (other, X)),
        ):
            results = function(*pair)
            assert all(isinstance(x, tracer.Array) for x in tracer.tree.leaves(results))
            assert_same(results, function(*plain))


@eager_and_compiled
def test_methods_match_numpys(run):
    def program(x):
        views = x.T, x[None].mT, x.reshape(9), x.reshape(1, -1), x.reshape((9, 1)), x.flatten()
        axes = x.transpose(), x.transpose(1, 0), x.transpose((0, 1)), x.swapaxes(0, 1)
        others = x.ravel(), x[None].squeeze(), x.repeat(2), x.diagonal(), x.copy()
        values = -x, +x, abs(-x), ~x, x.clip(2, 4), (x / 8).round(1), x.astype("f4")
        names = (
            "sum",
            "prod",
            "mean",
            "std",
            "max",
            "min",
            "argmax",
            "argmin",
            "any",
            "all",
        )
        reduced = [getattr(x, name)(axis=1) for name in names]
        return views, axes, others, values, reduced, x.dot(x), X.T @ x, list(x)

    assert_close(run(program)(X), program(X), 1e-15)


@eager_and_compiled
@pytest.mark.parametrize("name", ["var", "trace"])
def test_no_attribute_of_a_traced_value_hides_a_method(run, name):
    assert_close(run(lambda x: getattr(x, name)())(X), getattr(X, name)(), 1e-15)


def test_python_protocols():
    x = tnp.asarray(X)
    assert 7 in x and 8 not in x
    assert_same(list(reversed(x)), list(X[::-1]))
    assert_same((round(tnp.asarray(2.5)), round(tnp.asarray(0.26), 1)), (2, 0.3))
    assert operator.eq(x, None) is False
    with pytest.raises(TypeError, match="at least one axis"):
        iter(x.sum())
    with pytest.raises(TypeError, match="unhashable"):
        hash(x)
    with pytest.raises(TypeError, match="unsupported operand"):
        x - "1"


def test_augmented_assignment_makes_a_new_array():
    x = original = tnp.zeros(2)
    x += 1
    assert_same((x, original), (np.ones(2), np.zeros(2)))
