"""What the commands that go through the workloads share: options, and printing as they go."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

from . import report
from .workloads import listing, select


def parser_of(module: str, description: str, among: dict[str, list]) -> argparse.ArgumentParser:
    """It takes the names of workloads, `among` these groups, if there are any."""
    parser = argparse.ArgumentParser(
        prog=f"python -m {module}",
        description=description,
        epilog=listing(among),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if among:
        parser.add_argument("names", nargs="*", help="workloads or groups, below (default: all)")
    return parser


def positive(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"it must be positive, got {text}")
        return kind(text)

    return number


def add_turns(parser: argparse.ArgumentParser, rounds: int, seconds: float) -> None:
    add = parser.add_argument
    add("--rounds", type=positive(int), default=rounds, help=f"turns for each (default: {rounds})")
    add("--seconds", type=positive(float), default=seconds, help=f"of a turn (default: {seconds})")


def parse(parser: argparse.ArgumentParser, among: dict[str, list]) -> argparse.Namespace:
    """The options, with `groups`, which holds the names of the workloads chosen."""
    options = parser.parse_args()
    try:
        options.groups = select(options.names, among)
    except ValueError as error:
        parser.error(str(error))
    return options


def show(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)


def tabulate(
    table: report.Table, groups: dict[str, Any], measure: Callable[[str], report.Row]
) -> report.Group:
    """Measure each row, and print it at once. Then say why any figure is missing."""
    rows: report.Group = {}
    show(table.lines(groups, lambda name: rows.setdefault(name, measure(name))))
    show(["", *report.notes(rows)])
    return rows
