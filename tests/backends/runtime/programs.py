"""Small programs written by hand, so that the runtime is tested apart from the compiler."""

import numpy as np

from tracer.backends.codegen.host import current_target
from tracer.backends.codegen.kernel_ir import POINTER, Module
from tracer.backends.loop_ir.steps import Callback
from tracer.backends.runtime.executable import ENTRY, Executable, runtime_symbols
from tracer.backends.runtime.native import Library, object_code
from tracer.backends.runtime.routine import Routine
from tracer.backends.runtime.stubs import dispatcher, flat_stub, tree_stub
from tracer.core import tree
from tracer.core.backend import CallPattern
from tracer.core.dtypes import INT64
from tracer.core.tracing import to_array

MISS = "miss"


def executable(body, inputs=(), results=(), **options):
    """A program whose `body(k, pointers, arena)` may give a status."""
    k = Routine(Module(), ENTRY, [POINTER, POINTER], INT64, exported=True)
    status = body(k, *k.parameters)
    k.finish(0 if status is None else status)
    library = Library(object_code(k.module, current_target(), effort=0), [ENTRY], runtime_symbols())
    defaults = dict(constants=(), arena_bytes=0, scratch_bytes=0, reusable={}, is_long=False)
    return Executable(library, inputs, results, **defaults | options)


def copier(types, **options):
    """A program whose results are copies of its inputs."""

    def body(k, pointers, arena):
        for i, type in enumerate(types):
            source, target = k.pointer(pointers, i), k.pointer(pointers, len(types) + i)
            k.call("memmove", target, source, type.nbytes, result=POINTER)

    return executable(body, types, types, **options)


def caller(function, inputs=(), results=(), **options):
    """A program that has `function` compute its results from its inputs."""
    count = len(inputs) + len(results)

    def body(k, pointers, arena):
        entry, state = k.pointer(pointers, count), k.pointer(pointers, count + 1)
        return k.call("tracer_host_call", state, entry, pointers, result=INT64)

    callbacks = [Callback(function, inputs, results)]
    return executable(body, inputs, results, callbacks=callbacks, **options)


def fail(*arrays):
    raise RuntimeError("the callback failed")


def flat_call(program, donated=()):
    return dispatcher([flat_stub(program, donated)], lambda *args: MISS)


def echo_stub(*args, guards=(), **kwargs):
    """Return the stub of a function that returns `(args, kwargs)`, for arguments like these."""
    leaves, structure = tree.flatten((args, kwargs))
    arrays = [to_array(leaf) for leaf in leaves]
    call = CallPattern(structure, leaves, guards, structure, [array.weak for array in arrays])
    return tree_stub(copier([array.type for array in arrays]), (), call)


def echo(*args, **kwargs):
    return dispatcher([echo_stub(*args, **kwargs)], lambda *args, **kwargs: MISS)


def address(array):
    return np.asarray(array).ctypes.data
