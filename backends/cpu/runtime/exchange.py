"""This rank's link to the others: what native code needs of MPI, and why an exchange failed."""

import ctypes
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from tracer.core.errors import ShapeError
from tracer.core.graph import NumpyArray, Type

from ...messages import Description, Message, parcels, signal
from . import sending
from .routine import WORD, load_fixed, static_words

# Half of what an `int` can count, and a whole number of elements of any dtype.
_MOST_BYTES = 2**30
# Every rank receives every slot. Up to this much, that is quicker than a second collective.
_BYTES_OF_ALL_SLOTS = 64 * 1024
# MPICH sends a longer slot only after a handshake, which costs more than riding saves.
_LARGEST_SLOT = 8 * 1024
_MOST_RANKS_NAMED = 4
_END = "the end of its program"

_REFUSALS = {
    sending.WRONG_THREAD: "This MPI may be called only from the thread that started it.\n"
    "Call collectives there, or ask for more with `mpi4py.rc.thread_level`.",
    sending.BUSY: "Two threads have called collectives at once, in an order that the other ranks "
    "cannot know.\nCall them from one thread, or let the threads take turns.",
    sending.CLOSED: "A collective was called after this rank had left the job.\n"
    "Call it before `MPI.Finalize`, and not at exit.",
    sending.FORKED: "A collective was called in a process that was forked from a rank.\n"
    "Call it in the rank itself.",
}


class Link:
    """Its communicator is its own, so that a user's messages never meet ours."""

    opened: ClassVar["Link"]

    def __init__(self, mpi: Any, may_send_from_gpu: bool) -> None:
        self.mpi, self.communicator = mpi, mpi.COMM_WORLD.Dup()
        self.communicator.Set_errhandler(mpi.ERRORS_RETURN)
        self.rank, self.ranks = self.communicator.Get_rank(), self.communicator.Get_size()
        # A search for a symbol in mpi4py's module covers the MPI that it is linked with.
        library = ctypes.CDLL(mpi.__file__)
        asks_for_cuda = getattr(library, "MPIX_Query_cuda_support", None)
        self.is_cuda_aware = bool(may_send_from_gpu and asks_for_cuda and asks_for_cuda())
        self._record = static_words(len(sending.FIELDS))
        self._fill_record(library)
        code = load_fixed([sending.define_exchange], {"mpi_link": self._record.ctypes.data})
        self.symbols = {sending.NAME: code.address(sending.NAME)}
        # It runs without the GIL.
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 8)
        self._routine = prototype(self.symbols[sending.NAME])
        os.register_at_fork(after_in_child=lambda: self.set(state=sending.FORKED))

    def _fill_record(self, library: ctypes.CDLL) -> None:
        mpi = self.mpi
        room = min(_BYTES_OF_ALL_SLOTS // self.ranks, _LARGEST_SLOT - WORD) // WORD
        tables = dict(own_slot=1 + room, slots=(1 + room) * self.ranks, forecasts=sending.FORECASTS)
        self.set(**{name: static_words(words).ctypes.data for name, words in tables.items()})
        self.set(largest_rider=room * WORD)
        self.set(rank=self.rank, ranks=self.ranks, most_bytes=_MOST_BYTES)
        self.set(communicator=self.communicator.handle, in_place=int(mpi.IN_PLACE))
        self.set(sum=mpi.SUM.handle, byte=mpi.BYTE.handle)
        self.set(**{x.name: mpi.Datatype.fromcode(x.char).handle for x in sending.DTYPES})
        self.set(**{x: ctypes.c_int64.from_buffer(library[x]).value for x in sending.FUNCTIONS})
        if mpi.Query_thread() < mpi.THREAD_SERIALIZED:
            starter = threading.current_thread() if mpi.Is_thread_main() else None
            self.set(only_thread=(starter or threading.main_thread()).ident or 0)

    def set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._record[sending.FIELDS.index(name)] = ctypes.c_int64(value).value

    def get(self, field: str) -> int:
        return int(self._record[sending.FIELDS.index(field)])

    def exchange(self, message: Message, source: int, target: int) -> None:
        """Send from one address, and receive at another or the same."""
        if status := self._routine(source, target, *sending.arguments(message)):
            raise self.error(status, message.description)

    def send(self, message: Message, values: NumpyArray) -> NumpyArray:
        """What comes back for these values, which are flat, contiguous and aligned."""
        front = (self.ranks,) if message.kind == "gather" else ()
        result = np.empty((*front, message.count), message.dtype)
        self.exchange(message, values.ctypes.data, result.ctypes.data)
        return result

    def sends_from_gpu(self, message: Message) -> bool:
        """Whether MPI can reach a GPU's memory, and only MPI would touch this message."""
        nbytes = message.count * message.dtype.itemsize
        is_cut_up = message.kind == "gather" and nbytes * self.ranks > self.get("most_bytes")
        return self.is_cuda_aware and nbytes > self.get("largest_rider") and not is_cut_up

    def gather_objects(self, purpose: str, value: Any) -> Any:
        self.send(signal(purpose), np.empty(0))
        return self.communicator.allgather(value)

    def close(self, report: str) -> None:
        """Wait for the other ranks to end. One that calls a collective instead gets an error."""
        while self._routine(0, 0, *sending.arguments(signal(_END))) == sending.DISAGREED:
            self._compare((_END, report))
        self.set(state=sending.CLOSED)

    def error(self, status: int, description: Description) -> Exception:
        if status == sending.DISAGREED:
            return _disagreement(self._compare(description))
        if status in _REFUSALS:
            return RuntimeError(_REFUSALS[status])
        return RuntimeError(f"MPI failed in {description[0]}: {self.mpi.Get_error_string(status)}")

    def _compare(self, description: Description) -> Any:
        """All ranks have seen that they disagree, so all come here, and may go on afterwards."""
        try:
            return self.communicator.allgather(description)
        finally:
            self.set(state=0)


def connect(mpi: Any, may_send_from_gpu: bool) -> Link:
    Link.opened = Link(mpi, may_send_from_gpu)
    return Link.opened


def evaluate(primitive: str, values: Sequence[NumpyArray], call: Any) -> list[NumpyArray]:
    """A collective's results, at once. It sends the very messages that a program would."""
    front = (call.ranks,) if call.kind == "gather" else ()
    results = {n: np.empty((*front, *x.shape), x.dtype) for n, x in enumerate(values) if not x.size}
    types = tuple(Type(x.shape, x.dtype) for x in values)
    for message, starts in parcels(primitive, types, call):
        parts = [values[position].ravel() for position in starts] or [np.empty(0)]
        packed = np.concatenate(parts) if parts[1:] or not parts[0].flags.aligned else parts[0]
        received = Link.opened.send(message, packed)
        for position, start in starts.items():
            x = values[position]
            part = received[..., start : start + x.size].reshape((*front, *x.shape))
            results[position] = part.copy() if parts[1:] else part
    return [results[position] for position in range(len(values))]


def _disagreement(descriptions: Sequence[Description]) -> Exception:
    """The error that tells the first thing in which the ranks differ."""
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
