"""Tables in Markdown. A ratio is a peer's time over tracer's, so above 1 tracer is ahead."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from .measure import FAULTS, Measurement

Row = dict[str, Measurement]  # By framework.
Group = dict[str, Row]  # By workload.
Figure = Callable[[Measurement], float]

NAME_WIDTH = 26
COLUMN_WIDTH = 15


class Column(NamedTuple):
    title: str
    value: Callable[[Row], float | str]
    """A string stands in place of a figure."""
    is_ratio: bool = False
    text_width: int = 0
    """Of a column of words."""


def figure(title: str, name: str, of: Figure) -> Column:
    """A column of one framework's figures."""
    return Column(title, lambda row: cell(row.get(name), of))


def ratio(title: str, over: list[Column], under: Column) -> Column:
    """The least of some columns, divided by another."""

    def value(row: Row) -> float | str:
        above, below = _figures(x.value(row) for x in over), _figures([under.value(row)])
        return min(above) / below[0] if above and below and below[0] else "-"

    return Column(title, value, is_ratio=True)


def mean(column: Column, rows: Iterable[Row]) -> float | str:
    """The geometric mean of a column of ratios."""
    ratios = [x for x in _figures(map(column.value, rows)) if x > 0] if column.is_ratio else []
    return geometric_mean(ratios) if ratios else ""


def _figures(values: Iterable[float | str]) -> list[float]:
    return [value for value in values if not isinstance(value, str) and not math.isnan(value)]


@dataclass(frozen=True)
class Table:
    """Its cells are padded, so that it also reads well as it is printed, row by row."""

    title: str
    columns: list[Column]
    name_width: int = NAME_WIDTH

    def lines(self, groups: dict[str, Any], row_of: Callable[[str], Row]) -> Iterator[str]:
        """Each group names its rows, which are asked for one at a time."""
        yield self.heading()
        everything = []
        for group, names in groups.items():
            rows = []
            for name in names:
                rows.append(row_of(name))
                yield self.row(name, rows[-1])
            yield from self.summary(group, rows)
            everything += rows
        if len(groups) > 1:
            yield from self.summary("all", everything)

    def heading(self) -> str:
        rules = ["-" * (self._width(x) - 1) + ("-" if x.text_width else ":") for x in self.columns]
        titles = [column.title for column in self.columns]
        return f"{self._line(self.title, titles)}\n{self._line('-' * self.name_width, rules)}"

    def row(self, name: str, row: Row) -> str:
        return self._line(name, [_shown(x.value(row), x.is_ratio) for x in self.columns])

    def summary(self, name: str, rows: list[Row]) -> list[str]:
        """The line that closes a group, if there is a ratio to average."""
        means = [_shown(mean(column, rows), is_ratio=True) for column in self.columns]
        cells = [text and f"**{text}**" for text in means]
        return [self._line(f"**{name}**, geom. mean", cells)] if any(means) else []

    def _line(self, name: str, cells: list[str]) -> str:
        padded = [
            (text.ljust if column.text_width else text.rjust)(self._width(column))
            for column, text in zip(self.columns, cells, strict=True)
        ]
        return f"| {' | '.join([name.ljust(self.name_width), *padded])} |"

    def _width(self, column: Column) -> int:
        return max(len(column.title), column.text_width, 9)


def _shown(value: float | str, is_ratio: bool) -> str:
    if isinstance(value, str):
        return value
    return "-" if math.isnan(value) else f"{value:.2f}" if is_ratio else rounded(value)


def line(name: str, cells: list[str]) -> str:
    return name + "".join(cell.rjust(COLUMN_WIDTH) for cell in cells)


def cell(result: Measurement | None, show: Callable[[Measurement], Any]) -> Any:
    return "-" if result is None else result.status or show(result)


def microseconds(result: Measurement) -> float:
    return result.call * 1e6


def first_milliseconds(result: Measurement) -> float:
    return result.first_call * 1e3


def save_json(value: Any, path: Path) -> None:
    """A run that is killed while it writes still leaves the last whole file."""
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(value, indent=1))
    draft.replace(path)


def exit_status(rows: Iterable[Row]) -> int:
    return int(any(result.status in FAULTS for row in rows for result in row.values()))


def notes(rows: Group) -> list[str]:
    """Why each figure that is missing is missing, with each reason given once."""
    workloads = defaultdict(list)
    for workload, row in rows.items():
        for framework, result in row.items():
            if result.status:
                workloads[framework, result.reason].append(workload)
    return [
        f"{framework} ({', '.join(names)}): {reason}"
        for (framework, reason), names in workloads.items()
    ]


def rounded(figure: float) -> str:
    decimals = 2 if figure < 10 else 1 if figure < 100 else 0
    return f"{figure:,.{decimals}f}"
