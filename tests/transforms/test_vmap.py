import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tracer.numpy as tnp
from tracer import lax, vmap

X = np.arange(6.0).reshape(2, 3)


def test_axes_may_be_trees():
    def function(pair, label, scale):
        return {label: pair[0] * pair[1] * scale, "same": pair[1]}

    mapped = vmap(function, in_axes=((1, None), None), out_axes={"product": -1, "same": None})
    result = mapped((X, np.array([1.0, 2.0])), "product", scale=np.array([1.0, 1.0, 3.0]))
    assert_array_equal(result["product"], X * [[1], [2]] * [1, 1, 3])
    assert_array_equal(result["same"], [1, 2])


def test_a_function_that_ignores_its_argument():
    assert_array_equal(vmap(lambda x: 7)(X), [7, 7])
    assert_array_equal(vmap(lambda: 7, axis_size=3)(), [7, 7, 7])


def test_concatenate_with_one_side_unbatched():
    result = vmap(lambda row: tnp.concatenate([row, np.ones(1)]))(X)
    assert_array_equal(result, np.hstack([X, np.ones((2, 1))]))


def test_nested_maps_and_captures():
    assert_array_equal(vmap(lambda a: vmap(lambda b: a @ b)(X))(X), X @ X.T)


def test_an_empty_batch():
    assert vmap(lambda row: row.reshape(3, 1).sum(0))(X[:0]).shape == (0, 1)


BAD_CALLS = {
    "2 for `a`, 3 for `b`": lambda: vmap(lambda a, b: a)(X, X.T),
    "2 for `a`, 5 for `axis_size`": lambda: vmap(lambda a: a, axis_size=5)(X),
    r"no axis 0 to use in `a`, a f64\[\]": lambda: vmap(lambda a: a)(1.0),
    "no axis 2 to use in `result`": lambda: vmap(lambda a: a, out_axes=2)(X),
    "argument to map over": lambda: vmap(lambda a: a, in_axes=None)(X),
    "structure of the tuple of positional": lambda: vmap(lambda a: a, in_axes=(0, 0))(X),
    "integers and None": lambda: vmap(lambda a: a, in_axes="rows")(X),
    "depends on a mapped argument": lambda: vmap(lambda a: a, out_axes=None)(X),
    "argument `b`.*got str": lambda: vmap(lambda a, b: a)(X, "mean"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_explained(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()


def test_a_value_that_a_mapped_loop_leaves_unchanged_needs_no_axis():
    def count(limit, step):
        return lax.while_loop(lambda s: s[0] < limit, lambda s: (s[0] + s[1], s[1]), (0, step))

    totals, step = vmap(count, (0, None), (0, None))(np.array([1, 5]), 2)
    assert (totals.tolist(), step.tolist()) == ([2, 6], 2)
