"""Listing the places where lines of bools are true."""

import functools
import math

from tracer.core.dtypes import BOOL, INT64
from tracer.core.graph import Type

from ...codegen.kernel_ir import Module, Value
from ...loop_ir.steps import Job
from ...runtime.routine import WORD, Routine, load_for_ever
from ..runtime import jobs

_NAME = "tracer_true_places"
_BLOCK = 16


def true_places_job(mask: Type, size: int) -> Job:
    *lines, length = mask.shape
    return Job(_NAME, _routine(), math.prod(lines), (length, size), 0, length + size)


@functools.cache
def _routine() -> int:
    k = Routine(Module(), _NAME, jobs.PARAMETERS, exported=True)
    with jobs.each_item(k, 2, 3) as (length, size, mask, places, count, _):
        found = k.variable(0)

        def visit(place: Value) -> None:
            """With no branch to mispredict: a false element's place is overwritten by the next."""
            k.put(places, found.get(), place)
            found.set(found.get() + k.convert(k.load(k.offset(mask, place), BOOL), INT64))

        def visit_while_there_is_room(first: Value, number: Value | int) -> None:
            with k.loop(number) as step, k.when(found.get() < size):
                visit(first + step)

        with k.loop(length / _BLOCK) as block:
            first = block * _BLOCK
            with k.when(k.any(k.load(k.offset(mask, first), BOOL, _BLOCK))):
                with k.when(found.get() + _BLOCK <= size):
                    for step in range(_BLOCK):
                        visit(first + step)
                with k.otherwise():
                    k.leave_if(found.get().equals(size))
                    visit_while_there_is_room(first, _BLOCK)
        visit_while_there_is_room(length & -_BLOCK, length & (_BLOCK - 1))
        k.call("memset", k.field(places, found.get()), k.c_int(0), (size - found.get()) * WORD)
        k.put(count, 0, found.get())
    return load_for_ever(k.module, {}, effort=2).address(_NAME)
