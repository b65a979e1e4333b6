import gc
import weakref

import numpy as np

import tracer
from tracer.control import compiled


def test_dropping_a_jitted_function_frees_its_code_and_constants():
    table = np.arange(5000.0)
    function = tracer.jit(lambda x: x * table)
    function(1.0)
    (program,) = function._caller.cache.programs
    executable = compiled.executable(program.staged.graph)
    held = [weakref.ref(x) for x in (executable.library._tracker, *executable.constants)]
    del function, program, executable
    gc.collect()
    assert [reference() for reference in held] == [None, None]
