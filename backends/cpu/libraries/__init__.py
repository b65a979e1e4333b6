"""The primitives that run as routines of their own, around a native library's functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer.core.graph import NumpyArray, Type
from tracer.core.primitive import Primitive

from ...loop_ir.steps import Job
from ..runtime.jobs import run_job
from . import factorising, orthogonal, solving, sorting

JOBS: dict[str, Callable[..., Job]] = {
    "cholesky": factorising.cholesky_job,
    "lu": factorising.lu_job,
    "solve": solving.solve_job,
    "swap_rows": solving.swap_rows_job,
    "triangular_solve": solving.triangular_solve_job,
    "eigh": orthogonal.eigh_job,
    "qr": orthogonal.qr_job,
    "svd": orthogonal.svd_job,
    "sort": sorting.sort_job,
    "true_places": sorting.true_places_job,
}
"""This maps a primitive's name to `(*operand types, **parameters) -> Job`."""


def evaluate(
    primitive: Primitive, operands: Sequence[NumpyArray], params: dict[str, Any]
) -> list[NumpyArray]:
    """Run a primitive's job at once, which gives the very bits that a program would."""
    job, types = _prepared(primitive, *[(x.shape, x.dtype) for x in operands], **params)
    results = [np.empty(*type) for type in types]
    run_job(job, operands, results)
    return results


@functools.lru_cache(maxsize=1024)
def _prepared(primitive: Primitive, *operands: Any, **params: Any) -> tuple[Job, Sequence[Type]]:
    types = [Type(*operand) for operand in operands]
    return JOBS[primitive.name](*types, **params), primitive.result_types(types, params)
