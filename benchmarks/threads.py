"""Time tracer on one thread and on two, taking turns with a loop of multiply-adds on each.

That loop shows what a second thread can give at the time, on a machine that may be shared.
A workload is bound by arithmetic if its floor is, and that floor is long enough to share out.
The last column repeats the gain for those workloads alone.
"""

import sys
from contextlib import closing
from functools import partial

from . import command, report
from .contest import prepare, standard
from .machine import Machine
from .measure import Measurement, check_agreement, noting_failure, take_turns
from .probes import measure_machine, multiply_adds
from .record import floor_column
from .report import Column, figure, ratio
from .worker import Worker, Workers, all_at_once
from .workloads import GROUPS

THREADS = {"tracer.1": 1, "tracer.2": 2}
# About ten times what it takes to start and join a second thread once.
LEAST_SHARED_SECONDS = 20e-6
LOOP_OPERATIONS = 1e8


def bound_by(machine: Machine, result: Measurement) -> str:
    if result.work is None:
        return "-"
    if machine.floor(result.work) < LEAST_SHARED_SECONDS:
        return "too short"
    is_arithmetic = machine.arithmetic(result.work) >= machine.traffic(result.work)
    return "arithmetic" if is_arithmetic else "traffic"


def table(machine: Machine) -> report.Table:
    one = figure("1 thread", "tracer.1", report.microseconds)
    two = figure("2 threads", "tracer.2", report.microseconds)
    loops = [figure("", f"loop.{count}", report.microseconds) for count in (1, 2)]
    bound = Column("Bound by", lambda row: bound_by(machine, row["tracer.2"]), text_width=10)
    gain = ratio("Gain", [one], two)
    chosen = Column(
        "Gain, if arithmetic",
        lambda row: gain.value(row) if bound.value(row) == "arithmetic" else "",
        is_ratio=True,
    )
    columns = [bound, floor_column("Floor", "tracer.2", machine), one, two, gain]
    return report.Table("A call, µs", [*columns, ratio("Loop's gain", loops[:1], loops[1]), chosen])


def measure(workers: Workers, rounds: int, seconds: float, workload: str) -> report.Row:
    case, row = standard(workload), {name: Measurement() for name in THREADS}
    all_at_once([partial(prepare, workers[name], case, row[name]) for name in row])
    for name, result in row.items():
        with noting_failure(result):
            _, result.values = workers[name].start(case)
            result.work = workers[name].work(case)
    check_agreement(row, workload=workload)

    entrants = [(partial(workers[name].time, case), result) for name, result in row.items()]
    for count in THREADS.values():
        loop, row[f"loop.{count}"] = multiply_adds("float32", count), Measurement()
        entrants.append((lambda n, loop=loop: loop(n * LOOP_OPERATIONS), row[f"loop.{count}"]))
    take_turns(entrants, rounds, seconds)
    return row


def main() -> int:
    parser = command.parser_of("benchmarks.threads", __doc__, GROUPS)
    command.add_turns(parser, rounds=9, seconds=0.08)
    options = command.parse(parser, GROUPS)
    machine = measure_machine(threads=2)
    print(machine, end="\n\n")

    def worker(name: str) -> Worker:
        return Worker("tracer", settings={"TRACER_NUM_THREADS": str(THREADS[name])})

    with closing(Workers(worker)) as workers:
        measured = partial(measure, workers, options.rounds, options.seconds)
        rows = command.tabulate(table(machine), options.groups, measured)
    return report.exit_status(rows.values())


if __name__ == "__main__":
    sys.exit(main())
