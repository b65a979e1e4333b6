"""Compare the peak resident memory of tracer and JAX on each workload, on Linux.

Each has a new process with empty caches, which compiles the workload and calls it three times.
Growth is over the state after the imports and with the inputs made, so it includes compiling.
Private is that growth without the pages of shared libraries that are read in, such as LLVM's.
The peak is the whole process's, with the benchmark's own copy of the inputs.
"""

import sys
from contextlib import ExitStack, closing
from functools import partial

from . import command, report
from .contest import COLD, prepare, standard
from .measure import Measurement, noting_failure
from .report import figure, ratio
from .trial import Case
from .worker import Worker, all_at_once
from .workloads import GROUPS


def growth(result: Measurement) -> float:
    return (result.resident.peak - result.resident.before) / 1e6


def private(result: Measurement) -> float:
    return max(growth(result) - result.resident.libraries / 1e6, 0)


def peak(result: Measurement) -> float:
    return result.resident.peak / 1e6


def weigh(worker: Worker, case: Case, result: Measurement) -> None:
    prepare(worker, case, result)
    if not result.status:
        with noting_failure(result):
            result.resident = worker.footprint(case)


def measure(workload: str) -> report.Row:
    row = {name: Measurement() for name in COLD}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker(name))) for name in row}
        all_at_once(partial(weigh, workers[name], standard(workload), row[name]) for name in row)
    return row


def table() -> report.Table:
    columns = []
    for of in growth, private, peak:
        ours = figure(f"tracer, {of.__name__}", "tracer", of)
        theirs = figure("JAX", "jax", of)
        columns += [ours, theirs, ratio("JAX ÷ tracer", [theirs], ours)]
    return report.Table("Resident memory, MB", columns)


def main() -> int:
    options = command.parse(command.parser_of("benchmarks.footprint", __doc__, GROUPS), GROUPS)
    return report.exit_status(command.tabulate(table(), options.groups, measure).values())


if __name__ == "__main__":
    sys.exit(main())
