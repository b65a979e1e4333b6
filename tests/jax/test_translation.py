"""Every primitive's translation gives what XLA does, on drawn shapes, dtypes and parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from jax import ad_checkpoint, lax, random
from jax._src.lax.lax import empty2, eq_to_p, le_to_p, lt_to_p
from jax.extend import core
from jax.extend.random import threefry2x32_p

import tracer.jax
from tracer.jax.translation import RULES

FLOATS, COMPLEX = ["f4", "f8"], ["c8", "c16"]
INTEGERS = ["i1", "i4", "i8", "u1", "u2", "u4", "u8"]
REALS = FLOATS + INTEGERS


class Draws:
    """This draws a case's arrays and parameters from one seed."""

    def __init__(self, seed, dtype):
        self.generator, self.dtype = np.random.default_rng(seed), np.dtype(dtype)
        self.shape = tuple(self.among(2, 3, 5, 17) for _ in range(self.among(2, 3)))
        self.axis = self.among(*range(len(self.shape)))

    def among(self, *choices):
        return choices[self.generator.integers(len(choices))]

    def array(self, *shape, odd=False):
        """Return values of both signs. An `odd` array has zeros, the ends of the range and NaN."""
        shape, kind = shape or self.shape, self.dtype.kind
        re, im = self.generator.normal(size=(2, *shape))
        if kind in "iu":
            limits, values = np.iinfo(self.dtype), (re * 9).astype(int).astype(self.dtype)
            oddities = [0, 1, limits.min, limits.max, limits.bits]
        else:
            values = (re > 0 if kind == "b" else re + 1j * im if kind == "c" else re).astype(
                self.dtype
            )
            oddities = [0, -0.0, 1, 2.5, np.inf, -np.inf, np.nan, 3e10, -3e10]
        others = self.generator.choice(np.array(oddities).astype(self.dtype), shape)
        return np.where(self.generator.random(shape) < 0.3 * (odd and kind != "c"), others, values)

    def indices(self, *shape):
        """Return indices, of which some are out of range at either end."""
        return self.generator.integers(-4, 8, shape).astype(self.among("i4", "i8", "u4"))


CASES = {}


def case(dtypes):
    """Register a function of `Draws`, which gives a function and its arguments."""
    return lambda make: CASES.setdefault(make.__name__, (make, dtypes))


def each(names, *operands):
    return [getattr(lax, name)(*operands) for name in names.split()]


@case([*REALS, "c8"])
def arithmetic(d):
    def f(x, y):
        results = each("add sub mul div eq ne", x, y) + each("square", x) + [x**3, jnp.copy(x)]
        results += each("abs sign neg", x) if x.dtype.kind != "u" else []
        return results + (
            [*each("rem max min lt le gt ge", x, y), lax.clamp(x, y, x + 1)]
            if x.dtype.kind != "c"
            else []
        )

    return f, d.array(odd=True), d.array(odd=True)


@case(INTEGERS)
def bits(d):
    shifts = "shift_left shift_right_logical shift_right_arithmetic"

    def f(x, y):
        reductions = each("reduce_and reduce_or reduce_xor", x, (d.axis,))
        return (
            each(shifts, x, y),
            x & y,
            x | y,
            x ^ y,
            ~x,
            each("clz population_count", x),
            reductions,
        )

    return f, d.array(odd=True), d.array(odd=True)


@case(FLOATS + COMPLEX)
def elementary(d):
    names = "acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log1p rsqrt sin sinh sqrt"
    return lambda x, y: (each(f"{names} tan tanh", x), lax.pow(x, y)), d.array(), d.array()


@case(FLOATS)
def special(d):
    def f(x, a, b):
        rounded = [lax.round(x, method) for method in lax.RoundingMethod]
        of_odd = each("floor ceil is_finite erf erfc logistic cbrt bessel_i0e bessel_i1e", x)
        of_two = each("atan2 igamma igammac", a, b), lax.zeta(a + 1, b), lax.pow(a, np.int32(3))
        fractions = lax.erf_inv(a / 9), lax.betainc(a, b, a / 9), each("lgamma digamma", a)
        return (
            rounded,
            of_odd,
            of_two,
            fractions,
            lax.reduce_precision(x, 5, 4),
            lax.nextafter(a, b),
        )

    return f, d.array(odd=True), abs(d.array()) + 0.1, abs(d.array()) + 0.1


@case([*REALS, "?"])
def conversions(d):
    def f(x):
        casts = [lax.convert_element_type(x, dtype) for dtype in [*REALS, "?", "c8"]]
        return casts, None if x.dtype == bool else lax.bitcast_convert_type(x, "u1")

    return f, d.array(odd=True)


@case(COMPLEX)
def fourier(d):
    def f(z):
        spectra = jnp.fft.fft2(z), jnp.fft.ifft(z), jnp.fft.rfft2(z.real), jnp.fft.irfft(z)
        return spectra, lax.complex(z.imag, z.real), lax.conj(z)

    return f, d.array()


@case([*REALS, "?", "c16"])
def shapes(d):
    padding = [(d.among(-1, 0, 2), d.among(0, 1), d.among(0, 1)) for _ in d.shape]

    def f(x, y, which):
        joined = jnp.concatenate([x, y], d.axis), jnp.stack([x, y], d.axis), jnp.tile(x, 2)
        parts = jnp.unstack(x), jnp.split(x, [1], d.axis), x[1::2, 0], jnp.flip(x, d.axis)
        moved = x.T, lax.reshape(x, (x.size,), tuple(range(x.ndim))[::-1]), lax.broadcast(x, (2,))
        chosen = lax.select_n(which % 3, x, y, x), jnp.where(which > 0, x, y)
        kept = (
            lax.optimization_barrier((x, y)),
            jax.device_put(x),
            ad_checkpoint.checkpoint_name(x, "x"),
        )
        made = (
            lax.broadcasted_iota("i4", x.shape, d.axis),
            lax.empty((2,), x.dtype),
            empty2(x.dtype, memory_space=jax.memory.Space.Device),
        )
        return (
            joined,
            parts,
            moved,
            chosen,
            kept,
            made,
            lax.pad(x, y.ravel()[0], padding),
        )

    return f, d.array(), d.array(), d.indices(*d.shape).astype("i4")


@case(REALS)
def reductions(d):
    reverse = d.among(True, False)

    def f(x, y):
        totals = (
            each("reduce_sum reduce_prod", y, (d.axis,)),
            each("reduce_max reduce_min", x, (0, 1)),
        )
        running = [
            getattr(lax, f"cum{name}")(y, d.axis, reverse) for name in ("sum", "prod", "max", "min")
        ]
        order = lax.sort((x, y), d.axis), lax.sort((x, y), d.axis, num_keys=2), lax.top_k(y, 2)
        custom = lax.reduce(y, np.zeros((), y.dtype), lambda a, b: b + a, (d.axis,))
        logs = lax.cumlogsumexp(y, d.axis) if y.dtype.kind == "f" else None
        order += tuple(p.bind(x, x[::-1]) for p in (eq_to_p, le_to_p, lt_to_p))
        return totals, running, order, custom, logs, each("argmax argmin", x, d.axis, "i4")

    return f, d.array(odd=True), d.array()


@case([*REALS, "c8"])
def indexing(d):
    def f(x, i, u):
        reads = [x.at[i].get(mode=mode) for mode in ("clip", "fill", "promise_in_bounds")]
        places, methods = (
            x.at[i],
            ["add", "subtract", "multiply"] + ["min", "max"] * (x.dtype.kind != "c"),
        )
        writes = [
            getattr(places, name)(u, mode=mode) for name in methods for mode in ("clip", "drop")
        ]
        block = lax.dynamic_slice(x, i[:2], (2, 3), allow_negative_indices=False)
        moved = lax.dynamic_update_slice(x, block, i[2:])
        return reads, writes, moved, x.at[i[0]].set(u[0]), jax.vmap(lambda row, j: row[j])(u, i)

    return f, d.array(5, 4), d.indices(4), d.array(4, 4)


@case(FLOATS)
def windows(d):
    window, strides = (1, d.among(2, 3), 2, 1), (1, d.among(1, 2), 2, 1)
    padding, groups = d.among("SAME", "VALID"), d.among(1, 2)

    def pooled(x):
        pairs = (-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add)
        return sum(lax.reduce_window(x, *pair, window, strides, padding) for pair in pairs)

    def convolved(x, w):
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": groups}
        return (lax.conv_general_dilated(x, w, strides[1:3], padding, **options) ** 2).sum()

    def f(x, w):
        tied = jnp.round(x)
        slopes = jax.grad(lambda x: (pooled(x) ** 2).sum())(tied), jax.grad(convolved, (0, 1))(x, w)
        return slopes, jax.jvp(pooled, (tied,), (x,))

    return f, d.array(2, 7, 6, 4), d.array(3, 2, 4 // groups, 6)


@case(FLOATS)
def algebra(d):
    n, linalg = d.among(1, 3, 6), lax.linalg
    options = {x: d.among(True, False) for x in ("lower", "transpose_a", "unit_diagonal")}

    def f(a, b):
        regular, definite = a + 6 * jnp.eye(n, dtype=a.dtype), a @ a.mT + jnp.eye(n, dtype=a.dtype)
        packed, scales = jnp.linalg.qr(b, "raw")
        lu = linalg.lu(a)
        factors = linalg.cholesky(definite), lu, packed, scales, linalg.ormqr(packed.mT, scales, b)
        unsigned = (
            linalg.eigh(definite),
            linalg.svd(b, full_matrices=False),
            linalg.qr(b, full_matrices=False),
        )
        bands = a[..., 0] / 9, regular[..., 0] + 9, a[..., -1] / 9
        solved = jnp.linalg.solve(regular, b), linalg.tridiagonal_solve(*bands, b)
        triangular = linalg.triangular_solve(regular, b, left_side=True, **options)
        order = linalg.lu_pivots_to_permutation(lu[1], n)
        return (
            factors,
            jax.tree.map(abs, unsigned),
            solved,
            triangular,
            order,
            jnp.linalg.svdvals(b),
        )

    return f, d.array(2, n, n), d.array(2, n, d.among(2, 4))


@case(["i4", "i8", "u4"])
def keys(d):
    def f(seeds, words):
        key = random.key(seeds[0])
        many = jax.vmap(random.fold_in, (0, None))(random.split(key, 3), words[0])
        drawn = [random.bits(random.clone(key), d.shape, dtype) for dtype in ("u1", "u4", "u8")]
        samples = jax.vmap(random.normal)(many), random.gamma(key, 2.0), random.permutation(key, 9)
        wrapped = random.wrap_key_data(words), random.key_data(many)
        ciphers = threefry2x32_p.bind(words[0], words[1], words, words)
        return many[words[0] % 5], many == many[1], drawn, samples, wrapped, ciphers

    return f, d.array(2, odd=True), d.generator.integers(0, 2**32, 2, "u4")


@case(FLOATS)
def control_flow(d):
    reverse = d.among(True, False)
    doubled = jax.custom_vjp(lambda x: 2 * x)
    doubled.defvjp(lambda x: (2 * x, None), lambda _, slope: (slope,))

    def scanned(x):
        step = jax.checkpoint(lambda c, row: (jax.nn.relu(c + row), c * c))
        return lax.scan(step, x[0], x, reverse=reverse)[1].sum()

    def halved(x):
        return lax.while_loop(lambda s: abs(s[0]) > 0.1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))

    def f(x, i):
        chosen = lax.switch(i.astype("i4"), [jnp.sin, doubled, jax.nn.relu], lax.stop_gradient(x))
        here = lax.platform_dependent(x, cpu=jnp.cos, default=jnp.sin)
        inner = jax.make_jaxpr(jnp.tanh)(x)
        call = core.primitives.closed_call_p
        here += call.bind(x, **call.get_bind_params({"call_jaxpr": inner}))[0]
        return chosen, here, jax.grad(scanned)(x), halved(x.sum()), jax.vmap(halved)(x.ravel())

    return f, d.array(), d.indices()


def plain(x):
    return np.asarray(random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x)


@pytest.mark.parametrize("name", CASES)
@settings(
    max_examples=3,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_a_translation_agrees_with_xla(name, data):
    make, dtypes = CASES[name]
    draws = Draws(data.draw(st.integers(0, 2**32)), data.draw(st.sampled_from(dtypes)))
    with jax.enable_x64(True), np.errstate(all="ignore"):
        f, *arguments = make(draws)
        results = [
            jax.tree.leaves_with_path(jit(f)(*arguments))
            for jit in (tracer.jax.jit(strict=True), jax.jit)
        ]
    for (path, ours), (_, theirs) in zip(*results, strict=True):
        ours, theirs = plain(ours), plain(theirs)
        if theirs.dtype.kind not in "fc":
            np.testing.assert_array_equal(ours, theirs, str(path), strict=True)
            continue
        tolerance = 500 * np.finfo(theirs.dtype).eps
        scale = np.median(abs(theirs[np.isfinite(theirs)])) if np.isfinite(theirs).any() else 0
        np.testing.assert_allclose(
            ours, theirs, tolerance, tolerance * scale, err_msg=str(path), strict=True
        )


def test_the_cases_reach_every_rule():
    def names(jaxpr):
        inner = [names(x) for eqn in jaxpr.eqns for x in core.jaxprs_in_params(eqn.params)]
        return {eqn.primitive.name for eqn in jaxpr.eqns}.union(*inner)

    reached = set()
    with jax.enable_x64(True), np.errstate(all="ignore"):
        for make, dtypes in CASES.values():
            f, *arguments = make(Draws(0, dtypes[0]))
            reached |= names(jax.make_jaxpr(f)(*arguments).jaxpr)
    assert RULES.keys() - reached == set()
