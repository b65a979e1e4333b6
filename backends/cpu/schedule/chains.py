"""Tiling and parallelisation: make chains whose tiles stay in cache, and share them among threads.

    softmax(f32[4096, 512])    becomes    for chunk in parallel: for 4 rows: max, sum, divide

`passes/form_chains.py` groups the steps, and `tile_sizes.py` makes the CPU's decisions.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ...loop_ir.expressions import Buffer
from ...loop_ir.stages import Stage
from ...loop_ir.steps import CROWD, Control, Step, count_users, map_stages
from ...passes.form_chains import Group, join_groups
from ...passes.tile import Tiling, continuations, tile_bytes
from .double_buffering import with_copies
from .tile_sizes import TileSize, best_tile_size, streams_of, tilings_of
from .work import Machine

ORIGIN, CHUNK, TURN = "origin", "chunk", "turn"
"""The arguments of a chain's stages: the tile's start, its chunk, and its number in the chunk."""


@dataclass(eq=False, kw_only=True)
class Chain(Control):
    """Runs its last block for each tile, in `chunks` runs of tiles that threads share out. Any
    other block runs once, as a chunk starts."""

    extent: int
    tile: int
    chunks: int
    private: Mapping[Buffer, int]
    """The buffers of which each thread holds one tile, with their tiled dimensions."""
    streams: Sequence[Buffer]
    """The buffers whose next tile is prefetched while this one is worked on."""
    scattered: Mapping[Buffer, str] = field(default_factory=dict)
    """The buffers into which all tiles scatter, each with the operation that combines them."""

    is_concurrent = True

    @cached_property
    def private_bytes(self) -> dict[Buffer, int]:
        """The size of one tile of each private buffer."""
        return tile_bytes(self.private, self.extent, self.tile)


@dataclass(eq=False)
class _Group(Group):
    work: float
    users: Mapping[Buffer, int]
    machine: Machine

    @cached_property
    def best(self) -> tuple[TileSize, Tiling]:
        sizes = [(best_tile_size(x, self.users, self.machine), x) for x in self.tilings]
        return min(sizes, key=lambda pair: pair[0].cost)

    @property
    def cost(self) -> float:
        return self.best[0].cost

    def followed_by(self, later: _Group, tilings: list[Tiling]) -> _Group:
        steps, work = self.steps + later.steps, self.work + later.work
        return replace(self, steps=steps, tilings=tilings, work=work)

    def is_worth_tiling(self, *others: _Group) -> bool:
        groups, model = (self, *others), self.machine.model
        is_long = sum([x.work for x in groups]) >= model.least_chain * model.fork
        return is_long and all([x.tilings for x in groups])

    def chain(self) -> Chain | None:
        """Return the group as a chain, if tiling it is any gain."""
        if not self.is_worth_tiling() or self.best[0].tile == self.best[1].extent:
            return None
        (_, tile, chunks), tiling = self.best

        def tiled(stage: Stage) -> Stage:
            axis = tiling.axes[stage]
            outer = continuations(stage, axis) if stage.extents[axis] < tiling.extent else ()
            return replace(stage, tile_axis=axis, outer_tile_axes=frozenset(outer))

        private = tiling.private_buffers(self.users)
        written = [stage.writes[0] for stage in tiling.axes]
        return Chain(
            blocks=[map_stages(self.steps, tiled)],
            extent=tiling.extent,
            tile=tile,
            chunks=chunks,
            private=private,
            streams=streams_of(tiling, private, tile, self.machine.model),
            scattered={x: how for x in written if (how := tiling.touches[x.storage].combiner)},
        )


def form_chains(
    steps: Sequence[Step], machine: Machine, users: Mapping[Buffer, int] | None = None
) -> list[Step]:
    """Join neighbouring steps for as long as it pays. `users` counts the whole program's steps."""
    uses, model = users or count_users(steps), machine.model
    originals = {with_copies(step): step for step in steps}
    works = {step: machine.work([step]) for step in originals}
    # Among large steps, a small one may be the bridge between two of them.
    is_crowd = len(steps) > CROWD and sum(works.values()) < len(steps) * model.fork
    least = model.fork if is_crowd else 0
    groups = [
        _Group([step], tilings_of(step, machine) if work >= least else [], work, uses, machine)
        for step, work in works.items()
    ]
    rounds, tolerance = [_Group.is_worth_tiling], model.chain_tolerance
    groups = join_groups(groups, rounds, model.chain_steps, model.l1_bytes, tolerance=tolerance)

    def alone(step: Step) -> Step:
        if isinstance(step := originals[step], Stage):
            return step
        return step.map_blocks(lambda block: form_chains(block, machine, uses))

    formed: list[Step] = []
    for group in groups:
        formed += [chain] if (chain := group.chain()) else map(alone, group.steps)
    return formed
