"""The method: frameworks take turns at a workload, and their results are checked together."""

import math
import statistics
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

import numpy as np

from .trial import Trial
from .worker import Worker, WorkerError

# How far a result may be from another framework's, as a share of its norm.
TOLERANCES = {np.dtype(np.float32): 1e-3, np.dtype(np.float64): 1e-9}


@dataclass
class Measurement:
    """Times are in seconds. With a `status` there are none to trust, and `reason` says why."""

    first_call: float = math.nan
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
    results = {name: Measurement() for name in frameworks}
    with ExitStack() as stack:
        ready = []
        for name, result in results.items():
            trial = stack.enter_context(closing(runner(name, workload)))
            with _noting_failure(result):
                result.first_call, result.values = trial.start()
                ready.append((trial, result, _calls_that_fill(trial, seconds)))

        for _ in range(rounds):
            for trial, result, calls in ready:
                if not result.status:
                    with _noting_failure(result):
                        result.rounds.append(trial.time(calls) / calls)

    check_agreement(results)
    return results


def check_agreement(results: dict[str, Measurement]) -> None:
    """Mark as wrong each result that differs from the one that most frameworks agree on."""
    finished = {name: result for name, result in results.items() if not result.status}
    if not finished:
        return

    def support(name: str) -> tuple[int, bool]:
        votes = sum(_agree(other, finished[name]) for other in finished.values())
        return votes, name != "tracer"  # A tie goes to a peer.

    reference = max(finished, key=support)
    for result in finished.values():
        if not _agree(result, finished[reference]):
            result.status, result.reason = "wrong", f"its result differs from {reference}'s"


def _agree(result: Measurement, reference: Measurement) -> bool:
    return all(
        (value.shape, value.dtype) == (expected.shape, expected.dtype)
        and np.linalg.norm(value - expected) <= TOLERANCES[value.dtype] * np.linalg.norm(expected)
        for value, expected in zip(result.values, reference.values, strict=True)
    )


def _calls_that_fill(trial: Trial | Worker, seconds: float) -> int:
    """Warm the trial up, and find how many calls make a round."""
    calls = 1
    while (taken := trial.time(calls)) < seconds / 4:
        calls *= 2
    return math.ceil(calls * seconds / taken)


@contextmanager
def _noting_failure(result: Measurement) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        result.status, result.reason = "n/a", str(error).partition("\n")[0]
    except WorkerError as error:
        result.status, result.reason = "failed", str(error).partition("\n")[0]
    except Exception:
        result.status, result.reason = "failed", traceback.format_exc()
