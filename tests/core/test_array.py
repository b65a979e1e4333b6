import copy
import ctypes
import math
import pickle

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tracer import primitives as prim
from tracer.core.errors import ConcretizationError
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


def dlpack_flags(capsule):
    """Read the fourth word of a `DLManagedTensorVersioned`."""
    prototype = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_uint64), ctypes.py_object, ctypes.c_char_p
    )
    return prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")[3]


@pytest.mark.parametrize("shape", [(), (2, 3)])
@pytest.mark.parametrize(("copies", "flags"), [(None, 2), (True, 2), (False, 1)])
def test_a_dlpack_export_is_marked_as_copied_or_as_read_only(shape, copies, flags):
    for array in to_array(np.ones(shape)).T, prim.full(shape, 1, np.float64):
        assert dlpack_flags(array.__dlpack__(max_version=(1, 0), copy=copies)) == flags
        exported = np.from_dlpack(array, copy=copies)
        assert np.shares_memory(exported, array.value) == (copies is False)
        np.testing.assert_array_equal(exported, array)


@pytest.mark.parametrize("max_version", [None, (0, 8)])
def test_a_dlpack_capsule_without_flags_is_always_a_copy(max_version):
    array = prim.full((2, 3), 1, np.float64)
    assert '"dltensor"' in repr(array.__dlpack__(max_version=max_version))
    with pytest.raises(BufferError, match="leave out `copy=False`"):
        array.__dlpack__(max_version=max_version, copy=False)


def test_pickling_keeps_values_and_weakness():
    array = pickle.loads(pickle.dumps(to_array(1.5)))
    assert repr(array) == "Array(1.5, dtype=float64, weak=True)"


def test_a_traced_array_can_be_copied_but_not_pickled():
    assert tracer.grad(lambda x: 3 * copy.deepcopy({"w": x})["w"])(1.0) == 3
    with pytest.raises(ConcretizationError, match="pickling"):
        tracer.jit(pickle.dumps)(1.0)


def test_a_scalar_is_formatted_wherever_its_value_is_known():
    shown = []
    tracer.grad(lambda x: shown.append(f"{x:.2f}") or x)(1.0)
    assert shown == [f"{to_array(1.0):.2f}"] == ["1.00"]
    with pytest.raises(ConcretizationError, match=r"debug\.print"):
        tracer.jit(lambda x: f"{x:.2f}")(1.0)


def test_rounding_to_a_python_integer_is_exact():
    for function in (math.floor, math.ceil, math.trunc):
        for value in (2**60 + 1, -1.5):
            assert function(to_array(value)) == function(value)


def test_sort_gives_a_new_array_but_raises_where_numpy_would_sort_in_place():
    def in_place(x):
        x.sort()
        return x

    x = tnp.array([[3, 1], [2, 4]])
    for run in lambda f: f, tracer.jit:
        assert run(lambda x: x.sort(0))(x).tolist() == [[2, 1], [3, 4]]
        with pytest.raises(TypeError, match="immutable"):
            run(in_place)(x)
    with pytest.raises(TypeError, match="immutable"):
        tracer.jit(lambda x: x.sort())(np.ones(2))


def test_only_an_array_in_memory_has_devices():
    assert tnp.ones(2).devices() == set(tracer.devices("cpu"))
    assert isinstance(tnp.ones(2), tracer.typing.ArrayLike)
    with pytest.raises(tracer.ConcretizationError, match="in memory"):
        tracer.jit(lambda x: x.devices())(1)
