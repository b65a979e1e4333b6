"""Time programs over JAX's libraries, as they are and under `tracer.jax.enable()`.

Each program gets two new processes with empty caches. Its first call includes JAX's tracing.
`pip install ".[libraries]"` brings the libraries.
"""

import sys
import time
from contextlib import ExitStack, closing
from functools import partial

import jax
import numpy as np

from .. import command, frameworks, report
from ..measure import Measurement, noting_failure, take_turns
from ..report import figure, ratio
from ..trial import Case, Trial
from ..worker import Worker, all_at_once
from . import learning, sampling, solving

GROUPS = {"sampling": sampling.ALL, "solving": solving.ALL, "learning": learning.ALL}
PROGRAMS = {program.__name__: program for group in GROUPS.values() for program in group}
# Of a result's norm: float32 through many adaptive steps, and the Monte Carlo error of a mean
TOLERANCE, CHAOTIC_TOLERANCE = 2e-3, 0.1


class LibraryTrial(Trial):
    def prepare(self, case: Case) -> None:
        self.function, *self.arguments = PROGRAMS[case.workload]()
        if self.framework == "tracer":
            frameworks.load("tracer", "cpu", None).api.jax.enable(strict=True)
        jax.clear_caches()

    def start(self, case: Case, checked: bool = True) -> tuple[float, list[np.ndarray]]:
        def timer(calls: int) -> float:
            start = time.perf_counter()
            for _ in range(calls):
                self.result = jax.block_until_ready(self.function(*self.arguments))
            return time.perf_counter() - start

        self.timers = {case: timer}
        return timer(1), [np.concatenate([np.ravel(x) for x in jax.tree.leaves(self.result)])]


def measure(rounds: int, seconds: float, name: str) -> report.Row:
    case, row = Case(name, 0), {"tracer": Measurement(), "jax": Measurement()}
    trial = "benchmarks.libraries.__main__:LibraryTrial"
    with ExitStack() as stack:
        workers = {x: stack.enter_context(closing(Worker(x, trial=trial))) for x in row}
        all_at_once([partial(worker.prepare, case) for worker in workers.values()])
        for framework, result in row.items():
            with noting_failure(result):
                result.first_call, result.values = workers[framework].start(case)
        take_turns([(partial(workers[x].time, case), row[x]) for x in row], rounds, seconds)
    if all(result.values for result in row.values()):
        (ours,), (theirs,) = (result.values for result in row.values())
        distance = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        if not distance <= (CHAOTIC_TOLERANCE if PROGRAMS[name] in sampling.CHAOTIC else TOLERANCE):
            row["tracer"].status = "wrong"
            row["tracer"].reason = f"its result differs from JAX's by {distance:.2g} of the norm"
    return row


def table() -> report.Table:
    columns = []
    for suffix, of in ("", lambda x: 1e3 * x.call), (", first", lambda x: 1e3 * x.first_call):
        ours, theirs = figure(f"tracer{suffix}", "tracer", of), figure(f"JAX{suffix}", "jax", of)
        columns += [ours, theirs, ratio("JAX ÷ tracer", [theirs], ours)]
    return report.Table("A call, ms", columns)


def main() -> int:
    parser = command.parser_of("benchmarks.libraries", __doc__, {})
    parser.add_argument("names", nargs="*", help=f"any of {' '.join(PROGRAMS)} (default: all)")
    command.add_turns(parser, rounds=5, seconds=0.1)
    options = parser.parse_args()
    if unknown := set(options.names) - PROGRAMS.keys():
        parser.error(f"no program is called {min(unknown)}")
    groups = {name: [x.__name__ for x in group] for name, group in GROUPS.items()}
    measured = partial(measure, options.rounds, options.seconds)
    rows = command.tabulate(
        table(), {"chosen": options.names} if options.names else groups, measured
    )
    return report.exit_status(rows.values())


if __name__ == "__main__":
    sys.exit(main())
