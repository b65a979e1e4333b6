"""Time each function, jitted, on small and large input, beside NumPy or SciPy and JAX.

Each framework has one process, and they take turns. Results are checked against each other.
A ratio is tracer's time over that of the faster peer, and the worst on large input comes first.
"Eager adds" is what tracer's call, not jitted, takes beyond NumPy's on the small input.
The exit status is 1 if any framework failed or gave a wrong result.
"""

import argparse
import math
import sys
from contextlib import closing
from fnmatch import fnmatchcase
from functools import partial

from .. import report
from ..measure import Measurement, check_agreement, noting_failure, take_turns
from ..trial import Case
from ..worker import Worker, Workers
from .inputs import LARGE, SMALL
from .table import ENTRIES

PEERS = ["numpy", "jax"]
# A function that has taken this many seconds on one framework gets no more rounds there.
BUDGET = 0.1
LIMIT = 60
TRIAL = "benchmarks.sweep.trial:FunctionTrial"
WIDTH = 11

Timings = dict[int, report.Row]  # By size.


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.sweep",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", help="functions or patterns, such as sort 'linalg.*' (default: all)")
    add("--peers", nargs="+", choices=PEERS, default=PEERS, help="(default: both)")
    add("--dtype", choices=["float32", "float64"], default="float32", help="(default: float32)")
    add("--order", choices=["large", "small", "eager"], default="large", help="(default: large)")
    add("--rounds", type=int, default=3, help="turns for each (default: 3)")
    add("--seconds", type=float, default=0.004, help="a turn's length (default: 0.004)")
    options = parser.parse_args(arguments)

    for pattern in options.names:
        if not matching(pattern):
            parser.error(f"no function matches {pattern!r}; an alias goes by its older name")
    options.names = list(dict.fromkeys(x for name in options.names or "*" for x in matching(name)))
    if options.rounds < 1 or not options.seconds > 0:
        parser.error("--rounds and --seconds must be positive")
    return options


def matching(pattern: str) -> list[str]:
    return [
        name
        for name, entry in ENTRIES.items()
        if fnmatchcase(name, pattern) or fnmatchcase(entry.function, pattern)
    ]


def measure(name: str, size: int, workers: Workers, options: argparse.Namespace) -> report.Row:
    case = Case(name, size, options.dtype)
    frameworks = ["tracer", *options.peers, *["eager"] * (size == SMALL)]
    row = {framework: Measurement() for framework in frameworks}
    for framework, result in row.items():
        with noting_failure(result):
            result.first_call, result.values = workers[framework].start(case)
    entrants = [(partial(workers[framework].time, case), row[framework]) for framework in row]
    take_turns(entrants, options.rounds, options.seconds, BUDGET)
    check_agreement(row)
    return row


def microseconds(result: Measurement) -> float:
    """The best round, since those as short as these are easily disturbed."""
    return min(result.rounds) * 1e6


def figures(timings: Timings) -> dict[str, float]:
    """What the lines can be ordered by. Where a time is missing, the figure is NaN."""
    small, large = (
        {name: microseconds(result) for name, result in timings[size].items() if not result.status}
        for size in (SMALL, LARGE)
    )

    def ratio(times: dict[str, float]) -> float:
        fastest = min((times[peer] for peer in PEERS if peer in times), default=math.nan)
        return times.get("tracer", math.nan) / fastest

    added = small.get("eager", math.nan) - small.get("numpy", math.nan)
    return {"large": ratio(large), "small": ratio(small), "eager": added}


def table(results: dict[str, Timings], peers: list[str], order: str) -> list[str]:
    def badness(name: str) -> tuple[bool, float]:
        figure, rows = figures(results[name])[order], results[name].values()
        return any(row["tracer"].status for row in rows), -math.inf if figure != figure else figure

    def shown(figure: float) -> str:
        return "-" if math.isnan(figure) else report.rounded(figure)

    frameworks = ["tracer", *peers]
    lines = [
        ["", *["large:", *[""] * len(frameworks)], "small:"],
        ["A call, µs", *2 * [*frameworks, "ratio"], "eager adds"],
    ]
    for name in sorted(results, key=badness, reverse=True):
        cells, found = [name], figures(results[name])
        for size, ratio in (LARGE, found["large"]), (SMALL, found["small"]):
            row = results[name][size]
            cells += [report.cell(row[x], lambda y: shown(microseconds(y))) for x in frameworks]
            cells.append(shown(ratio))
        lines.append([*cells, shown(found["eager"])])
    width = max(len(name) for name, *_ in lines)
    return [name.ljust(width) + "".join(x.rjust(WIDTH) for x in cells) for name, *cells in lines]


def main(arguments: list[str] | None = None) -> int:
    options = parse_arguments(arguments)
    results: dict[str, Timings] = {}
    with closing(Workers(partial(Worker, limit=LIMIT, trial=TRIAL))) as workers:
        for done, name in enumerate(options.names):
            if sys.stderr.isatty():
                print(f"{done}/{len(options.names)} {name}\033[K", end="\r", file=sys.stderr)
            results[name] = {size: measure(name, size, workers, options) for size in (SMALL, LARGE)}

    rows = {
        f"{name} {label}": timings[size]
        for name, timings in results.items()
        for size, label in ((SMALL, "small"), (LARGE, "large"))
    }
    print(*table(results, options.peers, options.order), *report.notes(rows), sep="\n")
    return report.exit_status(rows.values())


if __name__ == "__main__":
    sys.exit(main())
