"""Rows for `tracer.scipy.special` and `tracer.scipy.stats`.

SciPy is the reference here, so its own errors set the bounds. tests/scipy/ has tighter ones.
"""

import functools
from types import SimpleNamespace

import numpy as np
import scipy.special
import scipy.stats

from tests.operations import POSITIVE, REFERENCE, SUMS, TRACER, UNIT, row
from tracer.scipy import special, stats


def widely(function):
    """SciPy's function, computed in float64 and given in the dtype of its last array."""

    def reference(*args, **options):
        arrays = [x for x in args if isinstance(x, np.ndarray | np.generic)]
        wide = [x.astype(float) if isinstance(x, np.ndarray | np.generic) else x for x in args]
        return np.asarray(function(*wide, **options)).astype(arrays[-1].dtype)

    return reference


TRACER.special, TRACER.stats = special, stats
REFERENCE.special = SimpleNamespace(
    **{name: widely(getattr(scipy.special, name)) for name in special.__all__}
)
REFERENCE.special.logsumexp = scipy.special.logsumexp


def functions(names, arity=1, **options):
    def function(xp, *args):
        return [getattr(xp.special, name)(*args) for name in names.split()]

    options = {"kinds": "f", "elementwise": True, "signed_zeros": False, "ulps": 16} | options
    row(f"special.{names.split()[0]}", function, (((19,),) * arity,), **options)


functions("erf erfc erfcx expit log_expit i0e i1e", ulps=32)
functions("ndtr log_ndtr", ulps=400)
functions("erfinv", domain=UNIT)
functions("ndtri logit", domain=(0.1, 0.9))
functions("erfcinv", domain=(0.1, 1.9), special=False)
functions("i0 i1", special=False)
functions("gamma entr", domain=POSITIVE)
functions("gammaln digamma", domain=(2.3, 14), special=False)
functions("xlogy xlog1py", 2, domain=POSITIVE)
functions("rel_entr", 2, domain=POSITIVE, special=False)

FORMULAS = {"kinds": "f", "special": False, **SUMS, "ulps": 64}
row(
    "special.polygamma",
    lambda xp, x: [xp.special.polygamma(n, x) for n in (1, 4)],
    (((9,),),),
    domain=(0.7, 12),
    **FORMULAS,
)
functions("gammainc gammaincc", 2, domain=(0.5, 14), elementwise=False, **FORMULAS)
functions("betainc", 3, domain=(0.1, 0.9), elementwise=False, **FORMULAS)
row(
    "special.formulas",
    lambda xp, x, y: (
        *[getattr(xp.special, name)(x, y) for name in ("boxcox", "boxcox1p", "kl_div")],
        *(xp.special.comb(x + y, y), xp.special.zeta(x + 1, y), xp.special.factorial(x)),
        *(xp.special.gammasgn(-x), xp.special.multigammaln(x + 1, 3)),
    ),
    (((9,), (9,)),),
    domain=POSITIVE,
    least=1,
    **FORMULAS,
)
functions("betaln beta", 2, domain=(0.5, 14), elementwise=False, **FORMULAS)
row(
    "special.logsumexp",
    lambda xp, x, b: (
        xp.special.logsumexp(x),
        xp.special.logsumexp(x, 0, b, True),
        *xp.special.logsumexp(x, -1, -b, return_sign=True),
        xp.special.softmax(x),
        xp.special.log_softmax(x, 0),
    ),
    (((3, 5), (5,)),),
    domain=POSITIVE,
    least=1,
    **FORMULAS,
)


def call(xp, method, *args):
    name, method = method.split(".")
    if xp is REFERENCE:
        return widely(getattr(getattr(scipy.stats, name), method))(*args)
    return getattr(getattr(xp.stats, name), method)(*args)


def distributions(label, function, shapes=(((7,), ()),), **options):
    """`function` is given a way to call a method by its name, and then the arrays."""

    def bound(xp, *args):
        return function(functools.partial(call, xp), *args)

    row(f"stats-{label}", bound, shapes, **FORMULAS | {"domain": POSITIVE} | options)


def plain(call, x, scale):
    names = [f"{name}.logpdf" for name in ("norm", "cauchy", "laplace", "logistic", "expon")]
    return [call(name, x, 0.2, scale) for name in names] + [call("uniform.pdf", x, 0, scale + 4)]


def normal(call, x, scale):
    tails = [
        call(f"norm.{name}", x, 2, scale + 1) for name in ("pdf", "cdf", "sf", "logcdf", "logsf")
    ]
    return tails + [call(f"norm.{name}", x / 5, 2, scale) for name in ("ppf", "isf")]


def shaped(call, x, shape):
    names = ("lognorm", "pareto", "gamma", "invgamma", "chi2", "t")
    return [call(f"{name}.logpdf", x + 1, 4 * shape) for name in names]


def rarer(call, x, shape):
    k = np.arange(7, dtype=x.dtype)
    return (
        *[
            call(f"{name}.logpdf", x, shape)
            for name in ("gumbel_l", "gumbel_r", "vonmises", "gennorm")
        ],
        call("wrapcauchy.logpdf", x, shape / 5),
        call("truncnorm.logpdf", x, -shape, 5),
        call("betabinom.logpmf", k, 6, x, shape),
        call("laplace.logsf", x, 2, shape),
        call("gumbel_r.ppf", x / 5, shape),
    )


def counts(call, p):
    k = np.array([0, 1, 5, 12, 30], p.dtype)
    return (
        call("bernoulli.logpmf", k % 2, p),
        call("geom.pmf", k, p),
        call("poisson.logpmf", k, 20 * p),
        call("binom.logpmf", k, 30, p),
        call("nbinom.logpmf", k, 12 * p, p),
    )


def simplex(call, x, alpha):
    k = np.array([[0, 3, 17], [9, 10, 1]], x.dtype)
    # SciPy wants sums that are 1 in float64. From 1/4 on, the difference from 1/2 is exact.
    chances = (0.25 + x[0] / 16) * np.array([1, -1, 0], x.dtype)
    return (
        call("dirichlet.logpdf", x[:2] / x.sum(), 5 * alpha),
        call("multinomial.logpmf", k, 20, chances + np.array([0, 0.5, 0.5], x.dtype)),
    )


def gaussian(call, x, root):
    cov = root @ root.T + 9 * np.eye(len(root), dtype=x.dtype)
    return [call("multivariate_normal.logpdf", x, root[0], c) for c in (cov, root[1])]


distributions("plain", plain)
distributions("normal", normal)
distributions("shaped", shaped)
distributions("rarer", rarer, least=None)
distributions("beta", lambda call, x, a: call("beta.logpdf", x / 5, 8 * a, 12), (((7,), (7,)),))
distributions("counts", counts, (((5,),),), domain=(0.1, 0.9), least=None)
distributions("simplex", simplex, (((3,), (3,)),), least=None)
distributions("multivariate_normal", gaussian, (((4, 3), (3, 3)),), least=2)
