"""Ways to make the compiler plan otherwise. They may change the speed and the rounding only.

Each may patch the compiler, and may return a cost model for the CPU. Under a random one, small
arrays get the tiles, tails and splits that large ones do.
"""

from dataclasses import replace

from tracer.backends.codegen.host import runnable_levels
from tracer.backends.cpu import pipeline as compiler
from tracer.backends.cpu.cost_model import CostModel, host_model
from tracer.backends.cpu.schedule import chains, layout, register_tiles, tile_sizes
from tracer.backends.lowering import bufferise as inlining
from tracer.backends.lowering import lower

from .cost_models import random_model

# Most passes need several limits to be low at once, which chance alone would seldom arrange.
_MINIATURE = CostModel(
    l1_bytes=50,
    l2_bytes=200,
    past_l2_bytes=1,
    far_bytes=1,
    distant_bytes=1,
    fork=1e-3,
    migration=1e-3,
    chunk_start=1e-3,
    stage_call=1e-3,
    new_stream=1e-3,
    new_far_stream=1e-3,
    instruction_price=1e-3,
    packing_reuse=1,
    k_block_terms=2,
    k_block_reuse=1,
    smallest_swap=1,
    least_shared_points=1,
    interior_share=1e-3,
    sum_block=4,
    matmul_sum_block=4,
)


def tuned(patch, chance):
    """The compiler as it is."""


def unfused(patch, chance):
    """Each operation is a loop of its own, with nothing in place or tiled."""

    def is_computed(node):
        return node.inputs and not inlining.is_view(node)

    def every_value(nodes, *_):
        return {var for node in nodes for var in node.outputs if is_computed(node)}

    patch.setattr(lower, "stored_values", every_value)
    for name in ("coalesce", "double_buffer", "form_chains", "fuse"):
        patch.setattr(compiler, name, lambda steps, *_: steps)


def on_level(level):
    return lambda patch, chance: patch.setenv("TRACER_CPU", level)


def eager_to_share(patch, chance):
    """Even small arrays are split between threads."""
    return replace(host_model(), fork=1e-9, migration=1e-9)


def any_cpu_plan(patch, chance):
    patch.setenv("TRACER_CPU", chance.choice(["", *runnable_levels()]))
    if chance.random() < 2 / 3:
        _choose_by_chance(patch, chance)
    return random_model(chance.choice([CostModel(), _MINIATURE, _MINIATURE]), chance)


def _choose_by_chance(patch, chance):
    """Reach the tiles, vector axes and unrollings that no model would find the cheapest."""
    cost_along = layout._LayoutChooser.cost_along

    def any_tile(tiling, *_):
        tile = chance.randint(1, tiling.extent)
        tile = chance.choice([tile, -(-tile // 4)])
        chunks = chance.randint(1, -(-tiling.extent // tile))
        return tile_sizes.TileSize(chance.random(), tile, chunks)

    def any_axis(*arguments):
        return chance.random(), cost_along(*arguments)[1]

    patch.setattr(chains, "best_tile_size", any_tile)
    patch.setattr(layout._LayoutChooser, "cost_along", any_axis)
    patch.setattr(register_tiles._Search, "cost", lambda *_: chance.random())
