import collections
import dataclasses
import gc
import pickle
import sys
import tracemalloc

import numpy as np
import pytest

from tests.backends.runtime.programs import (
    MISS,
    address,
    caller,
    copier,
    echo,
    echo_stub,
    executable,
    fail,
    flat_call,
)
from tracer.backends.runtime.stubs import dispatcher
from tracer.core import tree
from tracer.core.array import Concrete
from tracer.core.dtypes import FLOAT64, INT64, SUPPORTED
from tracer.core.errors import DonatedError
from tracer.core.graph import Type
from tracer.core.tracing import Trace
from tracer.jit.signature import Static

Pair = collections.namedtuple("Pair", "first second")


@tree.register_dataclass
@dataclasses.dataclass
class Layer:
    weights: object
    name: object = dataclasses.field(metadata={"static": True})


def ones(*shape):
    return np.ones(shape)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: (x, [x, None, ()], {"b": x, "a": [{}]}),
        lambda x: Pair(x, {2: x, 1: x}),
        lambda x: collections.OrderedDict(b=x, a=Layer([x], ("name", 0.0, {1}))),
        lambda x: [x] * 500,
    ],
)
def test_trees_are_taken_apart_and_rebuilt(make):
    x = np.arange(3.0)
    leaves, structure = tree.flatten(echo(make(ones(3)), key=1.0)(make(x), key=2.0))
    assert structure == tree.structure(((make(x),), {"key": 0}))
    assert [leaf.tolist() for leaf in leaves] == [[0, 1, 2]] * (len(leaves) - 1) + [2]


@pytest.mark.parametrize(
    "value", [1.5, -(2**63), 2**63 - 1, True, False, *[dtype.type(1) for dtype in SUPPORTED]]
)
def test_scalars_are_read_natively(value):
    ((result,), _) = echo(type(value)(0))(value)
    assert result.item() == value and result.dtype == np.asarray(value).dtype


@pytest.mark.parametrize(
    "x",
    [
        np.arange(24.0).reshape(4, 6)[::2, ::2],
        np.arange(6.0).reshape(2, 3)[::-1],
        np.arange(6.0).reshape(3, 2).T,
        np.broadcast_to(np.arange(3.0), (2, 3)),
        np.frombuffer(b"." + np.arange(6.0).tobytes(), offset=1).reshape(2, 3),
        pickle.loads(pickle.dumps(np.arange(6.0).reshape(2, 3))),
    ],
)
def test_arrays_in_any_layout_are_read_natively(x):
    call = echo(ones(2, 3))
    assert call(x)[0][0].tolist() == call(Concrete(x))[0][0].tolist() == x.tolist()


@pytest.mark.parametrize(
    ("planned", "given"),
    [
        (ones(2, 3), ones(3, 2)),
        (ones(2), ones(2, 1)),
        (ones(2), ones(2).astype(INT64)),
        (ones(2), ones(2).astype(">f8")),
        (ones(2), np.ma.ones(2)),
        (ones(2), Concrete(ones(2), weak=True)),
        (ones(2), Concrete(None)),
        (ones(2), "ab"),
        (Concrete(ones(), weak=True), ones()),
        (1.0, 1),
        (1, True),
        (1, 2**63),
        (np.float32(1), np.int32(1)),
        (None, 1.0),
        ((1.0,), [1.0]),
        ([1.0], [1.0, 1.0]),
        ((1.0, 1.0), Pair(1.0, 1.0)),
        ({"a": 1.0}, {"b": 1.0}),
        ({"a": 1.0}, {"a": 1.0, "b": 1.0}),
        ({"a": 1.0}, collections.OrderedDict(a=1.0)),
        ({1: 1.0}, {True: 1.0}),
        (Layer(1.0, "a"), Layer(1.0, "b")),
        (Layer(1.0, (1,)), Layer(1.0, (1.0,))),
        (Layer(1.0, 0.0), Layer(1.0, -0.0)),
        (Layer(1.0, "a"), 1.0),
    ],
)
def test_another_signature_misses(planned, given):
    call = echo(planned)
    assert call(given) == call() == call(planned, planned) == call(planned, more=1) == MISS
    assert call(planned) != MISS


def test_a_strided_handle_is_copied_only_once():
    call, x = echo(ones(3)), Concrete(np.arange(6.0)[::2])
    call(x)
    copy = x.value
    assert copy.flags.c_contiguous
    assert call(x)[0][0].tolist() == [0, 2, 4] and x.value is copy


def test_static_data_that_is_changed_in_place_misses():
    settings = {"depth": 1}
    call = echo(Layer(1.0, settings))
    assert call(Layer(1.0, settings)) != MISS
    settings["depth"] = 2
    assert call(Layer(1.0, settings)) == MISS


def test_a_static_argument_is_matched_by_value():
    call = echo(Static((1000, "a", float("nan"))))
    assert call((int("1000"), "a", float("nan"))) != MISS
    assert call((1000.0, "a", float("nan"))) == MISS


def test_an_open_trace_misses():
    call = echo(1.0)
    with Trace("test"):
        assert call(1.0) == MISS


def test_the_stub_that_fits_is_tried_first_next_time():
    stubs = [echo_stub(ones(size)) for size in range(3)]
    call, last = dispatcher(stubs, None), stubs[2]
    assert call(ones(2))[0][0].shape == (2,)
    assert stubs[0] is last
    assert [call(ones(size))[0][0].size for size in range(3)] == [0, 1, 2]


def test_constants_follow_the_results():
    def body(k, pointers, arena):
        k.store(k.pointer(pointers, 0), k.word(k.pointer(pointers, 2)))

    program = executable(body, [], [Type((), INT64)], constants=[np.array(5), np.array(7)])
    assert flat_call(program)() == [7]


@pytest.mark.parametrize("size", [3, 3000])
class TestDonation:
    @pytest.fixture
    def call(self, size):
        return flat_call(copier([Type((size,), FLOAT64)] * 2, reusable={0: 0}), (0,))

    def test_memory_that_nothing_else_sees_is_reused(self, call, size):
        x = Concrete(call(ones(size), ones(size))[0])
        place = address(x)
        assert address(call(x, ones(size))[0]) == place
        with pytest.raises(DonatedError):
            x.tolist()

    @pytest.mark.parametrize(
        "share", [np.asarray, lambda x: x.with_weak(True), lambda x: Concrete(x.value[:])]
    )
    def test_shared_memory_is_not(self, call, size, share):
        for donates_first in (True, False):
            x = Concrete(call(ones(size), ones(size))[0])
            donated, held = (x, share(x)) if donates_first else (share(x), x)
            del x
            assert address(call(donated, ones(size))[0]) != address(held)

    def test_nor_is_memory_that_is_passed_twice(self, call, size):
        x = Concrete(ones(size))
        place = address(x)
        assert address(call(x, x)[0]) != place


def test_a_failed_program_donates_nothing():
    call = flat_call(caller(fail, [Type((2,), FLOAT64)] * 2), (0, 1))
    x = Concrete(ones(2))
    with pytest.raises(RuntimeError, match="callback failed"):
        call(x, x)
    assert x.tolist() == [1, 1]


def test_no_references_or_memory_leak():
    x, name, dtype = ones(500), "name", FLOAT64
    handle, strided = Concrete(x), ones(6)[::2]
    arguments = ([handle, x, strided, None], {"a": Pair(1.5, 1000)}, Layer(x, (name, 0.0)))
    call = echo(*arguments)
    failing = flat_call(caller(fail, [handle.type], [handle.type]), (0,))
    donating = flat_call(copier([handle.type], reusable={0: 0}), (0,))

    def exercise(times):
        for _ in range(times):
            call(*arguments)
            call([handle, x, Concrete(strided), None], *arguments[1:])
            call(*arguments[:2], Layer(x, (name, 1.0)))
            donating(Concrete(donating(Concrete(x))[0]))
            with pytest.raises(RuntimeError):
                failing(handle)
        gc.collect()
        counts = [sys.getrefcount(value) for value in watched]
        return np.array([*counts, tracemalloc.get_traced_memory()[0] // 100])

    watched = (x, handle, strided, *arguments, name, dtype, Concrete, None, True, False)
    tracemalloc.start()
    try:
        before, after = exercise(100), exercise(2000)
    finally:
        tracemalloc.stop()
    assert abs(after - before).max() < 200
