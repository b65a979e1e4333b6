"""Products, padding, edits, statistics and signals: odd options, errors and the work they cost."""

import itertools

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import (
    assert_close,
    assert_same,
    check_derivatives,
    eager_and_compiled,
    on_each_backend,
)
from tracer.core.array import placed
from tracer.core.devices import CPU
from tracer.core.errors import ShapeError
from tracer.passes.pipeline import simplify

MATRIX = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3], [5, 8, 9, 7, 0]])
GAPS = np.array([[np.nan, 1, -np.inf], [np.nan, np.nan, np.nan], [np.nan, 4, 2]])


def composed(x):
    """`x` as a placed array, which takes none of the short cuts to NumPy."""
    return placed(np.array(x), False, CPU)


def compiled_nodes(function, *args):
    return simplify(tracer.make_ir(function)(*args)).nodes


OPTIONS = [
    lambda xp, x: xp.einsum("ba", x),
    lambda xp, x: xp.einsum("iii->i", x[:, :3, None] * x[0, :3]),
    lambda xp, x: xp.einsum("ij,ij,->i", x[:1], x[:, :1], x[0, 0]),
    lambda xp, x: xp.einsum("a...,...->...a", x, x[0]),
    lambda xp, x: xp.einsum(x, [..., 1], x, [2, 1], [2, ...]),
    lambda xp, x: xp.einsum("ij,kj,kl", x, x, x, optimize=["einsum_path", (1, 2), (0, 1)]),
    lambda xp, x: xp.einsum("ij,kj,kl", x, x, x, optimize=["einsum_path", (0, 1, 2)]),
    lambda xp, x: xp.einsum("ij->i", (30 + x).astype("int8")),
    lambda xp, x: xp.cross(x, x[:, 0], axis=0),
    lambda xp, x: xp.tril(x[0], -1),
    lambda xp, x: xp.trace(x, 1, dtype="int8"),
    lambda xp, x: xp.vander(x[0].astype("int8"), 9),
    lambda xp, x: [xp.pad(x, (7, 12), mode) for mode in ("reflect", "symmetric", "wrap")],
    lambda xp, x: [xp.pad(x, 2, mode, stat_length=(2, 9)) for mode in ("mean", "median")],
    lambda xp, x: xp.pad(x, (3, 2), "linear_ramp", end_values=(-4, 11)),
    lambda xp, x: xp.pad(x[:1], 2, "reflect"),
    lambda xp, x: xp.pad(x, 2, "reflect", reflect_type="odd"),
    lambda xp, x: xp.roll(x, (1, 2), (1, 1)),
    lambda xp, x: xp.resize(x[:0], 3),
    lambda xp, x: xp.insert(x, [1], x[:, 0], 1),
    lambda xp, x: xp.insert(x, slice(1, 4), x[:, 0]),
    lambda xp, x: xp.insert(x, np.arange(12) % 5, -1),
    lambda xp, x: xp.delete(x, [True, False, True], 0),
    lambda xp, x: xp.delete(x, []),
    lambda xp, x: [xp.trim_zeros(x[2] * (x[0] != 3), trim) for trim in ("f", "B", "fb")],
    lambda xp, x: xp.trim_zeros(x[0] * 0),
    lambda xp, x: xp.block([[[x[0, 0]]], [[x[0, 1]]]]),
    lambda xp, x: (xp.r_[1:7:2, x[0]], xp.r_[0:1:3j, x[0]]),
    lambda xp, x: xp.unwrap(x, period=4),
    lambda xp, x: xp.unwrap(x, 2.5, 0, period=3.0),
    lambda xp, x: xp.gradient(x, 2, [0, 1, 3, 4, 8], edge_order=2),
    lambda xp, x: xp.trapezoid(x, x, axis=0),
    lambda xp, x: xp.var(x, 1, correction=1, where=x > 2),
    lambda xp, x: xp.std(x * 1.0, 1, mean=x[:, :1]),
    lambda xp, x: xp.average(x, (1, 0), x.T, True, keepdims=True),
    lambda xp, x: xp.cov(x, x[:, 0], rowvar=False, ddof=0),
    lambda xp, x: xp.convolve(x[0] > 3, x[1, :2] > 3),
    lambda xp, x: xp.interp(np.arange(-1, 6) / 2, [0, 1, 1, 2, 2], x[0], -1, 7),
    lambda xp, x: xp.interp(x, [4], [2], right=1),
    lambda xp, x: xp.polyval(xp.tile(x[0], 14), x[1] / 10),
    lambda xp, x: xp.polyint(x[0], 2, [1, 2]),
    lambda xp, x: xp.polyfit(x[1], x.T, 2, cov="unscaled"),
    lambda xp, x: xp.polyfit(x[1], x[0], 1, full=True)[:2],
]


@pytest.mark.parametrize("function", OPTIONS)
def test_odd_options_match_numpy(function):
    for x in MATRIX, composed(MATRIX):
        assert_close(function(tnp, x), function(np, MATRIX), 1e-12)


ERRORS = [
    (lambda x: tnp.einsum("ij,jk", x), ValueError, "subscripts for each array"),
    (lambda x: tnp.einsum("ij,jk", x, x), ShapeError, "one size for 'j'"),
    (lambda x: tnp.einsum("ii", x[:1]), ShapeError, "one size for 'i'"),
    (lambda x: tnp.einsum("i", x), ShapeError, "a letter for each axis"),
    (lambda x: tnp.einsum("i.j", x), ValueError, "letters and at most one"),
    (lambda x: tnp.einsum("ij->k", x), ValueError, "belong to some array"),
    (lambda x: tnp.einsum("...j->j", x), ValueError, "stands for any axes"),
    (lambda x: tnp.einsum(x, [0, 52]), ValueError, "from 0 to 51"),
    (lambda x: tnp.vecdot(x, x[:, :1]), ShapeError, "vectors of one size"),
    (lambda x: tnp.cross(x, x), ShapeError, "size 3"),
    (lambda x: tnp.diag_indices_from(x), ShapeError, "axes of one size"),
    (lambda x: tnp.pad(x, 1, "mirror"), ValueError, "a mode among"),
    (lambda x: tnp.pad(x, 1, "edge", end_values=1), ValueError, "does not take"),
    (lambda x: tnp.pad(x[:0], 1, "wrap"), ValueError, "an empty axis"),
    (lambda x: tnp.pad(x, 3, "reflect", reflect_type="odd"), NotImplementedError, "one odd"),
    (lambda x: tnp.repeat(x, [1, 2], 0), ShapeError, "each of 3 elements"),
    (lambda x: tnp.repeat(x, [1, -2, 1], 0), ValueError, "got -2"),
    (lambda x: tnp.roll(x, 1.5), TypeError, "needs integers"),
    (lambda x: tnp.delete(x, 3, 0), IndexError, "out of"),
    (lambda x: tnp.hsplit(x, 2), ShapeError, "hsplit needs equal sections"),
    (lambda x: tnp.block([x, [x]]), ValueError, "nested 1 deep"),
    (lambda x: tnp.block([(x, x)]), TypeError, "got a tuple"),
    (lambda x: tnp.r_["1", x], NotImplementedError, "no directives"),
    (lambda x: tnp.gradient(x[:1]), ShapeError, "more than 1 samples"),
    (lambda x: tnp.var(x, ddof=1, correction=1), ValueError, "got both"),
    (lambda x: tnp.average(x, 0, x[0]), ShapeError, "weights with the shape"),
    (lambda x: tnp.cov(x, fweights=x[0] - 2), ValueError, "a negative one"),
    (lambda x: tnp.convolve(x, x[0]), ShapeError, "use `vmap`"),
    (lambda x: tnp.correlate(x[0], x[0], "circular"), ValueError, "a mode among"),
    (lambda x: tnp.interp(x, x[0], x[:, 0]), ShapeError, "of one size"),
    (lambda x: tnp.polyfit(x[0], x[0], 4, cov=True), ValueError, "more than 5 points"),
]


@pytest.mark.parametrize(("function", "error", "message"), ERRORS)
def test_errors_say_what_was_expected(function, error, message):
    with pytest.raises(error, match=message):
        function(tnp.asarray(MATRIX))


def test_einsum_by_a_diagonal_has_a_diagonal_gradient():
    a, v = np.ones((3, 3)), np.arange(3.0)
    assert_same(tracer.grad(lambda a: np.einsum("ii,i->", a, v))(a), np.diag(v))


def test_einsum_takes_the_cheap_order_and_the_precision():
    m, v = np.ones((9, 9), np.float32), np.ones(9, np.float32)
    graph = tracer.make_ir(lambda m, v: tnp.einsum("ij,jk,k", m, m, v, precision="high"))(m, v)
    assert [(node.output.type.shape, node.params["tf32"]) for node in graph.nodes] == [
        ((9,), True)
    ] * 2


def test_a_diagonal_makes_nothing_as_large_as_its_matrix():
    nodes = compiled_nodes(lambda x: tnp.diagonal(x, 1, 2, 0), np.ones((50, 2, 50)))
    assert max(node.output.type.size for node in nodes) <= 100


def test_pad_takes_widths_by_axis_and_zeroes_an_empty_border():
    assert_same(tnp.pad(MATRIX, {-1: (1, 2)}, "empty"), np.pad(MATRIX, ((0, 0), (1, 2))))
    assert_same(tnp.pad(MATRIX, 1, "empty"), np.pad(MATRIX, 1))


@eager_and_compiled
def test_repeat_cuts_or_fills_to_a_total_length(run):
    spread = run(lambda counts: tnp.repeat(np.array([7, 8, 9]), counts, total_repeat_length=4))
    assert spread(np.array([0, 2, 0])).tolist() == [8, 8, 9, 9]
    assert spread(np.array([3, 5, 1])).tolist() == [7, 7, 7, 8]
    with pytest.raises(ValueError, match="got -1"):
        spread(np.array([1, -1, 1]))


def test_traced_counts_ask_for_a_total_length():
    with pytest.raises(TypeError, match="total_repeat_length"):
        tracer.jit(lambda x: np.repeat(x, x))(np.arange(3))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@eager_and_compiled
def test_slices_of_nan_alone(run):
    def reduced(xp, x):
        return xp.nanmax(x, 0), xp.nanmin(x, 1), xp.nanmean(x, 0), xp.nanvar(x, 1, ddof=2)

    assert_same(run(lambda x: reduced(tnp, x))(GAPS), reduced(np, GAPS))
    with pytest.raises(ValueError, match="NaN alone"):
        run(lambda x: tnp.nanargmax(x, 1))(GAPS)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_gets_no_gradient_and_spoils_none():
    x = np.array([[1, np.nan, 3], [np.nan] * 3])
    gradient = tracer.grad(lambda x: tnp.nansum(tnp.nanstd(x, 1) + tnp.nanmean(x, 1)))(x)
    assert gradient.tolist() == [[0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize("name", ["convolve", "correlate"])
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_convolutions_of_every_overlap(name, mode):
    rng = np.random.default_rng(0)
    for sizes in itertools.product((1, 2, 5), (1, 4, 5)):
        args = [rng.standard_normal(size) for size in sizes]
        expected = getattr(np, name)(*args, mode)
        assert_close(getattr(tnp, name)(*map(composed, args), mode), expected, 1e-14)
        check_derivatives(lambda a, v: getattr(tnp, name)(a, v, mode), args, 1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_infinite_weight_meets_no_padding():
    a, v = np.array([1.0, 2, 3]), np.array([np.inf, 1])
    assert tracer.jit(tnp.convolve)(a, v).tolist() == [np.inf, np.inf, np.inf, 3]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_samples_that_no_used_window_holds_get_no_gradient():
    gradient = tracer.grad(lambda x: np.convolve(np.sqrt(x), np.ones(2), "valid")[0])
    assert gradient(np.array([1.0, 4, -1])).tolist() == [0.5, 0.25, 0]


def test_the_gradient_of_a_convolution_has_no_scatter_and_does_not_grow():
    gradient = tracer.grad(lambda a, v: (np.convolve(a, v, "same") ** 2).sum(), (0, 1))
    short, long = (
        [node.primitive.name for node in compiled_nodes(gradient, np.ones(2 * n), np.ones(n))]
        for n in (10**5, 3 * 10**5)
    )
    assert short == long and "scatter" not in long


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_interp_beside_infinities():
    x, fp = np.r_[np.nan, -1:6:0.5], np.array([1, np.inf, 2, -np.inf, -np.inf, np.inf])
    assert_same(tnp.interp(composed(x), np.arange(6), fp), np.interp(x, np.arange(6), fp))


def test_interp_has_a_slope_at_its_knots_and_none_beyond():
    slopes = tracer.grad(lambda x: np.interp(x, [0, 1, 2], [0, 3, 4]).sum())
    assert slopes(np.array([-np.inf, 0, 1, 2, 9])).tolist() == [0, 3, 1, 1, 0]


def test_numpys_sliding_windows_take_traced_arrays():
    view = np.lib.stride_tricks.sliding_window_view
    gradient = tracer.grad(lambda x: view(x, 2).sum())
    assert gradient(np.ones(4)).tolist() == [1, 2, 2, 1]


@on_each_backend
def test_a_traced_roll_of_an_array_so_long_that_it_is_read_in_place(backend):
    x, roll = np.arange(2100, dtype=np.int32), tracer.jit(tnp.roll, backend=backend)
    for shift in (0, 1, -5, 2099, 9999):
        assert_same(roll(x, shift), np.roll(x, shift))


@eager_and_compiled
def test_a_view_of_any_width_has_the_same_bytes(run):
    x = np.random.default_rng(0).integers(0, 100, (2, 32), np.uint8)
    pairs = list(itertools.product(["u1", "i2", "f4", "i8", "c8", "c16"], repeat=2))
    found = run(lambda x: [x.view(old).view(new) for old, new in pairs])(x)
    assert_same(found, [x.view(new) for _, new in pairs])
    assert found[-1].tobytes() == x.tobytes()


@eager_and_compiled
def test_updates_that_divide_raise_or_apply_count_each_repeat(run):
    x, index = np.array([2.0, 3.0, 4.0]), np.array([2, 0, 2])

    def updated(x, index):
        chosen = x.at[index]
        return chosen.divide(2), chosen.power(2), chosen.apply(lambda y: y * y + 1)

    assert_same(run(updated)(x, index), list(np.array([[1, 3, 1.0], [4, 3, 256], [5, 3, 290]])))
    check_derivatives(lambda x: updated(tnp.asarray(x), index), (x,), 1)


@eager_and_compiled
def test_spare_indices_of_an_intersection_lie_beyond_the_arrays(run):
    found = run(lambda x, y: tnp.intersect1d(x, y, return_indices=True, size=2))([5, 7, 9], [7, 1])
    assert [x.tolist() for x in found] == [[7, 7], [1, 3], [0, 2]]


def test_a_matrix_is_symmetrised_on_request():
    a = np.array([[4.0, 3.0], [-1.0, 5.0]])
    mean = (a + a.T) / 2
    assert_close(tnp.linalg.cholesky(a, symmetrize_input=True), np.linalg.cholesky(mean), 1e-14)
    assert_close(tnp.linalg.eigvalsh(a, symmetrize_input=True), np.linalg.eigvalsh(mean), 1e-14)
