"""Keeps the code for unusual arguments out of the loops that seldom need it."""

from collections.abc import Callable

from tracer.core.dtypes import BOOL, INT64, DType

from ..builder import Kernel
from ..kernel import POINTER, Module, Value


def mend(
    k: Kernel,
    result: Value,
    wrong: Value,
    name: str,
    compute: Callable[..., Value],
    *operands: Value,
) -> Value:
    """`result`, with `compute(kernel, *operands)` in the lanes that are `wrong`.

    `compute` is given scalars, and is built once in a module for each name and dtype.
    """
    dtype, lanes = result.dtype, result.lanes
    name = f"rare_{name}_{dtype.name}"
    if name not in k.module.functions:
        _define(k.module, name, compute, dtype, len(operands))
    mended = k.variable(result)
    with k.when(k.any(wrong), rarely=True):
        places = []
        for value in (wrong, result, *operands):
            places.append(k.allocate(lanes * value.dtype.itemsize))
            k.store(places[-1], value)
        k.call(name, lanes, *places)
        mended.set(k.load(places[1], dtype, lanes))
    return mended.get()


def _define(
    module: Module, name: str, compute: Callable[..., Value], dtype: DType, arity: int
) -> None:
    k = Kernel(module, name, [INT64] + [POINTER] * (2 + arity))
    lanes, wrong, results, *operands = k.parameters
    with k.loop(lanes) as lane, k.when(k.load(k.offset(wrong, lane), BOOL)):
        values = [k.load(k.offset(place, lane, dtype.itemsize), dtype) for place in operands]
        k.store(k.offset(results, lane, dtype.itemsize), compute(k, *values))
