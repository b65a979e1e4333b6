"""The picture of the sweep: for each workload, time against size on logarithmic axes."""

import math
from importlib import import_module
from pathlib import Path
from typing import Any

from ..programs import Workload
from ..report import microseconds
from .results import CPU, GPU, Rows

ACROSS = 4

# The colours are told apart by the colour-blind, and the markers in grey.
STYLES = {
    CPU: {"label": "tracer, CPU", "color": "#0072b2", "marker": "o"},
    GPU: {"label": "tracer, GPU", "color": "#d55e00", "marker": "o", "linewidth": 2.5},
    "jax": {"label": "JAX, GPU", "color": "#009e73", "marker": "D"},
    "torch": {"label": "PyTorch, GPU", "color": "#777777", "marker": "^"},
    "torch.graph": {"label": "PyTorch as a CUDA graph", "color": "#000000", "marker": "v"},
    "torch.compile": {"label": "torch.compile, GPU", "color": "#cc79a7", "marker": "s"},
}
PEER_STYLE = {"linestyle": ":", "fillstyle": "none", "markersize": 8}


def draw(panels: list[tuple[Workload, Rows, str]], title: str, path: Path) -> None:
    """Each panel is a workload, its rows in order of size, and a caption."""
    try:
        figures = import_module("matplotlib.figure")
    except ModuleNotFoundError:
        print(f'{path.name} is not drawn; pip install ".[plot]" brings Matplotlib.')
        return
    across, down = min(len(panels), ACROSS), math.ceil(len(panels) / ACROSS)
    figure = figures.Figure((max(4 * across, 8), 3 * down + 1), layout="constrained")
    lines = {}
    for index, panel in enumerate(panels):
        lines |= _draw_panel(figure.add_subplot(down, across, index + 1), *panel)
    if lines:
        handles = [lines[name] for name in STYLES if name in lines]
        figure.legend(handles=handles, loc="outside lower center", ncols=max(across + 2, 3))
    figure.suptitle(f"{title}. Lower is faster.")
    figure.savefig(path, dpi=100)


def _draw_panel(axes: Any, workload: Workload, rows: Rows, caption: str) -> dict[str, Any]:
    lines = {}
    for name, style in STYLES.items():
        points = {
            case.size: microseconds(row[name])
            for case, row in rows.items()
            if name in row and not row[name].status
        }
        if points:
            style = style if name in (CPU, GPU) else style | PEER_STYLE
            (lines[name],) = axes.loglog(list(points), list(points.values()), **style)
    if lines:
        sizes = [case.size for case in rows]
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes], fontsize=8)
        axes.set_xticks([], minor=True)
    axes.grid(alpha=0.3)
    axes.set(xlabel=workload.scale, ylabel="µs a call")
    axes.set_title(f"{workload.name}\n{caption}".strip(), fontsize=9)
    return lines
