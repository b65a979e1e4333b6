"""Time matrix products as a share of the peak, compiled for this processor and for AVX2.

Each takes turns with a loop that does as many multiply-adds in registers, with the same
instructions and threads, and with NumPy's BLAS. A figure is the best of the rounds, as a peak is.
A product is named by its rows, terms and columns, and T marks an operand that lies transposed.
"""

import math
import re
import sys
import time
from contextlib import closing
from functools import partial

import numpy as np

import tracer
from tracer.backends.codegen.host import runnable_levels
from tracer.backends.runtime.thread_pool import thread_count

from . import command, report
from .frameworks.base import repeated
from .measure import Measurement, check_agreement, noting_failure, take_turns
from .probes import multiply_adds
from .report import figure, ratio
from .trial import Case, Trial
from .worker import Worker, Workers

AVX2 = "x86-64-v3"
PRODUCTS = [
    *(f"{side}x{side}x{side}" for side in (256, 512, 1024, 2048)),
    *("251x257x263", "1009x1013x1019", "4099x127x509"),
    *(f"1024x1024x1024,{variant}" for variant in ("TN", "NT", "TT")),
    *("256x256x256,float64", "1024x1024x1024,float64", "1009x1013x1019,float64"),
]
_NAME = re.compile(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)(?:,([NT]{2}))?(,float64)?")


def parsed(name: str) -> tuple[list[int], str, str]:
    """The three sizes, how each operand lies, and the dtype."""
    if not (match := _NAME.fullmatch(name)):
        raise ValueError(f"a product is written as 64x32x16 or 64x32x16,NT,float64, got {name}")
    *sizes, orders, is_wide = match.groups()
    return [*map(int, sizes)], orders or "NN", "float64" if is_wide else "float32"


class ProductTrial(Trial):
    """The framework is "tracer", "numpy" or "peak". A case's size is its number of operations."""

    def start(self, case: Case, checked: bool = True) -> tuple[float, list[np.ndarray]]:
        (rows, terms, columns), orders, dtype = parsed(case.workload)
        if self.framework == "peak":
            loop = multiply_adds(dtype, thread_count())
            self.timers = {case: lambda calls: loop(calls * case.size)}
            return math.nan, []

        def product(*operands):
            a, b = (x.T if order == "T" else x for x, order in zip(operands, orders, strict=True))
            return a @ b

        generator = np.random.default_rng(0)
        operands = [
            generator.standard_normal(shape[::-1] if order == "T" else shape, dtype)
            for shape, order in zip([(rows, terms), (terms, columns)], orders, strict=True)
        ]
        run = repeated(product if self.framework == "numpy" else tracer.jit(product), operands)

        def timer(calls: int) -> float:
            start = time.perf_counter()
            run(calls)
            return time.perf_counter() - start

        self.timers = {case: timer}
        return math.nan, [np.array(run(1)[0])]


def _worker(name: str) -> Worker:
    framework, _, level = name.partition(".")
    settings = {"TRACER_CPU": level, "OPENBLAS_NUM_THREADS": str(thread_count())}
    return Worker(framework, trial="benchmarks.products:ProductTrial", settings=settings)


def measure(workers: Workers, names: list[str], rounds: int, seconds: float, product: str):
    case = Case(product, 2 * math.prod(parsed(product)[0]))
    row = {name: Measurement() for name in names}
    for name, result in row.items():
        with noting_failure(result):
            _, result.values = workers[name].start(case)
    check_agreement({name: result for name, result in row.items() if result.values})
    entrants = [(partial(workers[name].time, case), result) for name, result in row.items()]
    take_turns(entrants, rounds, seconds)
    for result in row.values():
        result.values, result.rounds = [], [x / case.size for x in result.rounds]
    return row


def table() -> report.Table:
    """Its rounds are the seconds of one operation."""

    def rate(title: str, name: str) -> report.Column:
        return figure(title, name, lambda result: 1e-9 / min(result.rounds))

    peak, ours, blas = rate("Peak", "peak"), rate("tracer", "tracer"), rate("NumPy", "numpy")
    narrow_peak, narrow = rate("AVX2 peak", f"peak.{AVX2}"), rate("AVX2", f"tracer.{AVX2}")
    columns = [peak, ours, ratio("Share", [ours], peak), blas, ratio("Share", [blas], peak)]
    columns += [narrow_peak, narrow, ratio("Share", [narrow], narrow_peak)]
    return report.Table("GFLOP/s", columns)


def main() -> int:
    parser = command.parser_of("benchmarks.products", __doc__, {})
    parser.add_argument("products", nargs="*", default=PRODUCTS, help="such as 64x32x16,NT,float64")
    command.add_turns(parser, rounds=11, seconds=0.05)
    options = parser.parse_args()
    try:
        for product in options.products:
            parsed(product)
    except ValueError as error:
        parser.error(str(error))

    names = ["peak", "tracer", "numpy"]
    names += [f"peak.{AVX2}", f"tracer.{AVX2}"] * (AVX2 in runnable_levels())
    with closing(Workers(_worker)) as workers:
        measured = partial(measure, workers, names, options.rounds, options.seconds)
        rows = command.tabulate(table(), {"products": options.products}, measured)
    return report.exit_status(rows.values())


if __name__ == "__main__":
    sys.exit(main())
