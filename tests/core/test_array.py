import pickle

import numpy as np
import pytest

from tracer import primitives as prim
from tracer.core.tracing import to_array


def test_an_array_is_a_copy_of_the_numpy_array_that_made_it():
    source = np.zeros(2)
    array = to_array(source)
    source[0] = 1
    assert array.tolist() == [0, 0]


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_numpy_gets_a_view_that_cannot_be_unlocked(shape):
    view = np.asarray(prim.full(shape, 7, np.int64))
    np.testing.assert_array_equal(view, np.full(shape, 7), strict=True)
    with pytest.raises(ValueError):
        view.flags.writeable = True


def test_dlpack_export_copies():
    array = to_array(np.zeros(2))
    assert not np.shares_memory(np.from_dlpack(array), np.asarray(array))


def test_pickling_keeps_values_and_weakness():
    array = pickle.loads(pickle.dumps(to_array(1.5)))
    assert repr(array) == "Array(1.5, dtype=float64, weak=True)"
