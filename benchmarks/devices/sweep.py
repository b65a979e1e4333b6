"""The section that times every workload at a few sizes, to show where the GPU overtakes."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from .. import report
from ..trial import Case
from ..workloads import TUNED_GROUPS, WORKLOADS
from . import plot
from .command import Section
from .results import COLUMNS, CPU, GPU, PEERS, Results, Rows
from .schedule import Job

NAME = "workloads"
NAME_WIDTH = 40


def jobs(options: argparse.Namespace) -> list[Job]:
    swept = {"none": [], "tracer": [CPU, GPU], "all": options.frameworks}[options.sweep]

    def job(name: str) -> Job:
        workload = WORKLOADS[name]
        columns = {workload.standard: options.frameworks}
        for size in workload.sizes:
            columns.setdefault(size, [x for x in options.frameworks if x in swept])
        return {Case(name, size, options.precision): names for size, names in columns.items()}

    return [job(name) for names in options.groups.values() for name in names]


def _table(
    title: str, figure: report.Figure, results: Results, rivals: dict[str, list[str]]
) -> report.Table:
    times = {name: report.figure(name, name, figure) for name in COLUMNS}
    ratios = [
        report.ratio(f"{label}/tracer", [times[name] for name in names], times[GPU])
        for label, names in rivals.items()
    ]
    return report.Table(title, [times[name] for name in results.columns] + ratios, NAME_WIDTH)


def call_table(results: Results) -> report.Table:
    rivals = {"cpu": [CPU], "jax": ["jax"], "fastest": PEERS}
    return _table(f"A call at {results.precision}, µs", report.microseconds, results, rivals)


def first_call_table(results: Results) -> report.Table:
    return _table("The first call, ms", report.first_milliseconds, results, {"jax": ["jax"]})


def row(results: Results, case: Case) -> str:
    workload = WORKLOADS[case.workload]
    mark = " *" if case.size == workload.standard else ""
    label = f"{case.workload}, {workload.scale} {case.size:,}{mark}"
    return call_table(results).row(label, results.rows(NAME)[case])


def by_workload(results: Results) -> dict[str, Rows]:
    rows = results.rows(NAME)
    found = {name: sorted(case for case in rows if case.workload == name) for name in WORKLOADS}
    return {name: {case: rows[case] for case in cases} for name, cases in found.items() if cases}


def crossover(rows: Rows) -> str:
    """Words for the sizes at which the GPU is ahead of the CPU. Empty if none has both times."""
    is_ahead = {
        case.size: row[GPU].call < row[CPU].call
        for case, row in rows.items()
        if all(name in row and not row[name].status for name in (CPU, GPU))
    }
    ahead = [size for size in is_ahead if is_ahead[size]]
    behind = [size for size in is_ahead if not is_ahead[size]]
    if not is_ahead:
        return ""
    if not ahead or not behind:
        return f"the {'GPU' if ahead else 'CPU'} is ahead at every size timed"
    if max(behind) < min(ahead):
        return f"the GPU overtakes between {max(behind):,} and {min(ahead):,}"
    return f"the GPU is ahead only at {' and '.join(f'{size:,}' for size in ahead)}"


def closing(results: Results) -> Iterator[str]:
    rows = results.rows(NAME)
    standard = {x.workload: rows[x] for x in rows if x.size == WORKLOADS[x.workload].standard}
    groups = {
        name: {x.name: standard[x.name] for x in group if x.name in standard}
        for name, group in TUNED_GROUPS.items()
    }
    yield "* is the standard size, at which the means and the first calls below are taken."
    yield "A ratio is a time over tracer's on the GPU; fastest is the fastest peer.\n"
    for name, group in groups.items():
        yield from call_table(results).summary(name, [*group.values()])
    yield ""
    for name, sized_rows in by_workload(results).items():
        if words := crossover(sized_rows):
            yield f"{name}, by {WORKLOADS[name].scale}: {words}"

    yield ""
    yield from first_call_table(results).lines(groups, standard.__getitem__)
    yield ""
    yield "A process serves many workloads, so only its first pays for starting the compiler."
    if results.together:
        yield "These calls competed with other processes, so each is an upper bound."
    yield ""


def draw(results: Results, folder: Path) -> None:
    panels = [
        (WORKLOADS[name], rows, crossover(rows)) for name, rows in by_workload(results).items()
    ]
    plot.draw(panels, f"{results.machine}, products at {results.precision}", folder / "sweep.png")


SECTION = Section(
    NAME,
    jobs,
    heading=lambda results: call_table(results).heading(),
    row=row,
    closing=closing,
    draw=draw,
    reports_first_calls=True,
)
