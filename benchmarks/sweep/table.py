"""How each function is called: with `f`, the function, and arrays named as in inputs.py."""

import inspect
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .inputs import kinds_in


class Entry(NamedTuple):
    function: str
    """A name in `numpy`, or one that starts with `scipy`, `lax`, `nn` or `ops`."""
    call: Callable
    static: Callable | None = None
    """From the first input, the keywords that fix a size under `jit`."""
    options: tuple = ()
    """Keywords that NumPy lacks, as pairs."""
    compared: Callable | None = None
    """From the results, what does not depend on a choice of sign or order."""

    @property
    def inputs(self) -> list[str]:
        _, *parameters = inspect.signature(self.call).parameters.values()
        return [parameter.name for parameter in parameters if parameter.default is parameter.empty]


ENTRIES: dict[str, Entry] = {}


def add(names, call, label="", prefix="", **options):
    for name in names.split():
        function = prefix + name
        ENTRIES[f"{function}-{label}" if label else function] = Entry(function, call, **options)


def linalg(names, call, label="", **options):
    add(names, call, label, "linalg.", **options)


def special(names, call, label=""):
    add(names, call, label, "scipy.special.")


def densities(names, call, method="logpdf"):
    add(" ".join(f"{name}.{method}" for name in names.split()), call, prefix="scipy.stats.")


def only(index):
    return {"compared": lambda *results: [results[index]]}


# These compute nothing from elements, run a function that is the user's, or cannot be jitted.
UNTIMED = """
    can_cast from_dlpack iscomplexobj isdtype isrealobj isscalar ndim promote_types result_type
    shape size apply_along_axis apply_over_axes fromfunction vectorize
    trim_zeros lax.cond lax.fori_loop lax.map lax.scan lax.switch lax.while_loop
    lax.conv_general_dilated lax.conv_transpose lax.reduce_window lax.conv
    lax.conv_with_general_padding lax.conv_dimension_numbers lax.padtype_to_pads lax.custom_root
    lax.custom_linear_solve lax.all_gather lax.all_to_all lax.axis_index lax.axis_size lax.pmax
    lax.pmean lax.pmin lax.ppermute lax.pshuffle lax.psum lax.psum_scatter lax.pswapaxes
    frombuffer scipy.linalg.dft scipy.linalg.hadamard scipy.linalg.helmert scipy.linalg.hilbert
    scipy.linalg.invhilbert scipy.linalg.pascal
""".split()  # noqa: SIM905

# Elementwise
add(
    "abs arcsinh arctan ceil cos cosh deg2rad exp exp2 expm1 fabs floor isfinite isinf isnan "
    "isneginf isposinf nan_to_num negative positive rad2deg rint round sign signbit sin sinh "
    "square tan tanh trunc nn.relu nn.sigmoid nn.softplus lax.stop_gradient",
    lambda f, x: f(x),
)
add("arccosh log log10 log1p log2 reciprocal sqrt", lambda f, u: f(u))
add("arccos arcsin arctanh", lambda f, p: f(p))
add(
    "add allclose arctan2 array_equal copysign equal greater greater_equal hypot isclose less "
    "less_equal logaddexp maximum minimum multiply not_equal subtract",
    lambda f, x, y: f(x, y),
)
add("divide divmod floor_divide power remainder", lambda f, u, v: f(u, v))
add("bitwise_and bitwise_or bitwise_xor left_shift right_shift", lambda f, m, n: f(m, n))
add("floor_divide remainder", lambda f, indices: f(indices, 7), "integers")
add("invert", lambda f, m: f(m))
add("logical_and logical_or logical_xor", lambda f, mask, other_mask: f(mask, other_mask))
add("logical_not", lambda f, mask: f(mask))
add("where lax.select", lambda f, mask, x, y: f(mask, x, y))
add("clip", lambda f, x: f(x, -1.0, 1.0))
add("angle cbrt conj frexp i0 imag real iscomplex isreal modf sinc spacing", lambda f, x: f(x))
add("array_equiv fmax fmin heaviside logaddexp2 nextafter", lambda f, x, y: f(x, y))
add("float_power fmod", lambda f, u, v: f(u, v))
add("gcd lcm", lambda f, indices, labels: f(indices, labels))
add("bitwise_count", lambda f, indices: f(indices))
add("ldexp", lambda f, x, m: f(x, m))
add("choose", lambda f, m, x, y: f(m, (x, y), mode="wrap"))
add("select", lambda f, mask, other_mask, x, y: f([mask, other_mask], [x, y]))
add("piecewise", lambda f, x, mask: f(x, [mask], [lambda y: 2 * y, 1.0]))
add("astype", lambda f, u: f(u, "int32"))

# Reductions and running totals
for label, axis in {"": None, "rows": 1, "columns": 0}.items():
    add("argmax argmin max mean min std sum var", lambda f, a, axis=axis: f(a, axis), label)
add("count_nonzero", lambda f, mask: f(mask))
# NumPy stops at the first element that settles these, so only the last one does.
add("any", lambda f, last_true: f(last_true))
add("all", lambda f, last_false: f(last_false))
add("nanmax", lambda f, x: f(x), "vector")
add("prod cumprod", lambda f, factors: f(factors, 1))
add("nn.log_softmax nn.logsumexp nn.softmax", lambda f, a: f(a, 1))
add("cumsum diff", lambda f, x: f(x))
add("cumsum", lambda f, a: f(a, 0), "columns")
add("cumulative_sum cumulative_prod", lambda f, factors: f(factors, axis=1))
add("lax.cumsum lax.cumprod lax.cummax lax.cummin lax.cumlogsumexp", lambda f, factors: f(factors))
add("lax.associative_scan", lambda f, x: f(lambda a, b: a + b, x))
add("nancumsum nancumprod nanmedian", lambda f, gaps: f(gaps, 1))
add("nanargmax nanargmin nanmax nanmean nanmin nanstd nansum nanvar", lambda f, gaps: f(gaps, 1))
add("nanprod", lambda f, factors: f(factors, 1))
add("average", lambda f, x, p: f(x, weights=p))
add("corrcoef cov", lambda f, tall: f(tall))

# Signals and polynomials
add("ediff1d gradient ptp trapezoid unwrap", lambda f, x: f(x))
add("convolve correlate", lambda f, x, few: f(x, few))
add("convolve", lambda f, row, column: f(row, column), "long")
add("interp", lambda f, x, knots: f(x, knots, knots * knots))
add("polyval", lambda f, few, p: f(few, p))
add("polyadd polysub", lambda f, x, y: f(x, y))
add("polyfit", lambda f, x, u: f(x, u * x, 2), compared=lambda c: [c[1]])
add("polymul", lambda f, row, column: f(row, column))
add("polydiv", lambda f, p, few: f(p, few * 0.01 + np.eye(len(few), dtype=p.dtype)[0]), **only(0))
add("poly", lambda f, few: f(few))
add(
    "roots",
    lambda f, few: f(few),
    options=[("strip_zeros", False)],
    compared=lambda z: [z.real.sum()],
)
add("polyder polyint", lambda f, x: f(x))
add("bartlett blackman hamming hanning", lambda f, x: f(len(x)))
add("kaiser", lambda f, x: f(len(x), 5.0))

# Order and sets
add("sort median lax.sort", lambda f, x: f(x))
add("sort median", lambda f, a: f(a, 1), "rows")
add("argsort", lambda f, x: f(x, stable=True))
add("lexsort", lambda f, x, labels: f((x, labels)))
add("partition", lambda f, x: f(x, len(x) // 2), compared=lambda y: [y[len(y) // 2]])
add("argpartition", lambda f, x: f(x, len(x) // 2), compared=lambda y: [y[len(y) // 2]])
add("lax.top_k", lambda f, a: f(a, 4))
add("quantile percentile", lambda f, x: f(x, 0.3))
add("nanquantile nanpercentile", lambda f, gaps: f(gaps, 0.3, 1))
add("searchsorted", lambda f, knots, x: f(knots, x))
add("digitize", lambda f, x, knots: f(x, knots))
add("histogram histogram_bin_edges", lambda f, x: f(x, 100))
add("histogram2d", lambda f, x, y: f(x, y, 30))
add("bincount", lambda f, labels: f(labels), static=lambda labels: {"length": kinds_in(labels)})
add("histogramdd", lambda f, points: f(points, 10), **only(0))
add("sort_complex", lambda f, x: f(x), compared=lambda z: [z.real])
add("packbits", lambda f, mask: f(mask))
add("unpackbits", lambda f, m: f(m.astype("uint8")))
add("mode rankdata", lambda f, labels: f(labels), prefix="scipy.stats.")
add("scipy.stats.sem", lambda f, a: f(a))
add("isin", lambda f, indices, places: f(indices, places[0]))
HALF = {"static": lambda mask: {"size": mask.size // 2}}
KINDS = {"static": lambda labels: {"size": kinds_in(labels)}}
add("argwhere flatnonzero nonzero", lambda f, mask: f(mask), **HALF)
add("compress extract", lambda f, mask, x: f(mask, x), **HALF)
add("unique unique_all unique_counts unique_inverse", lambda f, labels: f(labels), **KINDS)
add("unique_values", lambda f, labels: f(labels), compared=lambda y: [sorted(y)], **KINDS)
add("union1d intersect1d", lambda f, labels, other_labels: f(labels, other_labels), **KINDS)
ONE_MORE = {"static": lambda labels: {"size": kinds_in(labels) + 1}}
add("setdiff1d", lambda f, labels, places: f(labels, ~places[0]), **KINDS)
add("setxor1d", lambda f, labels, places: f(labels, ~places[0, :1]), **ONE_MORE)

# Indexing
add("take", lambda f, x, indices: f(x, indices))
add("take_along_axis", lambda f, a, places: f(a, places, 1))
add(
    "ops.segment_max ops.segment_min ops.segment_prod ops.segment_sum",
    lambda f, p, labels: f(p, labels, kinds_in(labels)),
)
AS_COPY = {"options": [("inplace", False)]}
add("put", lambda f, x, m, y: f(x, m, y, mode="clip"), **AS_COPY)
add("put_along_axis", lambda f, a, places: f(a, places, 1.0, 1), **AS_COPY)
add("place", lambda f, x, mask, y: f(x, mask, y), **AS_COPY)
add("fill_diagonal", lambda f, a: f(a, 1.0), **AS_COPY)
add("ravel_multi_index", lambda f, m, n: f((m, n), (20, 20), mode="clip"))
add("unravel_index", lambda f, indices: f(indices, (4, len(indices) // 4)))
add(
    "celu elu gelu glu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu6 selu "
    "silu soft_sign identity logmeanexp sparse_plus sparse_sigmoid squareplus standardize",
    lambda f, x: f(x),
    prefix="nn.",
)
add("nn.huber_loss nn.mean_absolute_error nn.mean_squared_error", lambda f, x, y: f(x, y))
add("nn.log1mexp", lambda f, u: f(u))
add("nn.dot_product_attention", lambda f, a, b: f(*[x.reshape(len(x), 4, -1) for x in (a, b, b)]))
add("nn.binary_cross_entropy", lambda f, x, p: f(x, p))
add("nn.cross_entropy", lambda f, a, places: f(a, places[0]))
add("nn.one_hot", lambda f, places: f(places[0], len(places)))
add("lax.dynamic_slice", lambda f, a, m: f(a, (m[0] % 2, m[1] % 2), (len(a) - 1,) * 2))
add("lax.dynamic_slice_in_dim", lambda f, a, m: f(a, m[0] % 2, len(a) - 1))
add("lax.dynamic_index_in_dim", lambda f, points, m: f(points, m[0] % 2, 1))
add("lax.dynamic_update_slice", lambda f, a, block, m: f(a, block, (m[0] % 2, m[1] % 2)))
add("lax.dynamic_update_slice_in_dim", lambda f, x, few, m: f(x, few, m[0] % 2, 0))
add("lax.dynamic_update_index_in_dim", lambda f, a, row, m: f(a, row, m[0] % 2, 0))

# Shapes
add(
    "array asarray atleast_1d atleast_2d copy diag diagonal flip fliplr flipud matrix_transpose "
    "ravel squeeze trace transpose tril triu",
    lambda f, a: f(a),
)
add("reshape", lambda f, a: f(a, (2, -1)))
add("expand_dims", lambda f, a: f(a, 1))
add("moveaxis swapaxes", lambda f, a: f(a, 0, 1))
add("broadcast_to", lambda f, row: f(row, row.shape * 2))
add("broadcast_arrays", lambda f, a, row: f(a, row))
add("array_split pad repeat roll split tile", lambda f, a: f(a, 2))
add("column_stack concatenate hstack stack vstack", lambda f, a, b: f((a, b)))
add("append", lambda f, a, b: f(a, b))
add("unstack", lambda f, points: f(points, axis=1))
add("ascontiguousarray atleast_3d rot90", lambda f, a: f(a))
add("roll", lambda f, a: f(a, (3, 2), (0, 1)), "axes")
add("rollaxis", lambda f, a: f(a, 1))
add("hsplit vsplit", lambda f, a: f(a, 2))
add("dsplit", lambda f, a: f(a[None], 2))
add("dstack", lambda f, a, b: f((a, b)))
add("block", lambda f, a, b: f([[a, b], [b, a]]))
add("delete", lambda f, a: f(a, 1, 1))
add("insert", lambda f, a, row: f(a, 1, row, 1))
add("resize", lambda f, x: f(x, len(x) * 3 // 2))
add("ix_", lambda f, m, n: f(m, n))
add("diagflat", lambda f, row: f(row))
add("meshgrid", lambda f, row, column: f(row, column))

# Creation. NumPy leaves zeros for the system to fill when they are first used, so they are used.
add("zeros", lambda f, x: f(x.shape, x.dtype) + x)
add("ones", lambda f, x: f(x.shape, x.dtype))
add("full", lambda f, x: f(x.shape, 2.0, x.dtype))
add("ones_like zeros_like", lambda f, x: f(x))
add("full_like", lambda f, x: f(x, 2.0))
add("arange", lambda f, x: f(x.size))
add("geomspace linspace logspace", lambda f, x: f(1.0, 2.0, x.size))
add("indices", lambda f, a: f(a.shape))
add("eye identity tri tril_indices triu_indices", lambda f, a: f(len(a)))
add("diag_indices", lambda f, x: f(len(x)))
add("diag_indices_from tril_indices_from triu_indices_from", lambda f, a: f(a))

# Products
add("dot inner matmul tensordot vdot vecdot", lambda f, a, b: f(a, b))
add("matmul", lambda f, squares, right_sides: f(squares, right_sides), "batch")
add("einsum", lambda f, a, b, row: f("ij,jk,k->i", a, b, row, optimize=True))
add("matvec", lambda f, a, row: f(a, row))
add("vecmat", lambda f, row, a: f(row, a))
add("outer", lambda f, row, column: f(row, column))
add("kron", lambda f, block, other_block: f(block, other_block))
add("cross", lambda f, points, other_points: f(points, other_points))
add("vander", lambda f, p: f(p, 4))

# Linear algebra, on one large matrix and on a batch of tiny ones
linalg("diagonal matrix_norm norm trace vector_norm", lambda f, a: f(a))
linalg("cross", lambda f, points, other_points: f(points, other_points))
linalg("outer", lambda f, row, column: f(row, column))
linalg("multi_dot", lambda f, a, b, row: f([a, b, row]))
linalg("lstsq", lambda f, tall, targets: f(tall, targets), **only(0))
linalg("solve", lambda f, square, sides: f(square, sides))
linalg("solve", lambda f, squares, right_sides: f(squares, right_sides), "batch")
linalg("matrix_power", lambda f, square: f(square, 5))
SIZES = {"compared": lambda *results: map(abs, results)}
for label, general, symmetric in (
    ("", lambda f, square: f(square), lambda f, definite: f(definite)),
    ("batch", lambda f, squares: f(squares), lambda f, definites: f(definites)),
):
    linalg("cond det inv matrix_rank pinv slogdet svdvals", general, label)
    linalg("cholesky eigvalsh", symmetric, label)
    linalg("qr", general, label, **SIZES)
    linalg("svd", general, label, **only(1))
    linalg("eigh", symmetric, label, **only(0))
    add("cholesky expm lu_factor", symmetric, label, "scipy.linalg.")
    add("cho_factor", symmetric, label, "scipy.linalg.", compared=lambda c, _: [np.triu(c)])
for name, call in {
    "block_diag": lambda f, square, definite: f(square, definite),
    "solve": lambda f, square, sides: f(square, sides),
    "solve_triangular": lambda f, square, sides: f(square, sides),
    "cho_solve": lambda f, square, sides: f((square, False), sides),
    "lu_solve": lambda f, square, sides: f((square, np.arange(len(square), dtype="i")), sides),
}.items():
    add(name, call, prefix="scipy.linalg.")

linalg("eig eigvals", lambda f, squares: f(squares), compared=lambda w, *_: [w.real.sum(-1)])
linalg("tensorinv", lambda f, square: f(square, 1))
linalg("tensorsolve", lambda f, square, sides: f(square, sides[:, 0]))
for names, (call, options) in {
    "det inv hessenberg lu polar": (lambda f, square: f(square), {}),
    "qr": (lambda f, square: f(square), SIZES),
    "svd": (lambda f, square: f(square), only(1)),
    "eigh": (lambda f, definite: f(definite), only(0)),
    "schur sqrtm": (
        lambda f, definite: f(definite),
        {"compared": lambda t, *_: [np.trace(t).real]},
    ),
    "eigh_tridiagonal": (lambda f, row, column: f(row, column[1:], eigvals_only=True), {}),
    "expm_frechet": (lambda f, square, definite: f(square, definite), {}),
    "solve_sylvester": (lambda f, square, definite: f(square, definite, square), {}),
    "circulant companion fiedler": (lambda f, row: f(row), {}),
    "hankel toeplitz": (lambda f, row, column: f(column, row), {}),
    "leslie": (lambda f, row, column: f(row, column[1:]), {}),
    "convolution_matrix": (lambda f, row: f(row, len(row)), {}),
}.items():
    add(names, call, prefix="scipy.linalg.", **options)

# Spectra. Each complex result is compared by its real part.
REAL = {"compared": lambda *results: [results[-1].real]}
add("fft ifft rfft irfft hfft ihfft fftshift ifftshift", lambda f, x: f(x), prefix="fft.", **REAL)
for kind in "fft", "ifft", "rfft", "irfft":
    add(f"{kind}2 {kind}n", lambda f, a: f(a), prefix="fft.", **REAL)
add("fftfreq rfftfreq", lambda f, x: f(len(x)), prefix="fft.")
add("dct idct dctn idctn", lambda f, a: f(a), prefix="scipy.fft.")
add("lax.fft", lambda f, x: f(x, "RFFT", x.shape), **REAL)
add("lax.complex", lambda f, x, y: f(x, y), **REAL)
add(
    "convolve correlate convolve2d correlate2d",
    lambda f, a, b: f(a, b[:3, :3]),
    prefix="scipy.signal.",
)
add("scipy.signal.fftconvolve", lambda f, a, block: f(a, block))
add("scipy.signal.detrend", lambda f, a: f(a))
add("stft welch", lambda f, x: f(x, nperseg=min(len(x) // 2, 512)), prefix="scipy.signal.", **REAL)
add("scipy.signal.csd", lambda f, x, y: f(x, y, nperseg=min(len(x) // 2, 512)), **REAL)
add("scipy.signal.istft", lambda f, a: f(a[: len(a) // 2 + 1]), **REAL)
add(
    "scipy.ndimage.map_coordinates",
    lambda f, a, p, q: f(a, [z * (len(a) - 1) for z in (p, q)], order=1),
)

# XLA's operations


def lax(names, call, **options):
    add(names, call, prefix="lax.", **options)


def by_rows(name):
    """Call a gather or a scatter of rows, with the dimension numbers of its own package."""

    def call(f, a, places, b):
        numbers = getattr(sys.modules[f.__module__], name)((1,), (0,), (0,))
        arguments = (b, numbers) if "Scatter" in name else (numbers, (1, len(a)))
        return f(a, places[0][:, None], *arguments)

    return call


lax("optimization_barrier round sign", lambda f, x: f(x))
lax("rsqrt", lambda f, u: f(u))
lax("div", lambda f, m, n: f(m, n + 1))
lax("clamp", lambda f, x, u: f(-u, x, u))
lax("integer_pow", lambda f, x: f(x, 3))
lax("clz population_count", lambda f, indices: f(indices.astype("int32")))
lax("shift_right_arithmetic shift_right_logical", lambda f, indices, n: f(indices, n))
lax("select_n", lambda f, m, x, y, z: f(m.astype("int32") % 3, x, y, z))
lax("bitcast_convert_type convert_element_type", lambda f, u: f(u, "int32"))
lax("reduce_precision", lambda f, x: f(x, 5, 10))
lax("iota", lambda f, x: f(x.dtype, len(x)))
lax("broadcasted_iota", lambda f, a: f(a.dtype, a.shape, 1))
lax("broadcast", lambda f, row: f(row, row.shape))
lax("broadcast_in_dim", lambda f, row: f(row, row.shape * 2, (0,)))
lax("broadcast_like", lambda f, row, a: f(row, a))
lax("broadcast_to_rank", lambda f, a: f(a, 3))
lax("collapse", lambda f, a: f(a, 0))
lax("expand_dims rev", lambda f, a: f(a, (1,)))
lax("squeeze", lambda f, a: f(a[None], (0,)))
lax("transpose", lambda f, a: f(a, (1, 0)))
lax("reshape", lambda f, a: f(a, (a.size,), (1, 0)))
lax("concatenate", lambda f, a, b: f((a, b), 1))
lax("split", lambda f, a: f(a, (1, len(a) - 1), 1))
lax("slice", lambda f, a: f(a, (1, 1), a.shape, (1, 2)))
lax("slice_in_dim", lambda f, a: f(a, 1, None, 1, 1))
lax("index_in_dim", lambda f, points: f(points, 1, 1))
lax("pad", lambda f, a: f(a, np.ones((), a.dtype), [(1, 2, 0), (1, 0, 1)]))
lax("reduce_max reduce_min reduce_prod reduce_sum", lambda f, factors: f(factors, (1,)))
lax("reduce_and reduce_or reduce_xor", lambda f, places: f(places, (1,)))
lax("reduce", lambda f, a: f(a, np.zeros((), a.dtype), lambda x, y: abs(x) + abs(y), (1,)))
lax("argmax argmin", lambda f, a: f(a, 1, "int32"))
lax("approx_max_k approx_min_k", lambda f, a: f(a, 4), **only(0))
lax("sort_key_val", lambda f, x, y: f(x, y))
lax("batch_matmul dot", lambda f, a, b: f(a, b))
lax("dot_general", lambda f, a, b: f(a, b, (((0,), (1,)), ((), ()))))
lax("gather", by_rows("GatherDimensionNumbers"))
lax(
    "scatter scatter_add scatter_max scatter_min scatter_mul scatter_sub",
    by_rows("ScatterDimensionNumbers"),
)
lax("index_take", lambda f, x, indices: f(x, (indices,), (0,)))
lax("conv_general_dilated_patches", lambda f, a: f(a[None, None], (3, 3), (1, 1), "SAME"))
lax("linalg.cholesky linalg.lu", lambda f, definite: f(definite))
lax("linalg.eigh", lambda f, definite: f(definite), **only(1))
lax("linalg.eig", lambda f, squares: f(squares), compared=lambda w, *_: [w.real.sum(-1)])
lax("linalg.schur", lambda f, square: f(square), compared=lambda t, _: [np.trace(t)])
lax("linalg.svd", lambda f, square: f(square), **only(1))
lax("linalg.qr", lambda f, square: f(square), **SIZES)
lax("linalg.lu_pivots_to_permutation", lambda f, places: f(places.astype("int32"), len(places)))
lax("linalg.triangular_solve", lambda f, square, sides: f(square, sides, left_side=True))
lax("linalg.tridiagonal_solve", lambda f, p, u, q, x: f(p, u + 1, q, x[:, None]))

# Special functions and distributions
special("erf erfc erfcx expit i0 i0e i1 i1e log_expit log_ndtr ndtr", lambda f, x: f(x))
special("entr erfcinv erfinv logit ndtri", lambda f, p: f(p))
special("digamma gamma gammaln", lambda f, u: f(u))
special("digamma gamma gammaln", lambda f, u: f(-u), "negative")
special("beta betaln rel_entr xlog1py xlogy", lambda f, u, v: f(u, v))
special("boxcox boxcox1p gammainc gammaincc kl_div zeta", lambda f, u, v: f(u, v))
special("betainc", lambda f, u, v, p: f(u, v, p))
special("comb", lambda f, u, v: f(u + v, v))
special("factorial gammasgn", lambda f, u: f(u))
special("multigammaln", lambda f, u: f(u, 3))
special("polygamma", lambda f, u: f(1, u))
special("log_softmax logsumexp softmax", lambda f, a: f(a, axis=1))
densities("cauchy laplace logistic norm uniform expon", lambda f, p: f(p, -0.5, 2.0))
densities("chi2 gamma invgamma lognorm pareto t", lambda f, u: f(u, 2.5))
add("cdf isf logcdf logsf pdf ppf sf", lambda f, p: f(p), prefix="scipy.stats.norm.")
densities("gumbel_l gumbel_r", lambda f, x: f(x))
densities("gennorm vonmises wrapcauchy", lambda f, p: f(p, 0.5))
densities("truncnorm", lambda f, p: f(p, -1.0, 2.0))
densities("betabinom", lambda f, m, u, v: f(m, 20, u, v), "logpmf")
densities("gamma pareto t", lambda f, u: f(u, 2.5), "cdf")
densities("beta", lambda f, p, u, v: f(p, u, v))
densities("bernoulli geom", lambda f, m, p: f(m % 2, p), "logpmf")
densities("binom nbinom", lambda f, m, p: f(m, 20, p), "logpmf")
densities("poisson", lambda f, m, u: f(m, u), "logpmf")
densities("dirichlet", lambda f, shares: f(shares.T, 1 + shares[0]))
densities("multinomial", lambda f, m, even: f(m, m.sum(), even), "logpmf")
densities("multivariate_normal", lambda f, sides, definite: f(sides.T, definite[0], definite))
