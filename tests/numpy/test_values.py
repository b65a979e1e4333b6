"""Values that array libraries often get wrong, eagerly and compiled."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, assert_same, eager_and_compiled

pytestmark = eager_and_compiled


def test_nan_is_the_extreme(run):
    results = run(lambda x: (x.argmax(), x.argmin(), x.max(), x.min()))(np.array([1, np.nan, 3]))
    assert_same(results, (1, 1, np.nan, np.nan))


def test_the_first_of_tied_extremes_wins(run):
    assert_same(run(lambda x: (x.argmax(), x.argmin()))(np.array([2, 5, 0, 5, 0])), (1, 2))


@pytest.mark.parametrize(("shape", "axis"), [((2**25,), 0), ((2**25, 2), 0), ((2, 2**25), 1)])
def test_long_float32_sums_are_exact(run, shape, axis):
    total = run(lambda x: x.sum(axis))(np.ones(shape, np.float32))
    assert_same(total, np.full(total.shape, 33554432, np.float32))


def test_small_integers_widen_when_summed(run):
    x = np.full(300, 200, np.uint8)
    results = run(lambda x: (x.sum(), (x > 0).sum(), x.mean(), x.sum(dtype="u1")))(x)
    assert_same(results, (np.uint64(60000), 300, 200.0, np.uint8(96)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_division_and_shifts(run, dtype):
    least, bits = np.iinfo(dtype).min, np.iinfo(dtype).bits
    x = np.array([5, least, -7], dtype)

    def program(x, y):
        by_constants = x // 0, x % 0, x // -1, x % -1, x << bits, x >> bits + 1
        return x // y, x % y, by_constants

    results = run(program)(x, np.array([0, -1, 2], dtype))
    assert_same(results[:2], tuple(np.array([[0, least, -4], [0, 0, 1]], dtype)))
    assert_same(results, program(x, np.array([0, -1, 2], dtype)))


def test_constants_are_exact_and_distinct(run):
    constants = [0.1, 1e-320, 0.0, -0.0, np.nan]
    products, largest = run(lambda x, n: ([x * c for c in constants], n * (2**63 - 1)))(1.0, 1)
    assert_same(products, constants)
    assert [bool(np.signbit(y)) for y in products[2:4]] == [False, True]
    assert largest.item() == 2**63 - 1


def test_elementary_functions_at_extremes(run):
    def program(nan, low, huge, small, denormal):
        return np.exp(nan), np.exp(low), np.sin(huge), np.tanh(small), denormal * 2

    args = np.nan, -np.inf, 1e22, 1e-20, 5e-324
    np.testing.assert_allclose(run(program)(*args), program(*args), rtol=3e-16)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logarithms_of_powers_are_whole(run, dtype):
    exponents = np.arange(-120, 120).astype(dtype)
    assert_same(run(tnp.log2)(2**exponents), exponents)
    assert_same(run(tnp.exp2)(exponents), 2**exponents)
    assert_same(run(tnp.log10)((10 ** np.arange(11)).astype(dtype)), np.arange(11).astype(dtype))


def test_variance_survives_a_large_mean(run):
    assert run(tnp.var)(np.array([1e4, 1e4 + 1], np.float32)) == 0.25


def unaligned(x):
    copy = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


LAYOUTS = {
    "empty": lambda x: x[:0],
    "strided": lambda x: x[::2, ::3],
    "reversed": lambda x: x[::-1, ::-1],
    "fortran": np.asfortranarray,
    "unaligned": unaligned,
    "read-only": lambda x: np.broadcast_to(x[0], x.shape),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_input(run, layout):
    def program(xp, x):
        return xp.add(x, 1), xp.sum(x, 0), xp.dot(x, xp.transpose(x)), xp.ravel(x) * 1

    x = LAYOUTS[layout](np.arange(5.0 * 19).reshape(5, 19))
    expected = program(np, x.astype(float))
    assert_close(run(lambda x: program(tnp, x))(x), expected, 0)
    assert_close(run(lambda: program(tnp, x))(), expected, 0)


def test_an_integer_has_no_negative_power(run):
    with pytest.raises(ValueError, match="no negative integer power, got the exponent -1"):
        run(tnp.power)(np.array([2, 1, 3]), np.array([2, -1, 0]))


def test_no_integers_have_any_power(run):
    def powers(x):
        return x**-1, x[:, None] ** np.array([2, -1])

    assert_same(run(powers)(np.zeros(0, int)), powers(np.zeros(0, int)))


def test_a_list_of_integers_widens_narrow_ones(run):
    def program(xp, x):
        return x * [1, 2, 3], x @ [299, 587, 114], xp.convolve(x, [1, 2]), xp.polyval([1, 2], x)

    pixels = np.array([200, 3, 255], np.uint8)
    assert_same(run(lambda x: program(tnp, x))(pixels), program(np, pixels))
    with pytest.raises(OverflowError, match="300"):
        run(lambda x: x.at[:2].set([1, 300]))(pixels)


def test_a_norm_of_zero_has_a_derivative_of_zero(run):
    def total(x):
        gaps = x[:, None] - x
        norms = [tnp.linalg.norm(gaps[..., None], order, axis=-1) for order in (2, 3)]
        pairs = tnp.stack([gaps, -gaps])
        return sum([*norms, tnp.hypot(gaps, 0), pairs.std(0), tnp.nanstd(pairs, 0)]).sum()

    def derivatives(x):
        return tracer.grad(total)(x), tracer.jacfwd(total)(x), tracer.hessian(total)(x)

    slopes = np.array([-10.0, 10.0])
    assert_close(run(derivatives)(np.array([1.0, 3.0])), (slopes, slopes, np.zeros((2, 2))), 1e-14)
