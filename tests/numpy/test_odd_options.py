"""The errors and the rarer options of functions that choose, index, map and take floats apart."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, assert_same, eager_and_compiled

X = np.arange(6.0).reshape(2, 3)


@eager_and_compiled
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ldexp_rounds_once_and_takes_any_exponent(run, dtype):
    limits = np.finfo(dtype)
    x = np.array([[0], [1.5], [1 + limits.eps], [-limits.max], [limits.smallest_subnormal]], dtype)
    exponents = np.array([*range(-2200, 2200), -(2**40), 2**40])
    with np.errstate(over="ignore"):
        assert_same(run(tnp.ldexp)(x, exponents), np.ldexp(x, exponents))


def test_common_divisors_of_the_extreme_integers():
    x = np.array([-(2**63), 2**63 - 1, 7540113804746346429, -4660046610375530309, 0, 6])
    pair = tracer.jit(lambda x: (tnp.gcd(x[:, None], x), tnp.lcm(x[:, None], x)))(x)
    assert_same(pair, (np.gcd(x[:, None], x), np.lcm(x[:, None], x)))


def test_values_and_slopes_at_awkward_points():
    assert tracer.jit(tnp.cbrt)(np.arange(-999.0, 999) ** 3).tolist() == list(range(-999, 999))
    assert tracer.grad(tnp.cbrt)(0.0) == np.inf and tracer.grad(tnp.sinc)(0.0) == 0
    assert_close(tracer.grad(tracer.grad(tnp.sinc))(0.0), -(np.pi**2) / 3, 1e-15)
    assert tracer.grad(tnp.fmax, (0, 1))(np.nan, 1.0) == (0, 1)
    slopes = tracer.grad(lambda x: tnp.piecewise(x, x > 0, [tnp.sqrt]).sum())(np.array([-1.0, 4]))
    assert slopes.tolist() == [0, 0.25]
    assert tracer.jit(tnp.geomspace, static_argnums=2)(1, 1000, 4).tolist() == [1, 10, 100, 1000]


def test_filling_the_diagonal_of_tall_and_cubic_arrays():
    for shape, wrap in ((7, 3), True), ((7, 3), False), ((2, 5), False), ((3, 3, 3), False):
        np.fill_diagonal(wanted := np.zeros(shape), [1, 2], wrap)
        assert_same(tnp.fill_diagonal(tnp.zeros(shape), [1, 2], wrap, inplace=False), wanted)


def test_vectorize_passes_on_what_is_excluded_and_converts_its_results():
    @tnp.vectorize(otypes=[np.float32], excluded={1, "name"}, signature="(n),()->(n)")
    def scaled(x, power, *, name, by):
        return getattr(tnp, name)(x**power * by)

    wanted = np.sin(X[:, None] ** 2 * np.arange(4)[:, None]).astype(np.float32)
    assert_same(scaled(X[:, None], 2, name="sin", by=np.arange(4)), wanted)
    assert tnp.vectorize(tnp.add)(np.ones((0, 1)), np.ones(3)).shape == (0, 3)


@eager_and_compiled
@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: tnp.ldexp(x, x), TypeError, "integer exponents"),
        (lambda x: tnp.gcd(x, 1), TypeError, "needs integers"),
        (lambda x: tnp.select([x], [x]), TypeError, "needs bools"),
        (lambda x: tnp.select([x > 0], [x, x]), ValueError, "one choice for each"),
        (lambda x: tnp.piecewise(x, [x > 0], [1, 2, 3]), ValueError, "or one more"),
        (lambda x: tnp.choose(x.astype(int), [1, 2]), ValueError, "from 0 to 1, got 5"),
        (lambda x: tnp.choose(0, [x], mode="fill"), ValueError, "takes the mode"),
        (lambda x: tnp.unravel_index(x.astype(int), (2, 2)), ValueError, "from 0 to 3, got 5"),
        (lambda x: tnp.ravel_multi_index([0], (2, 2)), ValueError, "for each axis"),
        (lambda x: tnp.geomspace(x, 1), ValueError, "other than 0"),
        (lambda x: tnp.ix_(x), ValueError, "needs vectors"),
        (lambda x: tnp.put(x, 0, 1), TypeError, "inplace=False"),
        (lambda x: tnp.nan_to_num(x, False), TypeError, "in place"),
        (lambda x: x.partition(0), TypeError, "immutable"),
        (lambda x: tnp.vectorize(abs, signature="n->n"), ValueError, "a signature such as"),
        (lambda x: tnp.vectorize(abs, signature="(n,n)->()")(x), ValueError, "needs arguments"),
        (lambda x: tnp.vectorize(tnp.diff, signature="(n)->(n)")(x), ValueError, "needs results"),
        (lambda x: tnp.vectorize(tnp.atleast_1d)(x), ValueError, "more axes"),
        (lambda x: tnp.vectorize(tnp.add)(x, x.T), ValueError, "Broadcasting needs"),
    ],
)
def test_bad_arguments_raise(run, function, kind, message):
    with pytest.raises(kind, match=message):
        run(function)(X)
