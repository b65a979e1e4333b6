"""The comparisons that a program undergoes. Each raises if it finds a fault."""

import atexit
import functools
import random
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import arrays
from tests.standin.controls import StandIn
from tests.standin.loading import load_driver
from tracer.backends.cpu import pipeline as compiler
from tracer.backends.cpu.codegen.sanitiser import CanaryWriter
from tracer.backends.cpu.cost_model import host_model, using_model
from tracer.backends.runtime.thread_pool import thread_count

from . import gpu_plans, plans
from .overruns import check_writes, record_executables
from .programs import of_floats
from .rounding import Reference, typical
from .workers import Worker

LEVELS = {"SSE": "x86-64-v2", "AVX2": "x86-64-v3", "AVX-512": "x86-64-v4"}
# A kink or a jump may lie within one of these steps, but hardly ever within all.
_STEPS = (1e-6, 1e-7, 1e-5, 1e-8)
_SLOPE_TOLERANCE = 1e-6


class Comparison(NamedTuple):
    name: str
    checks: bool = False
    """Whether it is made in the checking mode."""
    donates: bool = False
    seed: int = 0
    """For the choices of a plan."""
    hurries: bool = False
    """Whether LLVM works with its least effort, which takes a third of the time."""
    has_canaries: bool = False
    """Whether every buffer has canaries, as in the checking mode, round stages with no checks."""

    def make(self, reference):
        with self.settings():
            COMPARISONS[self.name](self, reference)

    @contextmanager
    def settings(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRACER_CACHE_MB", "0")  # The disk would not tell one plan from another.
            patch.setenv("TRACER_CHECK", str(int(self.checks)))
            if self.hurries:
                patch.setattr(compiler, "Batches", functools.partial(compiler.Batches, effort=0))
            if self.has_canaries:
                patch.setattr(compiler, "ProgramWriter", CanaryWriter)
            yield patch

    def run(self, program, plan=plans.tuned, backend="cpu"):
        """The results of the program, compiled anew."""
        originals = program.arguments()
        arguments = [tnp.array(x) for x in originals]
        donated = tuple(range(len(arguments))) if self.donates else ()
        function = tracer.jit(program.define(), donate_argnums=donated, backend=backend)
        with self.settings() as patch:
            model = plan(patch, random.Random(self.seed))
            executables = record_executables(patch)
            with using_model(model or host_model()):
                results = arrays(function(*arguments))
        if backend == "cpu" and not (self.checks or self.has_canaries):
            check_writes(executables[-1], originals)
        if not self.donates:
            assert _bits(arguments) == _bits(originals), "an argument was overwritten"
        return results


def compare(program, comparison):
    """What a failure's script calls."""
    comparison.make(Reference(program))


def _bits(values):
    return [x.tobytes() for x in arrays(values)]


def _on_cpu(plan):
    return lambda comparison, reference: reference.check(comparison.run(reference.program, plan))


def _on_gpu(plan):
    def make(comparison, reference):
        is_standin = load_driver().is_standin
        try:
            results = comparison.run(reference.program, plan, "gpu")
        finally:
            if is_standin:
                StandIn().finish()
                fault = StandIn().take_fault()
                assert not fault, f"the stand-in GPU found a fault: {fault}"
        reference.check(results)

    return make


@functools.cache
def _other_process():
    """One thread if this process has several, and the reverse."""
    worker = Worker(patience=100, TRACER_NUM_THREADS="1" if thread_count() > 1 else "3")
    atexit.register(worker.close)
    return worker


def _threads(comparison, reference):
    task = reference.program, plans.eager_to_share
    results = comparison.run(*task)
    reference.check(results)
    others = _other_process().call(comparison.run, *task)
    assert _bits(results) == _bits(others), "one thread and several give different bits"


def _uncompiled(comparison, reference):
    """With no `jit` around it, so that transforms are evaluated and loops compile on their own."""
    with np.errstate(all="ignore"):
        results = reference.program.define()(*map(tnp.asarray, reference.arguments))
    reference.check(arrays(results))


def is_differentiable(program):
    """Whether finite differences can tell what its derivatives should be."""
    text = f"{program.source} {program.inputs}"
    return "float32" not in text and "stop_gradient" not in text


def _derivatives(comparison, reference):
    """Forward mode against finite differences, and reverse mode against forward mode."""
    rng = np.random.default_rng(comparison.seed)
    arguments = [*map(tnp.asarray, reference.arguments)]
    function, floats = of_floats(reference.program.define(), arguments)
    tangents = [rng.standard_normal(x.shape) for x in floats]
    with np.errstate(all="ignore"):
        slopes = arrays(tracer.jvp(function, [floats], [tangents])[1])
        _check_slopes(reference, tangents, slopes)
        cotangents = [rng.standard_normal(x.shape) for x in slopes]
        gradients = arrays(tracer.vjp(function, floats)[1](cotangents))
    assert [x.shape for x in gradients] == [x.shape for x in floats]
    terms = [a * b for a, b in zip(slopes, cotangents, strict=True)]
    terms += [-a * b for a, b in zip(gradients, tangents, strict=True)]
    gap, scale = sum(x.sum() for x in terms), sum(np.abs(x).sum() for x in terms)
    assert abs(gap) <= 1e-9 * (scale + 1), f"the two modes differ by {gap:.1e} in {scale:.1e}"


def _check_slopes(reference, tangents, slopes):
    """A central difference is out by less than the slopes on its two sides differ, whether that
    comes of curvature, a kink, a jump or rounding."""

    def moved(step):
        given = iter(tangents)
        arguments = [
            x + step * next(given) if x.dtype.kind == "f" else x for x in reference.arguments
        ]
        return [y for y in reference.at(map(np.asarray, arguments)) if y.dtype.kind == "f"]

    values = moved(0)
    doubtful = [np.ones(x.shape, bool) for x in slopes]
    for step in _STEPS:
        sides = zip(doubtful, slopes, moved(-step), values, moved(step), strict=True)
        for doubts, slope, behind, here, ahead in sides:
            left, right = (here - behind) / step, (ahead - here) / step
            scale = np.abs(left) + np.abs(here) + typical(here) + 0.01
            allowed = np.abs(left - right) + _SLOPE_TOLERANCE * scale
            doubts &= ~(np.abs((left + right) / 2 - slope) <= allowed)
        if not any(x.any() for x in doubtful):
            return
    counts = [int(x.sum()) for x in doubtful]
    raise AssertionError(f"so many slopes of each result differ from finite differences: {counts}")


COMPARISONS = {
    "tuned": _on_cpu(plans.tuned),
    "unfused": _on_cpu(plans.unfused),
    "any plan": _on_cpu(plans.any_cpu_plan),
    **{name: _on_cpu(plans.on_level(level)) for name, level in LEVELS.items()},
    "threads": _threads,
    "uncompiled": _uncompiled,
    "derivatives": _derivatives,
    "GPU": _on_gpu(plans.tuned),
    "GPU, any plan": _on_gpu(gpu_plans.any_gpu_plan),
}
