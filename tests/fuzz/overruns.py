"""Watches for stray writes in machine code that is exactly what a user gets.

An executable is called a second time, with its inputs and results in memory of our own that has
canaries on both sides.
"""

from dataclasses import replace

import numpy as np

from tracer.backends.cpu.codegen.sanitiser import CANARY, CANARY_BYTES
from tracer.backends.cpu.runtime import loading
from tracer.backends.runtime.stubs import dispatcher, flat_stub


def record_executables(patch):
    """Return a list that gains each program that is compiled for the CPU."""
    executables, load = [], loading.load

    def recording(*arguments):
        executables.append(load(*arguments))
        return executables[-1]

    patch.setattr(loading, "load", recording)
    return executables


def check_writes(executable, arguments):
    """Raise if the code writes beside an input or a result."""
    types = [*executable.inputs, *executable.results]
    blocks = [np.full(x.nbytes + 2 * CANARY_BYTES, CANARY, np.uint8) for x in types]
    arrays = [np.ndarray(*x, block, CANARY_BYTES) for block, x in zip(blocks, types, strict=True)]
    count = len(executable.inputs)
    for array, argument in zip(arrays[:count], arguments, strict=True):
        array[...] = argument
    for result, donor in executable.reusable.items():
        arrays[count + result] = arrays[donor].reshape(executable.results[result].shape)
    # The code finds its results' addresses after its inputs', so they can be passed as inputs.
    in_place = replace(executable, inputs=types, results=[], reusable={})
    dispatcher([flat_stub(in_place, ())], None)(*arrays)
    for number, block in enumerate(blocks):
        block[CANARY_BYTES:-CANARY_BYTES] = CANARY
        name = f"input {number}" if number < count else f"result {number - count}"
        assert (block == CANARY).all(), f"the machine code wrote outside {name}"
