"""A run of `python -m benchmarks`, as it is saved, and the tables that are made from it."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from . import report
from .contest import COLD, peers_among
from .machine import Machine
from .measure import BASELINE, Measurement
from .report import Column, Table, figure, ratio

TITLES = {
    "jax": "JAX",
    "jax.unrolled": "JAX, unrolled",
    "torch": "PyTorch",
    "torch.compile": "`torch.compile`",
    "pytensor": "PyTensor",
    BASELINE: "baseline",
}


def floor_column(title: str, name: str, machine: Machine) -> Column:
    """In µs, for the work that the measurement of this name holds."""
    return figure(title, name, lambda x: 1e6 * machine.floor(x.work) if x.work else math.nan)


@dataclass
class Record:
    machine: Machine
    columns: list[str]
    groups: dict[str, report.Group] = field(default_factory=dict)

    @property
    def rows(self) -> report.Group:
        return {name: row for group in self.groups.values() for name, row in group.items()}

    def save(self, path: Path) -> None:
        groups = _with_each(self.groups, Measurement.plain)
        report.save_json(vars(self) | {"machine": vars(self.machine), "groups": groups}, path)

    @classmethod
    def load(cls, paths: list[Path]) -> "Record":
        """A row of a later file replaces that of an earlier one. The machine is the last file's."""
        columns, groups = {}, {}
        for path in paths:
            saved = json.loads(path.read_text())
            columns |= dict.fromkeys(saved["columns"])
            for name, group in _with_each(saved["groups"], Measurement.from_plain).items():
                groups[name] = groups.get(name, {}) | group
        return cls(Machine(**saved["machine"]), [*columns], groups)

    def time(self, name: str) -> Column:
        return figure(TITLES.get(name, name), name, report.microseconds)

    def lead(self, name: str = "tracer") -> Column:
        peers = [self.time(peer) for peer in peers_among(self.columns)]
        return ratio(f"Fastest peer ÷ {TITLES.get(name, name)}", peers, self.time(name))

    def call_table(self) -> Table:
        columns = [self.time(name) for name in self.columns]
        if "tracer" in self.columns:
            about = Column("", lambda row: row.get("tracer", Measurement()).about, text_width=28)
            columns = [about, floor_column("Floor", "tracer", self.machine), *columns]
        if BASELINE in self.columns:
            columns.append(ratio("baseline ÷ tracer", [self.time(BASELINE)], self.time("tracer")))
        if peers_among(self.columns):
            columns += [self.lead(name) for name in ("tracer", BASELINE) if name in self.columns]
        return Table("A call, µs", columns)

    def first_call_table(self) -> Table:
        """Compare like with like: cold with cold, and warm with warm."""
        rivals = [name for name in COLD if name != "tracer" and name in self.columns]
        columns = []
        for words, seconds, is_shown in [
            ("cold", lambda x: 1e3 * x.first_call, True),
            ("warm", lambda x: 1e3 * x.warm_call, True),
            ("warm with imports", lambda x: x.loading + x.warm_call, False),
        ]:
            ours = figure(f"tracer, {words}", "tracer", seconds)
            columns += [ours] * is_shown
            for name in rivals:
                theirs = figure(f"{TITLES[name]}, {words}", name, seconds)
                columns += [theirs] * is_shown
                columns.append(ratio(f"{TITLES[name]} ÷ tracer, {words}", [theirs], ours))
        return Table("The first call, ms", columns)

    def closing(self) -> Iterator[str]:
        """What follows the table of calls and its notes."""
        floor = floor_column("", "tracer", self.machine)
        best = ratio("", [self.time(name) for name in self.columns], floor)
        for words, column in ("Behind a peer", self.lead()), ("Quicker than its floor", best):
            ratios = {name: column.value(row) for name, row in self.rows.items()}
            if low := [f"{name} ({x:.2f})" for name, x in ratios.items() if x != "-" and x < 1]:
                yield f"{words}: {', '.join(low)}."
        if {*COLD} & {*self.columns}:
            yield ""
            yield from self.first_call_table().lines(self.groups, self.rows.__getitem__)


def _with_each(groups: dict, change) -> dict:
    return {
        group: {name: {x: change(row[x]) for x in row} for name, row in rows.items()}
        for group, rows in groups.items()
    }
