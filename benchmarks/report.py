"""The tables. A ratio is a peer's time over tracer's, so above 1 tracer is ahead."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import geometric_mean

from .measure import FAULTS, Measurement

Row = dict[str, Measurement]  # By framework.
Group = dict[str, Row]  # By workload.

NAME_WIDTH = 20
COLUMN_WIDTH = 15


@dataclass(frozen=True)
class Table:
    title: str
    figure: Callable[[Measurement], float]
    frameworks: list[str]
    rivals: dict[str, list[str]]  # For each ratio, by name, the fastest of these gives the time.
    subject: str = "tracer"
    name_width: int = NAME_WIDTH

    def heading(self) -> str:
        return self._line(self.title, self.frameworks, [f"{x}/tracer" for x in self.rivals])

    def row(self, workload: str, row: Row) -> str:
        cells = [cell(row.get(name), self._figure) for name in self.frameworks]
        ratios = ["-" if ratio is None else f"{ratio:.2f}" for ratio in self.ratios(row)]
        return self._line(workload, cells, ratios)

    def ratios(self, row: Row) -> list[float | None]:
        figures = {name: self.figure(result) for name, result in row.items() if not result.status}

        def ratio(names: list[str]) -> float | None:
            rivals = [figures[name] for name in names if name in figures]
            return min(rivals) / figures[self.subject] if rivals else None

        return [ratio(x) if self.subject in figures else None for x in self.rivals.values()]

    def summary(self, name: str, group: Group) -> str:
        """The line that closes a group, which is empty if there is no ratio to average."""
        columns = zip(*map(self.ratios, group.values()), strict=True)
        known = [[ratio for ratio in column if ratio is not None] for column in columns]
        if not any(known):
            return ""
        counts = [str(len(ratios)) for ratios in known]
        label = (
            f"{name}: geometric mean of {', '.join(counts if len({*counts}) > 1 else counts[:1])}"
        )
        means = [f"{geometric_mean(ratios):.2f}" if ratios else "-" for ratios in known]
        width = self.name_width + COLUMN_WIDTH * len(self.frameworks)
        return self._line(label.rjust(width), [], means) + "\n"

    def _figure(self, result: Measurement) -> str:
        return rounded(self.figure(result))

    def _line(self, name: str, cells: list[str], ratios: list[str]) -> str:
        padded = [ratio.rjust(COLUMN_WIDTH + 1) for ratio in ratios]
        return line(name.ljust(self.name_width), [*cells, *padded])


def line(name: str, cells: list[str]) -> str:
    return name + "".join(cell.rjust(COLUMN_WIDTH) for cell in cells)


def cell(result: Measurement | None, show: Callable[[Measurement], str]) -> str:
    return "-" if result is None else result.status or show(result)


def microseconds(result: Measurement) -> float:
    return result.call * 1e6


def first_milliseconds(result: Measurement) -> float:
    return result.first_call * 1e3


def call_table(frameworks: list[str]) -> Table:
    peers = [name for name in frameworks if name != "tracer"]
    return Table("A call, µs", microseconds, frameworks, _rivals(frameworks, peers))


def first_call_table(frameworks: list[str]) -> Table:
    # Eager PyTorch compiles nothing, and the other compilers take many times longer than JAX.
    peers = [name for name in frameworks if name == "jax"]
    return Table("The first call, ms", first_milliseconds, frameworks, _rivals(frameworks, peers))


def warm_tables(frameworks: list[str]) -> list[Table]:
    """Tracer's first call with its code on disk, beside that of JAX as it is by default."""

    def call(result: Measurement) -> float:
        return 1e3 * (result.first_call if math.isnan(result.warm_call) else result.warm_call)

    def with_imports(result: Measurement) -> float:
        return call(result) + 1e3 * result.loading

    shown = [name for name in frameworks if name in ("tracer", "jax")]
    rivals = first_call_table(shown).rivals
    return [
        Table("Warm first call, ms", call, shown, rivals),
        Table("And with imports, ms", with_imports, shown, rivals),
    ]


def _rivals(frameworks: list[str], peers: list[str]) -> dict[str, list[str]]:
    if "tracer" not in frameworks or not peers:
        return {}
    return {peers[0] if len(peers) == 1 else "fastest": peers}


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
