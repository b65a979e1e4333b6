"""The protocols through which the front end uses a back end. `devices.backend` loads one.

A back end is a module, `backends/<target>/backend.py`, which has mypy check it against these.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NewType, Protocol, TypeVar

from tracer.core.array import Array, Concrete
from tracer.core.devices import Device
from tracer.core.graph import Graph, NumpyArray, Type
from tracer.core.primitive import Primitive
from tracer.core.tree import TreeDef

# The front end only hands these back. The type variables stand for the back end's own classes.
Executable = NewType("Executable", object)
Stub = NewType("Stub", object)
ExecutableT = TypeVar("ExecutableT")
StubT = TypeVar("StubT")


class CallPattern(NamedTuple):
    """A stub takes the calls that match this pattern, outside any trace."""

    arguments: TreeDef  # of `(args, kwargs)`
    leaves: Sequence[Any]  # examples of the arguments' leaves
    guards: Sequence[Any]
    results: TreeDef
    weak_results: Sequence[bool]
    result_class: type = Concrete
    captures: Sequence[Any] = ()  # the inputs that follow the leaves
    matches_classes: bool = False  # whether NumPy's arrays and ours need different programs


class Link(Protocol):
    """This rank's link to the others, through mpi4py's module `mpi`."""

    mpi: Any
    communicator: Any
    rank: int
    ranks: int

    def evaluate(self, values: Sequence[NumpyArray], call: Any, again: bool) -> list[Any]: ...
    def gather_objects(self, purpose: str, value: Any) -> list[Any]: ...
    def close(self, report: str) -> None: ...


class CpuBackend(Protocol[ExecutableT, StubT]):
    """The CPU's back end also has the dispatcher and MPI, which serve every device."""

    def compile_graph(self, graph: Graph, donated: Collection[int] = ()) -> ExecutableT: ...
    def evaluate(
        self, primitive: Primitive, operands: Sequence[NumpyArray], params: dict[str, Any]
    ) -> list[NumpyArray]: ...

    def dispatcher(self, stubs: list[StubT], on_miss: Callable[..., Any]) -> Callable[..., Any]: ...
    def reads_natively(self, leaf: Any) -> bool: ...
    def flat_stub(self, executable: ExecutableT, donated: Collection[int]) -> StubT: ...
    def tree_stub(
        self, executable: ExecutableT, donated: Collection[int], call: CallPattern
    ) -> StubT: ...
    def function_stub(
        self, function: Callable[..., list[Any]], inputs: Sequence[Type], call: CallPattern
    ) -> StubT: ...

    def connect(self, mpi: Any, may_send_from_gpu: bool) -> Link: ...
    def share_machine(self, cores: int, ranks: int) -> None: ...

    def xla_handler(self) -> tuple[int, int, int]: ...
    def xla_ticket(self, executable: ExecutableT) -> Any: ...


class GpuBackend(Protocol):
    """The GPU's back end holds arrays on a card, and runs primitives and graphs on them."""

    @property
    def GpuArray(self) -> type[Array]: ...
    def device_count(self) -> int: ...
    def gpu_of(self, device: Device, /) -> Any: ...
    def put(self, values: NumpyArray, weak: bool, device: Device, /) -> Array: ...
    def import_array(self, source: Any, /) -> Array: ...
    def apply(
        self, device: Device, primitive: Primitive, operands: Sequence[Array], params: Any, /
    ) -> list[Array]: ...
    def run(
        self, device: Device, graph: Graph, leaves: Sequence[Any], donated: tuple[int, ...] = (), /
    ) -> list[Array]: ...
    def caller(
        self, device: Device, graph: Graph, leaves: Sequence[Any], donated: tuple[int, ...] = (), /
    ) -> Callable[[Sequence[Any]], list[Any]]: ...


class Inspection(Protocol):
    """An inspection shows what one graph becomes on one target."""

    listing: Any

    def llvm_ir(self) -> str: ...
    def assembly(self) -> str: ...
    def memory(self) -> Any: ...
    def profile(self, values: Sequence[Any], seconds: float) -> Sequence[Any]: ...


Inspector = Callable[[Graph, Collection[int], Sequence[str], Device], Inspection]
"""It takes a graph, the positions of the donated inputs, the inputs' names and the device."""
