"""`tracer_exchange`: the native routine that sends one message of a collective through MPI.

MPI's own collectives may hang or give garbage if the ranks disagree. So each exchange opens with a
gather of slots, in which every rank puts the fingerprint of what it is doing. The size of a slot
follows from the earlier exchanges alone, on which all have agreed: it is what was needed the last
time that the previous exchange occurred. So in a loop, a small message rides in its slot at once.

The code holds no address or handle of MPI's, but reads them from a record. A handle is an `int` in
MPICH and a pointer in Open MPI, and either is passed in the low bits of a 64-bit word.
"""

import ctypes
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tracer.core.dtypes import INT32, INT64, REAL
from tracer.core.errors import ShapeError
from tracer.core.graph import NumpyArray, Type
from tracer.distributed.primitive import Call

from ..codegen.kernel_ir import POINTER, Module, Operand, Value
from ..loop_ir import messages
from ..loop_ir.messages import Description, Message, fingerprint, parcels, signal
from .routine import WORD, Routine, fixed_code, static_words

NAME = "tracer_exchange"
DTYPES = sorted(REAL, key=lambda dtype: dtype.name)
FUNCTIONS = ("MPI_Allgather", "MPI_Allreduce", "MPI_Bcast", "MPI_Reduce_local")
FIELDS = (
    *("state", "only_thread", "rank", "ranks", "most_bytes"),
    *("own_slot", "slots", "largest_rider", "forecasts", "previous"),
    *("communicator", "sum", "byte", "in_place", *FUNCTIONS, *(dtype.name for dtype in DTYPES)),
)
"""These are the words of the record `mpi_link`."""
FORECASTS = 256
"""Its table of the bytes that are expected to ride has so many entries, by previous exchange."""

# The routine's status is zero, one of these, or one of MPI's codes, which are positive.
DISAGREED, WRONG_THREAD, BUSY, CLOSED, FORKED = range(-1, -6, -1)
# The record's state is zero, or else the status that an exchange gets.

_KINDS = ("sum", "gather", "broadcast")
_SUM, _GATHER, _BROADCAST = range(3)


def arguments(message: Message) -> list[int]:
    """Return what the routine takes after the addresses of the source and the target."""
    dtype = message.dtype
    return [
        *(fingerprint(message.description), _KINDS.index(message.kind), message.root),
        *(FIELDS.index(dtype.name), dtype.itemsize, message.count * dtype.itemsize),
    ]


def define_exchange(module: Module) -> None:
    """Write the routine, which lets one thread at a time send, unless the link refuses."""
    parameters = [POINTER, POINTER, *[INT64] * 6]
    _Sender(module, "send", parameters, INT64).define()
    k = _Sender(module, NAME, parameters, INT64, exported=True)
    state, only_thread = k.place("state"), k.setting("only_thread")
    is_another = only_thread.differs(k.call("pthread_self", result=INT64))
    k.finish_if(only_thread.differs(0) & is_another, WRONG_THREAD)
    before = k.atomic("compare_exchange", state, 0, BUSY)
    k.finish_if(before.differs(0), before)
    status = k.call("send", *k.parameters, result=INT64)
    with k.when(status.differs(DISAGREED)):  # Otherwise the ranks have yet to say what they did.
        k.atomic("store", state, 0)
    k.finish(status)


class _Sender(Routine):
    def define(self) -> None:
        """Check that the ranks agree, and send the message in the slots if it is small."""
        self.source, self.target, own, self.kind, self.root, datatype, *sizes = self.parameters
        self.itemsize, self.nbytes = sizes
        self.datatype = self.word(self.symbol("mpi_link"), datatype)
        slot, rides = self.address("own_slot"), self.nbytes <= self.setting("largest_rider")
        self.put(slot, 0, own)
        with self.when(rides):
            self.copy(self.field(slot, 1), self.source)
        forecast = self.field(self.address("forecasts"), self.setting("previous"))
        self.room = self.variable(self.word(forecast))
        self.gather_slots()
        with self.loop(self.setting("ranks")) as rank:
            self.finish_if(self.word(self.slot(rank)).differs(own), DISAGREED)

        needed = self.select(rides, (self.nbytes + WORD - 1) & -WORD, 0)
        self.put(forecast, 0, needed)
        self.store(self.place("previous"), (own + datatype) & (FORECASTS - 1))
        with self.when(needed > self.room.get()):
            self.room.set(needed)
            self.gather_slots()
        with self.when(rides):  # The forecast has no bearing on this, nor so on a sum's rounding.
            self.unload()
        with self.otherwise():
            self.send_apart()
        self.finish(0)

    def gather_slots(self) -> None:
        self.all_gather(self.address("own_slot"), self.address("slots"), self.room.get() + WORD)

    def unload(self) -> None:
        """Take the result from the slots. Every rank sums in the same order."""
        ranks, target = self.setting("ranks"), self.target
        with self.when(self.kind.equals(_GATHER)), self.loop(ranks) as rank:
            self.copy(self.offset(target, rank * self.nbytes), self.field(self.slot(rank), 1))
        with self.otherwise():
            self.copy(target, self.field(self.slot(self.root), 1))
        with self.when(self.kind.equals(_SUM)), self.loop(ranks - 1) as earlier:
            term, count = self.field(self.slot(earlier + 1), 1), self.nbytes / self.itemsize
            self.mpi("MPI_Reduce_local", term, target, count, self.datatype, self.setting("sum"))

    def send_apart(self) -> None:
        """Send a message that is too large for a slot, by a collective of MPI's own."""
        source, target, is_apart = self.source, self.target, self.source.differs(self.target)
        with self.when(self.kind.equals(_SUM)), self.pieces() as (start, nbytes):
            given = self.select(is_apart, self.offset(source, start), self.address("in_place"))
            terms = given, self.offset(target, start), nbytes / self.itemsize, self.datatype
            self.mpi("MPI_Allreduce", *terms, self.setting("sum"), self.setting("communicator"))
        with self.when(self.kind.equals(_BROADCAST)):
            self.broadcast(self.root, target)
        with self.when(self.kind.equals(_GATHER)):
            with self.when(self.nbytes * self.setting("ranks") <= self.setting("most_bytes")):
                self.all_gather(source, target, self.nbytes)
            with self.otherwise(), self.loop(self.setting("ranks")) as rank:
                self.broadcast(rank, self.offset(target, rank * self.nbytes))

    def all_gather(self, source: Value, target: Value, nbytes: Value) -> None:
        part = nbytes, self.setting("byte")
        self.mpi("MPI_Allgather", source, *part, target, *part, self.setting("communicator"))

    def broadcast(self, root: Value, target: Value) -> None:
        with self.when(root.equals(self.setting("rank")) & self.source.differs(target)):
            self.copy(target, self.source)
        with self.pieces() as (start, nbytes):
            piece = self.offset(target, start), nbytes, self.setting("byte")
            self.mpi("MPI_Bcast", *piece, root, self.setting("communicator"))

    @contextmanager
    def pieces(self) -> Iterator[tuple[Value, Value]]:
        """Loop over the start and the bytes of each piece, since MPI counts with an `int`."""
        most = self.setting("most_bytes")
        with self.loop((self.nbytes + most - 1) / most) as number:
            left = self.nbytes - number * most
            yield number * most, self.select(left < most, left, most)

    def mpi(self, function: str, *arguments: Operand) -> None:
        code = self.convert(self.call(self.address(function), *arguments, result=INT32), INT64)
        self.finish_if(code.differs(0), code)

    def copy(self, target: Value, source: Value) -> None:
        self.call("memcpy", target, source, self.nbytes, result=POINTER)

    def slot(self, rank: Value) -> Value:
        return self.offset(self.address("slots"), rank * (self.room.get() + WORD))

    def place(self, field: str) -> Value:
        return self.field(self.symbol("mpi_link"), FIELDS.index(field))

    def setting(self, field: str) -> Value:
        return self.word(self.place(field))

    def address(self, field: str) -> Value:
        return self.pointer(self.place(field))


# The Python side: filling the record, and saying why an exchange failed

# Half of what an `int` can count, and a whole number of elements of any dtype.
_MOST_BYTES = 2**30
# Every rank receives every slot. Up to this much, that is quicker than a second collective.
_BYTES_OF_ALL_SLOTS = 64 * 1024
# MPICH sends a longer slot only after a handshake, which costs more than riding saves.
_LARGEST_SLOT = 8 * 1024
_MOST_RANKS_NAMED = 4
_END = "the end of its program"

_REFUSALS = {
    WRONG_THREAD: "This MPI may be called only from the thread that started it.\n"
    "Call collectives there, or ask for more with `mpi4py.rc.thread_level`.",
    BUSY: "Two threads have called collectives at once, in an order that the other ranks "
    "cannot know.\nCall them from one thread, or let the threads take turns.",
    CLOSED: "A collective was called after this rank had left the job.\n"
    "Call it before `MPI.Finalize`, and not at exit.",
    FORKED: "A collective was called in a process that was forked from a rank.\n"
    "Call it in the rank itself.",
}


class Link:
    """This rank's link to the others. Its own communicator keeps a user's messages apart."""

    def __init__(self, mpi: Any, may_send_from_gpu: bool) -> None:
        self.mpi, self.communicator = mpi, mpi.COMM_WORLD.Dup()
        self.communicator.Set_errhandler(mpi.ERRORS_RETURN)
        self.rank, self.ranks = self.communicator.Get_rank(), self.communicator.Get_size()
        # A search for a symbol in mpi4py's module covers the MPI that it is linked with.
        library = ctypes.CDLL(mpi.__file__)
        asks_for_cuda = getattr(library, "MPIX_Query_cuda_support", None)
        self.is_cuda_aware = bool(may_send_from_gpu and asks_for_cuda and asks_for_cuda())
        self._record = static_words(len(FIELDS))
        self._fill_record(library)
        code = fixed_code(NAME, [define_exchange]).load({"mpi_link": self._record.ctypes.data})
        self.symbols = {NAME: code.address(NAME)}
        # It runs without the GIL.
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 8)
        self._routine = prototype(self.symbols[NAME])
        os.register_at_fork(after_in_child=lambda: self.set(state=FORKED))
        messages.LINKS.append(self)

    def _fill_record(self, library: ctypes.CDLL) -> None:
        mpi = self.mpi
        room = min(_BYTES_OF_ALL_SLOTS // self.ranks, _LARGEST_SLOT - WORD) // WORD
        tables = dict(own_slot=1 + room, slots=(1 + room) * self.ranks, forecasts=FORECASTS)
        self.set(**{name: static_words(words).ctypes.data for name, words in tables.items()})
        self.set(largest_rider=room * WORD)
        self.set(rank=self.rank, ranks=self.ranks, most_bytes=_MOST_BYTES)
        self.set(communicator=self.communicator.handle, in_place=int(mpi.IN_PLACE))
        self.set(sum=mpi.SUM.handle, byte=mpi.BYTE.handle)
        self.set(**{x.name: mpi.Datatype.fromcode(x.char).handle for x in DTYPES})
        self.set(**{x: ctypes.c_int64.from_buffer(library[x]).value for x in FUNCTIONS})
        if mpi.Query_thread() < mpi.THREAD_SERIALIZED:
            starter = threading.current_thread() if mpi.Is_thread_main() else None
            self.set(only_thread=(starter or threading.main_thread()).ident or 0)

    def set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._record[FIELDS.index(name)] = ctypes.c_int64(value).value

    def get(self, field: str) -> int:
        return int(self._record[FIELDS.index(field)])

    def exchange(self, message: Message, source: int, target: int) -> None:
        """Send from one address, and receive at another or the same."""
        if status := self._routine(source, target, *arguments(message)):
            raise self.error(status, message.description)

    def send(self, message: Message, values: NumpyArray) -> NumpyArray:
        """Return what comes back for these values, which are flat, contiguous and aligned."""
        front = (self.ranks,) if message.kind == "gather" else ()
        result = np.empty((*front, message.count), message.dtype)
        self.exchange(message, values.ctypes.data, result.ctypes.data)
        return result

    def evaluate(self, values: Sequence[NumpyArray], call: Call, again: bool) -> list[NumpyArray]:
        """Run a collective at once, with the very messages that a program would send."""
        front = (call.ranks,) if call.kind == "gather" else ()
        results = [x if x.size else np.empty((*front, *x.shape), x.dtype) for x in values]
        types = tuple(Type(x.shape, x.dtype) for x in values)
        for message, starts in parcels(types, call, again):
            parts = [values[position].ravel() for position in starts] or [np.empty(0)]
            packed = np.concatenate(parts) if parts[1:] or not parts[0].flags.aligned else parts[0]
            received = self.send(message, packed)
            for position, start in starts.items():
                x = values[position]
                part = received[..., start : start + x.size].reshape((*front, *x.shape))
                results[position] = part.copy() if parts[1:] else part
        return results

    def sends_from_gpu(self, message: Message) -> bool:
        """Tell whether MPI can reach a GPU's memory, and only MPI would touch this message."""
        nbytes = message.count * message.dtype.itemsize
        is_cut_up = message.kind == "gather" and nbytes * self.ranks > self.get("most_bytes")
        return self.is_cuda_aware and nbytes > self.get("largest_rider") and not is_cut_up

    def gather_objects(self, purpose: str, value: Any) -> Any:
        self.send(signal(purpose), np.empty(0))
        return self.communicator.allgather(value)

    def close(self, report: str) -> None:
        """Wait for the other ranks to end. One that calls a collective instead gets an error."""
        while self._routine(0, 0, *arguments(signal(_END))) == DISAGREED:
            self._compare((_END, report))
        self.set(state=CLOSED)

    def error(self, status: int, description: Description) -> Exception:
        if status == DISAGREED:
            return _disagreement(self._compare(description))
        if status in _REFUSALS:
            return RuntimeError(_REFUSALS[status])
        return RuntimeError(f"MPI failed in {description[0]}: {self.mpi.Get_error_string(status)}")

    def _compare(self, description: Description) -> Any:
        """Gather what each rank was doing. All have seen that they disagree, so all come here."""
        try:
            return self.communicator.allgather(description)
        finally:
            self.set(state=0)


def _disagreement(descriptions: Sequence[Description]) -> Exception:
    """Return the error that tells the first thing in which the ranks differ."""
    for rank, (title, *rest) in enumerate(descriptions):
        if title == _END:
            waiting = next(x[0] for x in descriptions if x[0] != _END)
            return RuntimeError(
                f"Rank {rank} has ended, and so cannot take part in {waiting}.\n"
                f"Every rank must call the same collectives.\n{rest[0]}".rstrip()
            )
    rows = enumerate(itertools.zip_longest(*descriptions, fillvalue="nothing more"))
    place, row = next((place, row) for place, row in rows if len(set(row)) > 1)
    ranks = defaultdict(list)
    for rank, item in enumerate(row):
        ranks[item].append(rank)
    found = "".join(f"\n  {_named(numbers)}: {item}" for item, numbers in ranks.items())
    if place == 0:
        return RuntimeError(
            f"Every rank must call the same collectives in the same order, but they called{found}\n"
            "Take collectives out of code that only some ranks run."
        )
    return ShapeError(
        f"Every rank must give {descriptions[0][0]} the same shapes and dtypes, but they gave"
        f"{found}\nPad or convert the arrays so that they agree."
    )


def _named(ranks: Sequence[int]) -> str:
    shown, others = ranks[:_MOST_RANKS_NAMED], len(ranks) - _MOST_RANKS_NAMED
    listed = ", ".join(map(str, shown)) + f" and {others} more" * (others > 0)
    return f"rank{'s' * (len(ranks) > 1)} {listed}"
