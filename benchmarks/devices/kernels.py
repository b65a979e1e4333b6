"""The sections that set single kernels against the card: a copy's bandwidth, and cuBLAS.

Run them alone as `python -m benchmarks.devices.kernels`.
"""

import argparse
import math
import sys

from ..report import cell, line, rounded
from ..trial import Case
from ..workloads import EVERYTHING, kernels
from .command import PRECISIONS, Section, main
from .results import CPU, GPU, Results
from .schedule import Job

NAME_WIDTH = 40
PRODUCTS = [("matmul", 1024), ("matmul", 4096), ("skinny_matmul", kernels.skinny_matmul.standard)]


def _columns(chosen: list[str]) -> list[str]:
    """A graph of one kernel is no faster than the kernel."""
    return [name for name in chosen if name not in (CPU, "torch.graph")]


def _bandwidth_jobs(options: argparse.Namespace) -> list[Job]:
    rows = options.megabytes * 2**20 // kernels.ROW_BYTES
    columns = _columns(options.frameworks)
    return [
        {Case(kernel.name, rows, "float32"): ["torch"] if kernel is kernels.copy else columns}
        for kernel in kernels.PASSES
    ]


def _bytes_moved(case: Case) -> int:
    return kernels.PASSES[EVERYTHING[case.workload]] * case.size * kernels.ROW_BYTES


def _bandwidth_heading(results: Results) -> str:
    return line("GB/s, and its share of a copy's".ljust(NAME_WIDTH), _columns(results.columns))


def _bandwidth_row(results: Results, case: Case) -> str:
    rows, copy = results.rows("bandwidth"), case._replace(workload="copy")
    reference = rows.get(copy, {}).get("torch")

    def show(result):
        rate = _bytes_moved(case) / result.call
        if reference is None or reference.status:
            return rounded(rate / 1e9)
        return f"{rounded(rate / 1e9)} {rate * reference.call / _bytes_moved(copy):4.0%}"

    label = f"{case.workload}, {case.size:,} x {kernels.COLUMNS:,}".ljust(NAME_WIDTH)
    if case == copy and "torch" not in results.columns:
        return f"{label}{cell(reference, show)} by PyTorch"
    return line(label, [cell(rows[case].get(name), show) for name in _columns(results.columns)])


def _product_jobs(options: argparse.Namespace) -> list[Job]:
    columns = _columns(options.frameworks)
    return [
        {Case(name, size, precision): columns for precision in PRECISIONS}
        for name, size in PRODUCTS
    ]


def _product_heading(results: Results) -> str:
    return line("TFLOP/s".ljust(NAME_WIDTH), [*_columns(results.columns), "tracer/cuBLAS"])


def _product_row(results: Results, case: Case) -> str:
    row = results.rows("products")[case]
    sides = [case.size] * 3 if case.workload == "matmul" else [case.size, *kernels.SKINNY]
    rates = {name: 2e-12 * math.prod(sides) / x.call for name, x in row.items() if not x.status}
    cells = [
        rounded(rates[name]) if name in rates else cell(row.get(name), str)
        for name in _columns(results.columns)
    ]
    share = f"{rates[GPU] / rates['torch']:.0%}" if {GPU, "torch"} <= rates.keys() else "-"
    label = f"{' x '.join(map(str, sides))}, {case.precision}"
    return line(label.ljust(NAME_WIDTH), [*cells, share])


SECTIONS = [
    # Each process holds several gigabytes of the card.
    Section("bandwidth", _bandwidth_jobs, _bandwidth_heading, _bandwidth_row, most_at_once=2),
    Section("products", _product_jobs, _product_heading, _product_row),
]

if __name__ == "__main__":
    sys.exit(main("benchmarks.devices.kernels", SECTIONS))
