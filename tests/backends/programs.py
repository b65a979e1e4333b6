"""Helpers for looking at what the compiler makes of a function."""

import numpy as np

import tracer
from tracer.backends.codegen.host import current_target
from tracer.backends.codegen.kernel_ir import check
from tracer.backends.codegen.llvm_emitter import FunctionWriter, emit
from tracer.backends.cpu import pipeline
from tracer.backends.cpu.codegen.program import ProgramWriter
from tracer.backends.cpu.cost_model import CostModel, using_model
from tracer.backends.cpu.schedule.chains import Chain
from tracer.backends.loop_ir.steps import all_stages, all_steps


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def drop_masks_of_stores(patch):
    """Imitate a miscompile: each store writes all of its lanes, whatever the kernel IR says."""
    store = FunctionWriter._store
    patch.setattr(FunctionWriter, "_store", lambda *arguments: store(*arguments[:4]))


class Compiled:
    """A function's steps and code, under a model that does not depend on the host's caches."""

    def __init__(self, function, *arguments, donated=(), model=None):
        target = current_target()
        with using_model(model or CostModel()):
            self.program = pipeline.plan(tracer.make_ir(function)(*arguments), donated, target)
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
