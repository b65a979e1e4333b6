"""Native loops that find the machine's peak arithmetic and bandwidth.

They are compiled for the processor that tracer compiles for, so they follow `TRACER_CPU`. A peak is
the best of many short trials, since whatever else the machine does can only slow one down.
"""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, product
from statistics import harmonic_mean

import llvmlite.binding as llvm
import numpy as np

from tracer.backends.codegen.host import current_target
from tracer.backends.runtime.thread_pool import thread_count

from .machine import Machine

TRIAL_SECONDS = 0.004
WORKING_SETS = [2**power for power in range(15, 30)]
# A core that reads several distant places at once keeps more loads in flight.
STREAMS = (1, 4)
_VECTORS_A_TURN = 8
_PAGE = 4096
_LOW_RATE = 2e10  # What sizes the first trial.

# Takes an address, the bytes between streams, and the number of passes.
Loop = Callable[[int, int, int], None]


def measure_machine(threads: int | None = None, sweeps: int = 5) -> Machine:
    """On as many threads as tracer uses, by default. A sweep takes under a second."""
    threads, target = threads or thread_count(), current_target()
    memory = _aligned(np.ones(WORKING_SETS[-1] + _PAGE, np.uint8))
    arithmetic = [(dtype, multiply_adds(dtype, threads)) for dtype in ("float32", "float64")]
    traffic = [
        ((size, writes), _moves(memory[:size], threads, streams, writes))
        for size, writes, streams in product(WORKING_SETS, (False, True), STREAMS)
    ]
    best: dict[object, float] = {}
    for key, timer in (10 * arithmetic + traffic) * sweeps:
        amount = best.get(key, _LOW_RATE) * TRIAL_SECONDS
        best[key] = max(best.get(key, 0), amount / timer(amount))

    def bandwidths(writes: bool) -> list[float]:
        rates = [best[size, writes] for size in reversed(WORKING_SETS)]
        return [*accumulate(rates, max)][::-1]  # Less data is never slower.

    name = f"{target.name} with {8 * target.vector_bytes}-bit vectors"
    peaks = best["float32"], best["float64"]
    return Machine(name, threads, *peaks, WORKING_SETS, bandwidths(False), bandwidths(True))


def multiply_adds(dtype: str, threads: int) -> Callable[[float], float]:
    """Gives the seconds that so many operations take in registers, two to a multiply-add."""
    target = current_target()
    lanes, chains = target.vector_bytes // np.dtype(dtype).itemsize, target.registers - 4
    vector = f"<{lanes} x {'float' if dtype == 'float32' else 'double'}>"
    fused = f"{vector} @llvm.fmuladd.v{lanes}f{dtype[-2:]}"
    factors = f"{vector} %first0, {vector} %first1"
    loop = _compiled(
        [f"%first{n} = load volatile {vector}, ptr %data, align 1" for n in range(chains)],
        [f"%old{n} = phi {vector} [%first{n}, %entry], [%new{n}, %latch]" for n in range(chains)]
        + [f"%new{n} = call {fused}({vector} %old{n}, {factors})" for n in range(chains)]
        + ["br label %latch"],
        [f"store volatile {vector} %new{n}, ptr %data, align 1" for n in range(chains)],
        f"declare {fused}({vector}, {vector}, {vector})",
    )

    def timer(operations: float) -> float:
        starts = np.full((threads, lanes), 0.5, dtype)
        return _timed(loop, starts, 0, operations, 2 * lanes * chains * threads)

    return timer


def _moves(memory: np.ndarray, threads: int, streams: int, writes: bool) -> Callable:
    """Gives the seconds that so many bytes take to read, or to read and write back."""
    share = memory.size // threads // _PAGE * _PAGE or _PAGE
    parts = [memory[start % memory.size :][:share] for start in range(0, threads * share, share)]
    loop, moved = _moving_loop(streams, writes, current_target()), share * threads * (1 + writes)
    return lambda amount: _timed(loop, parts, share // streams, amount, moved)


@functools.cache
def _moving_loop(streams: int, writes: bool, target) -> Loop:
    width, run = target.vector_bytes, _VECTORS_A_TURN // streams
    vector = f"<{width // 4} x float>"
    lines = ["br label %turn", "turn:", "%offset = phi i64 [0, %body], [%further, %turn]"]
    for n in range(_VECTORS_A_TURN):
        lines += [
            f"%start{n} = mul i64 %bytes, {n // run}",
            f"%stream{n} = getelementptr i8, ptr %data, i64 %start{n}",
            f"%row{n} = getelementptr i8, ptr %stream{n}, i64 %offset",
            f"%place{n} = getelementptr {vector}, ptr %row{n}, i64 {n % run}",
            f"%value{n} = load volatile {vector}, ptr %place{n}",
            *[f"store volatile {vector} %value{n}, ptr %place{n}"] * writes,
        ]
    lines += [
        f"%further = add i64 %offset, {run * width}",
        "%is_within = icmp ult i64 %further, %bytes",
        "br i1 %is_within, label %turn, label %latch",
    ]
    return _compiled([], lines, [])


def _compiled(before: list[str], body: list[str], after: list[str], declared: str = "") -> Loop:
    lines = [
        declared,
        "define void @probe(ptr %data, i64 %bytes, i64 %passes) {",
        *["entry:", *before, "br label %body"],
        *["body:", "%left = phi i64 [%passes, %entry], [%fewer, %latch]", *body],
        *["latch:", "%fewer = sub i64 %left, 1", "%is_done = icmp eq i64 %fewer, 0"],
        "br i1 %is_done, label %end, label %body",
        *["end:", *after, "ret void }"],
    ]
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = current_target()
    machine = llvm.Target.from_default_triple().create_target_machine(target.name, target.features)
    module = llvm.parse_assembly("\n".join(lines))
    module.verify()
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    loop = signature(engine.get_function_address("probe"))
    loop.engine = engine  # It owns the code.
    return loop


def _timed(loop: Loop, parts, stride: int, amount: float, in_a_pass: int) -> float:
    """A thread runs each part. Their rates are added, as if the quicker helped the slower."""
    passes, barrier = max(round(amount / in_a_pass), 1), threading.Barrier(len(parts))

    def run(number: int, part: np.ndarray) -> float:
        if len(parts) > 1 and hasattr(os, "sched_setaffinity"):
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [cores[number % len(cores)]])  # Of this thread alone.
        address = part.ctypes.data
        barrier.wait()
        start = time.perf_counter()
        loop(address, stride, passes)
        return time.perf_counter() - start

    with ThreadPoolExecutor(len(parts)) as threads:
        seconds = harmonic_mean(list(threads.map(run, range(len(parts)), parts)))
    return seconds * amount / (passes * in_a_pass)


def _aligned(memory: np.ndarray) -> np.ndarray:
    return memory[-memory.ctypes.data % _PAGE :]
