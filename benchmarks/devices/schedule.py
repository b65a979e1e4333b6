"""Which process works when. Many may compile at once, but one that is timed runs alone.

A team has a process for each column, which lasts for the whole run, since starting one on a GPU
takes seconds. Each team prepares a job, and then those jobs are timed one after another.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ..measure import Measurement, check_agreement, noting_failure, take_turns
from ..report import Row
from ..trial import Case
from ..worker import Worker, WorkerError, all_at_once
from .results import CPU

# The cases to measure together, each with its columns. The first one's first call is reported.
Job = dict[Case, list[str]]

# A measurement gets no more rounds once they have taken this long.
BUDGET_SECONDS = 0.5
# After one of these a process is not trusted: an error on a GPU may spoil all that follows.
_BROKEN = ("failed", "too slow")


@dataclass(frozen=True)
class Method:
    rounds: int
    seconds: float
    limit: float
    accelerator: str


class _Member:
    """The process of one column in one team, which is replaced when it has failed."""

    def __init__(self, column: str, method: Method) -> None:
        framework = "tracer" if column.startswith("tracer") else column
        device = "cpu" if column == CPU else method.accelerator
        self._new_worker = partial(Worker, framework, device, method.limit)
        self.worker: Worker | None = None
        self.is_loaded = False
        self.started: dict[Case, Measurement] = {}
        self.hopeless_size = math.inf

    def loaded(self) -> Worker:
        if self.worker is None:
            self.worker, self.is_loaded = self._new_worker(), False
        if not self.is_loaded:
            self.worker.load()
            self.is_loaded = True
        return self.worker

    def prepare(self, cases: dict[Case, Measurement]) -> None:
        """Start these too. A failure costs only its own case, and a timeout the larger ones."""
        pending = dict(cases)
        while pending:
            case = next(iter(pending))
            result = pending.pop(case)
            if case.size > self.hopeless_size and not result.values:
                result.status, result.reason = "skipped", "a smaller size was too slow"
                continue
            with noting_failure(result):
                first_call, values = self.loaded().start(case)
                if not result.values:
                    result.first_call, result.values = first_call, values
                self.started[case] = result
            if result.status == "too slow":
                self.hopeless_size = case.size
            if result.status in _BROKEN:
                pending |= self.started
                self.close()

    def time(self, case: Case, calls: int) -> float:
        assert self.worker is not None
        return self.worker.time(case, calls)

    def forget(self) -> None:
        self.hopeless_size = math.inf
        if self.worker and not any(result.status in _BROKEN for result in self.started.values()):
            with suppress(WorkerError):
                self.worker.forget()
                self.started = {}
                return
        self.close()

    def close(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker, self.started = None, {}


class Teams:
    def __init__(self, method: Method) -> None:
        self.method = method
        self._members: dict[tuple[int, str], _Member] = {}

    def run(self, jobs: list[Job], at_once: int, first_alone: bool) -> Iterator[tuple[Case, Row]]:
        """Each case with its row, as soon as it is measured."""
        for start in range(0, len(jobs), at_once):
            batch = [
                {case: {name: Measurement() for name in names} for case, names in job.items()}
                for job in jobs[start : start + at_once]
            ]
            self._prepare(batch, first_alone)
            for team, rows in enumerate(batch):
                for case in sorted(rows):
                    self._measure(team, case, rows[case])
                    yield case, rows[case]
            all_at_once(member.forget for member in self._members.values())

    def close(self) -> None:
        all_at_once(member.close for member in self._members.values())

    def _member(self, team: int, column: str) -> _Member:
        if (team, column) not in self._members:
            self._members[team, column] = _Member(column, self.method)
        return self._members[team, column]

    def _prepare(self, batch: list[dict[Case, Row]], first_alone: bool) -> None:
        work: dict[_Member, dict[Case, Measurement]] = {}
        for team, rows in enumerate(batch):
            for case, row in rows.items():
                for column, result in row.items():
                    work.setdefault(self._member(team, column), {})[case] = result
        if first_alone:
            all_at_once(partial(_try_loading, member) for member in work)
            for member, cases in work.items():
                first = next(iter(cases))
                member.prepare({first: cases.pop(first)})
        all_at_once(partial(member.prepare, cases) for member, cases in work.items())

    def _measure(self, team: int, case: Case, row: Row) -> None:
        entrants = [(partial(self._member(team, name).time, case), x) for name, x in row.items()]
        take_turns(entrants, self.method.rounds, self.method.seconds, BUDGET_SECONDS)
        check_agreement(row, case.precision, case.workload)
        for result in row.values():
            result.values = []


def _try_loading(member: _Member) -> None:
    with suppress(NotImplementedError, WorkerError):  # Its first case meets the error again.
        member.loaded()
