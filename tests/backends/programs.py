"""Helpers for looking at what the compiler makes of a function."""

import random

import numpy as np

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, eager
from tests.programs import random_program
from tests.test_random_programs import TOLERANCES
from tracer.backends.cpu import compiler
from tracer.backends.cpu.chains import Chain
from tracer.backends.cpu.program import ProgramWriter
from tracer.backends.cpu.target import current_target
from tracer.backends.kernel import check
from tracer.backends.llvm import emit
from tracer.backends.steps import all_stages, all_steps


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


class Compiled:
    def __init__(self, function, *arguments, donated=()):
        target = current_target()
        self.program = compiler.plan(tracer.make_ir(function)(*arguments), donated, target)
        self.writer = ProgramWriter(self.program, target)
        check(self.writer.module)
        self.text = emit(self.writer.module)
        self.steps = self.program.steps
        self.chains = [step for step in all_steps(self.steps) if isinstance(step, Chain)]
        self.stages = list(all_stages(self.steps))


def assert_compiled_matches_eager(function, *arguments):
    """The reference is computed in float64, and the error is measured against its scale."""
    wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arguments]
    expected = tracer.tree.leaves(function(*map(tracer.numpy.asarray, wide)))
    found = tracer.tree.leaves(tracer.jit(function)(*arguments))
    for got, want in zip(found, expected, strict=True):
        got, want = np.asarray(got), np.asarray(want)
        if got.dtype.kind == "f":
            scale = np.abs(want).max(initial=1)
            np.testing.assert_allclose(
                got, want, rtol=0, atol=100 * np.finfo(got.dtype).eps * scale
            )
        else:
            np.testing.assert_array_equal(got, want, strict=True)


def check_program(seed, length, largest, differentiated, backend, choices_by_chance):
    """A random program or its gradient, with its arguments donated."""
    dtype = "float64" if differentiated else random.Random(seed).choice(list(TOLERANCES))
    program = random_program(seed, length, largest)
    arguments = program.arguments(dtype, np.random.default_rng(seed))
    positions = tuple(range(len(arguments)))

    def transformed(function):
        def loss(*arguments):
            return sum(tnp.sin(result).sum() for result in function(*arguments))

        return tracer.grad(loss, positions) if differentiated else function

    expected = eager(transformed(program.unrolled))(*arguments)
    donating = tracer.jit(transformed(program.function), donate_argnums=positions, backend=backend)
    with choices_by_chance(seed):
        results = donating(*map(tnp.asarray, arguments))
    assert_close(results, expected, 1e-9 if differentiated else TOLERANCES[dtype])
