"""Keeps the code for unusual arguments out of the loops that seldom need it."""

import math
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
    together: int = 1,
) -> Value:
    """`result`, with `compute(kernel, *operands)` in the lanes that are `wrong`.

    `compute` is given at most `together` lanes, of which some may not be wrong. It is built once in
    a module for each name and type.
    """
    dtype, lanes = result.dtype, result.lanes
    width = math.gcd(together, lanes)
    name = f"rare_{name}_{dtype.name}x{width}"
    if name not in k.module.functions:
        _define(k.module, name, compute, dtype, width, len(operands))
    mended = k.variable(result)
    with k.when(k.any(wrong), rarely=True):
        places = []
        for value in (wrong, result, *operands):
            places.append(k.allocate(lanes * value.dtype.itemsize))
            k.store(places[-1], value)
        k.call(name, lanes // width, *places)
        mended.set(k.load(places[1], dtype, lanes))
    return mended.get()


def _define(
    module: Module, name: str, compute: Callable[..., Value], dtype: DType, width: int, arity: int
) -> None:
    k = Kernel(module, name, [INT64] + [POINTER] * (2 + arity))
    count, flags, results, *operands = k.parameters
    with k.loop(count) as part:
        wrong = k.load(k.offset(flags, part, width), BOOL, width)
        with k.when(k.any(wrong)):
            result, *places = [
                k.offset(x, part, width * dtype.itemsize) for x in (results, *operands)
            ]
            value = compute(k, *[k.load(place, dtype, width) for place in places])
            k.store(result, k.select(wrong, value, k.load(result, dtype, width)))
