"""Every row of the table that takes floats, on complex operands: it matches NumPy, or it raises."""

import functools
import warnings

import numpy as np
import pytest

import tests.rows  # noqa: F401
import tracer
from tests.cases import ordinary
from tests.checks import assert_close, batch_and_loop, check_derivatives, eager, on_each_backend
from tests.operations import REFERENCE, ROWS, TRACER
from tracer.core.dtypes import COMPLEX64, COMPLEX128

# The references of these take complex numbers where JAX takes none.
_ONLY_REAL = ("special.", "stats-", "nn.s", "nn-", "lax.top_k", "lax-totals", "complex-parts")
# These differentiate a result that would be complex.
_ONLY_REAL += ("masked-gradient", "collectives-repeated", "checkpoint-gradient")
_GROUPS = 8


def arguments(row, dtype=COMPLEX128, seed=0):
    return ordinary(row, row.shapes[0], dtype, np.random.default_rng(seed))


def ours(row):
    return functools.partial(row.function, TRACER)


@functools.cache
def expected(row):
    """What the reference gives, or None if the row has no meaning for complex numbers."""
    if not row.name.startswith(_ONLY_REAL):
        try:
            return row.function(REFERENCE, *arguments(row))
        except (TypeError, ValueError):
            pass
    return None


@pytest.fixture(params=range(_GROUPS))
def rows(request):
    with warnings.catch_warnings(action="ignore"):
        yield [row for row in ROWS if row.shapes[0] and "f" in row.kinds][request.param :: _GROUPS]


def each_of(rows, check):
    for row in rows:
        try:
            check(row)
        except BaseException as error:
            error.add_note(f"In the row {row.name}.")
            raise


def test_eager_matches_numpy_or_raises(rows):
    def check(row):
        if expected(row) is not None:
            assert_close(eager(ours(row))(*arguments(row)), expected(row), 1e-11)
        else:
            with pytest.raises(TypeError):
                eager(ours(row))(*arguments(row))

    each_of(rows, check)


@pytest.mark.slow
def test_batches_and_derivatives(rows):
    def check(row):
        examples = [arguments(row, seed=seed) for seed in (0, 1)]
        batch, looped = batch_and_loop(eager(ours(row)), examples, [0] * len(examples[0]))
        assert_close(tracer.vmap(ours(row))(*batch), looped, 1e-12)
        if row.differentiable:
            check_derivatives(ours(row), examples[0], 1)

    each_of([row for row in rows if expected(row) is not None], check)


@on_each_backend
def test_compiled_matches_eager(rows, backend):
    """Rows share a program. Each back end takes half of them, in the two widths by turns."""
    chosen = [row for row in rows if expected(row) is not None][backend == "gpu" :: 2]
    is_narrow = [n % 2 and row.name != "prod" for n, row in enumerate(chosen)]  # It would overflow.
    given = list(map(arguments, chosen, [COMPLEX64 if x else COMPLEX128 for x in is_narrow]))

    @functools.partial(tracer.jit, backend=backend)
    def compiled(operands):
        return [ours(row)(*args) for row, args in zip(chosen, operands, strict=True)]

    found = dict(zip(chosen, zip(given, compiled(given), strict=True), strict=True))

    def check(row):
        args, results = found[row]
        assert_close(results, eager(ours(row))(*args), 1000 * np.finfo(args[0].dtype).eps)

    each_of(chosen, check)
