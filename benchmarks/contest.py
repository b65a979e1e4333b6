"""One workload on every framework: the processes, the first calls and the turns.

What is not timed, which is imports, making inputs and the other peers' compiling, is done in all
the processes at once. Whatever is timed runs alone, with every other process stopped.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from .measure import BASELINE, Measurement, check_agreement, noting_failure, take_turns
from .report import Row
from .trial import Case, Trial
from .worker import Worker, Workers, all_at_once
from .workloads import WORKLOADS

# These have new processes with empty caches for each workload. Any other keeps its process.
COLD = ("tracer", BASELINE, "jax")
# No more rounds begin once they have taken this many times as long as was planned.
OVERRUN = 4


@dataclass(frozen=True)
class Method:
    rounds: int
    seconds: float
    starts: int = 1
    peer_caches: Path | None = None
    baseline: Path | None = None


def standard(workload: str) -> Case:
    return Case(workload, WORKLOADS[workload].standard)


def peers_among(names) -> list[str]:
    return [name for name in names if name not in ("tracer", BASELINE)]


def prepare(worker: Worker | Trial, case: Case, result: Measurement) -> None:
    with noting_failure(result):
        worker.forget()
        worker.load()
        worker.prepare(case)


def in_process(framework: str, method: Method, workload: str) -> Row:
    case, trial, result = standard(workload), Trial(framework), Measurement()
    prepare(trial, case, result)
    _first_calls(case, {framework: result}, {framework: [trial]})
    return _finished(case, {framework: result}, {framework: trial}, method)


class Contest:
    def __init__(self, columns: list[str], method: Method) -> None:
        self.columns, self.method = columns, method
        self._lasting = Workers(partial(self._worker, caches=method.peer_caches))
        self._loading: dict[str, float] = {}

    def measure(self, workload: str) -> Row:
        case, row = standard(workload), {name: Measurement() for name in self.columns}
        for name in row.keys() & COLD:
            with noting_failure(row[name]):
                row[name].loading = self._loading_of(name)

        with ExitStack() as stack:

            def new(name: str, caches: Path | None = None) -> Worker:
                return stack.enter_context(closing(self._worker(name, caches)))

            starts = range(self.method.starts)
            cold = {name: [new(name) for _ in starts] for name in COLD if name in row}
            lasting = {name: self._lasting[name] for name in row if name not in COLD}
            warm = {name: [new(name, workers[0].caches)] for name, workers in cold.items()}

            tasks: list[Callable] = [partial(_start, x, case, row[n]) for n, x in lasting.items()]
            for name, workers in [*cold.items(), *warm.items()]:
                tasks += [partial(prepare, worker, case, row[name]) for worker in workers]
            all_at_once(tasks)

            _first_calls(case, row, cold)
            for name, (worker,) in warm.items():
                _start_again(worker, case, row[name])
            timed = lasting | {name: workers[0] for name, workers in cold.items()}
            return _finished(case, row, timed, self.method)

    def close(self) -> None:
        self._lasting.close()

    def _worker(self, name: str, caches: Path | None = None) -> Worker:
        if name == BASELINE and self.method.baseline:
            return Worker("tracer", caches=caches, checkout=self.method.baseline)
        return Worker(name, caches=caches)

    def _loading_of(self, name: str) -> float:
        """Imports take the same time for every workload, so they are timed once."""

        def seconds() -> float:
            with closing(self._worker(name)) as worker:
                return worker.load()

        if name not in self._loading:
            self._loading[name] = statistics.median(seconds() for _ in range(self.method.starts))
        return self._loading[name]


def _start(worker: Worker, case: Case, result: Measurement) -> None:
    prepare(worker, case, result)
    if not result.status:
        with noting_failure(result):
            _, result.values = worker.start(case)


def _first_calls(case: Case, row: Row, cold: dict[str, list]) -> None:
    """The frameworks take turns. The first process of each gives the values, and stays."""
    samples = defaultdict(list)
    for turn, workers in enumerate(zip(*cold.values(), strict=True)):
        for name, worker in zip(cold, workers, strict=True):
            if not (result := row[name]).status:
                with noting_failure(result):
                    seconds, values = worker.start(case, turn == 0)
                    samples[name].append(seconds)
                    result.first_call = statistics.median(samples[name])
                    result.values += values


def _start_again(worker: Worker, case: Case, result: Measurement) -> None:
    if not result.status:
        with noting_failure(result):
            result.warm_call, values = worker.start(case)
            if not all(map(np.array_equal, values, result.values)):
                result.status = "wrong"
                result.reason = "its code from the disk gives another result"


def _finished(case: Case, row: Row, workers: dict, method: Method) -> Row:
    check_agreement(row, workload=case.workload)
    entrants = [(partial(workers[name].time, case), result) for name, result in row.items()]
    budget = OVERRUN * method.rounds * max(method.seconds, 0.1)
    peers = [row[name] for name in peers_among(row)]
    take_turns(entrants, method.rounds, method.seconds, budget, peers)
    if "tracer" in row and not (ours := row["tracer"]).status:
        counting = Measurement()  # A count that fails costs the floor alone.
        with noting_failure(counting):
            ours.about = workers["tracer"].describe(case)
            ours.work = workers["tracer"].work(case)
        if counting.status:
            row["floor"] = counting
    return row
