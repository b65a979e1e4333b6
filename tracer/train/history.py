"""What was measured in each epoch, as a table and a picture."""

import importlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

File = str | os.PathLike[str]
_MOST_EPOCHS_MARKED = 30


class History(Mapping[str, list[float]]):
    """A history maps each name to a list, with a value for each epoch.

    The names are "loss" and those of the metrics, the same after "validation_", and "rate".
    """

    def __init__(self, names: Iterable[str], rows: Iterable[Sequence[float]] = ()) -> None:
        self.names = tuple(names)
        self.rows = tuple(rows)

    def __getitem__(self, name: str) -> list[float]:
        if name not in self.names:
            raise KeyError(f"The history has {list(self.names)}, and no {name!r}.")
        column = self.names.index(name)
        return [row[column] for row in self.rows]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        table = [["epoch", *self.names]]
        table += [[str(n), *(f"{x:.4g}" for x in row)] for n, row in enumerate(self.rows, 1)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.rjust, line, widths)) for line in table)

    def plot(self, path: File | None = None) -> Any:
        """Draw a matplotlib panel for the loss, each metric, and the rate if it moved.

        The figure is returned. It is saved to `path` if there is one, and is otherwise left open
        for `pyplot.show`.
        """
        try:
            pyplot = importlib.import_module("matplotlib.pyplot")
        except ImportError as error:
            advice = "Run `pip install matplotlib`."
            raise ImportError(f"Plotting needs matplotlib.\n{advice}") from error
        panels = [name for name in self.names if not name.startswith("validation_")]
        if "rate" in self and max(self["rate"], default=0) <= 1.01 * min(self["rate"], default=0):
            panels.remove("rate")
        figure, (row,) = pyplot.subplots(
            ncols=len(panels), figsize=(4.5 * len(panels), 3.5), layout="constrained", squeeze=False
        )
        for axes, name in zip(row, panels, strict=True):
            self._draw(axes, name)
        if path is not None:
            figure.savefig(path)
            pyplot.close(figure)
        return figure

    def _draw(self, axes: Any, name: str) -> None:
        """Draw one panel, on a log scale if a loss or a rate has a wide range."""
        epochs = range(1, len(self.rows) + 1)
        marker = "." if len(epochs) <= _MOST_EPOCHS_MARKED else ""
        axes.plot(epochs, self[name], marker=marker, label="training")
        if f"validation_{name}" in self:
            axes.plot(epochs, self[f"validation_{name}"], marker=marker, label="validation")
            axes.legend()
        low, high = axes.dataLim.intervaly
        if name in ("loss", "rate") and 0 < 30 * low < high:
            axes.set_yscale("log")
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("epoch")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
