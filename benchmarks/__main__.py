"""Time tracer beside its peers, and beside each workload's floor (see benchmarks/floors.py).

tracer and JAX get new processes with empty caches for each workload. Those time the first call,
from handing over the function to the result. One more process of each finds the code on disk,
and times a warm first call. Each other peer has one process, and keeps what it compiles.
The frameworks then take turns, the others stopped, and a figure is the median of the rounds.
Results are checked against each other. The tables are in Markdown.
The exit status is 1 if any framework failed or gave a wrong result.
"""

import argparse
import sys
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import platformdirs

from . import chart, command, report
from .contest import Contest, Method, in_process
from .frameworks import ON_CPU
from .measure import BASELINE
from .probes import measure_machine
from .record import Record
from .workloads import GROUPS


def parse_arguments() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = command.parser_of("benchmarks", __doc__, GROUPS)
    add = parser.add_argument
    add(
        "--frameworks",
        nargs="+",
        choices=ON_CPU,
        metavar="NAME",
        help=f"any of {' '.join(ON_CPU)} (default: all)",
    )
    command.add_turns(parser, rounds=7, seconds=0.1)
    add(
        "--starts",
        type=command.positive(int),
        default=3,
        help="new processes, of whose cold first calls the median is taken (default: 3)",
    )
    add(
        "--peer-caches",
        type=path,
        default=platformdirs.user_cache_path("tracer") / "benchmarks",
        metavar="DIR",
        help="where torch.compile and PyTensor keep their code (default: %(default)s)",
    )
    add("--baseline", type=path, metavar="DIR", help="also time the tracer of this checkout")
    add("--save", type=path, metavar="JSON", help="keep the results here, as they come")
    add("--show", nargs="+", type=path, metavar="JSON", help="report on these, and time nothing")
    add("--chart", type=path, metavar="PNG", help="draw the ratios to the fastest peer")
    add(
        "--in-process",
        action="store_true",
        help="for tuning and profiling: run one framework (default: tracer) in this process, "
        "with its caches as they are and full tracebacks",
    )
    options = command.parse(parser, GROUPS)

    chosen = options.frameworks or (["tracer"] if options.in_process else ON_CPU)
    options.columns = [*dict.fromkeys(chosen)]
    if options.baseline:
        options.columns.insert(1, BASELINE)
        if not all((options.baseline / name).is_dir() for name in ("tracer", "backends")):
            parser.error(f"--baseline needs a checkout of tracer, got {options.baseline}")
    if options.in_process and len(options.columns) > 1:
        parser.error("--in-process takes one framework, since their threads would compete")
    for file in filter(None, [options.save, options.chart]):
        if not file.parent.is_dir():
            parser.error(f"there is no folder {file.parent} for {file.name}")
    if options.chart and not find_spec("matplotlib"):
        parser.error('--chart needs Matplotlib, which pip install ".[plot]" brings')
    if options.show and (options.names or options.save):
        parser.error("--show reports on whole files, and takes neither names nor --save")
    try:
        options.saved = options.show and Record.load(options.show)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"--show needs files that --save has written, got {error!r}")
    return options


def run(options: argparse.Namespace) -> Record:
    record = Record(measure_machine(), options.columns)
    method = Method(
        options.rounds, options.seconds, options.starts, options.peer_caches, options.baseline
    )
    group_of = {name: group for group, names in options.groups.items() for name in names}
    print(record.machine, end="\n\n")
    with closing(Contest(options.columns, method)) as contest:
        here = partial(in_process, options.columns[0], method)
        measure = here if options.in_process else contest.measure

        def recorded(name: str) -> report.Row:
            row = record.groups.setdefault(group_of[name], {})[name] = measure(name)
            for result in row.values():
                result.values = []
            if options.save:
                record.save(options.save)
            return row

        command.tabulate(record.call_table(), options.groups, recorded)
    return record


def main() -> int:
    options = parse_arguments()
    if record := options.saved:
        print(record.machine, end="\n\n")
        command.tabulate(record.call_table(), record.groups, record.rows.__getitem__)
    else:
        record = run(options)
    command.show(record.closing())
    if options.chart:
        try:
            chart.draw(record, options.chart)
        except ValueError as error:
            sys.exit(str(error))
    return report.exit_status(record.rows.values())


if __name__ == "__main__":
    sys.exit(main())
