"""The method: frameworks take turns at a workload, and their results are checked together."""

import math
import statistics
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from .trial import Case, Trial
from .worker import TooSlowError, Worker, WorkerError
from .workloads import EVERYTHING, WORKLOADS

# How far a result may be from another framework's, as a share of its norm.
TOLERANCES = {np.dtype(np.float32): 1e-3, np.dtype(np.float64): 1e-9}
TF32_TOLERANCES = TOLERANCES | {np.dtype(np.float32): 1e-2}

FAULTS = {"failed", "too slow", "wrong"}

# Gives the seconds that so many calls take.
Timer = Callable[[int], float]


@dataclass
class Measurement:
    """Times are in seconds. With a `status` there are none to trust, and `reason` says why."""

    first_call: float = math.nan
    warm_call: float = math.nan
    """The first call of a second process, which finds tracer's code on disk. JAX keeps none."""
    loading: float = math.nan
    rounds: list[float] = field(default_factory=list)
    values: list[np.ndarray] = field(default_factory=list)
    status: str = ""
    reason: str = ""

    @property
    def call(self) -> float:
        return statistics.median(self.rounds)


def measure(
    workload: str, frameworks: list[str], runner: type[Trial | Worker], rounds: int, seconds: float
) -> dict[str, Measurement]:
    """Time a workload on each framework, in so many rounds of about so many seconds."""
    case = Case(workload, WORKLOADS[workload].standard)
    results = {name: Measurement() for name in frameworks}
    with ExitStack() as stack:
        entrants = []
        for name, result in results.items():
            trial = stack.enter_context(closing(runner(name)))
            with noting_failure(result):
                result.loading = trial.load()
                result.first_call, result.values = trial.start(case)
                if name == "tracer" and isinstance(trial, Worker):
                    _start_again(trial, case, result)
            entrants.append((partial(trial.time, case), result))
        take_turns(entrants, rounds, seconds)

    check_agreement(results, workload=workload)
    return results


def _start_again(first: Worker, case: Case, result: Measurement) -> None:
    with closing(Worker("tracer", after=first)) as second:
        result.loading = second.load()
        result.warm_call, values = second.start(case)
    if not all(map(np.array_equal, values, result.values)):
        result.status, result.reason = "wrong", "its code from the disk gives another result"


def take_turns(
    entrants: list[tuple[Timer, Measurement]], rounds: int, seconds: float, budget: float = math.inf
) -> None:
    """Add the rounds to each measurement. Those that would pass `budget` seconds are left out."""
    ready = []
    for timer, result in entrants:
        if not result.status:
            with noting_failure(result):
                # A second call may still set something up, so it counts only if it is very slow.
                if (taken := timer(1)) > budget:
                    result.rounds.append(taken)
                else:
                    ready.append((timer, result, _calls_that_fill(timer, seconds)))

    for _ in range(rounds):
        for timer, result, calls in ready:
            if not result.status and calls * sum(result.rounds) < budget:
                with noting_failure(result):
                    result.rounds.append(timer(calls) / calls)


def check_agreement(
    results: dict[str, Measurement], precision: str | None = None, workload: str = ""
) -> None:
    """Mark as wrong each result that differs from the one that most frameworks agree on."""
    finished = {name: result for name, result in results.items() if not result.status}
    if not finished:
        return
    tolerances = TF32_TOLERANCES if precision == "tensorfloat32" else TOLERANCES
    slack = EVERYTHING[workload].slack if workload in EVERYTHING else 1.0

    def allowed(value: np.ndarray) -> float:
        return tolerances[value.dtype] * (slack if value.ndim else 1.0)

    def faults(result: Measurement, reference: Measurement) -> list[float]:
        pairs = zip(result.values, reference.values, strict=True)
        distances = [(_distance(value, expected), allowed(value)) for value, expected in pairs]
        return [distance for distance, limit in distances if not distance <= limit]

    def support(name: str) -> tuple[int, bool]:
        votes = sum(not faults(other, finished[name]) for other in finished.values())
        return votes, not name.startswith("tracer")  # A tie goes to a peer.

    reference = max(finished, key=support)
    for result in finished.values():
        if found := faults(result, finished[reference]):
            result.status = "wrong"
            result.reason = f"its result differs from {reference}'s by {max(found):.1e} of the norm"


def _distance(value: np.ndarray, expected: np.ndarray) -> float:
    if (value.shape, value.dtype) != (expected.shape, expected.dtype):
        return math.inf
    # Not by `linalg.norm`, whose threads would still spin while the next case is timed.
    difference, norm = (
        math.sqrt(np.square(x, dtype=np.float64).sum()) for x in (value - expected, expected)
    )
    return difference / max(norm, math.ulp(0))


def _calls_that_fill(timer: Timer, seconds: float) -> int:
    """Warm the trial up, and find how many calls make a round."""
    calls = 1
    while (taken := timer(calls)) < seconds / 4:
        calls *= 2
    return math.ceil(calls * seconds / taken)


@contextmanager
def noting_failure(result: Measurement) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        result.status, result.reason = "n/a", str(error).partition("\n")[0]
    except TooSlowError as error:
        result.status, result.reason = "too slow", str(error)
    except WorkerError as error:
        result.status, result.reason = "failed", str(error).partition("\n")[0]
    except Exception:
        result.status, result.reason = "failed", traceback.format_exc()
