"""The steps that a call is made of: checking its arguments, running, and building its result.

In a plan, a step is the address of its native function followed by its operands, a word each. The
function takes that record and the call's frame, and gives the next record or an outcome. The frame
begins with the program's pointers; it ends with the registers, each null or owning a reference.
"""

import enum
from collections.abc import Callable
from typing import Annotated

import numpy as np

from tracer.core.array import Concrete
from tracer.core.dtypes import INT32, INT64

from ..codegen.kernel_ir import POINTER, Module, Value
from . import host_calls, memory_pool
from .python_objects import (
    ALIGNED,
    C_CONTIGUOUS,
    CONTENTS,
    DATA,
    DTYPE,
    FLAGS,
    LIST_ITEMS,
    RANK,
    REFERENCES,
    SHAPE,
    SIZE,
    STRIDES,
    TUPLE_ITEMS,
    TYPE,
    VALUE,
    WEAK,
    WRITEABLE,
    ObjectRoutine,
)
from .routine import WORD

# A call is abandoned if it fails too late for its donated arguments to be given back.
ABANDONED, MISSED, FAILED, DONE = range(-1, 3)
_PY_EQ = 2


class Operand(enum.Enum):
    NUMBER = enum.auto()
    ADDRESS = enum.auto()
    OBJECT = enum.auto()
    """A Python object, which the plan keeps alive."""
    TABLE = enum.auto()
    """Several numbers."""
    SOURCE = enum.auto()
    """A register. The step is given the object in it."""
    PLACE = enum.auto()
    """A word of the frame. The step is given its address."""


Number = Annotated[Value, Operand.NUMBER]
Address = Annotated[Value, Operand.ADDRESS]
Object = Annotated[Value, Operand.OBJECT]
Table = Annotated[Value, Operand.TABLE]
Source = Annotated[Value, Operand.SOURCE]
Place = Annotated[Value, Operand.PLACE]


class Step(ObjectRoutine):
    @property
    def frame(self) -> Value:
        return self.parameters[1]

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


Definition = Callable[..., None]
OPERANDS: dict[Definition, list[Operand]] = {}


def step(definition: Definition) -> Definition:
    """Register a step, whose annotations say what its operands are."""
    hints = definition.__annotations__.values()
    OPERANDS[definition] = [hint.__metadata__[0] for hint in hints if hasattr(hint, "__metadata__")]
    return definition


def symbol(definition: Definition) -> str:
    return f"step_{definition.__name__}"


def define(module: Module) -> None:
    for definition, kinds in OPERANDS.items():
        k = Step(module, symbol(definition), [POINTER, POINTER], INT64, exported=True)
        record = k.parameters[0]
        definition(k, *[_operand(k, kind, k.field(record, 1 + i)) for i, kind in enumerate(kinds)])
        k.finish(k.bitcast(k.field(record, 1 + len(kinds)), INT64))


def _operand(k: Step, kind: Operand, word: Value) -> Value:
    if kind is Operand.SOURCE:
        return k.pointer(k.frame, k.word(word))
    if kind is Operand.PLACE:
        return k.field(k.frame, k.word(word))
    return k.word(word) if kind is Operand.NUMBER else k.pointer(word)


# Checking the arguments


@step
def open_sequence(k: Step, source: Source, kind: Object, count: Number, first: Place) -> None:
    """Put the items of a list or of some kind of tuple into consecutive registers."""
    k.miss_if(k.pointer(source, TYPE).differs(kind))
    k.miss_if(k.word(source, SIZE).differs(count))
    items = k.variable(k.field(source, TUPLE_ITEMS))
    with k.when(kind.equals(k.named(list))):
        items.set(k.pointer(source, LIST_ITEMS))
    with k.loop(count) as i:
        k.put(first, i, k.acquire(k.pointer(items.get(), i)))


@step
def open_dict(k: Step, source: Source, keys: Object, first: Place) -> None:
    count = k.word(keys, SIZE)
    k.miss_if(~k.is_a(source, dict))
    k.miss_if(k.call("PyDict_Size", source, result=INT64).differs(count))
    with k.loop(count) as i:
        item = k.new("PyDict_GetItem", source, k.pointer(keys, i + TUPLE_ITEMS))
        k.miss_if(item.equals(0))
        k.put(first, i, k.acquire(item))


@step
def apply(k: Step, function: Object, source: Source, kind: Object, target: Place) -> None:
    """Call a Python function on an object, which must have the type `kind` unless that is None."""
    k.miss_if(kind.differs(k.named(None)) & kind.differs(k.pointer(source, TYPE)))
    k.store(target, k.checked(k.new("PyObject_CallOneArg", function, source)))


@step
def match_equal(k: Step, source: Source, expected: Object) -> None:
    k.miss_if(k.pointer(source, TYPE).differs(k.pointer(expected, TYPE)))
    k.miss_unless_equal(source, expected)


@step
def match_same(k: Step, source: Source, expected: Object, accepts: Object) -> None:
    """Python is asked only about an object other than the one expected."""
    with k.when(source.differs(expected)):
        k.miss_unless_true(k.new("PyObject_CallOneArg", accepts, source))


@step
def watch_word(k: Step, word: Address, expected: Address, holds: Object) -> None:
    with k.when(k.pointer(word).differs(expected)):
        k.miss_unless_true(k.new("PyObject_CallNoArgs", holds))


@step
def watch_name(k: Step, namespace: Object, name: Object, expected: Address, holds: Object) -> None:
    with k.when(k.new("PyDict_GetItem", namespace, name).differs(expected)):
        k.miss_unless_true(k.new("PyObject_CallNoArgs", holds))


@step
def watch_attribute(
    k: Step, reference: Object, name: Object, expected: Address, holds: Object
) -> None:
    """Like `watch_name`, in the dict of a weakly held instance. The name None reads its length."""
    instance = k.pointer(reference, CONTENTS)
    k.miss_if(instance.equals(k.named(None)))
    namespace = k.checked(k.new("PyObject_GenericGetDict", instance, k.null()))
    k.release(namespace)  # The instance still holds it.
    with k.when(name.equals(k.named(None))):
        watch_word(k, k.field(namespace, SIZE), expected, holds)
    with k.otherwise():
        watch_name(k, namespace, name, expected, holds)


@step
def watch_item(k: Step, items: Object, index: Number, expected: Address, holds: Object) -> None:
    k.miss_if(index >= k.word(items, SIZE))
    watch_word(k, k.field(k.pointer(items, LIST_ITEMS), index), expected, holds)


@step
def watch_result(k: Step, function: Object, expected: Address, holds: Object) -> None:
    result = k.new("PyObject_CallNoArgs", function)
    k.release(result)
    with k.when(result.differs(expected)):
        k.call("PyErr_Clear")
        k.miss_unless_true(k.new("PyObject_CallNoArgs", holds))


@step
def watch_items(k: Step, iterable: Object, expected: Object, holds: Object) -> None:
    """Compare all that a container holds with a list, by identity. A list is read in place."""
    items = k.checked(k.new("PySequence_Fast", iterable, k.null()))
    count, differs = k.word(expected, SIZE), k.variable(k.c_int(1))
    with k.when(k.is_a(items, list) & k.word(items, SIZE).equals(count)):
        lists = k.pointer(items, LIST_ITEMS), k.pointer(expected, LIST_ITEMS)
        differs.set(k.call("memcmp", *lists, count * WORD, result=INT32))
    k.release(items)
    with k.when(differs.get().differs(0)):
        k.miss_unless_true(k.new("PyObject_CallNoArgs", holds))


@step
def watch_array(
    k: Step,
    array: Object,
    like: Object,
    runs: Number,
    offsets: Table,
    run_bytes: Number,
    expected: Address,
) -> None:
    """Check that an array lies as `like` does, and compare runs of its bytes with `expected`."""
    rank = k.c_int_at(like, RANK)
    k.miss_if(k.c_int_at(array, RANK).differs(rank))
    k.miss_unless_equal(k.pointer(array, DTYPE), k.pointer(like, DTYPE))
    with k.loop(k.convert(rank, INT64)) as axis:
        for field in (SHAPE, STRIDES):
            now, then = (k.word(k.pointer(x, field), axis) for x in (array, like))
            k.miss_if(now.differs(then))
    with k.loop(runs) as i:
        now, then = (
            k.offset(k.pointer(array, DATA), k.word(offsets, i)),
            k.offset(expected, i * run_bytes),
        )
        k.miss_if(k.call("memcmp", now, then, run_bytes, result=INT32).differs(0))


@step
def match_class(k: Step, source: Source, kind: Object) -> None:
    k.miss_if(k.pointer(source, TYPE).differs(kind))


@step
def match_remote(
    k: Step, source: Source, kind: Object, weak: Object, field: Number, form: Object
) -> None:
    """Check a handle to another device's memory, whose value holds its device and type."""
    match_class(k, source, kind)
    value = k.pointer(source, VALUE)
    k.miss_if(k.pointer(source, WEAK).differs(weak) | value.equals(0) | value.equals(k.named(None)))
    k.miss_unless_equal(k.pointer(value, field), form)


@step
def read_array(
    k: Step,
    source: Source,
    subclass: Object,
    dtype: Object,
    rank: Number,
    shape: Table,
    wrong_weak: Object,
    row_major: Object,
    target: Place,
    pointer: Place,
) -> None:
    """Take a `Concrete`, a `subclass` or a NumPy array, copying it unless it is row-major."""
    is_handle = k.is_a(source, Concrete) | k.pointer(source, TYPE).equals(subclass)
    values, weak = k.variable(source), k.variable(k.named(False))
    with k.when(is_handle):
        values.set(k.pointer(source, VALUE))
        weak.set(k.pointer(source, WEAK))
    array = values.get()
    k.miss_if(array.equals(0) | weak.get().equals(wrong_weak))
    k.miss_if(~k.is_a(array, np.ndarray))
    k.store(target, k.acquire(array))
    k.miss_unless_equal(k.pointer(array, DTYPE), dtype)
    k.miss_if(k.convert(k.c_int_at(array, RANK), INT64).differs(rank))
    with k.loop(rank) as axis:
        k.miss_if(k.word(k.pointer(array, SHAPE), axis).differs(k.word(shape, axis)))
    with k.when((~k.c_int_at(array, FLAGS) & (C_CONTIGUOUS | ALIGNED)).differs(0)):
        copy = k.checked(k.new("PyObject_CallOneArg", row_major, array))
        k.store(target, copy)
        # A handle keeps the copy for later calls, unless another thread has changed it meanwhile.
        with k.when(is_handle), k.when(k.pointer(source, VALUE).equals(array)):
            k.put(source, VALUE, k.acquire(copy))
            k.release(array)
        k.release(array)
    k.store(pointer, k.pointer(k.pointer(target), DATA))


@step
def read_scalar(k: Step, source: Source, kind: Object, pointer: Place) -> None:
    """Point at the number inside a float or a NumPy scalar."""
    k.miss_if(k.pointer(source, TYPE).differs(kind))
    k.store(pointer, k.field(source, CONTENTS))


@step
def read_integer(k: Step, source: Source, kind: Object, spare: Place, pointer: Place) -> None:
    """Take an int, or a bool, which is the first byte of its word."""
    k.miss_if(k.pointer(source, TYPE).differs(kind))
    overflow = k.allocate(WORD)
    k.store(spare, k.call("PyLong_AsLongLongAndOverflow", source, overflow, result=INT64))
    k.miss_if(k.c_int_at(overflow, 0).differs(0))
    k.store(pointer, spare)


# Running


@step
def donate(k: Step, source: Source, kept: Place) -> None:
    """Move a handle's array into a register, so that no other thread sees it change."""
    with k.when(~k.is_a(source, np.ndarray)):
        k.store(kept, k.pointer(source, VALUE))
        k.put(source, VALUE, k.acquire(k.named(None)))


@step
def take_back(k: Step, source: Source, kept: Place) -> None:
    """Undo `donate`, if the call got that far."""
    with k.when(k.pointer(kept).differs(0)):
        k.release(k.pointer(source, VALUE))
        k.put(source, VALUE, k.take(kept))


@step
def reuse(k: Step, array: Source, kept: Source, target: Place) -> None:
    """Make a donated array a result, if those two registers are all that can see its memory."""
    is_writeable = (k.c_int_at(array, FLAGS) & WRITEABLE).differs(0)
    is_alone = array.equals(kept) & k.c_int_at(array, REFERENCES).equals(2)
    with k.when(is_writeable & is_alone & memory_pool.is_sole_owner(k, array)):
        k.store(target, k.acquire(array))


@step
def new_array(
    k: Step,
    dtype: Object,
    rank: Number,
    shape: Table,
    size_class: Address,
    message: Object,
    target: Place,
    pointer: Place,
) -> None:
    """Make a result unless there is one. Without a size class, NumPy allocates its memory."""

    def create(data: Value, flags: int) -> Value:
        type = (k.named(np.ndarray), k.acquire(dtype), k.convert(rank, INT32), shape)
        array = k.new("PyArray_NewFromDescr", *type, k.null(), data, k.c_int(flags), k.null())
        return k.checked(array)

    with k.when(k.pointer(target).equals(0)):
        with k.when(size_class.equals(0)):
            k.store(target, create(k.null(), 0))
        with k.otherwise():
            block = k.checked(k.new("take_block", size_class, message))
            capsule = k.checked(memory_pool.new_capsule(k, block))
            k.store(target, capsule)  # From here a failure frees the block.
            array = create(block, WRITEABLE)
            k.store(target, array)
            k.call("PyArray_SetBaseObject", array, capsule, result=INT32)
    k.store(pointer, k.pointer(k.pointer(target), DATA))


@step
def run(
    k: Step,
    program: Address,
    fixed_count: Number,
    fixed: Table,
    first_fixed: Place,
    arena_class: Address,
    message: Object,
    is_long: Number,
) -> None:
    """Add the pointers that are the same in each call, and the call's state; run the program."""
    with k.loop(fixed_count) as i:
        k.put(first_fixed, i, k.word(fixed, i))
    arena = k.variable(k.null())
    with k.when(arena_class.differs(0)):
        arena.set(k.checked(k.new("take_block", arena_class, message)))
    with host_calls.call_state(k, releases_gil=is_long.differs(0)) as state:
        k.put(first_fixed, fixed_count, state)
        status = k.call(program, k.frame, arena.get(), result=INT64)
    with k.when(arena_class.differs(0)):
        k.call("give_back_block", arena.get())
    with k.when(status.differs(0)):
        k.finish(k.select(k.word(state, host_calls.IS_COMMITTED).differs(0), ABANDONED, FAILED))


# Building the result


@step
def wrap(k: Step, register: Place, kind: Object, weak: Object) -> None:
    handle = k.checked(k.new("PyType_GenericAlloc", kind, 0))
    k.put(handle, WEAK, k.acquire(weak))
    k.put(handle, VALUE, k.pointer(register))
    k.store(register, handle)


@step
def pack_sequence(k: Step, is_list: Number, count: Number, sources: Table, target: Place) -> None:
    create = k.select(is_list.differs(0), k.symbol("PyList_New"), k.symbol("PyTuple_New"))
    fill = k.select(is_list.differs(0), k.symbol("PyList_SetItem"), k.symbol("PyTuple_SetItem"))
    sequence = k.checked(k.new(create, count))
    with k.loop(count) as i:
        k.call(fill, sequence, i, k.take(k.field(k.frame, k.word(sources, i))), result=INT32)
    k.store(target, sequence)


@step
def pack_dict(k: Step, keys: Object, sources: Table, target: Place) -> None:
    mapping = k.checked(k.new("PyDict_New"))
    k.store(target, mapping)
    with k.loop(k.word(keys, SIZE)) as i:
        key, value = k.pointer(keys, i + TUPLE_ITEMS), k.pointer(k.frame, k.word(sources, i))
        k.finish_if(k.call("PyDict_SetItem", mapping, key, value, result=INT32) < 0, FAILED)


@step
def load(k: Step, value: Object, target: Place) -> None:
    k.store(target, k.acquire(value))
