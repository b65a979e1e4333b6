"""`tracer_exchange`: the native routine that sends one message of a collective through MPI.

MPI's own collectives may hang or give garbage if the ranks disagree. So each exchange opens with a
gather of slots, in which every rank puts the fingerprint of what it is doing. The size of a slot
follows from the earlier exchanges alone, on which all have agreed: it is what was needed the last
time that the previous exchange occurred. So in a loop, a small message rides in its slot at once.

The code holds no address or handle of MPI's, but reads them from a record. A handle is an `int` in
MPICH and a pointer in Open MPI, and either is passed in the low bits of a 64-bit word.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tracer.core.dtypes import INT32, INT64, SUPPORTED

from ...kernel import POINTER, Module, Operand, Value
from ...messages import Message, fingerprint
from .routine import WORD, Routine

NAME = "tracer_exchange"
DTYPES = sorted(SUPPORTED, key=lambda dtype: dtype.name)
FUNCTIONS = ("MPI_Allgather", "MPI_Allreduce", "MPI_Bcast", "MPI_Reduce_local")
FIELDS = (
    *("state", "only_thread", "rank", "ranks", "most_bytes"),
    *("own_slot", "slots", "largest_rider", "forecasts", "previous"),
    *("communicator", "sum", "byte", "in_place", *FUNCTIONS, *(dtype.name for dtype in DTYPES)),
)
"""The words of the record `mpi_link`."""
FORECASTS = 256
"""The length of its table of the bytes that are expected to ride, by the previous exchange."""

# The routine's status is zero, one of these, or one of MPI's codes, which are positive.
DISAGREED, WRONG_THREAD, BUSY, CLOSED, FORKED = range(-1, -6, -1)
# The record's state is zero, or else the status that an exchange gets.

_KINDS = ("sum", "gather", "broadcast")
_SUM, _GATHER, _BROADCAST = range(3)


def arguments(message: Message) -> list[int]:
    """What the routine takes after the addresses of the source and the target."""
    dtype = message.dtype
    return [
        *(fingerprint(message.description), _KINDS.index(message.kind), message.root),
        *(FIELDS.index(dtype.name), dtype.itemsize, message.count * dtype.itemsize),
    ]


def define_exchange(module: Module) -> None:
    parameters = [POINTER, POINTER, *[INT64] * 6]
    _Sender(module, "send", parameters, INT64).define()
    k = Routine(module, NAME, parameters, INT64, exported=True)
    state = k.field(k.symbol("mpi_link"), FIELDS.index("state"))
    only_thread = k.word(k.symbol("mpi_link"), FIELDS.index("only_thread"))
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
        this_one = (own + datatype) & (FORECASTS - 1)
        self.put(self.symbol("mpi_link"), FIELDS.index("previous"), this_one)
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
        """The start and the bytes of each part of the message, since MPI counts with an `int`."""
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

    def setting(self, field: str) -> Value:
        return self.word(self.symbol("mpi_link"), FIELDS.index(field))

    def address(self, field: str) -> Value:
        return self.pointer(self.symbol("mpi_link"), FIELDS.index(field))
