"""The columns that are compared, and a run's raw results, from which every report is made."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from ..measure import Measurement
from ..report import Row, save_json
from ..trial import Case

CPU, GPU = "tracer.cpu", "tracer.gpu"
PEERS = ["jax", "torch", "torch.graph", "torch.compile"]
COLUMNS = [CPU, GPU, *PEERS]

Rows = dict[Case, Row]


@dataclass
class Results:
    machine: str
    precision: str
    columns: list[str]
    # Whether first calls were made while other processes worked.
    together: bool = False
    # Why only the CPU was timed, if it was.
    absence: str = ""
    sections: dict[str, Rows] = field(default_factory=dict)

    def rows(self, section: str) -> Rows:
        return self.sections.get(section, {})

    def merge(self, other: "Results") -> None:
        """Take in another part of a run that was split."""
        if (other.machine, other.precision) != (self.machine, self.precision):
            raise ValueError(
                f"results must have one machine and precision, got {self.machine} at "
                f"{self.precision} and {other.machine} at {other.precision}"
            )
        self.columns = [name for name in COLUMNS if name in self.columns + other.columns]
        self.together |= other.together
        for section, rows in other.sections.items():
            for case, row in rows.items():
                self.sections.setdefault(section, {}).setdefault(case, {}).update(row)

    def save(self, path: Path) -> None:
        sections = {
            section: [
                {"case": case._asdict(), "row": {name: x.plain() for name, x in row.items()}}
                for case, row in rows.items()
            ]
            for section, rows in self.sections.items()
        }
        save_json(vars(self) | {"sections": sections}, path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        saved = json.loads(path.read_text())
        sections = {
            section: {
                Case(**entry["case"]): {name: Measurement(**x) for name, x in entry["row"].items()}
                for entry in entries
            }
            for section, entries in saved["sections"].items()
        }
        return cls(**saved | {"sections": sections})
