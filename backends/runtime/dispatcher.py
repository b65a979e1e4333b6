"""The dispatcher's native code, which follows plans."""

from typing import Any, NamedTuple

from tracer.core.dtypes import INT64

from ..codegen.kernel_ir import POINTER, Module, Value
from . import dispatch_steps
from .python_objects import DATA, LIST_ITEMS, SIZE, TUPLE_ITEMS, ObjectRoutine
from .routine import WORD, immortal

_NO_KEYWORDS: dict[str, Any] = immortal({})


class Header(NamedTuple):
    """The first two registers hold the arguments and the keyword arguments."""

    frame_words: int
    first_register: int
    result_register: int
    call: int
    """The address of the steps that check the arguments and run the program."""
    undo: int
    """Of those that follow if they fail."""
    build: int
    """Of those that follow if they succeed."""


def imports() -> dict[str, int]:
    return {"no_keywords": id(_NO_KEYWORDS)}


def define(module: Module) -> None:
    _define_dispatch(module)
    _define_follow(module)
    _define_take_steps(module)


def _define_dispatch(module: Module) -> None:
    k = ObjectRoutine(module, "dispatch", [POINTER] * 3, POINTER, exported=True)
    state, arguments, given_keywords = k.parameters
    plans, on_miss = k.pointer(state, TUPLE_ITEMS), k.pointer(state, TUPLE_ITEMS + 1)
    keywords = k.select(given_keywords.equals(0), k.symbol("no_keywords"), given_keywords)
    result, next_position = k.allocate(WORD), k.variable(0)
    # Steps may run Python and let other threads in, so the list is read afresh at each use.
    with k.forever():
        position = next_position.get()
        k.leave_if(position >= k.word(plans, SIZE))
        plan = k.acquire(k.pointer(k.pointer(plans, LIST_ITEMS), position))
        header = k.pointer(k.pointer(plan, TUPLE_ITEMS), DATA)
        outcome = k.call("follow", header, arguments, keywords, result, result=INT64)
        k.release(plan)
        with k.when(outcome.differs(dispatch_steps.MISSED)):
            with k.when(position < k.word(plans, SIZE)):
                items = k.pointer(plans, LIST_ITEMS)
                head = k.pointer(items)
                k.put(items, 0, k.pointer(items, position))
                k.put(items, position, head)
            k.finish(k.pointer(result))
        next_position.set(position + 1)
    k.finish(k.new("PyObject_Call", on_miss, arguments, given_keywords))


def _define_follow(module: Module) -> None:
    """`follow(header, arguments, keywords, result)` gives an outcome, and stores any result."""
    k = ObjectRoutine(module, "follow", [POINTER] * 4, INT64)
    record, arguments, keywords, result = k.parameters
    header: Any = Header(*[k.word(record, i) for i in range(len(Header._fields))])  # type: ignore
    k.store(result, k.null())
    frame = k.new("PyMem_Calloc", header.frame_words, WORD)
    with k.when(frame.equals(0)):
        k.new("PyErr_NoMemory")
        k.finish(dispatch_steps.FAILED)
    registers = k.field(frame, header.first_register)
    k.put(registers, 0, arguments)
    k.put(registers, 1, keywords)

    def take_steps(first: Value) -> Value:
        return k.call("take_steps", first, frame, result=INT64)

    outcome = take_steps(header.call)
    with k.when(outcome.equals(dispatch_steps.FAILED)):
        take_steps(header.undo)
    with (
        k.when(outcome.equals(dispatch_steps.DONE)),
        k.when(take_steps(header.build).equals(dispatch_steps.DONE)),
    ):
        k.store(result, k.acquire(k.pointer(frame, header.result_register)))
    # The first two registers only borrow.
    with k.loop(header.frame_words - header.first_register - 2) as i:
        k.release(k.pointer(registers, i + 2))
    k.call("PyMem_Free", frame)
    k.finish(outcome)


def _define_take_steps(module: Module) -> None:
    """Take steps up to a word of zero, or until one gives an outcome."""
    k = ObjectRoutine(module, "take_steps", [INT64, POINTER], INT64)
    first, frame = k.parameters
    position = k.variable(first)
    with k.forever():
        record = k.bitcast(position.get(), POINTER)
        function = k.pointer(record)
        k.finish_if(function.equals(0), dispatch_steps.DONE)
        following = k.call(function, record, frame, result=INT64)
        k.finish_if(following <= dispatch_steps.FAILED, following)
        position.set(following)
