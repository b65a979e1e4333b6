"""Rows for the functions of `lax` that NumPy spells otherwise. Each row covers a family.

A row is a list of pairs: a call of `lax`, and NumPy's way to the same result.
"""

import numpy as np
import scipy.linalg

import tracer
from tests.operations import REFERENCE, SUMS, row


def pairs(name, function, shapes, **options):
    def both(xp, *args):
        found = function(getattr(xp, "lax", None), *args)
        return [(theirs if xp is REFERENCE else ours)() for ours, theirs in found]

    row(f"lax-{name}", both, (shapes,), **{"least": None, **SUMS} | options)


def floats(lax, x, y):
    def nearest():
        return np.copysign(np.floor(abs(x.astype(np.longdouble)) + 0.5), x).astype(x.dtype)

    return [
        (lambda: lax.clamp(-1.0, x, abs(y)), lambda: np.clip(x, -1, abs(y))),
        (lambda: lax.div(x, 1 + y * y), lambda: x / (1 + y * y)),
        (lambda: lax.integer_pow(x, 3), lambda: x**3),
        (lambda: lax.rsqrt(1 + x * x), lambda: 1 / np.sqrt(1 + x * x)),
        (lambda: lax.sign(x), lambda: np.sign(x)),
        (lambda: lax.round(x), nearest),
        (
            lambda: lax.select_n((x > 0) * 1 + (y > 0), x, y, -x),
            lambda: np.choose((x > 0) * 1 + (y > 0), [x, y, -x]),
        ),
        (lambda: lax.optimization_barrier([x])[0], lambda: x),
        (lambda: lax.convert_element_type(x > 0, x.dtype), lambda: (x > 0).astype(x.dtype)),
        (lambda: lax.reduce_precision(x, 11, 52), lambda: x),
    ]


def integers(lax, x, y):
    bits, name = 8 * x.dtype.itemsize, x.dtype.itemsize

    def each(function, *arrays):
        columns = zip(*[np.asarray(a).tolist() for a in arrays], strict=True)
        return np.array([function(*xs) % 2**bits for xs in columns], f"u{name}").view(x.dtype)

    def quotient(a, b):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)

    def signed(a):
        return (a + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

    return [
        (lambda: lax.div(x, y | 1), lambda: each(quotient, x, y | 1)),
        (lambda: lax.clz(x), lambda: each(lambda a: bits - (a % 2**bits).bit_length(), x)),
        (lambda: lax.population_count(x), lambda: each(lambda a: (a % 2**bits).bit_count(), x)),
        (
            lambda: lax.shift_right_logical(x, y & 15),
            lambda: each(lambda a, b: a % 2**bits >> b, x, y & 15),
        ),
        (
            lambda: lax.shift_right_arithmetic(x, y & 15),
            lambda: each(lambda a, b: signed(a) >> b, x, y & 15),
        ),
        (
            lambda: lax.bitcast_convert_type(x, np.uint8).ravel(),
            lambda: np.ascontiguousarray(x).view(np.uint8).copy(),
        ),
        (lambda: lax.reduce_and(x, [0]), lambda: np.bitwise_and.reduce(x)),
        (lambda: lax.reduce_or(x, [0]), lambda: np.bitwise_or.reduce(x)),
        (lambda: lax.reduce_xor(x, [0]), lambda: np.bitwise_xor.reduce(x)),
    ]


def shapes(lax, x):
    def padded():
        result = np.full((6, 7), 1, x.dtype)
        result[1::2, :4] = x[:, 1:]
        return result

    return [
        (lambda: lax.iota(np.int32, 4), lambda: np.arange(4, dtype=np.int32)),
        (lambda: lax.broadcasted_iota(np.int8, (2, 3), 0), lambda: np.indices((2, 3), np.int8)[0]),
        (lambda: lax.broadcast(x, (2,)), lambda: np.stack([x, x])),
        (lambda: lax.broadcast_in_dim(x, (5, 2, 3), (2, 0)), lambda: np.stack([x.T, x.T], 1)),
        (lambda: lax.broadcast_like(x[0], x), lambda: x[[0, 0, 0]]),
        (lambda: lax.broadcast_to_rank(x, 3), lambda: x[None]),
        (lambda: lax.reshape(x, (15,), (1, 0)), lambda: x.T.ravel()),
        (lambda: lax.collapse(lax.expand_dims(x, [0]), 1), lambda: x.reshape(1, 15)),
        (lambda: lax.squeeze(x[:1], [0]), lambda: x[0]),
        (lambda: lax.rev(lax.transpose(x, [1, 0]), [1]), lambda: x[::-1].T),
        (lambda: lax.concatenate(lax.split(x, [2, 0, 3], 1)[::-1], 1), lambda: np.roll(x, 3, 1)),
        (lambda: lax.slice(x, (1, 0), (3, 5), (1, 2)), lambda: x[1:, ::2]),
        (lambda: lax.slice_in_dim(x, -4, None, 3, 1), lambda: x[:, 1::3]),
        (lambda: lax.index_in_dim(x, -1, 1), lambda: x[:, -1:]),
        (lambda: lax.pad(x, np.ones((), x.dtype), [(1, 0, 1), (-1, 3, 0)]), padded),
    ]


def totals(lax, x, y):
    def affine(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    def composed():
        result = np.ones(3, x.dtype), np.zeros(3, x.dtype)
        for column in zip(x.T, y.T, strict=True):
            result = affine(result, column)
        return result

    return [
        (lambda: lax.reduce((x, y), (1, 0), affine, [1]), composed),
        (lambda: lax.reduce(x, 0.5, lax.max, [1, 0]), lambda: x.max(initial=0.5)),
        (lambda: (lax.reduce_sum(x, [0]), lax.reduce_prod(x, [1])), lambda: (x.sum(0), x.prod(1))),
        (lambda: (lax.reduce_max(x, [0]), lax.reduce_min(x, [1])), lambda: (x.max(0), x.min(1))),
        (lambda: lax.argmax(x, 1, np.int32), lambda: x.argmax(1).astype(np.int32)),
        (lambda: lax.argmin(x, 0, np.int8), lambda: x.argmin(0).astype(np.int8)),
        (lambda: lax.sort_key_val(x[0], y[0])[1], lambda: y[0][x[0].argsort(stable=True)]),
        (lambda: lax.approx_max_k(x, 2)[0], lambda: np.sort(x)[:, :-3:-1]),
        (lambda: lax.approx_min_k(x, 2)[0], lambda: np.sort(x)[:, :2]),
        (lambda: lax.dot(x, y[0]), lambda: x @ y[0]),
        (lambda: lax.batch_matmul(x.T, y), lambda: x.T @ y),
        (
            lambda: lax.dot_general(x[:, None] * y, y.T, (((2,), (0,)), ((1,), (1,)))),
            lambda: np.einsum("ibk,kb->bi", x[:, None] * y, y.T),
        ),
    ]


def windows(lax, x, y):
    rows, starts = (y[0] > 0) * 2, (y[:, :2] > 0) * 1
    by_rows = (1,), (0,), (0,)

    def updated(name):
        return lambda: getattr(REFERENCE.at(x)[rows[:3]], name)(y)

    def scattering(name):
        numbers = tracer.lax.ScatterDimensionNumbers(*by_rows)
        return lambda: getattr(lax, name)(x, rows[:3, None], y, numbers)

    names = {
        "": "set",
        "_add": "add",
        "_sub": "subtract",
        "_mul": "multiply",
        "_min": "min",
        "_max": "max",
    }
    return [
        *[(scattering(f"scatter{ours}"), updated(theirs)) for ours, theirs in names.items()],
        (lambda: lax.gather(x, rows[:, None], by_rows, (1, 5)), lambda: x[rows]),
        (
            lambda: lax.gather(x, starts, ((0, 2), (), (1, 0)), (2, 3)),
            lambda: np.stack([x[i : i + 2, j : j + 3] for j, i in starts], 1),
        ),
        (lambda: lax.index_take(x, [rows + 4], [1]), lambda: x.T[(rows + 4) % 5]),
    ]


def convolutions(lax, x, w):
    def taps():
        return np.lib.stride_tricks.sliding_window_view(x, 3, 2)

    def plain():
        return np.einsum("ncpk,ock->nop", taps(), w)

    def patches():
        numbers = lax.conv_dimension_numbers(x.shape, w.shape, ("NCW", "OIW", "NCW"))
        padding = lax.padtype_to_pads([6], [3], [1], "VALID")
        return lax.conv_general_dilated_patches(x, [3], [1], padding, dimension_numbers=numbers)

    return [
        (lambda: lax.conv(x, w, [2], "VALID"), lambda: plain()[..., ::2]),
        (lambda: lax.conv_with_general_padding(x, w, [1], [(0, 0)], None, None), plain),
        (patches, lambda: taps().swapaxes(2, 3).reshape(1, 6, 4)),
    ]


def collectives(lax, x):
    def over(function):
        return lambda: tracer.vmap(function, axis_name="i")(x)

    def each(value):
        return lambda: np.stack([value()] * 3)

    return [
        (over(lambda v: lax.psum(v, "i")), each(lambda: x.sum(0))),
        (over(lambda v: lax.pmean(v, "i")), each(lambda: x.mean(0))),
        (over(lambda v: lax.pmax(v, "i") - lax.pmin(v, "i")), each(lambda: np.ptp(x, 0))),
        (over(lambda v: v[lax.axis_index("i")] * lax.axis_size("i")), lambda: 3 * x.diagonal()),
        (over(lambda v: lax.all_gather(v, "i", axis=1)), each(lambda: x.T)),
        (over(lambda v: lax.psum_scatter(v, "i")), lambda: x.sum(0)),
        (over(lambda v: lax.all_to_all(v, "i", 0, 0, tiled=True)), lambda: x.T),
        (over(lambda v: lax.pswapaxes(v, "i", 0)), lambda: x.T),
        (over(lambda v: lax.ppermute(v, "i", [(0, 2)])), lambda: np.pad(x[:1], [(2, 0), (0, 0)])),
        (over(lambda v: lax.pshuffle(v, "i", [1, 2, 0])), lambda: x[[1, 2, 0]]),
    ]


def equations(lax, x, y):
    """The solvers have wrong derivatives on purpose, which must not be used."""

    def linear(matvec, b):
        return tracer.numpy.linalg.solve(tracer.jacfwd(matvec)(b), b)

    def solve(matvec, b):
        return linear(matvec, lax.stop_gradient(b))

    def root():
        return lax.custom_root(lambda z: z**3 - y, y, lambda f, z: lax.cbrt(z), linear)

    a = x + 9 * np.eye(3, dtype=x.dtype)
    return [
        (
            lambda: lax.custom_linear_solve(lambda v: a @ v, y, solve, solve),
            lambda: np.linalg.solve(a, y),
        ),
        (root, lambda: np.cbrt(y)),
    ]


def factorisations(lax, x, y):
    a, symmetric = (
        x + 9 * np.eye(3, dtype=x.dtype),
        (x + x.T.conj()) / 2 + 9 * np.eye(3, dtype=x.dtype),
    )

    def solved(**options):
        return lambda: lax.linalg.triangular_solve(a, y, **options)

    return [
        (lambda: lax.linalg.cholesky(a), lambda: np.linalg.cholesky(symmetric)),
        (lambda: lax.linalg.eigh(a)[1], lambda: np.linalg.eigvalsh(symmetric)),
        (lambda: abs(lax.linalg.qr(a)[1]), lambda: abs(np.linalg.qr(a)[1])),
        (lambda: lax.linalg.svd(a, compute_uv=False), lambda: np.linalg.svdvals(a)),
        (lambda: lax.linalg.lu(a[::-1])[0], lambda: scipy.linalg.lu_factor(a[::-1])[0]),
        (lambda: lax.linalg.lu_pivots_to_permutation([2, 2], 4), lambda: np.int32([2, 0, 1, 3])),
        (solved(), lambda: y @ np.linalg.inv(np.triu(a))),
        (
            solved(left_side=True, lower=True, transpose_a=True),
            lambda: np.linalg.solve(np.tril(a).T, y),
        ),
        (
            lambda: lax.linalg.tridiagonal_solve(x[0], x[1] + 9, x[2], y),
            lambda: np.linalg.solve(
                np.diag(x[0, 1:], -1) + np.diag(x[1] + 9) + np.diag(x[2, :-1], 1), y
            ),
        ),
    ]


TABLE, SQUARE = (3, 5), (3, 3)
PLAIN = {"kinds": "f", "special": False}
pairs("floats", floats, ((19,), (19,)), **PLAIN)
pairs("integers", integers, ((19,), (19,)), kinds="iu")
pairs("shapes", shapes, (TABLE,), kinds="if")
pairs("totals", totals, (TABLE, TABLE), domain=(-1.3, 1.3), **PLAIN)
pairs("windows", windows, (TABLE, TABLE), domain=(-1.3, 1.3), **PLAIN)
pairs("convolutions", convolutions, ((1, 2, 6), (4, 2, 3)), **PLAIN)
pairs("collectives", collectives, (SQUARE,), **PLAIN)
pairs("equations", equations, (SQUARE, (3,)), domain=(0.5, 3), **PLAIN)
pairs("linalg", factorisations, (SQUARE, SQUARE), **PLAIN)
