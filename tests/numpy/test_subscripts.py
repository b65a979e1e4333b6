import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

import tracer
import tracer.numpy as tnp
from tests.checks import assert_same, batch_and_loop, eager, eager_and_compiled, primitives_of
from tracer import lax, ops

X = np.arange(12.0).reshape(3, 4)
SHAPES = numpy_strategies.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
UFUNCS = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def numbered(shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


@st.composite
def keys(draw, shape):
    """Any valid key: integers, slices, arrays that broadcast, a mask, None and `...`."""
    common = draw(numpy_strategies.array_shapes(min_dims=0, max_dims=2, max_side=3))
    kinds = st.sampled_from(["slice", "slice", "integer", "array", "array", "mask"])
    items = []
    for size in shape:
        kind = draw(kinds) if size else "slice"
        if kind == "slice":
            items.append(draw(st.slices(size)))
        elif kind == "integer":
            items.append(draw(st.integers(-size, size - 1)))
        elif kind == "mask" and common and common[-1] <= size:
            items.append(np.array(draw(st.permutations(range(size)))) < common[-1])
        else:
            ending = common[draw(st.integers(0, len(common))) :]
            sizes = tuple(draw(st.sampled_from([n, 1])) for n in ending)
            elements = st.integers(-size, size - 1)
            dtype = draw(st.sampled_from(["int64", "int8"]))
            items.append(draw(numpy_strategies.arrays(dtype, sizes, elements=elements)))
    start = draw(st.integers(0, len(items)))
    items[start : draw(st.integers(start, len(items)))] = [...]
    for extra in draw(st.lists(st.sampled_from([None, None, True]), max_size=2)):
        items.insert(draw(st.integers(0, len(items))), extra)
    return tuple(items[:-1] if items[-1] is ... and draw(st.booleans()) else items)


def traced_parts(key):
    """The integer arrays of a key, and a function that makes the key again from such arrays."""
    places = [i for i, item in enumerate(key) if type(item) is np.ndarray and item.dtype != bool]

    def rebuild(arrays):
        given = dict(zip(places, arrays, strict=True))
        return tuple(given.get(i, item) for i, item in enumerate(key))

    return [key[i] for i in places], rebuild


def updated(x, key, values, name):
    """The reference, which applies one element at a time in row-major order."""
    flat = x.flatten()
    targets = np.asarray(numbered(x.shape)[key])
    for target, value in zip(
        targets.flat, np.broadcast_to(values, targets.shape).flat, strict=True
    ):
        flat[target] = value if name == "set" else UFUNCS[name](flat[target], value)
    return flat.reshape(x.shape)


@settings(max_examples=200)
@given(st.data(), SHAPES)
def test_basic_indexing_matches_numpy(data, shape):
    key = data.draw(numpy_strategies.basic_indices(shape, allow_newaxis=True))
    x = numbered(shape)
    assert_same(tnp.asarray(x)[key], x[key])
    assert_same(tnp.asarray(x).at[key].get(), x[key])


@given(st.data(), numpy_strategies.array_shapes())
def test_indexing_by_arrays_alone_matches_numpy(data, shape):
    result_shape = numpy_strategies.array_shapes(min_side=0)
    key = data.draw(numpy_strategies.integer_array_indices(shape, result_shape=result_shape))
    x = numbered(shape)
    assert_same(tracer.jit(lambda x, key: x[key])(x, key), x[key])


@pytest.mark.parametrize(("run", "examples"), [(eager, 400), (tracer.jit, 60)])
def test_any_key_reads_and_updates_as_in_numpy(run, examples):
    @settings(max_examples=examples)
    @given(st.data(), SHAPES, st.sampled_from(["set", *UFUNCS]))
    def compare(data, shape, name):
        x, key = numbered(shape), data.draw(keys(shape))
        values = numbered(np.shape(x[key])) * 7 % 11 - 3
        arrays, rebuild = traced_parts(key)

        def both(x, values, arrays):
            every = (key, rebuild(arrays))
            return [(x[k], x.at[k].get(), getattr(x.at[k], name)(values)) for k in every]

        expected = x[key], x[key], updated(x, key, values, name)
        assert_same(run(both)(x, values, arrays), [expected] * 2)

    compare()


@settings(max_examples=100)
@given(st.data(), SHAPES, st.sampled_from(["set", *UFUNCS]))
def test_any_key_under_vmap_matches_a_loop(data, shape, name):
    x, key = numbered(shape), data.draw(keys(shape))
    values = numbered(np.shape(x[key])) * 7 % 11 - 3
    arrays, rebuild = traced_parts(key)

    def both(x, values, *arrays):
        return x[rebuild(arrays)], getattr(x.at[rebuild(arrays)], name)(values)

    examples = [(x, values, *arrays), (-x, values + 1, *[~array for array in arrays])]
    in_axes = [data.draw(st.sampled_from([0, -1, None])) for _ in examples[0]]
    in_axes[data.draw(st.integers(0, len(in_axes) - 1))] = 0
    batch, expected = batch_and_loop(eager(both), examples, in_axes)
    assert_same(eager(tracer.vmap(both, in_axes))(*batch), expected)


@eager_and_compiled
@pytest.mark.parametrize(
    "key",
    [[0, -1], [], [[0], [2]], range(2), X > 4, X > 99, False, (True, 1), [True, False, True]],
    ids=str,
)
def test_lists_and_masks(run, key):
    assert_same(run(lambda x: x[key])(X), X[key])
    assert_same(run(lambda x: x.at[key].set(-1))(X), updated(X, key, -1, "set"))


def test_basic_indexing_is_at_most_a_slice_and_a_reshape():
    assert primitives_of(lambda x: x[1, ::-2, None], X) == ["slice", "reshape"]
    assert primitives_of(lambda x: x[..., :9], X) == []


def test_constant_indices_need_no_check():
    assert primitives_of(lambda x: x[[0, -1]], X) == ["gather", "reshape"]
    assert primitives_of(lambda x: x[tnp.arange(2)], X) == ["iota", "gather", "reshape"]
    with pytest.raises(IndexError, match="Index 3 "):
        tracer.make_ir(lambda x: x[tnp.arange(4)])(X)


def test_a_static_slice_is_updated_as_one_window():
    node = tracer.make_ir(lambda x: x.at[1:, 1:3].set(0))(X).nodes[-1]
    assert [var.type.shape for var in node.inputs] == [(3, 4), (2, 2), (), (), ()]


@eager_and_compiled
def test_a_narrow_or_computed_index(run):
    assert run(lambda x: x[np.uint8(200)])(np.arange(300)) == 200
    assert run(lambda x, i: x[i])(np.arange(300), np.uint8(200)) == 200
    assert run(lambda x, i: x[i])(np.arange(300), np.int8(-1)) == 299
    assert_same(run(lambda x: x[tnp.arange(2).sum(), : tnp.int8(2)])(X), X[1, :2])


@eager_and_compiled
@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x[:, i],
        lambda x, i: x.at[0, i].add(1),
        lambda x, i: tnp.take(x, i, 1),
        lambda x, i: tracer.grad(lambda x: x[0, i])(x),
        lambda x, i: tracer.vmap(lambda j: x[0, j])(tnp.stack([i * 0, i])),
        lambda x, i: lax.dynamic_slice_in_dim(x, i, 2, 1),
    ],
)
def test_an_index_out_of_range_raises(run, use):
    function = run(use)
    for index in (4, -5, -(2**63), 2**62):
        with pytest.raises(IndexError, match=f"{index} is out of bounds for axis 1 with size 4"):
            function(X, np.int64(index))
    with pytest.raises(IndexError, match=r"Index \d{19}.* with size 4"):
        function(X, np.uint64(2**64 - 1))


@eager_and_compiled
def test_an_unused_index_is_checked_too(run):
    with pytest.raises(IndexError, match="Index 3 "):
        run(lambda x, i: (x[i], x)[1])(X, 3)


@eager_and_compiled
def test_no_index_fits_an_empty_axis(run):
    for mode in (None, "clip"):
        with pytest.raises(IndexError, match="with size 0"):
            run(lambda x, i, mode=mode: x.at[i].get(mode=mode))(np.zeros(0), 0)
    assert run(lambda x, i: x.at[i].get(mode="fill", fill_value=7))(np.zeros(0), 0) == 7


@eager_and_compiled
def test_modes_allow_an_index_out_of_range(run):
    def uses(x, i):
        return [
            x.at[i].get(mode="clip"),
            x.at[i].get(mode="fill"),
            x.astype("int8").at[i].get(mode="fill"),
            x.at[i].get(mode="drop", fill_value=9),
            x.at[2**70].get(mode="clip"),
            x.at[i].add(10, mode="clip"),
            x.at[i].set(10, mode="drop"),
            x.at[7].set(10, mode="drop"),
            tnp.take(x, i, mode="clip"),
            tnp.take(x, i, mode="wrap"),
            lax.dynamic_slice(x, [i[2]], [2], mode="clip"),
            ops.segment_sum(x, i, 6, mode="drop"),
        ]

    results = run(uses)(np.array([1.0, 2.0, 3.0]), np.array([-4, -2, 5]))
    expected = [[1, 2, 3], [np.nan, 2, np.nan], [-128, 2, -128], [9, 2, 9], 3, [11, 12, 13]]
    expected += [[1, 10, 3], [1, 2, 3], [1, 1, 3], [3, 2, 3], [2, 3], [0, 0, 0, 0, 0, 3]]
    for result, values in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, values)


@eager_and_compiled
def test_a_traced_mask_can_be_updated(run):
    assert_same(run(lambda x: x.at[x > 4].set(0))(X), np.where(X > 4, 0, X))
    rows = run(lambda x: x.at[x[:, 0] > 2].add(x[0]))(X)
    assert_same(rows, updated(X, X[:, 0] > 2, X[0], "add"))
    columns = run(lambda x: x.at[..., x[0] > 1].multiply(2))(X)
    assert_same(columns, X * [1, 1, 2, 2])


def test_a_mask_is_knowable_under_grad():
    assert_same(tracer.grad(lambda x: x[x > 4].sum())(X), 1.0 * (X > 4))


@eager_and_compiled
def test_an_update_keeps_the_dtype_and_leaves_the_original(run):
    x = X.astype(np.float32)
    new, old = run(lambda x, i: (x.at[i].add(X[0]), x))(x, 1)
    assert (new.dtype, new.weak) == (np.float32, False)
    assert_same(old, X.astype(np.float32))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (3, "3 is out of bounds for axis 0 with size 3"),
        ((None, 0, -5), "-5 is out of bounds for axis 1 with size 4"),
        (([0], 2**70), f"{2**70} is out of bounds for axis 1"),
        ((0, 0, 0), "Too many"),
        ((..., ...), "one `...`"),
        (1.0, "got 1.0"),
        ("a", "got 'a'"),
        (np.ones(2), "integers, slices"),
        (([0, 1], [0, 1, 2]), "broadcast together"),
        ([True, False], r"bool\[2\] at axis 0"),
    ],
)
def test_a_bad_index_is_an_index_error(key, message):
    with pytest.raises(IndexError, match=message):
        tnp.asarray(X)[key]


MISUSES = {
    r"Keep the shape with `where": lambda x, i: x[x > 0],
    "lax.dynamic_slice_in_dim": lambda x, i: x[i : i + 2],
    r"tracer.numpy.asarray\(a\)\[i\]": lambda x, i: X[i],
    r"broadcast to the shape \(4,\)": lambda x, i: x.at[i].set(x),
    "cannot hold f64": lambda x, i: x.astype(int).at[i].add(0.5),
    "300 out of bounds for int8": lambda x, i: x.astype("int8").at[i].set(300),
    "`mode` must be": lambda x, i: x.at[i].get(mode="trust"),
    "only with `mode": lambda x, i: x.at[i].get(fill_value=0),
    "as many axes": lambda x, i: tnp.take_along_axis(x, i, 0),
    "needs integers": lambda x, i: tnp.take(x, x > 0),
    "one scalar start for each axis": lambda x, i: lax.dynamic_slice(x, i, (1, 1)),
    "a block that fits": lambda x, i: lax.dynamic_slice(x, (i, i), (4, 1)),
    "must fit whole": lambda x, i: lax.dynamic_slice(x, (2, i), (2, 1)),
    "arrays of one dtype": lambda x, i: lax.dynamic_update_slice(x, x > 0, (i, i)),
    "Pass `num_segments`": lambda x, i: ops.segment_sum(x, i + tnp.arange(3)),
    "an id for each row": lambda x, i: ops.segment_sum(x, [0, 1], 2),
    "segment id cannot be negative": lambda x, i: ops.segment_sum(x, [0, -1, 1]),
}


@pytest.mark.parametrize("message", MISUSES)
def test_a_misuse_says_what_to_do(message):
    with pytest.raises((TypeError, ValueError, IndexError, OverflowError), match=message):
        tracer.make_ir(MISUSES[message])(X, 1)


@eager_and_compiled
def test_items_cannot_be_assigned(run):
    def assign(x):
        x[0] = 1

    with pytest.raises(TypeError, match=r"immutable.*\n.*x\.at\[i\]\.set"):
        run(assign)(X)
