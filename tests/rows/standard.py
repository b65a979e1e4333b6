"""Rows for the rest of the Array API standard, and NumPy's less common elementwise functions."""

import numpy as np

from tests.operations import NO_ARGUMENTS, POSITIVE, REFERENCE, SUMS, each, places, row

ONE = (((19,),), ((),), ((0,),))
TWO = (((19,), (19,)), ((2, 1), ()), ((0,), (1,)))
TABLE = (((3, 4),) * 2,)
EXACT = {"elementwise": True, "kinds": "f"}

each("frexp modf spacing", ONE, **EXACT)
each("cbrt", ONE, domain=POSITIVE, ulps=2, **EXACT)
each("sinc", ONE, domain=(-0.9, 0.9), special=False, ulps=4, **EXACT)
each("i0", ONE, special=False, ulps=8, kinds="f")
each("nextafter heaviside", TWO, **EXACT)
each("float_power", TWO[:2], domain=POSITIVE, ulps=4, **EXACT)
each("logaddexp2", TWO, ulps=4, cancels=True, **EXACT)
each("fmod", TWO[:2], elementwise=True, kinds="if", domain=POSITIVE)
row("fmax-fmin", lambda xp, *xs: (xp.fmax(*xs), xp.fmin(*xs)), TWO, signed_zeros=False, **EXACT)
row("gcd-lcm", lambda xp, *xs: (xp.gcd(*xs), xp.lcm(*xs)), TWO[1:], kinds="i", domain=(-99, 99))
each("bitwise_count", ONE[:1], elementwise=True, kinds="iu")
row("ldexp", lambda xp, x: xp.ldexp(x[..., None], np.array([-9, 0, 3])), ONE, kinds="f")


def reals(xp, x):
    answers = xp.isrealobj(x), xp.iscomplexobj(x), xp.isscalar(1.0), xp.isscalar(x)
    answers += xp.can_cast(x.dtype, xp.float32), xp.isdtype(x.dtype, "real floating")
    parts = xp.real(x), xp.imag(x), xp.conj(x), xp.angle(x), xp.isreal(x), xp.iscomplex(x)
    wide = xp.ascontiguousarray(x, xp.promote_types(x.dtype, xp.float64))
    return *parts, wide, xp.asarray(answers), xp.array_equiv(x, x[None]), xp.array_equiv(x, x[1:])


def choices(xp, x, y):
    return (
        xp.select([x > 1, y > 0], [x, y[0]], -1),
        xp.piecewise(x, [x < 0, y > 1], [lambda z: z * z, 2, xp.sin]),
        xp.choose(places(y, 9), [x, y, 0], mode="clip"),
        xp.choose(places(y, 9), [x[0] * n for n in range(9)], mode="wrap"),
    )


def assignments(xp, x, y):
    def assigned(function, *args, **options):
        if xp is not REFERENCE:
            return function(x, *args, **options, inplace=False)
        function(result := x.copy(), *args, **options)
        return result

    return (
        assigned(xp.put, places(y[0], 99), y[1, :3], mode="wrap"),
        assigned(xp.put_along_axis, places(y[:1], 3), y[1], 0),
        assigned(xp.place, y > 0, y[0]),
        assigned(xp.fill_diagonal, y[0, :2]),
    )


def indices(xp, x, y):
    parts = xp.unravel_index(places(y, 12) % 12, (2, 3, 2))
    return (
        *parts,
        xp.ravel_multi_index(parts, (2, 2, 3), ("raise", "wrap", "clip"), "F"),
        xp.asarray(x)[xp.ix_(places(y[0], 3), [True, False, True, True])],
        xp.indices((2, 3)),
        xp.fromfunction(lambda i, j: i * j + x, x.shape, dtype=x.dtype),
    )


def mapped(xp, x, y):
    product = xp.vectorize(lambda u, v: u @ v, signature="(n),(n)->()")
    return (
        xp.vectorize(lambda a, b: (a * b, a - b))(x[:, :1], y[0]),
        product(x[:, None], y),
        xp.apply_along_axis(lambda line: xp.outer(line, line), 0, x),
    )


def ufunc_methods(xp, x, y):
    running = xp.add.accumulate(x, 1), xp.maximum.accumulate(x), xp.logical_or.accumulate(x > 0)
    return *running, xp.multiply.reduce(x, 1), xp.subtract.outer(x[0], y)


def sequences(xp, x, y):
    return xp.logspace(x, y, 5, base=2.0, axis=-1), xp.geomspace(-x, -y, 4, dtype=x.dtype)


def windows(xp):
    return xp.bartlett(5), xp.blackman(4), xp.hamming(1), xp.hanning(0), xp.kaiser(5, 2.0)


row("reals", reals, ONE[:1], kinds="f")
for function in (choices, assignments, indices, ufunc_methods):
    row(function.__name__, function, TABLE, kinds="f", special=False, **SUMS)
# NumPy cannot map over nothing, since it learns the dtype from the first result.
row("mapped", mapped, TABLE, kinds="f", special=False, least=1, **SUMS)
row(
    "logspace-geomspace",
    sequences,
    (((2,), ()),),
    kinds="f",
    domain=POSITIVE,
    special=False,
    **SUMS,
)
row("windows", windows, NO_ARGUMENTS, kinds="f")
