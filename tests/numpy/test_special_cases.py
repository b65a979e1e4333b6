"""The special cases of the Array API standard, eagerly and compiled.

`floor_divide` follows Python and NumPy at infinities, as the standard allows.
"""

from math import inf, nan, pi

import numpy as np
import pytest

import tracer.numpy as tnp
from tests.checks import eager_and_compiled

ZEROS = [(0.0, 0.0), (-0.0, -0.0)]
INFINITIES = [(inf, inf), (-inf, -inf)]
OUTSIDE_UNIT = [(1.5, nan), (-1.5, nan)]
PERIODIC = [(inf, nan), (-inf, nan)]

# Each case is the operands and then the result. Every function but the tests also passes NaN on.
UNARY = {
    "abs": [(-0.0, 0.0), (-inf, inf)],
    "acos": [*OUTSIDE_UNIT, (1, 0.0)],
    "acosh": [(0.5, nan), (1, 0.0), (inf, inf)],
    "asin": OUTSIDE_UNIT + ZEROS,
    "asinh sinh": ZEROS + INFINITIES,
    "atan": [*ZEROS, (inf, pi / 2), (-inf, -pi / 2)],
    "atanh": [*OUTSIDE_UNIT, *ZEROS, (1, inf), (-1, -inf)],
    "ceil floor trunc": [*ZEROS, *INFINITIES, (-3, -3)],
    "round": [*ZEROS, *INFINITIES, (2.5, 2), (-3.5, -4)],
    "cos": [(0.0, 1), (-0.0, 1), *PERIODIC],
    "cosh": [(0.0, 1), (-0.0, 1), (inf, inf), (-inf, inf)],
    "exp": [(0.0, 1), (-0.0, 1), (inf, inf), (-inf, 0.0)],
    "expm1": [*ZEROS, (inf, inf), (-inf, -1)],
    "log log2 log10": [(-1, nan), (0.0, -inf), (-0.0, -inf), (1, 0.0), (inf, inf)],
    "log1p": [*ZEROS, (-2, nan), (-1, -inf), (inf, inf)],
    "reciprocal": [(0.0, inf), (-0.0, -inf), (-inf, -0.0)],
    "sign": [(-2, -1), (0.0, 0.0), (inf, 1)],
    "sin tan": ZEROS + PERIODIC,
    "sqrt": [*ZEROS, (-1, nan), (inf, inf)],
    "tanh": [*ZEROS, (inf, 1), (-inf, -1)],
}
BINARY = {
    "add": [
        *[(inf, -inf, nan), (inf, inf, inf), (-inf, 2, -inf), (2, -2, 0.0)],
        *[(-0.0, -0.0, -0.0), (-0.0, 0.0, 0.0), (-0.0, 2, 2)],
    ],
    "multiply": [(inf, 0.0, nan), (-0.0, 2, -0.0), (-inf, -2, inf), (inf, -inf, -inf)],
    "divide": [
        *[(inf, -inf, nan), (0.0, -0.0, nan), (-0.0, 2, -0.0), (-0.0, -2, 0.0), (2, -0.0, -inf)],
        *[(-2, -0.0, inf), (-inf, 2, -inf), (2, -inf, -0.0), (-2, -inf, 0.0)],
    ],
    "floor_divide": [
        *[(inf, inf, nan), (0.0, 0.0, nan), (-0.0, 2, -0.0), (0.0, -2, -0.0), (-0.0, -2, 0.0)],
        *[(2, 0.0, inf), (2, -0.0, -inf), (-2, -0.0, inf), (2, inf, 0.0), (-2, -inf, 0.0)],
    ],
    "remainder": [
        *[(inf, 2, nan), (2, 0.0, nan), (0.0, 0.0, nan), (-0.0, 2, 0.0), (0.0, -2, -0.0)],
        *[(2, inf, 2), (2, -inf, -inf), (-2, inf, inf), (-2, -inf, -2)],
    ],
    "atan2": [
        *[(2, 0.0, pi / 2), (-2, -0.0, -pi / 2), (0.0, 0.0, 0.0), (-0.0, 2, -0.0), (0.0, -0.0, pi)],
        *[(-0.0, -2, -pi), (-2, inf, -0.0), (2, -inf, pi), (-inf, 2, -pi / 2)],
        *[(inf, inf, pi / 4), (-inf, -inf, -3 * pi / 4)],
    ],
    "pow": [
        *[(nan, 0.0, 1), (1, nan, 1), (2, inf, inf), (-2, -inf, 0.0), (-1, inf, 1)],
        *[(0.5, inf, 0.0), (0.5, -inf, inf), (inf, -2, 0.0), (-inf, 3, -inf), (-inf, 0.5, inf)],
        *[(-inf, -3, -0.0), (-inf, -2, 0.0), (0.0, -2, inf), (-0.0, 3, -0.0), (-0.0, 0.5, 0.0)],
        *[(-0.0, -3, -inf), (-0.0, -2, inf), (-2, 0.5, nan)],
    ],
    "hypot": [(-inf, nan, inf), (nan, inf, inf), (-0.0, -2, 2)],
    "logaddexp": [(inf, -inf, inf), (inf, inf, inf), (-inf, -inf, -inf)],
    "maximum minimum": [(inf, nan, nan)],
    "nextafter": [(-0.0, 0.0, 0.0), (0.0, -0.0, -0.0), (inf, inf, inf)],
}
CASES = {names: [*cases, (nan, nan)] for names, cases in UNARY.items()}
CASES |= {names: [*cases, (nan, 2, nan), (2, nan, nan)] for names, cases in BINARY.items()}
CASES |= {
    "copysign": [(2, -0.0, -2), (-2, 0.0, 2), (2, -nan, -2), (-2, nan, 2), (nan, -1, nan)],
    "signbit": [(0.0, 0), (-0.0, 1), (-inf, 1), (nan, 0), (-nan, 1)],
    "isnan": [(nan, 1), (inf, 0)],
    "isinf": [(nan, 0), (-inf, 1), (2, 0)],
    "isfinite": [(nan, 0), (-inf, 0), (2, 1)],
    "equal": [(nan, nan, 0), (0.0, -0.0, 1), (inf, inf, 1)],
    "not_equal": [(nan, nan, 1), (0.0, -0.0, 0), (inf, inf, 0)],
}


@eager_and_compiled
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elementwise_functions(run, dtype):
    tables = {
        name: list(np.array(cases, dtype).T)
        for names, cases in CASES.items()
        for name in names.split()
    }
    with np.errstate(all="ignore"):
        results = run(lambda all: {name: getattr(tnp, name)(*all[name][:-1]) for name in all})(
            tables
        )
    for name, (*_, wanted) in tables.items():
        got, known = np.asarray(results[name], dtype), ~np.isnan(wanted)
        np.testing.assert_allclose(got, wanted, np.finfo(dtype).eps, err_msg=name)
        assert list(np.signbit(got[known])) == list(np.signbit(wanted[known])), name


@eager_and_compiled
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_statistics_of_nothing_and_of_nan(run):
    def program(none, x):
        spreads = [tnp.mean(none), tnp.std(none), tnp.var(none), tnp.var(x[:1], correction=1)]
        spoilt = [f(x) for f in (tnp.max, tnp.min, tnp.mean, tnp.sum, tnp.prod, tnp.std, tnp.var)]
        return tnp.sum(none), tnp.prod(none), tnp.stack(spreads + spoilt)

    total, product, undefined = run(program)(np.zeros(0), np.array([1, nan, 2]))
    assert (total, product) == (0, 1) and np.isnan(undefined).all()
