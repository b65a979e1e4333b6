"""Time tracer beside its peers.

Each workload gets a fresh process with empty caches for each framework. That times its first call,
from handing over the function to the result. A second process of tracer's finds the first one's
code on disk, and times a warm first call. The first processes then take turns, the others stopped,
and the figure is the median of the rounds. Results are checked against each other.
The exit status is 1 if any framework failed or gave a wrong result.
"""

import argparse
import sys

from . import report
from .frameworks import ON_CPU
from .measure import measure
from .trial import Trial
from .worker import Worker
from .workloads import LISTING, select


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=LISTING,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help="workloads or groups, listed below (default: all)")
    parser.add_argument(
        "--frameworks",
        nargs="+",
        choices=ON_CPU,
        metavar="NAME",
        help=f"any of {' '.join(ON_CPU)} (default: all)",
    )
    parser.add_argument("--rounds", type=int, default=7, help="turns for each (default: 7)")
    parser.add_argument("--seconds", type=float, default=0.2, help="a turn's length (default: 0.2)")
    parser.add_argument(
        "--in-process",
        action="store_true",
        help="for tuning and profiling: run one framework (default: tracer) in this process, "
        "with its caches as they are and full tracebacks",
    )
    options = parser.parse_args()

    default = ["tracer"] if options.in_process else ON_CPU
    options.frameworks = list(dict.fromkeys(options.frameworks or default))
    try:
        options.groups = select(options.names)
    except ValueError as error:
        parser.error(str(error))
    if options.in_process and len(options.frameworks) > 1:
        parser.error("--in-process takes one framework, since their threads would compete")
    if options.rounds < 1 or not options.seconds > 0:
        parser.error("--rounds and --seconds must be positive")
    return options


def main() -> int:
    options = parse_arguments()
    runner = Trial if options.in_process else Worker
    rows: report.Group = {}

    tables = [report.call_table(options.frameworks), report.first_call_table(options.frameworks)]
    if "tracer" in options.frameworks and not options.in_process:
        tables += report.warm_tables(options.frameworks)

    for table in tables:
        print(table.heading(), flush=True)
        for group, names in options.groups.items():
            for name in names:
                # The first table measures as it goes, so that a long run shows its progress.
                if name not in rows:
                    rows[name] = measure(
                        name, options.frameworks, runner, options.rounds, options.seconds
                    )
                print(table.row(name, rows[name]), flush=True)
            print(table.summary(group, {name: rows[name] for name in names}))

    for note in report.notes(rows):
        print(note)
    return report.exit_status(rows.values())


if __name__ == "__main__":
    sys.exit(main())
