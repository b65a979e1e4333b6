"""Writes the plan by which the dispatcher carries out the calls that have one signature."""

import array
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from types import CellType, MemberDescriptorType, NoneType
from typing import Any, NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.core import tree
from tracer.core.array import Committed, Concrete, Stored
from tracer.core.dtypes import INT64
from tracer.core.graph import Graph, NumpyArray, Type
from tracer.core.modes import is_debugging
from tracer.core.tracing import OPEN_TRACES, build_graph, current_trace
from tracer.core.tree import TreeDef, static_key
from tracer.eager import execution
from tracer.jit.guards import ABSENT, Guard, Part, is_of_instance, iterable_of, sampled_indices
from tracer.jit.signature import Static
from tracer.primitives.views import Axes, inverse

from . import core, dispatch_steps, host_calls, memory_pool, thread_pool
from .core import Plan
from .dispatch_steps import Operand
from .dispatcher import Header
from .executable import Executable
from .python_objects import CODE, CONTENTS, SIZE, slot_offset
from .routine import WORD

_EXACT_TYPES = (NoneType, bool, int, str, bytes)
"""Equal values of one of these types cannot be told apart."""


def flat_plan(executable: Executable, donated: Collection[int]) -> Plan:
    """Takes the inputs as positional arrays, weak or not, and gives a list of NumPy arrays."""
    writer = _Writer(executable.inputs, _pointer_words(executable))
    for source in writer.open_sequence(writer.arguments, tuple, len(executable.inputs)):
        writer.read_array(source, Committed, wrong_weak=None)
    results = writer.run(executable, donated)
    return writer.finish(writer.pack_sequence(list, results))


class CallShape(NamedTuple):
    """The calls that a plan takes, outside any trace, and what it gives for them."""

    arguments: TreeDef
    """Of `(args, kwargs)`."""
    leaves: Sequence[Any]
    """The arguments' leaves are like these."""
    guards: Sequence[Guard]
    results: TreeDef
    weak_results: Sequence[bool]
    result_class: type = Concrete
    captures: Sequence[Any] = ()
    """The inputs that follow the leaves."""
    matches_classes: bool = False
    """Whether a NumPy array and an `Array` of one type need different programs."""


def tree_plan(executable: Executable, donated: Collection[int], **shape: Any) -> Plan:
    """Runs a program for the calls of a `CallShape`."""
    call, writer = CallShape(**shape), _Writer(executable.inputs, _pointer_words(executable))
    writer.match_call(call)
    return writer.finish(writer.build_result(call, writer.run(executable, donated)))


def function_plan(function: Callable[..., list[Any]], inputs: Sequence[Type], **shape: Any) -> Plan:
    """Like `tree_plan`, but gives the leaves to `function`, which lists the results' values."""
    call, writer = CallShape(**shape), _Writer(inputs, len(inputs))
    writer.match_call(call)
    values = writer.produce(
        dispatch_steps.apply, function, writer.pack_sequence(tuple, writer.handles), None
    )
    results = writer.open_sequence(values, list, len(call.weak_results))
    writer.end_phase("call")
    writer.end_phase("undo")
    return writer.finish(writer.build_result(call, results))


def _pointer_words(executable: Executable) -> int:
    """The last is for the call's state."""
    tables = (executable.inputs, executable.results, executable.constants, executable.callbacks)
    return sum(map(len, tables)) + 1


def reads_natively(leaf: Any) -> bool:
    """Whether a tree plan can take this leaf, which is known to convert to an array."""
    kind = type(leaf)
    if kind is np.ndarray:
        return bool(leaf.dtype.isnative)
    if isinstance(leaf, np.generic):
        return kind is leaf.dtype.type
    return leaf < 2**63 if kind is int else kind in (float, bool) or isinstance(leaf, Stored)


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


class _Writer:
    """Its methods add steps, and take and give the numbers of registers.

    The frame holds the program's pointers, a spare word for each input, and then the registers.
    """

    def __init__(self, inputs: Sequence[Type], pointer_words: int) -> None:
        self.inputs = inputs
        self.referents: list[Any] = []
        self.words: list[int] = []
        self.header: dict[str, int] = {}
        self.first_spare = pointer_words
        self.frame_words = self.first_spare + len(inputs)
        self.arguments, self.keywords = self.registers(2)
        self.handles: list[int] = []
        """For each input read so far, the register that holds the argument."""
        self.arrays: dict[int, int] = {}
        """For each of those that is an array, the one that holds its values."""

    def registers(self, count: int) -> range:
        self.frame_words += count
        return range(self.frame_words - count, self.frame_words)

    def table(self, numbers: Sequence[int]) -> int:
        table = array.array("q", numbers)
        self.referents.append(table)
        return table.buffer_info()[0]

    def add(self, step: dispatch_steps.Definition, *operands: Any) -> None:
        self.words.append(core.address(dispatch_steps.symbol(step)))
        for kind, operand in zip(dispatch_steps.OPERANDS[step], operands, strict=True):
            if kind is Operand.OBJECT:
                self.referents.append(operand)
                self.words.append(id(operand))
            else:
                self.words.append(self.table(operand) if kind is Operand.TABLE else operand)

    def produce(self, step: dispatch_steps.Definition, *operands: Any) -> int:
        """Add a step whose last operand is a new register."""
        (target,) = self.registers(1)
        self.add(step, *operands, target)
        return target

    def end_phase(self, name: str) -> None:
        self.header[name] = self.table([*self.words, 0])
        self.words = []

    def finish(self, result: int) -> Plan:
        self.end_phase("build")
        header = Header(self.frame_words, self.arguments, result, **self.header)
        return Plan(np.array(header, INT64), self.referents)

    # Checking the arguments

    def match_call(self, call: CallShape) -> None:
        self.add(dispatch_steps.watch_word, id(OPEN_TRACES) + SIZE * WORD, 0, _runs_plainly)
        leaves, sources = iter(call.leaves), (self.arguments, self.keywords)
        for structure, source in zip(call.arguments.children, sources, strict=True):
            self.match_tree(structure, source, leaves)
        for source, leaf in zip(self.handles, call.leaves, strict=True):
            if call.matches_classes:
                self.add(dispatch_steps.match_class, source, type(leaf))
        for guard in call.guards:
            self.match_guard(guard)
        for capture in call.captures:
            self.read_leaf(self.produce(dispatch_steps.load, capture), capture)

    def open_sequence(self, source: int, kind: type, count: int) -> range:
        items = self.registers(count)
        self.add(dispatch_steps.open_sequence, source, kind, count, items.start)
        return items

    def match_tree(self, structure: TreeDef, source: int, leaves: Iterator[Any]) -> None:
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
            self.add(dispatch_steps.open_dict, source, structure.aux, children.start)
        else:
            opened = self.produce(dispatch_steps.apply, tree.NODES[kind][0], source, kind)
            contents, aux = self.open_sequence(self.as_tuple(opened), tuple, 2)
            self.match_static(aux, structure.aux)
            children = self.open_sequence(self.as_tuple(contents), tuple, count)
        for child, register in zip(structure.children, children, strict=True):
            self.match_tree(child, register, leaves)

    def as_tuple(self, source: int) -> int:
        return self.produce(dispatch_steps.apply, tuple, source, None)

    def match_static(self, source: int, value: Any) -> None:
        """Accept whatever has the `static_key` that `value` has now."""
        kind = type(value)
        if isinstance(value, tuple | list):
            items = self.open_sequence(source, kind, len(value))
            for register, item in zip(items, value, strict=True):
                self.match_static(register, item)
        elif kind in _EXACT_TYPES or (kind is float and abs(value) > 0):
            self.add(dispatch_steps.match_equal, source, value)
        else:
            key = static_key(value)
            same = value if _is_immutable(value) else object()
            self.add(
                dispatch_steps.match_same, source, same, lambda other: static_key(other) == key
            )

    def match_guard(self, guard: Guard) -> None:
        """Add the steps that compare by identity, and ask `guard.holds` only if that fails."""
        place, name, value, holds = guard.place, guard.name, guard.value, guard.holds
        expected = 0 if value is ABSENT else id(value)
        if is_of_instance(place, name):
            read = (None, value) if name is Part.LENGTH else (name, expected)
            self.add(dispatch_steps.watch_attribute, place, *read, holds)
        elif name is Part.LENGTH:
            self.add(dispatch_steps.watch_word, id(place) + SIZE * WORD, value, holds)
        elif name is Part.ITEMS or name is Part.VALUES:
            self.add(dispatch_steps.watch_items, iterable_of(place, name), list(value), holds)
        elif name is Part.BYTES or name is Part.SAMPLES:
            self.match_contents(guard)
        elif name is Part.RESULT:
            self.add(dispatch_steps.watch_result, place, id(value), holds)
        elif name is Part.CODE:
            # The first step misses once the function is gone, so the second never reads its memory.
            function = id(place())
            self.add(dispatch_steps.watch_word, id(place) + CONTENTS * WORD, function, bool)
            self.add(dispatch_steps.watch_word, function + CODE * WORD, expected, holds)
        elif isinstance(name, MemberDescriptorType):
            self.add(dispatch_steps.watch_word, id(place) + slot_offset(name), expected, holds)
        elif isinstance(place, CellType):
            self.add(dispatch_steps.watch_word, id(place) + CONTENTS * WORD, expected, holds)
        else:
            watch = (
                dispatch_steps.watch_name if isinstance(place, dict) else dispatch_steps.watch_item
            )
            self.add(watch, place, name, expected, holds)

    def match_contents(self, guard: Guard) -> None:
        like, expected = guard.place.view(np.ndarray), np.frombuffer(guard.value.elements, np.uint8)
        if guard.name is Part.SAMPLES:
            offsets, size = np.dot(like.strides, sampled_indices(like)).tolist(), like.itemsize
        elif like.flags.forc:
            offsets, size = [0], like.nbytes
        else:
            self.add(dispatch_steps.match_same, self.arguments, object(), lambda _: guard.holds())
            return
        self.referents.append(expected)
        self.add(
            dispatch_steps.watch_array,
            guard.place,
            like,
            len(offsets),
            offsets,
            size,
            expected.ctypes.data,
        )

    def read_leaf(self, source: int, leaf: Any) -> None:
        if isinstance(leaf, Concrete | np.ndarray):
            subclass = Committed if isinstance(leaf, Committed) else Concrete
            if subclass is Committed:
                self.add(dispatch_steps.match_class, source, Committed)
            self.read_array(source, subclass, wrong_weak=not getattr(leaf, "weak", False))
            return
        position = len(self.handles)
        self.handles.append(source)
        if isinstance(leaf, Stored):
            field = slot_offset(type(leaf.value).form) // WORD
            self.add(
                dispatch_steps.match_remote,
                source,
                type(leaf),
                bool(leaf.weak),
                field,
                leaf.value.form,
            )
        elif isinstance(leaf, int):
            self.add(
                dispatch_steps.read_integer,
                source,
                type(leaf),
                self.first_spare + position,
                position,
            )
        else:
            self.add(dispatch_steps.read_scalar, source, type(leaf), position)

    def read_array(self, source: int, subclass: type, wrong_weak: bool | None) -> None:
        position = len(self.handles)
        self.handles.append(source)
        (self.arrays[position],) = self.registers(1)
        shape, dtype = self.inputs[position]
        is_large = self.inputs[position].nbytes >= LEAST_BYTES
        copy = row_major if is_large else np.ndarray.copy
        expected = (subclass, dtype, len(shape), shape, wrong_weak, copy)
        self.add(dispatch_steps.read_array, source, *expected, self.arrays[position], position)

    # Running

    def run(self, executable: Executable, donated: Collection[int]) -> range:
        """Donate, allocate and run. Gives the registers of the results."""
        kept = {
            position: self.produce(dispatch_steps.donate, self.handles[position])
            for position in donated
            if position in self.arrays
        }
        results = self.registers(len(executable.results))
        for index, type in enumerate(executable.results):
            donor = executable.reusable.get(index)
            if donor in kept and executable.inputs[donor] == type:
                self.add(dispatch_steps.reuse, self.arrays[donor], kept[donor], results[index])
            self.new_array(type, results[index], len(executable.inputs) + index)
        entries = [host_calls.entry(callback) for callback in executable.callbacks]
        self.referents += [executable, entries]
        fixed = [*(constant.ctypes.data for constant in executable.constants), *map(id, entries)]
        arena = executable.arena_bytes + executable.scratch_bytes * thread_pool.thread_count()
        self.add(
            dispatch_steps.run,
            executable.address,
            *(len(fixed), fixed, len(executable.inputs) + len(executable.results)),
            *(_block(arena, "a program's intermediate values") if arena else (0, None)),
            executable.is_long,
        )
        self.end_phase("call")
        for position in reversed(kept):
            self.add(dispatch_steps.take_back, self.handles[position], kept[position])
        self.end_phase("undo")
        return results

    def new_array(self, type: Type, target: int, position: int) -> None:
        is_pooled = type.nbytes >= memory_pool.SMALLEST_POOLED
        block = _block(type.nbytes, f"a result of type {type}") if is_pooled else (0, None)
        self.add(
            dispatch_steps.new_array, type.dtype, type.ndim, type.shape, *block, target, position
        )

    # Building the result

    def build_result(self, call: CallShape, registers: Sequence[int]) -> int:
        for register, weak in zip(registers, call.weak_results, strict=True):
            self.add(dispatch_steps.wrap, register, call.result_class, bool(weak))
        return self.build_tree(call.results, iter(registers))

    def pack_sequence(self, kind: type, items: Sequence[int]) -> int:
        return self.produce(dispatch_steps.pack_sequence, kind is list, len(items), items)

    def build_tree(self, structure: TreeDef, leaves: Iterator[int]) -> int:
        kind = structure.kind
        if kind is None:
            return next(leaves)
        if kind is NoneType:
            return self.produce(dispatch_steps.load, None)
        children = [self.build_tree(child, leaves) for child in structure.children]
        if kind is dict:
            return self.produce(dispatch_steps.pack_dict, structure.aux, children)
        packed = self.pack_sequence(kind, children)
        if kind in (tuple, list):
            return packed
        return self.produce(dispatch_steps.apply, _constructor(kind, structure.aux), packed, None)


def _constructor(kind: Any, aux: Any) -> Callable[[tuple[Any, ...]], Any]:
    """What makes a registered node or a namedtuple of its children."""
    if kind in tree.NODES:
        return functools.partial(tree.NODES[kind][1], aux)
    if "_fields" in vars(kind):  # Only a subclass has a constructor of its own to run.
        return functools.partial(tuple.__new__, kind)
    return lambda children: kind(*children)


def _block(nbytes: int, purpose: str) -> tuple[int, str]:
    """The size class of a block, and the message for when none can be had."""
    return memory_pool.size_class(nbytes), (
        f"Could not allocate {nbytes:,} bytes for {purpose}.\n"
        "Work on smaller batches, or drop arrays that are no longer needed."
    )


# Copying a large argument into row-major order, which is how programs read theirs.


LEAST_BYTES = 64 << 10
# A compiled transpose is several times as quick as NumPy's, which copies about this many elements
# in the time that it takes to compile one. Both give the same bits.
ELEMENTS_BEFORE_COMPILING = 10_000_000


@dataclass
class _Transposer:
    graph: Graph
    elements: int = 0


@functools.lru_cache(64)
def _transposer(type: Type, permutation: Axes) -> _Transposer:
    return _Transposer(build_graph(lambda x: [prim.transpose(x, permutation)], [type]))


def row_major(array: NumpyArray) -> NumpyArray:
    order = sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True)
    stored = array.transpose(order)
    if stored.flags.c_contiguous and stored.flags.aligned:
        transposer = _transposer(Type(stored.shape, stored.dtype), inverse(order))
        transposer.elements += array.size
        if transposer.elements > ELEMENTS_BEFORE_COMPILING:
            return execution.run(transposer.graph, [stored])[0]
    return array.copy()
