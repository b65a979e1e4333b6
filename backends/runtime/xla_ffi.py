"""How XLA calls our programs: one native handler for its foreign function interface (FFI).

A custom call names its program by a random ticket and never by an address, so a ticket from another
process gives an error. XLA tells the handler when it makes and destroys an executable that holds a
ticket, and a program is unloaded once there is none. XLA's `c_api.h` defines the records.
"""

import ctypes
import os
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer.core.dtypes import INT32, INT64
from tracer.core.graph import NumpyArray
from tracer.core.process import LOCK, once

from ..codegen.host import CACHE_LINE
from ..codegen.kernel_ir import POINTER, Operand, Value
from . import host_calls
from .executable import Executable
from .routine import WORD, NativeFunction, Pointer, Routine, c_api, fixed_code, static_words
from .thread_pool import thread_count

_MAJOR, _MINOR = 0, 3
# The words of XLA's records: a call frame, its table of functions, a buffer and a scalar
_EXTENSION, _API, _CONTEXT, _STAGE, _OPERANDS, _RESULTS, _ATTRIBUTES = 1, 2, 3, 4, 9, 14, 20
_CREATE_ERROR, _SET_STATE = 6, 13
_DATA, _VALUE = 3, 1
_METADATA_EXTENSION, _INSTANTIATE, _UNKNOWN_ERROR = 1, 0, 2

# A program's slot. Its `_USERS` are XLA's executables, and its `_EXTRAS` follow the results.
_TICKET, _USERS, _ENTRY, _ARENA_BYTES, _INPUTS, _OUTPUTS, _EXTRA_COUNT, _EXTRAS = range(8)
_SLOT_WORDS, _SLOTS = 8, 2**16
# What all calls share: an idle arena, the type of XLA's state, and the usual rounding and flushing
_IDLE_ARENA, _STATE_TYPE, _ENVIRONMENT = range(3)
_ENVIRONMENT_WORDS = 8  # at least the size of `fenv_t`

_programs: dict[int, tuple["weakref.ref[Ticket]", object]] = {}
"""For each slot in use, this has its ticket and all that the program's code refers to."""


class Ticket:
    """A ticket lets XLA make executables that call a program, for as long as this object lives."""

    def __init__(self, executable: Executable) -> None:
        entries = [_foreign(host_calls.entry(callback)) for callback in executable.callbacks]
        addresses = [x.ctypes.data for x in executable.constants]
        extras = np.array(
            addresses + [ctypes.cast(x, ctypes.c_void_p).value for x in entries], INT64
        )
        counts = len(executable.inputs), len(executable.results), len(extras)
        nbytes = executable.arena_bytes + executable.scratch_bytes * thread_count()
        self.reusable = executable.reusable
        with LOCK:
            slot = _free_slot()
            self.number = int.from_bytes(os.urandom(5)) * _SLOTS + slot
            record = self.number, 0, executable.address, -(-nbytes // WORD) * WORD, *counts
            _slots()[slot] = *record, extras.ctypes.data
            _programs[slot] = weakref.ref(self), (executable, entries, extras)


def _free_slot() -> int:
    """Unload the programs that XLA can no longer call, and return a slot that is not in use."""
    for slot, (ticket, _) in list(_programs.items()):
        if ticket() is None and not _slots()[slot, _USERS]:
            _slots()[slot, _TICKET] = -1
            del _programs[slot]
    if len(_programs) == _SLOTS:
        raise NotImplementedError(f"XLA can hold at most {_SLOTS} of tracer's programs at a time.")
    return next(slot for slot in range(_SLOTS) if slot not in _programs)


def _foreign(call: Callable[[int], None]) -> Any:
    """Make a C function of a callback's entry. It gives null, or a message to be freed."""

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    def function(arrays: int) -> int | None:
        try:
            call(arrays)
        except BaseException as error:
            text = "".join(traceback.format_exception(error)).encode(errors="replace")
            message: int = c_api("strdup", ctypes.c_void_p, ctypes.c_char_p)(text)
            return message
        return None

    return function


@once
def _slots() -> NumpyArray:
    return static_words(_SLOTS * _SLOT_WORDS).reshape(_SLOTS, _SLOT_WORDS)


@once
def handler_addresses() -> tuple[int, int, int]:
    """Return the addresses of the handler, and of its state's `TypeId` and `TypeInfo`."""
    shared, type_info = static_words(_ENVIRONMENT + _ENVIRONMENT_WORDS), static_words(3)
    c_api("fegetenv", ctypes.c_int, ctypes.c_void_p)(shared[_ENVIRONMENT:].ctypes.data)
    imports = {"slots": _slots().ctypes.data, "shared": shared.ctypes.data}
    library = fixed_code("xla", [handle.define, forget.define]).load(imports)
    type_info[:] = type_info.nbytes, 0, library.address(forget.name)
    return library.address(handle.name), shared[_STATE_TYPE:].ctypes.data, type_info.ctypes.data


def _call_xla(k: Routine, api: Value, function: int, *fields: Operand) -> Value:
    """Call a function of XLA's with a record of these fields, after its size and no extension."""
    record = k.allocate((2 + len(fields)) * WORD)
    for place, value in enumerate([(2 + len(fields)) * WORD, 0, *fields]):
        k.put(record, place, value)
    return k.call(k.pointer(api, function), record, result=POINTER)


def _fail_if(k: Routine, api: Value, condition: Value, name: str, message: str) -> None:
    with k.when(condition):
        text = k.table(name, np.frombuffer(message.encode() + b"\0", np.uint8))
        k.finish(_call_xla(k, api, _CREATE_ERROR, text, _UNKNOWN_ERROR))


@NativeFunction
def forget(k: Routine, slot: Pointer) -> None:
    k.atomic("add", k.field(slot, _USERS), -1)


@NativeFunction
def handle(k: Routine, frame: Pointer) -> Pointer:
    """Describe this handler, count a new executable, or run a program. Give null or an error."""
    state_type, extension = k.field(k.symbol("shared"), _STATE_TYPE), k.pointer(frame, _EXTENSION)
    with (
        k.when(extension.differs(0)),
        k.when(k.load(k.field(extension, 1), INT32).equals(_METADATA_EXTENSION)),
    ):
        fields: list[Operand] = [3 * WORD, 0, _MAJOR | _MINOR << 32, 0, k.word(state_type)]
        for place, value in enumerate(fields, 1):
            k.put(k.pointer(extension, 3), place, value)
        k.finish(k.null())
    api, attribute = k.pointer(frame, _API), k.pointer(k.pointer(frame, _ATTRIBUTES))
    ticket = k.word(k.pointer(attribute, _VALUE))
    slot = k.offset(k.symbol("slots"), ticket & (_SLOTS - 1), _SLOT_WORDS * WORD)
    message = "This executable calls a program of tracer's that is not loaded. Compile it again."
    _fail_if(k, api, k.word(slot, _TICKET).differs(ticket), "stale", message)
    with k.when(k.load(k.field(frame, _STAGE), INT32).equals(_INSTANTIATE)):
        k.atomic("add", k.field(slot, _USERS), 1)
        context = k.pointer(frame, _CONTEXT)
        k.finish(_call_xla(k, api, _SET_STATE, context, _INSTANTIATE, state_type, slot))
    return _run(k, frame, slot)


def _run(k: Routine, frame: Value, slot: Value) -> Value:
    """Run a program. Its block of memory holds that block's size, the arena and the pointers."""
    inputs, outputs, extras = (k.word(slot, x) for x in (_INPUTS, _OUTPUTS, _EXTRA_COUNT))
    start, api = CACHE_LINE + k.word(slot, _ARENA_BYTES), k.pointer(frame, _API)
    block = _take_block(k, start + (inputs + outputs + extras + 1) * WORD)
    _fail_if(k, api, block.equals(0), "full", "There is no memory for a program of tracer's.")
    pointers = k.offset(block, start)
    for field, first, count in (_OPERANDS, 0, inputs), (_RESULTS, inputs, outputs):
        with k.loop(count) as i:
            k.put(pointers, first + i, k.word(k.pointer(k.pointer(frame, field), i), _DATA))
    with k.loop(extras) as i:
        k.put(pointers, inputs + outputs + i, k.word(k.pointer(slot, _EXTRAS), i))
    state = host_calls.new_state(k)
    k.put(state, host_calls.IS_FOREIGN, 1)
    k.put(pointers, inputs + outputs + extras, state)

    # XLA's threads flush subnormal numbers and ours do not, so the bits would depend on the thread.
    theirs = k.allocate(_ENVIRONMENT_WORDS * WORD)
    k.call("fegetenv", theirs, result=INT32)
    k.call("fesetenv", k.field(k.symbol("shared"), _ENVIRONMENT), result=INT32)
    status = k.call(k.pointer(slot, _ENTRY), pointers, k.offset(block, CACHE_LINE), result=INT64)
    k.call("fesetenv", theirs, result=INT32)

    k.call("free", _swap_idle(k, block))
    k.finish_if(status.equals(0), k.null())
    message = k.pointer(state, host_calls.MESSAGE)
    _fail_if(k, api, message.equals(0), "failed", "A program of tracer's was interrupted.")
    error = _call_xla(k, api, _CREATE_ERROR, message, _UNKNOWN_ERROR)
    k.call("free", message)
    return error


def _swap_idle(k: Routine, block: Value) -> Value:
    idle = k.field(k.symbol("shared"), _IDLE_ARENA)
    return k.bitcast(k.atomic("exchange", idle, k.bitcast(block, INT64)), POINTER)


def _take_block(k: Routine, nbytes: Value) -> Value:
    """Take the idle block if it is large enough, and else a new one. Null stands for none."""
    block = k.variable(_swap_idle(k, k.null()))
    with k.when(block.get().differs(0)), k.when(k.word(block.get()) < nbytes):
        k.call("free", block.get())
        block.set(k.null())
    with k.when(block.get().equals(0)):
        size = (nbytes + (CACHE_LINE - 1)) & -CACHE_LINE
        block.set(k.call("aligned_alloc", CACHE_LINE, size, result=POINTER))
        with k.when(block.get().differs(0)):
            k.put(block.get(), 0, size)
    return block.get()
