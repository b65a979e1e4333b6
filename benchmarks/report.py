"""The tables. A ratio is a peer's time over tracer's, so above 1 tracer is ahead."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean

from .measure import Measurement

Row = dict[str, Measurement]  # By framework.
Group = dict[str, Row]  # By workload.

NAME_WIDTH = 20
COLUMN_WIDTH = 15


@dataclass(frozen=True)
class Table:
    title: str
    figure: Callable[[Measurement], float]
    frameworks: list[str]
    peers: list[str]  # tracer is compared with the fastest of these.

    @property
    def compares(self) -> bool:
        return "tracer" in self.frameworks and bool(self.peers)

    def heading(self) -> str:
        rival = self.peers[0] if len(self.peers) == 1 else "fastest"
        return self._line(self.title, self.frameworks, f"{rival}/tracer")

    def row(self, workload: str, row: Row) -> str:
        cells = [row[name].status or _rounded(self.figure(row[name])) for name in self.frameworks]
        ratio = self.ratio(row)
        return self._line(workload, cells, "-" if ratio is None else f"{ratio:.2f}")

    def ratio(self, row: Row) -> float | None:
        figures = {name: self.figure(result) for name, result in row.items() if not result.status}
        rivals = [figures[name] for name in self.peers if name in figures]
        return min(rivals) / figures["tracer"] if rivals and "tracer" in figures else None

    def summary(self, name: str, group: Group) -> str:
        """The line that closes a group, which is empty if there is no ratio to average."""
        ratios = [ratio for row in group.values() if (ratio := self.ratio(row)) is not None]
        if not ratios:
            return ""
        label = f"{name}: geometric mean of {len(ratios)}"
        width = NAME_WIDTH + COLUMN_WIDTH * len(self.frameworks)
        return f"{label:>{width}}{geometric_mean(ratios):{COLUMN_WIDTH + 1}.2f}\n"

    def _line(self, name: str, cells: list[str], ratio: str) -> str:
        line = name.ljust(NAME_WIDTH) + "".join(cell.rjust(COLUMN_WIDTH) for cell in cells)
        return line + ratio.rjust(COLUMN_WIDTH + 1) if self.compares else line


def call_table(frameworks: list[str]) -> Table:
    peers = [name for name in frameworks if name != "tracer"]
    return Table("A call, µs", lambda result: result.call * 1e6, frameworks, peers)


def first_call_table(frameworks: list[str]) -> Table:
    # Eager PyTorch compiles nothing, and the other compilers take many times longer than JAX.
    peers = [name for name in frameworks if name == "jax"]
    return Table("The first call, ms", lambda result: result.first_call * 1e3, frameworks, peers)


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


def _rounded(figure: float) -> str:
    decimals = 2 if figure < 10 else 1 if figure < 100 else 0
    return f"{figure:,.{decimals}f}"
