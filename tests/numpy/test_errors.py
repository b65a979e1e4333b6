"""Bad arguments get an error that says what was expected and what came."""

import math
import re

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import eager_and_compiled
from tracer import lax
from tracer.core.errors import DTypeError, ShapeError

AxisError = np.exceptions.AxisError

CASES = [
    (lambda x: x @ x, ShapeError, "first of `b`, got f32[2,3] @ f32[2,3].\nDid you mean `b.T`?"),
    (lambda x: x @ x[:, 0], ShapeError, "Did you mean `a.T`?"),
    (lambda x: x @ 2, ShapeError, "Use `*`"),
    (lambda x: x[:, None] @ tnp.ones((3, 3, 1)), ShapeError, "equal or 1"),
    (lambda x: tnp.tensordot(x, x, 1), ShapeError, "axes (1,) of `a` to match axes (0,)"),
    (lambda x: tnp.tensordot(x, x, 3), ShapeError, "over 3 axes"),
    (lambda x: x + x.T, ShapeError, "f32[2,3] and f32[3,2]"),
    (lambda x: tnp.broadcast_arrays(x, x.T), ShapeError, "f32[2,3], f32[3,2]"),
    (lambda x: tnp.broadcast_to(x, 3), ShapeError, "f32[2,3]"),
    (lambda x: x.reshape(4, -1), ShapeError, "6 elements of f32[2,3], got (4, -1)"),
    (lambda x: x.reshape(-1, -1), ShapeError, "got (-1, -1)"),
    (lambda x: x.reshape(-2, -3), ShapeError, "got (-2, -3)"),
    (lambda x: x.ravel("K"), TypeError, "got 'K'"),
    (lambda x: x.squeeze(0), ShapeError, "only axes of size 1"),
    (lambda x: x.transpose(0), ShapeError, "all the axes"),
    (lambda x: x[0].mT, ShapeError, "2 or more axes"),
    (lambda x: tnp.moveaxis(x, (0, 1), 0), ValueError, "for each source"),
    (lambda x: x.sum(2), AxisError, "sum takes an axis from -2 to 1, got 2"),
    (lambda x: x.mean((0, -2)), ValueError, "each axis once"),
    (lambda x: x[:0].max(0), ValueError, "at least one element"),
    (lambda x: x[:0].argmin(), ValueError, "at least one element"),
    (lambda x: x.max(where=x > 0), ValueError, "needs `initial`"),
    (lambda x: tnp.var(x, dtype=int), TypeError, "float dtype"),
    (lambda x: tnp.concatenate([x, x.T]), ShapeError, "differ only along axis 0"),
    (lambda x: tnp.concatenate([x.sum()]), ShapeError, "Use `stack`"),
    (lambda x: tnp.stack([x, x[0]]), ShapeError, "one shape"),
    (lambda x: tnp.stack([]), ValueError, "at least one array"),
    (lambda x: tnp.split(x, 2, 1), ShapeError, "equal sections"),
    (lambda x: tnp.split(x, 0), ValueError, "at least one section"),
    (lambda x: tnp.pad(x, -1), ValueError, "zero or more"),
    (lambda x: tnp.pad(x, (1, 2, 3)), ShapeError, "a pair for each axis"),
    (lambda x: tnp.diag(x[None]), ShapeError, "a vector or a matrix"),
    (lambda x: tnp.linalg.norm(x, 3), ValueError, "as `ord`, got 3"),
    (lambda x: tnp.zeros((2, -1)), ShapeError, "zero or more"),
    (lambda x: tnp.zeros(2.0), TypeError, "integer"),
    (lambda x: tnp.arange(0, 1, 0), ValueError, "other than 0"),
    (lambda x: tnp.asarray(np.ones(2), copy=False), ValueError, "cannot share"),
    (lambda x: x & 1, DTypeError, "parentheses"),
    (lambda x: ~x, DTypeError, "integers or bools"),
    (lambda x: -(x > 0), DTypeError, "Use `~`"),
    (lambda x: (x > 0) - (x < 0), DTypeError, "subtract needs numbers"),
    (lambda x: x.astype(int) ** -1, ValueError, "as a float"),
    (lambda x: x.sum().view("u1"), ShapeError, "a last axis"),
    (lambda x: x.view(bool), DTypeError, "numeric dtypes"),
    (lambda x: tnp.clip(x, 0, a_min=1), TypeError, "each bound once"),
]


@eager_and_compiled
@pytest.mark.parametrize(("function", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_error(run, function, error, message):
    with pytest.raises(error, match=re.escape(message)):
        run(function)(np.ones((2, 3), np.float32))


@pytest.mark.parametrize("make", [lambda: tnp.zeros((2**32, 2**32)), lambda: tnp.arange(2**63 + 3)])
def test_a_size_that_would_overflow_is_refused(make):
    with pytest.raises(MemoryError, match="fewer than 2"):
        tracer.jit(make)()


def test_a_size_that_is_a_float_is_explained():
    with pytest.raises(TypeError, match="Divide with `//`"):
        tnp.zeros((4 / 2, 3))


def _assign(x):
    np.zeros(3)[0] = x[0]


def _nested_in_itself():
    items = []
    items.append(items)
    return items


X = tnp.arange(3.0)
MISTAKES = [
    (lambda: tracer.jit(_assign)(X), TypeError, "A NumPy array cannot hold a traced value"),
    (lambda: tracer.jit(math.sin)(1.0), TypeError, "`tracer.numpy` for `math`'s"),
    (lambda: tracer.jit(lambda x: max(x, 0))(1.0), TypeError, "`maximum` for"),
    (lambda: tracer.jit(tnp.zeros)(3), TypeError, "Take sizes from shapes"),
    (lambda: lax.fori_loop(0, 2, lambda i, c: [0, 1][i], 0), TypeError, "the argument `i`"),
    (lambda: lax.scan(tnp.add, 0.0, X), TypeError, "a pair, got one array"),
    (lambda: lax.cond(True, X, X), TypeError, "got Array.\nPass the function itself"),
    (lambda: tracer.grad(lambda x: None)(1.0), TypeError, "got None.\nCheck that it ends"),
    (lambda: tracer.grad(lambda x: (x, x))(1.0), TypeError, "got (array, array)"),
    (lambda: tracer.grad(tnp.sum, X), TypeError, "numbers the arguments from 0"),
    (lambda: tracer.tree.map([X], tnp.sin), TypeError, "a function first"),
    (lambda: tracer.Array([1.0]), TypeError, "`tracer.numpy.asarray`"),
    (lambda: tnp.zeros(2, 3), DTypeError, "A shape is one tuple"),
    (lambda: tnp.max(X, X), TypeError, "`maximum`"),
    (lambda: tnp.sum(x for x in X), TypeError, "in a list"),
    (lambda: tnp.sin({"w": X}), TypeError, "`tracer.tree.map`"),
    (lambda: X.at(0), TypeError, "in brackets"),
    (lambda: X + None, TypeError, "'Array' and 'NoneType'"),
    (lambda: tracer.shared, AttributeError, "Pass the value as an argument"),
    (lambda: tracer.scan, AttributeError, "It is in `tracer.lax`"),
    (lambda: tnp.random, AttributeError, "Use `tracer.random`"),
    (lambda: tracer.random.seed, AttributeError, "no hidden state"),
    (lambda: tracer.jit(tnp.sin)(10**5000), OverflowError, "<16610 bits>"),
    (lambda: X[10**5000], IndexError, "<16610 bits>"),
    (lambda: tnp.block(_nested_in_itself()), ValueError, "at most 64 deep"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_newcomers_mistake(mistake, error, message):
    with pytest.raises(error, match=re.escape(message)):
        mistake()


@pytest.mark.parametrize("call", [tnp.asarray, tnp.zeros, lambda n: tnp.array_split(X, len(n))])
def test_a_huge_count_is_refused_at_once(call):
    with pytest.raises(MemoryError):
        call(range(2**58))


@pytest.mark.parametrize("function", [tnp.diff, tnp.polyder])
def test_a_huge_order_leaves_nothing_at_once(function):
    assert tracer.eval_shape(lambda x: function(x, 10**12), X).shape == (0,)
