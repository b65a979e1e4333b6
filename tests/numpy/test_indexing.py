import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

import tracer
import tracer.numpy as tnp
from tests.checks import assert_same, eager_and_compiled, primitives_of

X = np.arange(12.0).reshape(3, 4)


@settings(max_examples=200)
@given(st.data(), numpy_strategies.array_shapes(min_dims=0, min_side=0))
def test_basic_indexing_matches_numpy(data, shape):
    key = data.draw(numpy_strategies.basic_indices(shape, allow_newaxis=True))
    x = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    assert_same(tnp.asarray(x)[key], x[key])


def test_indexing_is_at_most_a_slice_and_a_reshape():
    assert primitives_of(lambda x: x[1, ::-2, None], X) == ["slice", "reshape"]
    assert primitives_of(lambda x: x[..., :9], X) == []


@eager_and_compiled
def test_a_narrow_or_computed_index(run):
    assert run(lambda x: x[np.uint8(200)])(np.arange(300)) == 200
    assert run(lambda x: x[np.int8(-1)])(np.arange(300)) == 299
    assert_same(run(lambda x: x[tnp.arange(2).sum(), : tnp.int8(2)])(X), X[1, :2])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (3, "3 is out of bounds for axis 0 with size 3"),
        ((None, 0, -5), "-5 is out of bounds for axis 1 with size 4"),
        ((0, 0, 0), "Too many"),
        ((..., ...), "one `...`"),
        (1.0, "got 1.0"),
        ("a", "got 'a'"),
        (np.ones(2), "integers, slices"),
    ],
)
def test_a_bad_index_is_an_index_error(key, message):
    with pytest.raises(IndexError, match=message):
        tnp.asarray(X)[key]


@pytest.mark.parametrize("key", [[0, 1], np.array([0]), X > 0, True, (0, tnp.arange(2))])
def test_array_indices_are_refused(key):
    with pytest.raises(NotImplementedError, match="array of integers or a boolean mask"):
        tnp.asarray(X)[key]


def test_an_unknown_index_is_refused():
    with pytest.raises(NotImplementedError, match="not known while tracing"):
        tracer.jit(lambda x, i: x[i])(X, 1)


@eager_and_compiled
def test_items_cannot_be_assigned(run):
    def assign(x):
        x[0] = 1

    with pytest.raises(TypeError, match="immutable"):
        run(assign)(X)
