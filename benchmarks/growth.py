"""Time tracer on each workload at ten times its size, beside the growth of its floor, on Linux.

Where the data grows as the square of the size, as that of a product does, the size is tripled.
"Excess" is the growth of the time over that of the floor, so above 1 something else has grown.
Memory is the private growth of benchmarks.footprint, and data is the working set.
"""

import math
import sys
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from . import command, frameworks, report
from .contest import standard
from .footprint import private, weigh
from .machine import Machine
from .measure import Measurement, noting_failure, take_turns
from .probes import measure_machine
from .record import floor_column
from .report import figure, ratio
from .trial import Case
from .worker import Worker, all_at_once
from .workloads import TUNED_GROUPS, WORKLOADS

SIZES = ("standard", "large")
BUDGET_SECONDS = 2


def enlarged(case: Case) -> Case:
    ops, make = frameworks.load("tracer", "cpu", None), WORKLOADS[case.workload].make
    once, twice = (
        sum(x.nbytes for x in make(ops, np.random.default_rng(0), size).inputs)
        for size in (case.size, 2 * case.size)
    )
    power = max(round(math.log2(twice / once)), 1)
    return case._replace(size=case.size * round(10 ** (1 / power)))


def measure(rounds: int, seconds: float, workload: str) -> report.Row:
    cases = dict(zip(SIZES, [standard(workload), enlarged(standard(workload))], strict=True))
    row = {name: Measurement() for name in SIZES}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker("tracer"))) for name in SIZES}
        all_at_once(partial(weigh, workers[name], cases[name], row[name]) for name in SIZES)
        entrants = [(partial(workers[name].time, cases[name]), row[name]) for name in SIZES]
        take_turns(entrants, rounds, seconds, BUDGET_SECONDS)
        for name, result in row.items():
            if not result.status:
                with noting_failure(result):
                    result.work = workers[name].work(cases[name])
                    result.about = workers[name].describe(cases[name])
    return row


def table(machine: Machine) -> report.Table:
    def both(title: str, of: report.Figure) -> list[report.Column]:
        return [figure(title, SIZES[0], of), figure("and large", SIZES[1], of)]

    times = both("A call, µs", report.microseconds)
    floors = [floor_column("", name, machine) for name in SIZES]
    longer = ratio("Time grows", times[1:], times[0])
    higher = ratio("Floor grows", floors[1:], floors[0])
    columns = [report.Column("Large", lambda row: row["large"].about, text_width=30)]
    columns += [*times, longer, higher, ratio("Excess", [longer], higher)]
    columns += both("Data, MB", lambda result: result.work.held / 1e6) + both("Memory, MB", private)
    return report.Table("Workload", columns)


def main() -> int:
    parser = command.parser_of("benchmarks.growth", __doc__, TUNED_GROUPS)
    command.add_turns(parser, rounds=5, seconds=0.1)
    options = command.parse(parser, TUNED_GROUPS)
    machine = measure_machine()
    print(machine, end="\n\n")
    measured = partial(measure, options.rounds, options.seconds)
    return report.exit_status(command.tabulate(table(machine), options.groups, measured).values())


if __name__ == "__main__":
    sys.exit(main())
