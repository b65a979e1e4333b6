import numpy as np
import pytest

import tracer
from tests.checks import assert_same, eager_and_compiled, primitives_of
from tracer import lax


def digits(lower, upper, **options):
    return lax.fori_loop(lower, upper, lambda i, number: 10 * number + i, 0, **options)


@eager_and_compiled
@pytest.mark.parametrize(("lower", "upper", "expected"), [(2, 5, 234), (3, 3, 0), (5, 2, 0)])
def test_fori_loop_counts_as_range_does(run, lower, upper, expected):
    assert run(digits)(lower, upper) == expected


def test_fori_loop_is_a_scan_between_known_bounds():
    assert primitives_of(lambda: digits(1, 4)) == ["scan"]
    assert primitives_of(lambda n: digits(1, n), 4) == ["while"]
    assert digits(1, 6, unroll=2) == 12345


def test_the_index_has_the_dtype_of_the_bounds():
    assert_same(digits(1, np.int16(4)), np.int16(123))
    assert_same(lax.fori_loop(0, 3, lambda i, x: x + i, np.int8(0)), np.int8(3))


def test_fori_loop_between_batched_bounds():
    assert_same(
        tracer.vmap(digits)(np.array([1, 4, 2]), np.array([3, 0, 5])), np.array([12, 0, 234])
    )


@eager_and_compiled
@pytest.mark.parametrize("batch_size", [None, 0, 1, 2, 5, 9])
@pytest.mark.parametrize("length", [0, 5])
def test_map_stacks_what_each_row_gives(run, batch_size, length):
    def function(xs):
        return lax.map(lambda x: (x["a"].sum() * x["b"], x["a"]), xs, batch_size=batch_size)

    a, b = np.arange(2.0 * length).reshape(length, 2), np.arange(length)
    assert_same(run(function)({"a": a, "b": b}), (a.sum(1) * b, a))


MISUSES = {
    "integer scalars as bounds": lambda: digits(0, 2.0),
    r"bounds, got i64\[2\]": lambda: digits(np.zeros(2, int), 2),
    "unroll only between bounds known": lambda: tracer.jit(lambda n: digits(0, n, unroll=2))(3),
    r"`fori_loop` .* `carry\[0\]` goes in as f64\[2\]": (
        lambda: lax.fori_loop(0, 2, lambda i, c: [c[0].sum()], [np.ones(2)])
    ),
    r"`map` needs one length.* 3 for `xs\[1\]`": lambda: lax.map(sum, (np.ones(2), np.ones(3))),
    "`batch_size` must": lambda: lax.map(abs, np.ones(2), batch_size=-1),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_explained(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISUSES[message]()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, n: lax.cond(x > 0, lambda: n, lambda: x), 200),
        (lambda x, n: lax.scan(lambda c, _: (c + x, None), n, length=2)[0], 202),
        (lambda x, n: lax.fori_loop(x, n, lambda i, c: c + 1, 0), 199),
    ],
    ids=["cond", "scan", "fori_loop"],
)
def test_a_python_integer_never_wraps_to_fit_a_loop_or_branch(function, expected):
    compiled = tracer.jit(function)
    assert compiled(np.uint8(1), 200) == expected
    with pytest.raises(OverflowError, match="300 is out of bounds for uint8"):
        compiled(np.uint8(1), 300)


def test_a_length_beyond_int64_is_refused():
    with pytest.raises(OverflowError, match="counts its steps in an int64"):
        lax.scan(lambda c, _: (c * 2, None), 1.0, length=2**64 + 3)
