"""XLA's operations at their edges. Their rows check ordinary values."""

import numpy as np
import pytest

import tracer
from tests.checks import assert_close, assert_same, eager_and_compiled
from tracer import DTypeError, ShapeError, lax

X = np.arange(12.0).reshape(3, 4)
ROWS = lax.GatherDimensionNumbers((1,), (0,), (0,))


@eager_and_compiled
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_halves_round_away_from_zero_and_nothing_else_does(run, dtype):
    below, odd = np.nextafter(dtype(0.5), dtype(0)), 2.0 ** np.finfo(dtype).nmant + 1
    x, expected = dtype([[0.5, -2.5, below, odd, -0.25, np.inf], [1, -3, 0, odd, -0.0, np.inf]])
    assert np.asarray(run(lax.round)(x)).tobytes() == expected.tobytes()
    assert np.signbit(run(lax.sign)(dtype([-0.0, 0.0]))).tolist() == [True, False]


@eager_and_compiled
def test_reduced_precision_is_that_of_a_half_without_subnormals(run):
    x = np.float32([1 + 2**-11, 1 + 3 * 2**-11, 0.1, 65519, 65520, -(2**-14), -(2**-15), np.nan])
    with np.errstate(over="ignore"):
        expected = np.where(abs(x) < 2**-14, 0, x.astype(np.float16)).astype(np.float32)
    assert_same(run(lambda x: lax.reduce_precision(x, 5, 10))(x), expected)
    assert tracer.grad(lax.reduce_precision)(0.1, 5, 10) == 1


@eager_and_compiled
def test_bits_are_joined_as_they_lie_in_memory(run):
    parts = np.arange(200, 216, dtype=np.uint8).reshape(2, 8)
    assert_same(run(lambda x: lax.bitcast_convert_type(x, float))(parts), parts.view(float)[:, 0])


@eager_and_compiled
def test_an_integer_selects(run):
    assert run(lax.select)(np.int32([0, 1, 0, 7]), X[0], X[1]).tolist() == [4, 1, 6, 3]


@eager_and_compiled
def test_windows_out_of_range(run):
    starts = np.array([[-1], [1], [3]])

    def rows(**options):
        return run(lambda x, at: lax.gather(x, at, ROWS, (1, 2), **options))(X, starts).tolist()

    assert rows(mode=lax.GatherScatterMode.CLIP) == [[0, 1], [4, 5], [8, 9]]
    assert rows(mode="fill", fill_value=-1) == [[-1, -1], [4, 5], [-1, -1]]
    for mode in None, lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        with pytest.raises(IndexError, match="out of bounds"):
            rows(mode=mode)
    pairs = lax.ScatterDimensionNumbers((1,), (), (0,))
    added = run(lambda x, at: lax.scatter_add(x, at, np.ones((3, 2)), pairs, mode="drop"))
    assert added(X[0], starts).tolist() == [0, 2, 3, 3]


@eager_and_compiled
def test_batching_axes_run_along_with_the_indices(run):
    numbers, columns = ((), (1,), (1,), (0,), (1,)), np.array([[3, 0, 1], [2, 2, 0]])
    found = run(lambda x, at: lax.gather(x, at[..., None], numbers, (1, 1)))(X, columns)
    assert_same(found, X[np.arange(3), columns])


@eager_and_compiled
def test_overlapping_windows_add_up_even_if_their_starts_are_unique(run):
    def added(x, starts):
        return lax.scatter_add(x, starts, np.ones((2, 3)), ((1,), (), (0,)), unique_indices=True)

    assert run(added)(np.zeros(4), np.array([[0], [1]])).tolist() == [1, 2, 2, 1]


@pytest.mark.parametrize("length", range(8))
def test_a_reduction_keeps_the_order_of_its_elements(length):
    def join(a, b):
        return a[0] * b[1] + b[0], a[1] * b[1]

    digits = np.arange(1, length + 1)
    number, _ = lax.reduce((digits, np.full(length, 10)), (9, 10), join, [0])
    assert number == int("91234567"[: length + 1])


@eager_and_compiled
def test_a_tridiagonal_solve_pivots(run):
    below, middle, above = np.array([[np.nan, 2, 1, 5], [0, 0, 1e-20, 0], [1, 3, 2, np.nan]])
    matrix = np.diag(below[1:], -1) + np.diag(middle) + np.diag(above[:-1], 1)
    found = run(lax.linalg.tridiagonal_solve)(below, middle, above, X.T)
    assert_close(found, np.linalg.solve(matrix, X.T), 1e-15)


MISUSES = [
    (ShapeError, "start <= limit <= size", lambda: lax.slice(X, (0, 0), (3, 5))),
    (ShapeError, "sizes that fill", lambda: lax.split(X, (1, 1))),
    (ShapeError, "no negative `between`", lambda: lax.pad(X, 0.0, [(0, 0, -1)] * 2)),
    (ShapeError, "zero or more", lambda: lax.pad(X, 0.0, [(-2, -2, 0)] * 2)),
    (ShapeError, "a place for each axis", lambda: lax.broadcast_in_dim(X, (3, 4), (0,))),
    (ShapeError, "windows that fit", lambda: lax.gather(X, [[0]], ROWS, (2, 4))),
    (ShapeError, "updates of the shape", lambda: lax.scatter(X, [[0]], X[:2], ROWS)),
    (ShapeError, "as many axes", lambda: lax.dot_general(X, X, (((0,), ()), ((), ())))),
    (ShapeError, "vectors or matrices", lambda: lax.dot(X[None], X.T)),
    (ShapeError, "a last axis of 2", lambda: lax.bitcast_convert_type(np.float32([1]), float)),
    (DTypeError, "needs integers", lambda: lax.clz(X)),
    (DTypeError, "gives scalars", lambda: lax.reduce(X, 0.0, lambda a, b: a > b, [0])),
]


@pytest.mark.parametrize(("error", "message", "call"), MISUSES, ids=[x[1] for x in MISUSES])
def test_misuse_is_explained(error, message, call):
    with pytest.raises(error, match=message):
        call()


@eager_and_compiled
def test_bits_are_reduced_along_long_axes_with_remainders(run):
    x = np.random.default_rng(0).integers(0, 2**31, (35, 2, 48), np.int32)
    found = run(lambda x: lax.reduce_xor(x, (0, 2)))(x)
    assert_same(found, np.bitwise_xor.reduce(x, (0, 2)))
