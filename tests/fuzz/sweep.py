"""Sweeps dtype pairs, tail lengths and fused reductions on each instruction set, with canaries.

Random programs meet any one of these cases only rarely. `python -m tests.fuzz.sweep` runs them all,
and prints each failure as a script.
"""

import itertools
import sys

from tracer.core.dtypes import REAL

from .comparisons import LEVELS, Comparison, compare
from .programs import Program
from .trials import as_comment, possible_comparisons, script

DTYPES = sorted(dtype.name for dtype in REAL)
TAILS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 17, 33, 63)
FORMS = {
    "alone": "cast(x)",
    "beside row sums": "cast(x), x.sum(1)",
    "beside column maxima": "cast(x), x.max(0)",
    "of totals": "cast(x.reshape(-1, 9).max(1))",
}
_WIDEST_VECTOR = 64


def levels():
    """Return the comparison for each instruction set of x86-64 that runs here, or the host's."""
    return [name for name in LEVELS if name in possible_comparisons()] or ["tuned"]


def failure_of(level, source, target, tail, form):
    """Run one case, and return a script that repeats it if it fails."""
    # What an integer makes of a float outside its range is not defined.
    is_bounded = source.startswith("float") and "int" in target
    operand = "tnp.minimum(abs(a) * 40, 127)" if is_bounded else "a"
    lines = [f"cast = lambda a: {operand}.astype('{target}')", f"return [{FORMS[form]}]"]
    inputs = {"x": ((9, _WIDEST_VECTOR + tail), source)}
    program = Program("\n    ".join(["def program(x):", *lines]), inputs)
    comparison = Comparison(level, has_canaries=True)
    try:
        compare(program, comparison)
    except Exception as error:
        return f"{script(program, comparison)}\n{as_comment(error)}"
    return None


def cases():
    return list(itertools.product(levels(), DTYPES, DTYPES, TAILS, FORMS))


def main():
    failures = 0
    for failure in filter(None, itertools.starmap(failure_of, cases())):
        failures += 1
        print(f"{failure}\n", flush=True)
    print(f"# {failures} of {len(cases())} cases failed, on {', '.join(levels())}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
