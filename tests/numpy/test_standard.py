"""The Array API standard: its names, signatures, promotion table and portable clients."""

import inspect
import itertools
import operator

import einops
import einops.array_api
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.array_api import make_strategies_namespace

import tracer
import tracer.numpy as tnp
from tests.checks import ON_GPU, assert_close, assert_same, eager_and_compiled
from tracer.core import dtypes

# For each list of parameters, the functions that have it.
SIGNATURES = {
    "x, /": """abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp expm1
        floor imag isfinite isinf isnan log log1p log2 log10 logical_not negative positive real
        reciprocal round sign signbit sin sinh square sqrt tan tanh trunc finfo iinfo nonzero
        matrix_transpose unique_all unique_counts unique_inverse unique_values linalg.det
        linalg.eigh linalg.eigvalsh linalg.inv linalg.matrix_transpose linalg.slogdet
        linalg.svdvals""",
    "x1, x2, /": """add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift
        bitwise_xor copysign divide equal floor_divide greater greater_equal hypot less less_equal
        logaddexp logical_and logical_or logical_xor maximum minimum multiply nextafter not_equal
        pow remainder subtract can_cast matmul linalg.matmul linalg.matrix_power linalg.outer
        linalg.solve""",
    "x, /, min, max": "clip",
    "condition, x1, x2, /": "where",
    "start, /, stop, step, *, dtype, device": "arange",
    "start, stop, /, num, *, dtype, device, endpoint": "linspace",
    "obj, /, *, dtype, device, copy": "asarray",
    "x, /, *, device, copy": "from_dlpack",
    "shape, *, dtype, device": "empty ones zeros",
    "x, /, *, dtype, device": "empty_like ones_like zeros_like",
    "shape, fill_value, *, dtype, device": "full",
    "x, /, fill_value, *, dtype, device": "full_like",
    "n_rows, n_cols, /, *, k, dtype, device": "eye",
    "*arrays, indexing": "meshgrid",
    "x, /, *, k": "tril triu",
    "x, dtype, /, *, copy, device": "astype",
    "dtype, kind": "isdtype",
    "*arrays": "broadcast_arrays result_type",
    "x, /, shape": "broadcast_to",
    "x, /, shape, *, copy": "reshape",
    "x, /, *, axis": "concat flip stack unstack",
    "x, /, axis": "expand_dims squeeze",
    "x, /, axes": "permute_dims",
    "x, source, destination, /": "moveaxis",
    "x, repetitions, /": "tile",
    "x, /, shift, *, axis": "roll",
    "x1, x2, /, *, axis": "repeat take take_along_axis vecdot linalg.cross linalg.vecdot",
    "x1, x2, /, *, axes": "tensordot linalg.tensordot",
    "x1, x2, /, *, side, sorter": "searchsorted",
    "x1, x2, /, *, invert": "isin",
    "x, /, *, axis, descending, stable": "argsort sort",
    "x, /, *, axis, keepdims": "all any argmax argmin count_nonzero max mean min",
    "x, /, *, axis, dtype, keepdims": "prod sum",
    "x, /, *, axis, correction, keepdims": "std var",
    "x, /, *, axis, dtype, include_initial": "cumulative_prod cumulative_sum",
    "x, /, *, axis, n, prepend, append": "diff",
    "x, /, *, upper": "linalg.cholesky",
    "x, /, *, offset": "linalg.diagonal",
    "x, /, *, offset, dtype": "linalg.trace",
    "x, /, *, keepdims, ord": "linalg.matrix_norm",
    "x, /, *, axis, keepdims, ord": "linalg.vector_norm",
    "x, /, *, rtol": "linalg.matrix_rank linalg.pinv",
    "x, /, *, mode": "linalg.qr",
    "x, /, *, full_matrices": "linalg.svd",
    "x, /, *, api_version": "ndarray.__array_namespace__",
    "x, /, *, stream, max_version, dl_device, copy": "ndarray.__dlpack__",
    "x, device, /, *, stream": "ndarray.to_device",
}
X = np.arange(24.0).reshape(2, 3, 4)
info = tnp.__array_namespace_info__()
arrays = make_strategies_namespace(tnp).arrays


def test_every_function_takes_the_standards_arguments():
    for text, names in SIGNATURES.items():
        wanted = inspect.signature(eval(f"lambda {text}: None")).parameters.values()
        only_by_position = [p for p in wanted if p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL)]
        either = [p.name for p in wanted if p.kind == p.POSITIONAL_OR_KEYWORD]
        keywords = {p.name: None for p in wanted if p.kind == p.KEYWORD_ONLY}
        for name in names.split():
            ours = inspect.signature(operator.attrgetter(name)(tnp))
            by_name = ours.bind(*only_by_position, **{key: key for key in either}, **keywords)
            assert by_name == ours.bind(*only_by_position, *either, **keywords), name


def promoted(a, b):
    """The standard's table, which leaves out pairs of two kinds, and `uint64` with a sign."""
    if a.kind == b.kind:
        return max(a, b, key=lambda dtype: dtype.itemsize)
    signed, unsigned = sorted((a, b), key=lambda dtype: dtype.kind)
    if (signed.kind, unsigned.kind) == ("i", "u") and unsigned.itemsize < 8:
        return np.dtype(f"i{max(signed.itemsize, 2 * unsigned.itemsize)}")
    return None


@pytest.mark.parametrize("run", [lambda f, *args: f(*args), tracer.eval_shape])
def test_the_promotion_table(run):
    def program(x, y):
        scalar = {"b": True, "f": 1.0}.get(x.dtype.kind, 1)
        pairs = x * y, tnp.maximum(x, y), tnp.where(True, x, y), tnp.stack([x, y]), x @ y
        return pairs, (x * scalar, scalar * x, tnp.where(True, scalar, x))

    for a, b in itertools.product(dtypes.SUPPORTED, repeat=2):
        if (wanted := promoted(a, b)) is not None:
            pairs, beside_scalar = run(program, tnp.ones(1, dtype=a), tnp.ones(1, dtype=b))
            assert {x.dtype for x in pairs} == {wanted} == {tnp.result_type(a, b)}
            assert {x.dtype for x in beside_scalar} == {a}
            assert tnp.can_cast(a, b) == (wanted == b)


def test_dtypes_compare_and_hash_as_those_of_arrays():
    names = info.dtypes()
    for first, second in itertools.product(names, repeat=2):
        ours, own = getattr(tnp, first), tnp.ones(1, getattr(tnp, second)).dtype
        assert (ours == own) == (own == ours) == (own in {ours}) == (first == second)
        assert (ours != own) == (own != ours) == (first != second)
    assert len(names) == 13 and tnp.int64 == np.dtype(np.longlong)


def test_kinds_and_limits():
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["bool", "float32", "float64"]
    assert len(info.dtypes(kind="numeric")) == 12 and len(info.dtypes(kind="complex floating")) == 2
    assert tnp.isdtype(tnp.uint8, (tnp.int8, "integral")) and not tnp.isdtype(tnp.bool, "numeric")
    with pytest.raises(ValueError, match="one of"):
        tnp.isdtype(tnp.bool, "float")
    limits = tnp.finfo(tnp.ones(1, tnp.float32))
    assert (limits.eps, type(limits.max), limits.dtype) == (2.0**-23, float, tnp.float32)
    assert tnp.iinfo(tnp.ones(1, tnp.int8)).min == tnp.iinfo(tnp.int8).min == -128
    assert info.default_dtypes()["real floating"] == tnp.asarray(1.0).dtype


def test_the_namespace_of_an_array():
    x = tnp.asarray(2.0)
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2023.12") is tnp
    assert complex(x) == 2 and (x.real, x.imag, x.conj()) == (2, 0, 2)
    with pytest.raises(ValueError, match="versions"):
        x.__array_namespace__(api_version="2020.12")
    with pytest.raises(ValueError, match="no stream"):
        x.to_device("cpu", stream=1)


@given(arrays("uint64", (2, 3)), arrays("float32", ()))
def test_hypothesis_draws_our_arrays(x, y):
    assert isinstance(x, tracer.Array) and (x.dtype, y.dtype) == (tnp.uint64, tnp.float32)


@pytest.mark.parametrize("platform", ["cpu", ON_GPU])
def test_arrays_are_made_on_the_device_that_is_named(platform):
    (device, *_), x = tracer.devices(platform), tnp.ones(2)
    assert device in info.devices() and info.default_device() == x.device
    calls = [(f, 2) for f in (tnp.zeros, tnp.ones, tnp.arange, tnp.eye, tnp.asarray)]
    calls += [(tnp.full, 2, 1), (tnp.linspace, 0, 1), (tnp.astype, x, int), (tnp.from_dlpack, x)]
    made = [f(*args, device=device) for f, *args in calls] + [tnp.ones_like(x.to_device(device))]
    assert {y.placement for y in made} == {device}


def test_copying_is_refused_only_where_it_is_needed():
    x = tnp.ones(2)
    assert tnp.asarray(x, copy=False) is tnp.from_dlpack(x, copy=False) is x
    for source, dtype in (X, None), (x, int), ([1], None):
        with pytest.raises(ValueError, match="cannot share"):
            tnp.asarray(source, dtype, copy=False)


def test_creation_at_the_ends_of_the_integers():
    top = 2**64 - 1
    assert tnp.arange(top, 0, -(2**63), tnp.uint64).tolist() == [top, 2**63 - 1]
    assert tnp.arange(2**63 - 1, 2**63 - 2, -1).tolist() == [2**63 - 1]
    assert_same((tnp.eye(2, k=2**70), tnp.tri(2, k=-(2**70))), [np.zeros((2, 2))] * 2)


def layers(module, x):
    packed, shapes = module.pack([x, x[:, 0]], "b * w")
    return (
        module.rearrange(x, "b h (w two) -> (b two) w h", two=2),
        module.rearrange([x, x * x], "n b h w -> b (n h w)"),
        *[module.reduce(x, "b h w -> w b", name) for name in ("min", "max", "sum", "mean", "prod")],
        module.repeat(x, "b h w -> b (h n) w m", n=2, m=3),
        *module.unpack(packed * 2, shapes, "b * w"),
    )


@eager_and_compiled
def test_einops(run):
    def loss(module, x):
        return sum((y**2).sum() for y in layers(module, x))

    x, direction = np.sin(X), np.cos(X)
    assert_close(run(lambda x: layers(einops.array_api, x))(x), layers(einops, x), 1e-15)
    gradient = run(tracer.grad(lambda x: loss(einops.array_api, x)))(x)
    slope = (loss(einops, x + 1e-6 * direction) - loss(einops, x - 1e-6 * direction)) / 2e-6
    assert_close((gradient * direction).sum(), slope, 1e-7)
