"""The README's chart: a bar for each workload, of the fastest peer's time over tracer's."""

import math
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import Any

from . import report
from .record import Record

AHEAD, BEHIND, GREY = "#0072b2", "#d55e00", "#555555"
MOST_IN_ONE_PANEL = 30
ROW_INCHES = 0.19

Bars = dict[str, dict[str, float]]  # By the heading of a group, and then by workload.


def draw(record: Record, path: Path) -> None:
    lead, groups = record.lead(), {}
    for name, group in record.groups.items():
        ratios = {workload: x for workload, row in group.items() if (x := lead.value(row)) != "-"}
        if ratios:
            heading = f"{name}: {report.mean(lead, group.values()):.1f}\N{MULTIPLICATION SIGN}"
            groups[heading] = dict(sorted(ratios.items(), key=lambda item: -item[1]))
    if not groups:
        raise ValueError("a chart needs the times of tracer and of a peer, and no row has both")

    panels = _in_panels(groups)
    height = max(_rows(panel)[-1] for panel in panels)
    size = max(5 * len(panels), 7), ROW_INCHES * height + 1
    figure = import_module("matplotlib.figure").Figure(size, layout="constrained")
    every = [1, *(x for group in groups.values() for x in group.values())]
    for number, panel in enumerate(panels):
        axes = figure.add_subplot(1, len(panels), number + 1)
        axes.set(xscale="log", xlim=(min(every) / 1.25, max(every) * 1.6), ylim=(height - 0.4, 0.3))
        _draw_panel(axes, panel)
    title = "Time of the fastest peer ÷ time of tracer, with each group's geometric mean"
    figure.suptitle(title, fontsize=11)
    figure.savefig(path, dpi=130)


def _rows(groups: Bars) -> list[int]:
    """Where each group ends. It has a gap and a heading before it."""
    return [*accumulate(len(group) + 2 for group in groups.values())]


def _in_panels(groups: Bars) -> list[Bars]:
    ends, items = _rows(groups), [*groups.items()]
    if ends[-1] <= MOST_IN_ONE_PANEL or len(items) == 1:
        return [groups]
    cut = min(range(1, len(items)), key=lambda count: abs(2 * ends[count - 1] - ends[-1]))
    return [dict(items[:cut]), dict(items[cut:])]


def _draw_panel(axes: Any, groups: Bars) -> None:
    labels = {}
    for (heading, group), end in zip(groups.items(), _rows(groups), strict=True):
        labels[end - len(group) - 1] = heading
        for place, (name, ratio) in enumerate(group.items(), end - len(group)):
            labels[place] = name
            axes.barh(place, ratio - 1, 0.72, 1, color=AHEAD if ratio >= 1 else BEHIND)
            text = f" {ratio:.{2 if ratio < 1.1 else 1 if ratio < 10 else 0}f}"
            axes.text(max(ratio, 1), place, text, va="center_baseline", fontsize=8, color=GREY)

    axes.set_yticks([*labels], [*labels.values()], fontsize=9)
    for label in axes.get_yticklabels():
        if label.get_text() in groups:
            label.set(fontweight="bold", fontsize=10)
    low, high = axes.get_xlim()
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    ticks = [x for power in powers for step in (1, 3) if low <= (x := step * 10**power) <= high]
    axes.set_xticks(ticks, [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in ticks], fontsize=9)
    axes.set_xticks([], minor=True)
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(axis="x", color="#e3e3e3")
    axes.set_axisbelow(True)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
