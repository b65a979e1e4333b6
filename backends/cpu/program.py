"""Generates the one native function that runs a program's steps, and those that it calls."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tracer.core.dtypes import INT64, DType
from tracer.core.graph import Shape

from ..builder import Kernel
from ..expressions import Access, Buffer, Index, Role, argument
from ..flatten import flatten
from ..kernel import POINTER, Module, Value
from ..memory import plan_arena
from ..stages import Stage
from . import costs, nest
from .chains import Chain
from .executable import ENTRY
from .points import Environment
from .schedule import choose_schedule, scalar_schedule
from .target import Target

_WORD = 8
# A stage this small is written out as scalars in its caller.
_TINY_VOLUME = 8
_TINY_WORK = 64


def is_tiny(stage: Stage) -> bool:
    work = stage.volume * (1 + costs.arithmetic(stage.exprs))
    return stage.volume == 1 or (stage.volume <= _TINY_VOLUME and work <= _TINY_WORK)


class ProgramWriter:
    """Makes `module`, whose entry is as `Executable` describes."""

    def __init__(
        self, steps: Sequence[Stage | Chain], first_pointer: Mapping[Role, int], target: Target
    ) -> None:
        self.target = target
        self.first_pointer = first_pointer
        self.module = Module(has_fma=target.has_fma, has_scaling=target.has_avx512)
        self.scratch_bytes = 0
        uses = [[*step.reads, *step.writes] for step in steps]
        in_memory = {
            buffer: buffer.nbytes
            for step, buffers in zip(steps, uses, strict=True)
            if isinstance(step, Chain) or not is_tiny(step)
            for buffer in buffers
            if buffer.role is Role.TEMPORARY and buffer not in getattr(step, "private", ())
        }
        self.offsets, self.arena_bytes = plan_arena(uses, in_memory)
        k = Kernel(self.module, ENTRY, [POINTER, POINTER], INT64, exported=True)
        frame = _Frame(self, k, *k.parameters)
        for step in steps:
            if isinstance(step, Chain):
                self.run_chain(frame, step)
            else:
                self.run_stage(frame, flatten(step, {}), {})
        k.finish(0)

    def new_kernel(self, kind: str, parameters: Sequence[DType]) -> Kernel:
        return Kernel(self.module, f"{kind}{len(self.module.functions)}", parameters)

    def run_stage(
        self, frame: "_Frame", stage: Stage, arguments: Mapping[str, Value], repeats: int = 1
    ) -> None:
        buffers = list(dict.fromkeys(access.buffer for access in stage.accesses))
        pointers = {buffer: frame.address(buffer) for buffer in buffers}
        if is_tiny(stage):
            environment = Environment(pointers, arguments, frozenset())
            return nest.generate(frame.k, stage, scalar_schedule(stage), environment)
        names = list(dict.fromkeys(x.attribute for x in stage.exprs if x.op == "argument"))
        k = self.new_kernel("stage", [POINTER] * len(buffers) + [INT64] * len(names))
        written = {buffer.storage for buffer in stage.writes}
        environment = Environment(
            dict(zip(buffers, k.parameters, strict=False)),
            dict(zip(names, k.parameters[len(buffers) :], strict=True)),
            frozenset(buffer for buffer in buffers if buffer.storage not in written),
        )
        nest.generate(k, stage, choose_schedule(stage, self.target, repeats), environment)
        frame.k.call(k.function.name, *pointers.values(), *[arguments[name] for name in names])

    def run_chain(self, caller: "_Frame", chain: Chain) -> None:
        context = caller.k.allocate(2 * _WORD)
        caller.k.store(context, caller.pointers)
        caller.k.store(caller.k.offset(context, _WORD), caller.arena)
        task = self.write_task(chain)
        if chain.chunks == 1:
            caller.k.call(task, context, 0, 0)
        else:
            caller.k.call("tracer_parallel", caller.k.symbol(task), context, chain.chunks)

    def write_task(self, chain: Chain) -> str:
        """A function that runs one chunk of a chain."""
        k = self.new_kernel("chain", [POINTER, INT64, INT64])
        context, chunk, thread = k.parameters
        frame = _Frame(self, k, k.load(context, POINTER), k.load(k.offset(context, _WORD), POINTER))
        shapes = {b: _with_size(b.shape, d, chain.tile) for b, d in chain.private.items()}
        sizes = {buffer: replace(buffer, shape=shape).nbytes for buffer, shape in shapes.items()}
        offsets, nbytes = plan_arena([[*x.reads, *x.writes] for x in chain.stages], sizes)
        self.scratch_bytes = max(self.scratch_bytes, nbytes)
        scratch = k.offset(frame.arena, thread * nbytes + self.arena_bytes)
        frame.addresses = {buffer: k.offset(scratch, at) for buffer, at in offsets.items()}

        def locate(access: Access) -> Index:
            if access.buffer not in shapes:
                return access.flat()
            flat = access.flat(shapes[access.buffer])
            return flat._replace(terms=tuple(x for x in flat.terms if x[0] is not origin))

        def run_tile(number: Value, turn: Value, size: int, repeats: int) -> None:
            arguments = {"origin": number * chain.tile, "chunk": chunk, "turn": turn}
            for stage in chain.stages:
                axis = stage.tile_axis
                assert axis is not None
                stage = replace(stage, extents=_with_size(stage.extents, axis, size))
                moved = {axis: Index(((axis, 1), (origin, 1)))}
                self.run_stage(frame, flatten(stage, moved, locate), arguments, repeats)

        origin = argument("origin")
        whole, rest = divmod(chain.extent, chain.tile)
        tiles = whole + bool(rest)
        first, end = chunk * tiles / chain.chunks, (chunk + 1) * tiles / chain.chunks
        count = k.select(end > whole, whole, end) - first
        with k.loop(count) as turn:
            run_tile(first + turn, turn, chain.tile, whole)
        if rest:
            with k.when(end > whole):
                run_tile(k.constant(whole), count, rest, 1)
        return k.function.name


def _with_size(shape: Shape, dimension: int, size: int) -> Shape:
    return (*shape[:dimension], size, *shape[dimension + 1 :])


class _Frame:
    """Finds buffers from inside one function."""

    def __init__(self, writer: ProgramWriter, k: Kernel, pointers: Value, arena: Value) -> None:
        self.writer, self.k, self.pointers, self.arena = writer, k, pointers, arena
        self.addresses: dict[Buffer, Value] = {}

    def address(self, buffer: Buffer) -> Value:
        k, writer = self.k, self.writer
        if buffer in self.addresses:
            return self.addresses[buffer]
        if buffer in writer.offsets:
            return k.offset(self.arena, writer.offsets[buffer])
        if buffer.role is Role.TEMPORARY:
            # Only tiny stages use it, so LLVM can keep its elements in registers.
            return self.addresses.setdefault(buffer, k.allocate(buffer.nbytes))
        entry = k.offset(self.pointers, writer.first_pointer[buffer.role] + buffer.position, _WORD)
        return k.load(entry, POINTER, unchanging=True)
