"""Code that a version of LLVM gets wrong, unless the emitter guards it."""

import ctypes

import numpy as np

from tracer.backends.builder import Kernel
from tracer.backends.cpu.native import Library, object_code
from tracer.backends.cpu.target import current_target
from tracer.backends.kernel import POINTER, Module
from tracer.core.dtypes import BOOL, FLOAT64


def test_a_quotients_unused_lane_is_cleared():
    k = Kernel(Module(), "divide", [POINTER] * 3, exported=True)
    numbers, flags, result = k.parameters
    zeros = k.constant(0, FLOAT64, 2)
    a, b, c = (k.insert(zeros, 0, k.load(k.offset(numbers, n, 8), FLOAT64)) for n in range(3))
    loaded = k.load(flags, BOOL, 2)
    chosen = k.select(k.shuffle(loaded, loaded, [0, 2]), (a + b) / c, zeros)
    k.store(result, k.select(k.constant((True, False), BOOL, 2), chosen, zeros))
    library = Library(object_code(k.module, current_target()), ["divide"])

    arrays = np.array([1.0, 2.0, 4.0]), np.array([True, True]), np.ones(2)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(library.address("divide"))
    function(*[x.ctypes.data for x in arrays])
    assert arrays[2].tolist() == [0.75, 0.0]
