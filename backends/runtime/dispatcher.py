"""The dispatcher: an inline cache that carries out a jitted call without running Python.

Each signature has a stub, which `stubs.py` writes. A stub is threaded code: an instruction is the
address of its native function followed by its operands, a word each. For `jit(f)(x)` it is about:

    open_sequence, read_array    check the arguments, or miss and let the next stub try
    guard_name                   check that the globals are as they were traced
    new_array, run               allocate the result and run the program
    wrap                         make an `Array` of it

An instruction's function takes its record and the call's frame, and returns the next record or an
outcome. The frame begins with the program's pointers. It ends with the registers, each of which is
null or owns a reference, but for the first two: those borrow the arguments and the keywords.
"""

import enum
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from tracer.core.array import Concrete
from tracer.core.dtypes import INT32, INT64

from ..codegen.kernel_ir import POINTER, Module, Value
from . import host_calls, memory_pool
from . import python_objects as py
from .python_objects import ObjectRoutine
from .routine import WORD, NativeFunction, Pointer, Word, annotated, immortal

# A call is abandoned if it fails too late for its donated arguments to be given back.
ABANDONED, MISSED, FAILED, DONE = range(-1, 3)
# A stub's header ends with the addresses of three lists of instructions: those that check the
# arguments and run the program, those that follow if they fail, and those that follow otherwise.
_FRAME_WORDS, _FIRST_REGISTER, _RESULT_REGISTER, _CALL, _UNDO, _BUILD = range(6)
_PY_EQ = 2
_NO_KEYWORDS: dict[str, Any] = immortal({})


class Operand(enum.Enum):
    """An instruction's operand is of one of these kinds, or else a `Word` or a `Pointer`."""

    OBJECT = enum.auto()  # a Python object, which the stub keeps alive
    WORDS = enum.auto()  # several numbers, with their count in the word before them
    SOURCE = enum.auto()  # a register, of which the instruction gets the object
    PLACE = enum.auto()  # a word of the frame, of which the instruction gets the address


Object = Annotated[Value, Operand.OBJECT]
Words = Annotated[Value, Operand.WORDS]
Source = Annotated[Value, Operand.SOURCE]
Place = Annotated[Value, Operand.PLACE]


def imports() -> dict[str, int]:
    return {"no_keywords": id(_NO_KEYWORDS)}


@NativeFunction
def dispatch(k: ObjectRoutine, state: Pointer, arguments: Pointer, keywords: Pointer) -> Pointer:
    """Run the first stub that fits and move it to the front, or else call Python."""
    stubs, on_miss = k.pointer(state, py.TUPLE_ITEMS), k.pointer(state, py.TUPLE_ITEMS + 1)
    keyword_dict = k.select(keywords.equals(0), k.symbol("no_keywords"), keywords)
    result, next_position = k.allocate(WORD), k.variable(0)
    # Instructions may run Python and let other threads in, so the list is read afresh at each use.
    with k.forever():
        position = next_position.get()
        k.leave_if(position >= k.word(stubs, py.SIZE))
        stub = k.acquire(k.pointer(k.pointer(stubs, py.LIST_ITEMS), position))
        header = k.pointer(k.pointer(stub, py.TUPLE_ITEMS), py.DATA)
        outcome = run_stub(k, header, arguments, keyword_dict, result)
        k.release(stub)
        with k.when(outcome.differs(MISSED)):
            with k.when(position < k.word(stubs, py.SIZE)):
                items = k.pointer(stubs, py.LIST_ITEMS)
                head = k.pointer(items)
                k.put(items, 0, k.pointer(items, position))
                k.put(items, position, head)
            k.finish(k.pointer(result))
        next_position.set(position + 1)
    return k.new("PyObject_Call", on_miss, arguments, keywords)


@NativeFunction
def run_stub(
    k: ObjectRoutine, header: Pointer, arguments: Pointer, keywords: Pointer, result: Pointer
) -> Word:
    """Run a stub in a new frame. Store its result, or null, and return its outcome."""
    frame_words, first_register = k.word(header, _FRAME_WORDS), k.word(header, _FIRST_REGISTER)
    k.store(result, k.null())
    frame = k.new("PyMem_Calloc", frame_words, WORD)
    with k.when(frame.equals(0)):
        k.new("PyErr_NoMemory")
        k.finish(FAILED)
    registers = k.field(frame, first_register)
    k.put(registers, 0, arguments)
    k.put(registers, 1, keywords)
    outcome = interpret(k, k.word(header, _CALL), frame)
    with k.when(outcome.equals(FAILED)):
        interpret(k, k.word(header, _UNDO), frame)
    with k.when(outcome.equals(DONE)):
        built = interpret(k, k.word(header, _BUILD), frame)
        with k.when(built.equals(DONE)):
            k.store(result, k.acquire(k.pointer(frame, k.word(header, _RESULT_REGISTER))))
    with k.loop(frame_words - first_register - 2) as i:
        k.release(k.pointer(registers, i + 2))
    k.call("PyMem_Free", frame)
    return outcome


@NativeFunction
def interpret(k: ObjectRoutine, first: Word, frame: Pointer) -> Word:
    """Run instructions up to a word of zero, or until one returns an outcome."""
    position = k.variable(first)
    with k.forever():
        record = k.bitcast(position.get(), POINTER)
        function = k.pointer(record)
        k.leave_if(function.equals(0))
        following = k.call(function, record, frame, result=INT64)
        k.finish_if(following <= FAILED, following)
        position.set(following)
    return k.constant(DONE)


class Handler(ObjectRoutine):
    """The native function of one instruction."""

    @property
    def frame(self) -> Value:
        return self.parameters[1]

    def operand(self, kind: Any, field: int) -> Value:
        record = self.parameters[0]
        if kind is Operand.SOURCE or kind is Operand.PLACE:
            place = self.field(self.frame, self.word(record, field))
            return self.pointer(place) if kind is Operand.SOURCE else place
        return self.word(record, field) if kind is INT64 else self.pointer(record, field)

    def count(self, words: Value) -> Value:
        return self.word(words, -1)

    def miss_if(self, condition: Value) -> None:
        self.finish_if(condition, MISSED)

    def checked(self, result: Value) -> Value:
        """Fail if a function gave null, having raised."""
        self.finish_if(result.equals(0), FAILED)
        return result

    def take(self, register: Value) -> Value:
        """Move the reference out of a register."""
        value = self.pointer(register)
        self.store(register, self.null())
        return value

    def miss_unless_equal(self, value: Value, expected: Value) -> None:
        with self.when(value.differs(expected)):
            operator = self.c_int(_PY_EQ)
            equal = self.call("PyObject_RichCompareBool", value, expected, operator, result=INT32)
            self.finish_if(equal < 0, FAILED)
            self.miss_if(equal.equals(0))

    def miss_unless_true(self, answer: Value) -> None:
        self.release(self.checked(answer))
        self.miss_if(answer.differs(self.named(True)))

    def ask_python_if(self, has_changed: Value, holds: Value) -> None:
        """Call a guard's `holds`, since a different object may still have an equal value."""
        with self.when(has_changed):
            self.miss_unless_true(self.new("PyObject_CallNoArgs", holds))


class Instruction:
    """A decorator that makes `body(k, *operands)` an instruction, typed by its annotations."""

    def __init__(self, body: Callable[..., None]) -> None:
        self.body, self.name = body, f"instruction_{body.__name__}"
        self.operands = list(annotated(body).values())
        INSTRUCTIONS.append(self)

    def define(self, module: Module) -> None:
        k = Handler(module, self.name, [POINTER, POINTER], INT64, exported=True)
        self.body(k, *[k.operand(kind, 1 + i) for i, kind in enumerate(self.operands)])
        k.finish(k.bitcast(k.field(k.parameters[0], 1 + len(self.operands)), INT64))


INSTRUCTIONS: list[Instruction] = []


# Checking the arguments


@Instruction
def open_sequence(k: Handler, source: Source, kind: Object, count: Word, first: Place) -> None:
    """Put the items of a list or of some kind of tuple into consecutive registers."""
    k.miss_if(k.pointer(source, py.TYPE).differs(kind))
    k.miss_if(k.word(source, py.SIZE).differs(count))
    items = k.variable(k.field(source, py.TUPLE_ITEMS))
    with k.when(kind.equals(k.named(list))):
        items.set(k.pointer(source, py.LIST_ITEMS))
    with k.loop(count) as i:
        k.put(first, i, k.acquire(k.pointer(items.get(), i)))


@Instruction
def open_dict(k: Handler, source: Source, keys: Object, first: Place) -> None:
    count = k.word(keys, py.SIZE)
    k.miss_if(~k.is_a(source, dict))
    k.miss_if(k.call("PyDict_Size", source, result=INT64).differs(count))
    with k.loop(count) as i:
        item = k.new("PyDict_GetItem", source, k.pointer(keys, i + py.TUPLE_ITEMS))
        k.miss_if(item.equals(0))
        k.put(first, i, k.acquire(item))


@Instruction
def apply(k: Handler, function: Object, source: Source, kind: Object, target: Place) -> None:
    """Call a Python function on an object, which must have the type `kind` unless that is None."""
    k.miss_if(kind.differs(k.named(None)) & kind.differs(k.pointer(source, py.TYPE)))
    k.store(target, k.checked(k.new("PyObject_CallOneArg", function, source)))


@Instruction
def match_equal(k: Handler, source: Source, expected: Object) -> None:
    k.miss_if(k.pointer(source, py.TYPE).differs(k.pointer(expected, py.TYPE)))
    k.miss_unless_equal(source, expected)


@Instruction
def match_same(k: Handler, source: Source, expected: Object, accepts: Object) -> None:
    """Accept the object that is expected, and ask Python about any other."""
    with k.when(source.differs(expected)):
        k.miss_unless_true(k.new("PyObject_CallOneArg", accepts, source))


@Instruction
def guard_word(k: Handler, word: Pointer, expected: Pointer, holds: Object) -> None:
    k.ask_python_if(k.pointer(word).differs(expected), holds)


@Instruction
def guard_name(
    k: Handler, namespace: Object, name: Object, expected: Pointer, holds: Object
) -> None:
    k.ask_python_if(k.new("PyDict_GetItem", namespace, name).differs(expected), holds)


@Instruction
def guard_attribute(
    k: Handler, owner: Object, name: Object, expected: Pointer, holds: Object
) -> None:
    """Guard a name in the dict of a weakly held instance. The name None guards its length."""
    instance = k.pointer(owner, py.CONTENTS)
    k.miss_if(instance.equals(k.named(None)))
    namespace = k.checked(k.new("PyObject_GenericGetDict", instance, k.null()))
    k.release(namespace)  # The instance still holds it.
    with k.when(name.equals(k.named(None))):
        guard_word.body(k, k.field(namespace, py.SIZE), expected, holds)
    with k.otherwise():
        guard_name.body(k, namespace, name, expected, holds)


@Instruction
def guard_item(k: Handler, items: Object, index: Word, expected: Pointer, holds: Object) -> None:
    k.miss_if(index >= k.word(items, py.SIZE))
    guard_word.body(k, k.field(k.pointer(items, py.LIST_ITEMS), index), expected, holds)


@Instruction
def guard_result(k: Handler, function: Object, expected: Pointer, holds: Object) -> None:
    result = k.new("PyObject_CallNoArgs", function)
    k.release(result)
    with k.when(result.equals(0)):
        k.call("PyErr_Clear")
    k.ask_python_if(result.differs(expected), holds)


@Instruction
def guard_items(k: Handler, iterable: Object, expected: Object, holds: Object) -> None:
    """Compare all that a container holds with a list, by identity. A list is read in place."""
    items = k.checked(k.new("PySequence_Fast", iterable, k.null()))
    count, differs = k.word(expected, py.SIZE), k.variable(k.c_int(1))
    with k.when(k.is_a(items, list) & k.word(items, py.SIZE).equals(count)):
        lists = k.pointer(items, py.LIST_ITEMS), k.pointer(expected, py.LIST_ITEMS)
        differs.set(k.call("memcmp", *lists, count * WORD, result=INT32))
    k.release(items)
    k.ask_python_if(differs.get().differs(0), holds)


@Instruction
def guard_array(
    k: Handler, array: Object, like: Object, offsets: Words, nbytes: Word, copy: Pointer
) -> None:
    """Check that an array lies as `like` does, and compare runs of `nbytes` with their `copy`."""
    rank = k.c_int_at(like, py.RANK)
    k.miss_if(k.c_int_at(array, py.RANK).differs(rank))
    k.miss_unless_equal(k.pointer(array, py.DTYPE), k.pointer(like, py.DTYPE))
    with k.loop(k.convert(rank, INT64)) as axis:
        for field in (py.SHAPE, py.STRIDES):
            now, then = (k.word(k.pointer(x, field), axis) for x in (array, like))
            k.miss_if(now.differs(then))
    with k.loop(k.count(offsets)) as i:
        now = k.offset(k.pointer(array, py.DATA), k.word(offsets, i))
        then = k.offset(copy, i * nbytes)
        k.miss_if(k.call("memcmp", now, then, nbytes, result=INT32).differs(0))


@Instruction
def match_class(k: Handler, source: Source, kind: Object) -> None:
    k.miss_if(k.pointer(source, py.TYPE).differs(kind))


@Instruction
def match_remote(
    k: Handler, source: Source, kind: Object, weak: Object, field: Word, form: Object
) -> None:
    """Check a handle to another device's memory, whose value holds its device and type."""
    match_class.body(k, source, kind)
    value = k.pointer(source, py.VALUE)
    k.miss_if(
        k.pointer(source, py.WEAK).differs(weak) | value.equals(0) | value.equals(k.named(None))
    )
    k.miss_unless_equal(k.pointer(value, field), form)


@Instruction
def read_array(
    k: Handler,
    source: Source,
    subclass: Object,
    dtype: Object,
    shape: Words,
    wrong_weak: Object,
    row_major: Object,
    target: Place,
    pointer: Place,
) -> None:
    """Take a `Concrete`, a `subclass` or a NumPy array, copying it unless it is row-major."""
    is_handle = k.is_a(source, Concrete) | k.pointer(source, py.TYPE).equals(subclass)
    values, weak = k.variable(source), k.variable(k.named(False))
    with k.when(is_handle):
        values.set(k.pointer(source, py.VALUE))
        weak.set(k.pointer(source, py.WEAK))
    array = values.get()
    k.miss_if(array.equals(0) | weak.get().equals(wrong_weak))
    k.miss_if(~k.is_a(array, np.ndarray))
    k.store(target, k.acquire(array))
    k.miss_unless_equal(k.pointer(array, py.DTYPE), dtype)
    k.miss_if(k.convert(k.c_int_at(array, py.RANK), INT64).differs(k.count(shape)))
    with k.loop(k.count(shape)) as axis:
        k.miss_if(k.word(k.pointer(array, py.SHAPE), axis).differs(k.word(shape, axis)))
    with k.when((~k.c_int_at(array, py.FLAGS) & (py.C_CONTIGUOUS | py.ALIGNED)).differs(0)):
        copy = k.checked(k.new("PyObject_CallOneArg", row_major, array))
        k.store(target, copy)
        # A handle keeps the copy for later calls, unless another thread has changed it meanwhile.
        with k.when(is_handle), k.when(k.pointer(source, py.VALUE).equals(array)):
            k.put(source, py.VALUE, k.acquire(copy))
            k.release(array)
        k.release(array)
    k.store(pointer, k.pointer(k.pointer(target), py.DATA))


@Instruction
def read_scalar(k: Handler, source: Source, kind: Object, pointer: Place) -> None:
    """Point at the number inside a float, a complex number or a NumPy scalar."""
    k.miss_if(k.pointer(source, py.TYPE).differs(kind))
    k.store(pointer, k.field(source, py.CONTENTS))


@Instruction
def read_integer(k: Handler, source: Source, kind: Object, spare: Place, pointer: Place) -> None:
    """Take an int, or a bool, which is the first byte of its word."""
    k.miss_if(k.pointer(source, py.TYPE).differs(kind))
    overflow = k.allocate(WORD)
    k.store(spare, k.call("PyLong_AsLongLongAndOverflow", source, overflow, result=INT64))
    k.miss_if(k.c_int_at(overflow, 0).differs(0))
    k.store(pointer, spare)


# Running


@Instruction
def donate(k: Handler, source: Source, kept: Place) -> None:
    """Move a handle's array into a register, so that no other thread sees it change."""
    with k.when(~k.is_a(source, np.ndarray)):
        k.store(kept, k.pointer(source, py.VALUE))
        k.put(source, py.VALUE, k.acquire(k.named(None)))


@Instruction
def take_back(k: Handler, source: Source, kept: Place) -> None:
    """Undo `donate`, if the call got that far."""
    with k.when(k.pointer(kept).differs(0)):
        k.release(k.pointer(source, py.VALUE))
        k.put(source, py.VALUE, k.take(kept))


@Instruction
def reuse(k: Handler, array: Source, kept: Source, target: Place) -> None:
    """Make a donated array a result, if those two registers are all that can see its memory."""
    is_writeable = (k.c_int_at(array, py.FLAGS) & py.WRITEABLE).differs(0)
    is_alone = array.equals(kept) & k.c_int_at(array, py.REFERENCES).equals(2)
    with k.when(is_writeable & is_alone & memory_pool.is_sole_owner(k, array)):
        k.store(target, k.acquire(array))


@Instruction
def new_array(
    k: Handler, dtype: Object, shape: Words, pool: Pointer, error: Object, array: Place, data: Place
) -> None:
    """Make a result unless there is one. NumPy allocates it if the size class `pool` is null."""

    def create(memory: Value, flags: int) -> Value:
        type = (k.named(np.ndarray), k.acquire(dtype), k.convert(k.count(shape), INT32), shape)
        layout = k.null(), memory, k.c_int(flags), k.null()
        return k.checked(k.new("PyArray_NewFromDescr", *type, *layout))

    with k.when(k.pointer(array).equals(0)):
        with k.when(pool.equals(0)):
            k.store(array, create(k.null(), 0))
        with k.otherwise():
            block = k.checked(memory_pool.take_block(k, pool, error))
            capsule = k.checked(memory_pool.new_capsule(k, block))
            k.store(array, capsule)  # From here a failure frees the block.
            k.store(array, create(block, py.WRITEABLE))
            k.call("PyArray_SetBaseObject", k.pointer(array), capsule, result=INT32)
    k.store(data, k.pointer(k.pointer(array), py.DATA))


@Instruction
def run(
    k: Handler, code: Pointer, fixed: Words, first: Place, pool: Pointer, error: Object, long: Word
) -> None:
    """Add the pointers that are the same in each call, and the call's state; run the program."""
    with k.loop(k.count(fixed)) as i:
        k.put(first, i, k.word(fixed, i))
    arena = k.variable(k.null())
    with k.when(pool.differs(0)):
        arena.set(k.checked(memory_pool.take_block(k, pool, error)))
    with host_calls.call_state(k, releases_gil=long.differs(0)) as state:
        k.put(first, k.count(fixed), state)
        status = k.call(code, k.frame, arena.get(), result=INT64)
    with k.when(pool.differs(0)):
        memory_pool.give_back_block(k, arena.get())
    with k.when(status.differs(0)):
        k.finish(k.select(k.word(state, host_calls.IS_COMMITTED).differs(0), ABANDONED, FAILED))


# Building the result


@Instruction
def wrap(k: Handler, register: Place, kind: Object, weak: Object) -> None:
    handle = k.checked(k.new("PyType_GenericAlloc", kind, 0))
    k.put(handle, py.WEAK, k.acquire(weak))
    k.put(handle, py.VALUE, k.pointer(register))
    k.store(register, handle)


@Instruction
def pack_sequence(k: Handler, is_list: Word, sources: Words, target: Place) -> None:
    create = k.select(is_list.differs(0), k.symbol("PyList_New"), k.symbol("PyTuple_New"))
    fill = k.select(is_list.differs(0), k.symbol("PyList_SetItem"), k.symbol("PyTuple_SetItem"))
    sequence = k.checked(k.new(create, k.count(sources)))
    with k.loop(k.count(sources)) as i:
        k.call(fill, sequence, i, k.take(k.field(k.frame, k.word(sources, i))), result=INT32)
    k.store(target, sequence)


@Instruction
def pack_dict(k: Handler, keys: Object, sources: Words, target: Place) -> None:
    mapping = k.checked(k.new("PyDict_New"))
    k.store(target, mapping)
    with k.loop(k.word(keys, py.SIZE)) as i:
        key, value = k.pointer(keys, i + py.TUPLE_ITEMS), k.pointer(k.frame, k.word(sources, i))
        k.finish_if(k.call("PyDict_SetItem", mapping, key, value, result=INT32) < 0, FAILED)


@Instruction
def load(k: Handler, value: Object, target: Place) -> None:
    k.store(target, k.acquire(value))
