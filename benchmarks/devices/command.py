"""Time tracer on the CPU and the GPU, beside JAX and PyTorch on the same card.

Inputs are on the device already. On the GPU, calls of functions and of training steps alike are
made back to back with one wait at the end, so a time is that of throughput, not of latency. The
processes take turns, the others stopped, and a figure is the median of the rounds. Results are
checked against each other. The exit status is 1 if anything failed, was too slow or was wrong.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from .. import card, report
from ..trial import Case
from ..workloads import TUNED_GROUPS, listing, select
from .results import COLUMNS, CPU, Results
from .schedule import Job, Method, Teams

PRECISIONS = ["float32", "tensorfloat32"]


@dataclass(frozen=True)
class Section:
    name: str
    jobs: Callable[[argparse.Namespace], list[Job]]
    heading: Callable[[Results], str]
    row: Callable[[Results, Case], str]
    closing: Callable[[Results], Iterator[str]] = lambda results: iter(())
    draw: Callable[[Results, Path], None] = lambda results, folder: None
    reports_first_calls: bool = False
    most_at_once: int = 64


def parse_arguments(module: str, sections: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=f"python -m {module}",
        description=__doc__,
        epilog=listing(TUNED_GROUPS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", help="workloads or groups, listed below, to time and nothing else")
    add("--sections", nargs="+", choices=sections, help="in this order (default: all)")
    add(
        "--frameworks",
        nargs="+",
        choices=COLUMNS,
        default=[name for name in COLUMNS if name != "torch.compile"],
        metavar="NAME",
        help=f"any of {' '.join(COLUMNS)} (default: all but torch.compile, which is slow to start)",
    )
    add("--precision", choices=PRECISIONS, default="float32", help="of the workloads' products")
    add(
        "--sweep",
        choices=["none", "tracer", "all"],
        default="tracer",
        help="who is timed at every size, and not only the standard one (default: tracer)",
    )
    add(
        "--together",
        type=int,
        default=0,
        metavar="N",
        help="compile N workloads at once, in N processes for each framework. This is much "
        "quicker, but first calls compete, and so do JAX's trials of kernels",
    )
    add("--rounds", type=int, default=5, help="turns for each (default: 5)")
    add("--seconds", type=float, default=0.02, help="a turn's length (default: 0.02)")
    add("--limit", type=float, default=60, help="seconds allowed a first call (default: 60)")
    add("--megabytes", type=int, default=1024, help="of a memory-bound kernel's array")
    add(
        "--out",
        type=Path,
        default=Path("build/devices"),
        metavar="DIR",
        help="for results.json, tables.txt and sweep.png (default: build/devices)",
    )
    add("--redraw", nargs="+", type=Path, metavar="JSON", help="report on these, and time nothing")
    # With "cpu", all this can be tried where there is no card.
    add("--accelerator", choices=["cpu", "gpu"], default="gpu", help=argparse.SUPPRESS)
    options = parser.parse_args()

    try:
        options.groups = select(options.names, TUNED_GROUPS)
        options.saved = options.redraw and _merged(options.redraw)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if options.names and "workloads" not in (options.sections or sections):
        parser.error("names choose among the workloads, but that section is not to be run")
    amounts = options.rounds, options.seconds, options.limit, options.megabytes
    if not all(amount > 0 for amount in amounts) or options.together < 0:
        parser.error("--rounds, --seconds, --limit, --megabytes and --together must be positive")
    options.sections = options.sections or (["workloads"] if options.names else sections)
    options.frameworks = [name for name in COLUMNS if name in options.frameworks]
    return options


def _merged(paths: list[Path]) -> Results:
    first, *others = map(Results.load, paths)
    for other in others:
        first.merge(other)
    return first


def _empty_results(options: argparse.Namespace) -> Results:
    results = Results("", options.precision, options.frameworks, bool(options.together))
    try:
        name = card.name() if options.accelerator == "gpu" else "the same CPU in the GPU's place"
    except NotImplementedError as error:
        name, results.absence = "no GPU", str(error)
    results.machine = f"{os.cpu_count()} CPU cores and {name}"
    return results


def _preamble(results: Results) -> str:
    if results.absence:
        return f"{results.machine}. The GPU's columns are empty, since {results.absence}.\n"
    return f"{results.machine}. GPU calls are timed back to back, with one wait at the end.\n"


def _measure(
    section: Section, options: argparse.Namespace, teams: Teams, results: Results
) -> Iterator[Case]:
    jobs = section.jobs(options)
    if results.absence:
        jobs = [{case: [CPU] for case, names in job.items() if CPU in names} for job in jobs]
    jobs = [{case: names for case, names in job.items() if names} for job in jobs]
    at_once = min(options.together or 1, section.most_at_once)
    first_alone = section.reports_first_calls and not options.together
    for case, row in teams.run([job for job in jobs if job], at_once, first_alone):
        results.sections.setdefault(section.name, {})[case] = row
        results.save(options.out / "results.json")
        yield case


def _closing(section: Section, results: Results) -> Iterator[str]:
    yield ""
    yield from section.closing(results)
    rows = results.rows(section.name).items()
    yield from report.notes({_label(case): row for case, row in rows})


def _label(case: Case) -> str:
    return f"{case.workload} {case.size}{' TF32' if case.precision == 'tensorfloat32' else ''}"


def _write_reports(sections: list[Section], results: Results, folder: Path) -> str:
    lines = [_preamble(results)]
    for section in sections:
        if rows := results.rows(section.name):
            lines += [section.heading(results), *(section.row(results, case) for case in rows)]
            lines += _closing(section, results)
            section.draw(results, folder)
    (folder / "tables.txt").write_text("\n".join(lines) + "\n", "utf-8")
    return "\n".join(lines)


def main(module: str, available: list[Section]) -> int:
    by_name = {section.name: section for section in available}
    options = parse_arguments(module, list(by_name))
    sections = [by_name[name] for name in dict.fromkeys(options.sections)]
    options.out.mkdir(parents=True, exist_ok=True)
    if options.saved:
        print(_write_reports(sections, options.saved, options.out))
        return 0

    start, results = time.perf_counter(), _empty_results(options)
    print(_preamble(results), flush=True)
    method = Method(options.rounds, options.seconds, options.limit, options.accelerator)
    with closing(Teams(method)) as teams:
        for section in sections:
            for index, case in enumerate(_measure(section, options, teams, results)):
                if index == 0:
                    print(section.heading(results))
                print(section.row(results, case), flush=True)
            if results.rows(section.name):
                print("\n".join(_closing(section, results)), flush=True)
        _write_reports(sections, results, options.out)
    print(f"Written to {options.out} after {time.perf_counter() - start:.0f} s.")
    return report.exit_status(row for rows in results.sections.values() for row in rows.values())
