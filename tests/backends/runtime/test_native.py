import ctypes
import gc
import weakref

import numpy as np
import pytest

import tracer
from tracer.backends.codegen.builder import Kernel
from tracer.backends.codegen.host import current_target
from tracer.backends.codegen.kernel_ir import POINTER, Module
from tracer.backends.runtime.native import Library, object_code
from tracer.core.dtypes import INT64
from tracer.eager import execution


def test_dropping_a_jitted_function_frees_its_code_and_constants():
    table = np.arange(5000.0)
    function = tracer.jit(lambda x: x * table)
    function(1.0)
    (program,) = function._caller.cache.programs
    executable = execution.executable(program.staged.graph)
    held = [weakref.ref(x) for x in (executable.library._tracker, *executable.constants)]
    del function, program, executable
    gc.collect()
    assert [reference() for reference in held] == [None, None]


@pytest.mark.parametrize("uses_counter", [False, True])
@pytest.mark.parametrize("strides", [(), (0,), (1,), (3,), (0, 1, 3, 5)])
def test_a_loop_takes_every_turn_whatever_it_counts_in(strides, uses_counter):
    k = Kernel(Module(), "total", [POINTER], INT64, exported=True)
    total = k.variable(0)
    with k.loop(7) as i:
        terms = [k.load(k.offset(*k.parameters, i, 8 * stride), INT64) for stride in strides]
        total.set(sum(terms, total.get()) + (i if uses_counter else 3))
    k.finish(total.get())
    library, numbers = Library(object_code(k.module, current_target()), ["total"]), np.arange(40)
    run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(library.address("total"))
    assert run(numbers.ctypes.data) == 21 * (1 + sum(strides))
