"""The method: frameworks take turns at a workload, and their results are checked together."""

import math
import statistics
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .programs import Work
from .trial import Resident
from .worker import TooSlowError, WorkerError
from .workloads import EVERYTHING

# How far a result may be from another framework's, as a share of its norm.
TOLERANCES = {np.dtype(np.float32): 1e-3, np.dtype(np.float64): 1e-9}
TF32_TOLERANCES = TOLERANCES | {np.dtype(np.float32): 1e-2}

FAULTS = {"failed", "too slow", "wrong"}
BASELINE = "tracer.baseline"
# A peer that takes this many times as long as another is far behind.
FAR = 5
# A call that takes this long needs no warming up, and is a round by itself.
LONG_SECONDS = 0.5

# Gives the seconds that so many calls take.
Timer = Callable[[int], float]


@dataclass(eq=False)
class Measurement:
    """Times are in seconds. With a `status` there are none to trust, and `reason` says why."""

    first_call: float = math.nan
    warm_call: float = math.nan
    """The first call of a second process, which finds the compiled code on disk."""
    loading: float = math.nan
    rounds: list[float] = field(default_factory=list)
    values: list[np.ndarray] = field(default_factory=list)
    status: str = ""
    reason: str = ""
    about: str = ""
    work: Work | None = None
    resident: Resident | None = None

    def plain(self) -> dict[str, Any]:
        """What is known of it, but for the values, as JSON can hold it."""
        fields = vars(self) | {"values": None}
        return {name: value for name, value in fields.items() if value and value is not math.nan}

    @classmethod
    def from_plain(cls, fields: dict[str, Any]) -> "Measurement":
        return cls(**fields | {"work": Work(*fields["work"]) if "work" in fields else None})

    @property
    def call(self) -> float:
        return statistics.median(self.rounds)


def take_turns(
    entrants: list[tuple[Timer, Measurement]],
    rounds: int,
    seconds: float,
    budget: float = math.inf,
    peers: Sequence[Measurement] = (),
) -> None:
    """Add the rounds to each measurement. Those that would pass `budget` seconds are left out.

    Among `peers` the fastest matters most, so one that is far behind stops after two rounds.
    """
    ready = []
    for timer, result in entrants:
        if not result.status:
            with noting_failure(result):
                # A second call may still set something up, so it counts only if it is very slow.
                if (taken := timer(1)) > budget:
                    result.rounds.append(taken)
                else:
                    calls = 1 if taken > LONG_SECONDS else _calls_that_fill(timer, seconds)
                    ready.append((timer, result, calls))

    def is_far_behind(result: Measurement) -> bool:
        timed = [peer for peer in peers if peer.rounds and not peer.status]
        is_known = result in timed and (len(result.rounds) > 1 or result.call > LONG_SECONDS)
        return is_known and any(min(result.rounds) > FAR * peer.call for peer in timed)

    for _ in range(rounds):
        for timer, result, calls in ready:
            if not (result.status or is_far_behind(result)) and calls * sum(result.rounds) < budget:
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
        voters = [other for voter, other in finished.items() if voter != BASELINE]
        votes = sum(not faults(other, finished[name]) for other in voters)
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
