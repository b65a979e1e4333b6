"""Code that a version of LLVM gets wrong, unless the emitter guards it."""

import ctypes
import itertools

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tracer.backends.codegen.builder import Kernel
from tracer.backends.codegen.host import current_target
from tracer.backends.codegen.kernel_ir import POINTER, Module
from tracer.backends.runtime.native import Library, object_code
from tracer.core.dtypes import BOOL, FLOAT32, FLOAT64, INT64


def run(module, calls):
    """Call each named function of `module` on its arrays."""
    library = Library(object_code(module, current_target()), calls)
    for name, arrays in calls.items():
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))(library.address(name))
        function(*[x.ctypes.data for x in arrays])


def test_a_quotients_unused_lane_is_cleared():
    k = Kernel(Module(), "divide", [POINTER] * 3, exported=True)
    numbers, flags, result = k.parameters
    zeros = k.constant(0, FLOAT64, 2)
    a, b, c = (k.insert(zeros, 0, k.load(k.offset(numbers, n, 8), FLOAT64)) for n in range(3))
    loaded = k.load(flags, BOOL, 2)
    chosen = k.select(k.shuffle(loaded, loaded, [0, 2]), (a + b) / c, zeros)
    k.store(result, k.select(k.constant((True, False), BOOL, 2), chosen, zeros))

    arrays = np.array([1.0, 2.0, 4.0]), np.array([True, True]), np.ones(2)
    run(k.module, {"divide": arrays})
    assert arrays[2].tolist() == [0.75, 0.0]


def _literal(k, lane, lanes):
    return k.constant(tuple(i == lane for i in range(lanes)), BOOL, lanes)


def _compared(k, lane, lanes):
    return k.constant(tuple(range(lanes)), INT64, lanes).equals(lane)


def _from_known_bits(k, lane, lanes):
    unknown = k.load(k.parameters[0], INT64)
    return _compared(k, (unknown << 8 & 255) + lane, lanes)


def _store_in_one_turn(k, pointer, value, lane):
    with k.loop(1) as turn:
        k.store(pointer, value, _compared(k, turn + lane, value.lanes))


def _store_under(mask):
    return lambda k, pointer, value, lane: k.store(pointer, value, mask(k, lane, value.lanes))


def _store_blend(k, pointer, value, lane):
    old = k.load(pointer, value.dtype, value.lanes)
    k.store(pointer, k.select(_compared(k, lane, value.lanes), value, old))


def _store_blend_as_floats(k, pointer, value, lane):
    dtype = FLOAT32 if value.dtype.itemsize == 4 else value.dtype
    old = k.bitcast(k.load(pointer, dtype, value.lanes), value.dtype)
    k.store(pointer, k.bitcast(k.select(_compared(k, lane, value.lanes), value, old), dtype))


def _each_address(k, pointer, dtype, lanes):
    return k.offset(pointer, k.constant(tuple(range(lanes)), INT64, lanes), dtype.itemsize)


def _scatter(k, pointer, value, lane):
    _store_under(_literal)(k, _each_address(k, pointer, value.dtype, value.lanes), value, lane)


_STORES_OF_ONE_LANE = {
    "literal mask": _store_under(_literal),
    "comparison of constants": _store_under(_compared),
    "variable": _store_under(lambda k, *place: k.variable(_literal(k, *place)).get()),
    "known bits": _store_under(_from_known_bits),
    "loop of one turn": _store_in_one_turn,
    "blend with the old value": _store_blend,
    "blend of the bits of floats": _store_blend_as_floats,
    "scatter": _scatter,
}
_NARROWINGS = [("i8", "i4"), ("i8", "i1"), ("i4", "i2"), ("i4", "u1"), ("i2", "i1"), ("f4", "u1")]


@pytest.mark.parametrize("store", _STORES_OF_ONE_LANE.values(), ids=_STORES_OF_ONE_LANE)
def test_a_narrowing_store_of_one_lane_writes_one_element(store):
    module, calls, expected = Module(), {}, {}
    for (wide, narrow), lanes in itertools.product(_NARROWINGS, (2, 4, 8, 16, 32)):
        for lane in (0, lanes - 1):
            name = f"{wide}_to_{narrow}_lane_{lane}_of_{lanes}"
            source, target = np.arange(1, 41, dtype=wide), np.full(40, 99, narrow)
            k = Kernel(module, name, [POINTER] * 2, exported=True)
            value = k.convert(k.load(k.parameters[0], source.dtype, lanes), target.dtype)
            store(k, k.parameters[1], value, lane)
            calls[name], expected[name] = (source, target), np.where(source == lane + 1, source, 99)
    run(module, calls)
    assert [name for name in calls if (calls[name][1] != expected[name]).any()] == []


@pytest.mark.parametrize("gathers", [False, True], ids=["load", "gather"])
@pytest.mark.parametrize("mask", [_literal, _compared])
def test_a_widening_load_of_one_lane_reads_one_element(mask, gathers):
    module, calls, expected = Module(), {}, {}
    for (wide, narrow), lane in itertools.product([*_NARROWINGS, ("i4", "bool")], (0, 5)):
        name = f"{narrow}_to_{wide}_lane_{lane}"
        source, target = np.arange(1, 9).astype(narrow), np.full(8, 99, wide)
        k = Kernel(module, name, [POINTER] * 2, exported=True)
        pointer = _each_address(k, k.parameters[0], source.dtype, 8) if gathers else k.parameters[0]
        value = k.load(pointer, source.dtype, 8, mask(k, lane, 8))
        k.store(k.parameters[1], k.convert(value, target.dtype))
        calls[name], expected[name] = (source, target), source * (np.arange(8) == lane)
    run(module, calls)
    assert [name for name in calls if (calls[name][1] != expected[name]).any()] == []


@pytest.mark.parametrize("rows", [9, 8])
def test_a_narrowing_cast_beside_a_sum_keeps_to_its_elements(rows):
    x = np.full((rows, 33), 7, np.float32)
    narrow, sums = tracer.jit(lambda x: (x.astype(np.uint8), x.sum(1)))(x)
    np.testing.assert_array_equal(narrow, x.astype(np.uint8), strict=True)
    np.testing.assert_array_equal(sums, x.sum(1), strict=True)


def test_a_donated_scatter_whose_tiles_end_in_one_lane_adds_every_update():
    rng = np.random.default_rng(0)
    places, updates = rng.integers(3615, size=85_253), np.ones((85_253, 3), np.float32)
    expected = np.zeros((3615, 3), np.float32)
    np.add.at(expected, places, updates)
    scatter = tracer.jit(lambda x, i, u: x.at[i].add(u), donate_argnums=0)
    for _ in range(10):  # The threads' order decides whether a stray write does harm.
        found = scatter(tnp.zeros_like(expected), places, updates)
        np.testing.assert_array_equal(found, expected)
