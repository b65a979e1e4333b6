"""The thread pool: `tracer_parallel(task, context, chunks)`.

The caller gives every thread a contiguous share of the chunks, the same on each call so that data
stays in that core's cache, and offers the task to the workers. A thread that has finished its share
steals from the others'. At the end the caller withdraws the offers that nobody took up, so it only
ever waits for a worker that is running. It polls for signals while it waits.

`tracer_parallel_polling` also polls before each chunk, for tasks that do not poll themselves. It
skips the chunks that are left when the call is interrupted, and tells whether that has happened.
"""

import functools
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tracer.core.dtypes import BOOL, INT32, INT64
from tracer.core.graph import NumpyArray
from tracer.core.process import once

from ..codegen.kernel_ir import POINTER, Value
from . import host_calls
from .host_calls import tracer_poll
from .python_objects import ObjectRoutine
from .routine import WORD, NativeFunction, Pointer, Routine, Word, nanoseconds, static_words

# Long enough to span the Python between the steps of a training loop.
SPIN_NANOSECONDS = 300_000
# Some tens of microseconds, after which a waiting thread lets others have its core.
_SPINS_PER_YIELD = 1024

# A record takes two cache lines, since processors fetch them in pairs.
_RECORD_WORDS = 16
# The pool's record, which one for each thread follows.
_BUSY, _THREADS = range(2)
# A thread's record.
_STATE, _NEXT, _END, _TASK, _CONTEXT, _SHARES, _CALLER_CORE, _NUMBER, _LOCK, _CALL = range(10)
# A worker's states. Only the caller makes an offer, and only the worker goes to sleep.
_UNSTARTED, _IDLE, _OFFERED, _RUNNING, _SLEEPING = range(5)

_CORE_SET_BYTES = 128  # the size of `cpu_set_t`
_HAS_AFFINITY = sys.platform == "linux"


@functools.cache
def thread_count() -> int:
    """Return the most threads that work on one call, the caller included."""
    setting = os.environ.get("TRACER_NUM_THREADS")
    if not setting:
        return usable_cores()
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(
            f"TRACER_NUM_THREADS must be a positive integer, got {setting!r}.\n"
            "Unset it to use every core that this process may run on."
        )
    return int(setting)


def share_machine(cores: int, ranks: int) -> None:
    """Leave room for other ranks. The count only falls, so every program's scratch suffices."""
    state = _state()
    take_share(cores, ranks)
    thread_count.cache_clear()
    state[_THREADS] = min(state[_THREADS], thread_count())


@once
def _state() -> NumpyArray:
    state = static_words((1 + thread_count()) * _RECORD_WORDS, _RECORD_WORDS * WORD)

    def reset() -> None:
        threads = state[_THREADS]
        state[:] = 0
        state[_THREADS] = threads

    state[_THREADS] = thread_count()
    os.register_at_fork(after_in_child=reset)  # A child has none of the workers.
    return state


def imports() -> dict[str, int]:
    return {"pool": _state().ctypes.data}


def _record(k: Routine, thread: Value) -> Value:
    return k.offset(k.symbol("pool"), thread + 1, _RECORD_WORDS * WORD)


def _change(k: Routine, word: Value, old: int, new: int) -> Value:
    """Replace `old` by `new`, and tell whether it was there."""
    return k.atomic("compare_exchange", word, old, new).equals(old)


def _pause(k: Routine) -> None:
    if platform.machine() == "x86_64":
        k.call("llvm.x86.sse2.pause")


@NativeFunction
def tracer_parallel(k: Routine, task: Pointer, context: Pointer, chunks: Word) -> None:
    """Run every chunk, on the calling thread alone if there is one chunk or the pool is busy."""
    pool = k.symbol("pool")
    threads = k.word(pool, _THREADS)
    shares = k.select(chunks < threads, chunks, threads)
    with k.when(shares > 1), k.when(_change(k, k.field(pool, _BUSY), 0, 1)):
        _share_out(k, task, context, chunks, shares)
        work(k, _record(k, k.constant(0)))
        with k.loop(shares - 1) as number:
            _join(k, _record(k, number + 1))
        k.atomic("store", k.field(pool, _BUSY), 0)
        k.finish()
    with k.loop(chunks) as chunk:
        k.call(task, context, chunk, 0)


@NativeFunction
def poll_and_run(k: Routine, pair: Pointer, chunk: Word, thread: Word) -> None:
    with k.when(tracer_poll(k).equals(0)):
        k.call(k.pointer(pair, 0), k.pointer(pair, 1), chunk, thread)


@NativeFunction
def tracer_parallel_polling(k: Routine, task: Pointer, context: Pointer, chunks: Word) -> Word:
    pair = k.allocate(2 * WORD)
    k.put(pair, 0, task)
    k.put(pair, 1, context)
    tracer_parallel(k, poll_and_run.address(k), pair, chunks)
    return tracer_poll(k)


@NativeFunction
def run_task(k: ObjectRoutine, task: Pointer, context: Pointer, chunks: Word) -> None:
    """Run `tracer_parallel_polling` as a call of its own, which starts with the GIL."""
    with host_calls.call_state(k, releases_gil=k.constant(True, BOOL)):
        tracer_parallel_polling(k, task, context, chunks)


def _share_out(k: Routine, task: Value, context: Value, chunks: Value, shares: Value) -> None:
    """Give each thread its range of chunks, and wake or start the workers."""
    core = k.convert(k.call("sched_getcpu", result=INT32), INT64) if _HAS_AFFINITY else 0
    call = host_calls.current_call(k)
    with k.loop(shares) as thread:
        record = _record(k, thread)
        start, end = thread * chunks / shares, (thread + 1) * chunks / shares
        job = {_NEXT: start, _END: end, _TASK: task, _CONTEXT: context, _SHARES: shares}
        for field, value in {**job, _CALLER_CORE: core, _NUMBER: thread, _CALL: call}.items():
            k.put(record, field, value)
    # Every share is ready before any worker can come to take from it.
    with k.loop(shares - 1) as number:
        record = _record(k, number + 1)
        state = k.atomic("exchange", k.field(record, _STATE), _OFFERED)
        with k.when(state.equals(_SLEEPING)):
            k.call("PyThread_release_lock", k.pointer(record, _LOCK))
        with k.when(state.equals(_UNSTARTED)):
            # If the system refuses a thread, its offers are simply never taken up.
            k.call("PyThread_start_new_thread", worker.address(k), record, result=INT64)


def _join(k: Routine, record: Value) -> None:
    """Withdraw an offer, or wait for the worker that has taken it up."""
    state = k.field(record, _STATE)
    with k.when(k.atomic("load", state).equals(_OFFERED)):
        _change(k, state, _OFFERED, _IDLE)
    spins = k.variable(0)
    with k.forever():
        k.leave_if(k.atomic("load", state).differs(_RUNNING))
        _pause(k)
        spins.set(spins.get() + 1)
        with k.when((spins.get() & (_SPINS_PER_YIELD - 1)).equals(0)):
            k.call("sched_yield", result=INT32)
            tracer_poll(k)


@NativeFunction
def work(k: Routine, own: Pointer) -> None:
    """Run the chunks of a thread's own share, and then steal what is left of the others'."""
    task, context = k.pointer(own, _TASK), k.pointer(own, _CONTEXT)
    thread, shares = k.word(own, _NUMBER), k.word(own, _SHARES)
    with k.loop(shares) as distance:
        owner = thread + distance
        share = _record(k, k.select(owner < shares, owner, owner - shares))
        cursor, end = k.field(share, _NEXT), k.word(share, _END)
        with k.forever():
            # Looking first leaves the cache line of a finished share with its owner.
            k.leave_if(k.atomic("load", cursor) >= end)
            chunk = k.atomic("add", cursor, 1)
            k.leave_if(chunk >= end)
            k.call(task, context, chunk, thread)


@NativeFunction
def worker(k: Routine, record: Pointer) -> None:
    """Take up offers for ever, spinning for a while after each and then sleeping."""
    state = k.field(record, _STATE)
    lock = k.call("PyThread_allocate_lock", result=POINTER)
    k.finish_if(lock.equals(0))
    k.call("PyThread_acquire_lock", lock, k.c_int(1), result=INT32)
    k.put(record, _LOCK, lock)
    spins, deadline = k.variable(0), k.variable(0)
    with k.forever():
        with (
            k.when(k.atomic("load", state).equals(_OFFERED)),
            k.when(_change(k, state, _OFFERED, _RUNNING)),
        ):
            host_calls.set_current_call(k, k.pointer(record, _CALL))
            work(k, record)
            k.atomic("store", state, _IDLE)
            spins.set(0)
        _pause(k)
        spins.set(spins.get() + 1)
        with k.when((spins.get() & (_SPINS_PER_YIELD - 1)).equals(0)):
            now = nanoseconds(k)
            is_first = spins.get().equals(_SPINS_PER_YIELD)
            deadline.set(k.select(is_first, now + SPIN_NANOSECONDS, deadline.get()))
            with k.when(now < deadline.get()):
                k.call("sched_yield", result=INT32)
            with k.otherwise():
                sleep_until_offered(k, record)
                spins.set(0)


@NativeFunction
def sleep_until_offered(k: Routine, record: Pointer) -> None:
    if _HAS_AFFINITY:
        allowed = _avoid_core(k, k.word(record, _CALLER_CORE))
    with k.when(_change(k, k.field(record, _STATE), _IDLE, _SLEEPING)):
        k.call("PyThread_acquire_lock", k.pointer(record, _LOCK), k.c_int(1), result=INT32)
    if _HAS_AFFINITY:
        k.call("sched_setaffinity", k.c_int(0), _CORE_SET_BYTES, allowed, result=INT32)


def _avoid_core(k: Routine, core: Value) -> Value:
    """Keep this thread off `core`, and return the set of cores that it had before.

    Linux likes to wake a thread on the core of its waker, where it would wait for milliseconds.
    """
    allowed, others = k.allocate(_CORE_SET_BYTES), k.allocate(_CORE_SET_BYTES)
    for cores in (allowed, others):
        # If it cannot be read, the set stays empty, and the system refuses to apply it.
        k.call("memset", cores, k.c_int(0), _CORE_SET_BYTES, result=POINTER)
        k.call("sched_getaffinity", k.c_int(0), _CORE_SET_BYTES, cores, result=INT32)
    word = (core >> 6) & (_CORE_SET_BYTES // WORD - 1)
    k.put(others, word, k.word(others, word) & ~(k.constant(1) << (core & 63)))
    k.call("sched_setaffinity", k.c_int(0), _CORE_SET_BYTES, others, result=INT32)
    return allowed


# Counting the cores that this process can keep busy

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")

_shares: list[int] = []


def take_share(cores: int, ranks: int) -> None:
    """From now on use at most so many cores, and an equal part of a quota that `ranks` share."""
    _shares.extend([cores, *(math.ceil(quota / ranks) for quota in _quotas())])


def usable_cores() -> int:
    if sys.platform != "linux":
        return min([os.cpu_count() or 1, *_shares])
    # Threads beyond a container's quota would only spend it sooner, and then all be stopped.
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _quotas()), *_shares])


def _quotas() -> Iterator[float]:
    """Yield the quotas, in cores, of the process's control group and of those above it."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers:
            root, files = _GROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # The first version of control groups
            root, files = _GROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            # A container may see only the root. No quota is "max" or -1.
            with suppress(OSError, ValueError):
                text = " ".join((root / folder / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period
