"""Writing stubs: the instructions by which the dispatcher carries out calls of one signature."""

import array
import ctypes
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CellType, MemberDescriptorType, NoneType
from typing import Any, NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.core import tree
from tracer.core.array import Committed, Concrete, Stored
from tracer.core.backend import CallPattern
from tracer.core.context import OPEN_TRACES, is_debugging
from tracer.core.dtypes import INT64
from tracer.core.graph import NumpyArray, Type
from tracer.core.tracing import build_graph, current_trace
from tracer.core.tree import TreeDef, static_key
from tracer.eager import execution
from tracer.eager.interning import recalled
from tracer.jit.guards import ABSENT, Aspect, Guard, is_of_instance, iterable_of, sampled_indices
from tracer.jit.signature import Static
from tracer.primitives.views import inverse

from . import dispatcher as op
from . import host_calls, memory_pool, thread_pool
from .executable import Executable, runtime_address
from .python_objects import CODE, CONTENTS, SIZE, slot_offset
from .routine import WORD, c_api, immortal, static_words

_METH_VARARGS, _METH_KEYWORDS = 1, 2
_EXACT_TYPES = (NoneType, bool, int, str, bytes)
"""Equal values of one of these types cannot be told apart."""


class Stub(NamedTuple):
    """One entry of the dispatcher's inline cache."""

    header: NumpyArray
    referents: Sequence[Any]
    """These are kept alive, since the instructions hold their addresses."""


def dispatcher(stubs: list[Stub], on_miss: Callable[..., Any] | None) -> Callable[..., Any]:
    """Return a builtin that runs the first stub that fits its arguments, or else `on_miss`."""
    return _new_builtin(_method(), (stubs, on_miss), None)


_new_builtin = c_api(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


@functools.cache
def _method() -> int:
    """Return the address of the dispatcher's `PyMethodDef`."""
    name = ctypes.addressof(immortal(ctypes.create_string_buffer(b"dispatch")))
    method = static_words(4)
    method[:3] = name, runtime_address(op.dispatch.name), _METH_VARARGS | _METH_KEYWORDS
    return int(method.ctypes.data)


def flat_stub(executable: Executable, donated: Collection[int]) -> Stub:
    """Write a stub that takes positional arrays, weak or not, and lists NumPy arrays."""
    writer = _StubWriter(executable.inputs, _pointer_words(executable))
    for source in writer.open_sequence(writer.arguments, tuple, len(executable.inputs)):
        writer.read_array(source, Committed, wrong_weak=None)
    return writer.finish(writer.pack_sequence(list, writer.run(executable, donated)))


def tree_stub(executable: Executable, donated: Collection[int], call: CallPattern) -> Stub:
    """Write a stub that runs a program for the calls that match a pattern."""
    writer = _StubWriter(executable.inputs, _pointer_words(executable))
    writer.match_call(call)
    return writer.finish(writer.build_result(call, writer.run(executable, donated)))


def function_stub(
    function: Callable[..., list[Any]], inputs: Sequence[Type], call: CallPattern
) -> Stub:
    """Write a stub that gives the leaves to `function`, which lists the results' values."""
    writer = _StubWriter(inputs, len(inputs))
    writer.match_call(call)
    values = writer.apply(function, writer.pack_sequence(tuple, writer.handles))
    results = writer.open_sequence(values, list, len(call.weak_results))
    writer.end_phase()
    writer.end_phase()  # There is nothing to undo.
    return writer.finish(writer.build_result(call, results))


def _pointer_words(executable: Executable) -> int:
    """Count the pointers that a program takes, of which the last is to the call's state."""
    groups = (executable.inputs, executable.results, executable.constants, executable.callbacks)
    return sum(map(len, groups)) + 1


def reads_natively(leaf: Any) -> bool:
    """Tell whether a stub can take this leaf, which is known to convert to an array."""
    kind = type(leaf)
    if kind is np.ndarray:
        return bool(leaf.dtype.isnative)
    if isinstance(leaf, np.generic):
        return kind is leaf.dtype.type
    return (
        leaf < 2**63 if kind is int else kind in (float, complex, bool) or isinstance(leaf, Stored)
    )


def _runs_plainly() -> bool:
    return current_trace() is None and not is_debugging()


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    options = getattr(type(value), "__dataclass_params__", None)
    if options is not None and options.eq:
        contents = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return options.frozen and all(map(_is_immutable, contents))
    return not isinstance(value, list | dict | set | np.ndarray)


class _StubWriter:
    """An assembler for one stub, whose methods take and return the numbers of registers.

    The frame holds the program's pointers, a spare word for each input, and then the registers.
    """

    def __init__(self, inputs: Sequence[Type], pointer_words: int) -> None:
        self.inputs = inputs
        self.referents: list[Any] = []
        self.words: list[int] = []
        self.phases: list[int] = []
        self.first_spare = pointer_words
        self.frame_words = self.first_spare + len(inputs)
        self.arguments, self.keywords = self.registers(2)
        # By an input's position, the registers of the argument and, for an array, of its values
        self.handles: list[int] = []
        self.arrays: dict[int, int] = {}

    def registers(self, count: int) -> range:
        self.frame_words += count
        return range(self.frame_words - count, self.frame_words)

    def stored(self, numbers: Sequence[int]) -> int:
        """Return the address of a copy of some words, which follows their count."""
        words = array.array("q", [len(numbers), *numbers])
        self.referents.append(words)
        return words.buffer_info()[0] + WORD

    def add(self, instruction: op.Instruction, *operands: Any) -> None:
        self.words.append(runtime_address(instruction.name))
        for kind, operand in zip(instruction.operands, operands, strict=True):
            if kind is op.Operand.OBJECT:
                self.referents.append(operand)
                self.words.append(id(operand))
            else:
                self.words.append(self.stored(operand) if kind is op.Operand.WORDS else operand)

    def produce(self, instruction: op.Instruction, *operands: Any) -> int:
        """Add an instruction whose last operand is a new register."""
        (target,) = self.registers(1)
        self.add(instruction, *operands, target)
        return target

    def apply(self, function: Callable[..., Any], source: int, kind: type | None = None) -> int:
        return self.produce(op.apply, function, source, kind)

    def end_phase(self) -> None:
        """End the instructions that make the call, then those that undo it, then the rest."""
        self.phases.append(self.stored([*self.words, 0]))
        self.words = []

    def finish(self, result: int) -> Stub:
        self.end_phase()
        header = self.frame_words, self.arguments, result, *self.phases
        return Stub(np.array(header, INT64), self.referents)

    # Checking the arguments

    def match_call(self, call: CallPattern) -> None:
        """Check that no trace is open, and then the arguments, the guards and the captures."""
        self.add(op.guard_word, id(OPEN_TRACES) + SIZE * WORD, 0, _runs_plainly)
        leaves, sources = iter(call.leaves), (self.arguments, self.keywords)
        for structure, source in zip(call.arguments.children, sources, strict=True):
            self.match_tree(structure, source, leaves)
        for source, leaf in zip(self.handles, call.leaves, strict=True):
            if call.matches_classes:
                self.add(op.match_class, source, type(leaf))
        for guard in call.guards:
            self.match_guard(guard)
        for capture in call.captures:
            self.read_leaf(self.produce(op.load, capture), capture)

    def open_sequence(self, source: int, kind: type, count: int) -> range:
        items = self.registers(count)
        self.add(op.open_sequence, source, kind, count, items.start)
        return items

    def match_tree(self, structure: TreeDef, source: int, leaves: Iterator[Any]) -> None:
        """Take a pytree apart: natively for a builtin container, and otherwise in Python."""
        kind, count = structure.kind, len(structure.children)
        if kind is None:
            self.read_leaf(source, next(leaves))
            return
        if kind is Static or kind is NoneType:
            self.match_static(source, structure.aux)
            return
        if kind in (tuple, list) or kind not in tree.NODES:
            children = self.open_sequence(source, kind, count)
        elif kind is dict and all(type(key) is str for key in structure.aux):
            # Looking up a key of another type would not tell 1 from 1.0.
            children = self.registers(count)
            self.add(op.open_dict, source, structure.aux, children.start)
        else:
            opened = self.apply(tree.NODES[kind][0], source, kind)
            contents, aux = self.open_sequence(self.apply(tuple, opened), tuple, 2)
            self.match_static(aux, structure.aux)
            children = self.open_sequence(self.apply(tuple, contents), tuple, count)
        for child, register in zip(structure.children, children, strict=True):
            self.match_tree(child, register, leaves)

    def match_static(self, source: int, value: Any) -> None:
        """Accept whatever has the `static_key` that `value` has now."""
        kind = type(value)
        if isinstance(value, tuple | list):
            items = self.open_sequence(source, kind, len(value))
            for register, item in zip(items, value, strict=True):
                self.match_static(register, item)
        elif kind in _EXACT_TYPES or (kind is float and abs(value) > 0):
            self.add(op.match_equal, source, value)
        else:
            key = static_key(value)
            same = value if _is_immutable(value) else object()
            self.add(op.match_same, source, same, lambda other: static_key(other) == key)

    def match_guard(self, guard: Guard) -> None:
        """Add instructions that compare by identity, and ask `guard.holds` only if that fails."""
        place, name, value, holds = guard.place, guard.name, guard.value, guard.holds
        expected = 0 if value is ABSENT else id(value)
        if is_of_instance(place, name):
            read = (None, value) if name is Aspect.LENGTH else (name, expected)
            self.add(op.guard_attribute, place, *read, holds)
        elif name is Aspect.LENGTH:
            self.add(op.guard_word, id(place) + SIZE * WORD, value, holds)
        elif name is Aspect.ITEMS or name is Aspect.VALUES:
            self.add(op.guard_items, iterable_of(place, name), list(value), holds)
        elif name is Aspect.BYTES or name is Aspect.SAMPLES:
            self.match_contents(guard)
        elif name is Aspect.RESULT:
            self.add(op.guard_result, place, id(value), holds)
        elif name is Aspect.CODE:
            # The first guard misses once the function is gone, so the second never reads it.
            function = id(place())
            self.add(op.guard_word, id(place) + CONTENTS * WORD, function, bool)
            self.add(op.guard_word, function + CODE * WORD, expected, holds)
        elif isinstance(name, MemberDescriptorType):
            self.add(op.guard_word, id(place) + slot_offset(name), expected, holds)
        elif isinstance(place, CellType):
            self.add(op.guard_word, id(place) + CONTENTS * WORD, expected, holds)
        else:
            instruction = op.guard_name if isinstance(place, dict) else op.guard_item
            self.add(instruction, place, name, expected, holds)

    def match_contents(self, guard: Guard) -> None:
        """Compare an array's samples or bytes natively, unless those are not contiguous."""
        like, expected = guard.place.view(np.ndarray), np.frombuffer(guard.value.elements, np.uint8)
        if guard.name is Aspect.SAMPLES:
            offsets, size = np.dot(like.strides, sampled_indices(like)).tolist(), like.itemsize
        elif like.flags.forc:
            offsets, size = [0], like.nbytes
        else:
            self.add(op.match_same, self.arguments, object(), lambda _: guard.holds())
            return
        self.referents.append(expected)
        self.add(op.guard_array, guard.place, like, offsets, size, expected.ctypes.data)

    def read_leaf(self, source: int, leaf: Any) -> None:
        """Check that the next input is like `leaf`, and point the program at its data."""
        if isinstance(leaf, Concrete | np.ndarray):
            subclass = Committed if isinstance(leaf, Committed) else Concrete
            if subclass is Committed:
                self.add(op.match_class, source, Committed)
            self.read_array(source, subclass, wrong_weak=not getattr(leaf, "weak", False))
            return
        position = len(self.handles)
        self.handles.append(source)
        if isinstance(leaf, Stored):
            field = slot_offset(type(leaf.value).form) // WORD
            self.add(op.match_remote, source, type(leaf), bool(leaf.weak), field, leaf.value.form)
        elif isinstance(leaf, int):
            self.add(op.read_integer, source, type(leaf), self.first_spare + position, position)
        else:
            self.add(op.read_scalar, source, type(leaf), position)

    def read_array(self, source: int, subclass: type, wrong_weak: bool | None) -> None:
        position = len(self.handles)
        self.handles.append(source)
        (self.arrays[position],) = self.registers(1)
        shape, dtype = self.inputs[position]
        is_large = self.inputs[position].nbytes >= LEAST_BYTES
        copy = row_major if is_large else np.ndarray.copy
        expected = (subclass, dtype, shape, wrong_weak, copy)
        self.add(op.read_array, source, *expected, self.arrays[position], position)

    # Running

    def run(self, executable: Executable, donated: Collection[int]) -> range:
        """Donate, allocate and run. Return the registers of the results."""
        kept = {
            position: self.produce(op.donate, self.handles[position])
            for position in donated
            if position in self.arrays
        }
        results = self.registers(len(executable.results))
        for index, type in enumerate(executable.results):
            donor = executable.reusable.get(index)
            if donor in kept and executable.inputs[donor] == type:
                self.add(op.reuse, self.arrays[donor], kept[donor], results[index])
            self.new_array(type, results[index], len(executable.inputs) + index)
        entries = [host_calls.entry(callback) for callback in executable.callbacks]
        self.referents += [executable, entries]
        fixed = [*(constant.ctypes.data for constant in executable.constants), *map(id, entries)]
        arena = executable.arena_bytes + executable.scratch_bytes * thread_pool.thread_count()
        block = _block(arena, "a program's intermediate values") if arena else (0, None)
        first_fixed = len(executable.inputs) + len(executable.results)
        self.add(op.run, executable.address, fixed, first_fixed, *block, executable.is_long)
        self.end_phase()
        for position in reversed(kept):
            self.add(op.take_back, self.handles[position], kept[position])
        self.end_phase()
        return results

    def new_array(self, type: Type, target: int, position: int) -> None:
        is_pooled = type.nbytes >= memory_pool.SMALLEST_POOLED
        block = _block(type.nbytes, f"a result of type {type}") if is_pooled else (0, None)
        self.add(op.new_array, type.dtype, type.shape, *block, target, position)

    # Building the result

    def build_result(self, call: CallPattern, registers: Sequence[int]) -> int:
        for register, weak in zip(registers, call.weak_results, strict=True):
            self.add(op.wrap, register, call.result_class, bool(weak))
        return self.build_tree(call.results, iter(registers))

    def pack_sequence(self, kind: type, items: Sequence[int]) -> int:
        return self.produce(op.pack_sequence, kind is list, items)

    def build_tree(self, structure: TreeDef, leaves: Iterator[int]) -> int:
        """Put a pytree together: natively for a builtin container, and otherwise in Python."""
        kind = structure.kind
        if kind is None:
            return next(leaves)
        if kind is NoneType:
            return self.produce(op.load, None)
        children = [self.build_tree(child, leaves) for child in structure.children]
        if kind is dict:
            return self.produce(op.pack_dict, structure.aux, children)
        packed = self.pack_sequence(kind, children)
        if kind in (tuple, list):
            return packed
        return self.apply(_constructor(kind, structure.aux), packed)


def _constructor(kind: Any, aux: Any) -> Callable[[tuple[Any, ...]], Any]:
    """Return the function that makes a registered node or a namedtuple of its children."""
    if kind in tree.NODES:
        return functools.partial(tree.NODES[kind][1], aux)
    if "_fields" in vars(kind):  # Only a subclass has a constructor of its own to run.
        return functools.partial(tuple.__new__, kind)
    return lambda children: kind(*children)


def _block(nbytes: int, purpose: str) -> tuple[int, str]:
    """Return the size class of a block, and the message for when none can be had."""
    return memory_pool.size_class(nbytes), (
        f"Could not allocate {nbytes:,} bytes for {purpose}.\n"
        "Work on smaller batches, or drop arrays that are no longer needed."
    )


# Copying a large argument into row-major order, which is how programs read theirs.


LEAST_BYTES = 64 << 10


def row_major(array: NumpyArray) -> NumpyArray:
    order = sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True)
    stored = array.transpose(order)
    if stored.flags.c_contiguous and stored.flags.aligned:
        # A compiled transpose is several times as quick as NumPy's.
        types, axes = (Type(stored.shape, stored.dtype),), inverse(order)
        build = functools.partial(build_graph, lambda x: [prim.transpose(x, axes)], types)
        return execution.run_compiled(recalled((types, axes), build), [stored])[0]
    return array.copy()
