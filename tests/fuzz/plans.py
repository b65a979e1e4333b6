"""Ways to make the compiler plan otherwise. They may change the speed and the rounding only.

Made by chance, its choices reach on small arrays the tiles, tails and splits that large ones get.
"""

from tracer.backends.codegen.host import runnable_levels
from tracer.backends.cpu import cost_model as costs
from tracer.backends.cpu import pipeline as compiler
from tracer.backends.cpu.codegen import interior, nest
from tracer.backends.cpu.schedule import chains, layout, register_tiles
from tracer.backends.cpu.schedule import double_buffering as swaps
from tracer.backends.cpu.schedule import k_blocking as depth
from tracer.backends.cpu.schedule import outlining as parts
from tracer.backends.cpu.schedule import tile_sizes as tiling
from tracer.backends.lowering import bufferise as inlining
from tracer.backends.lowering import lower
from tracer.backends.passes import fuse

from .cost_models import choose_limits

_CPU_LIMITS = [
    (costs, "FORK", [0, 0, 6000]),
    (costs, "GATHER", [0, 100]),
    (costs, "SCATTER", [0, 100]),
    (costs, "FAR_BYTES", [0, 2**21]),
    (costs, "L2_BYTES", [0, 200, 400 * 1024]),
    (compiler, "_LEAST_SHARED", [0, 256]),
    (fuse, "_WIDEST_VECTOR", [1, 16]),
    (chains, "_TOLERANCE", [1, 100]),
    (depth, "_FEWEST_TERMS", [1, 3, 192]),
    (depth, "_LEAST_REUSE", [0, 0, 48]),
    (chains, "_LONG_FINISH", [0, 4]),
    (interior, "_USUAL", [0, 0, 0.6]),
    (swaps, "_SMALLEST", [0, 0, 4096]),
    (nest, "_SUM_BLOCK", [4, 128]),
    (nest, "_PRODUCT_BLOCK", [4, 1024]),
    (parts, "_LONGEST_BLOCK", [0, 2500]),
    (parts, "_LONGEST_PART", [1, 20]),
]


def tuned(patch, chance):
    """The compiler as it is."""


def unfused(patch, chance):
    """Each operation is a loop of its own, with nothing in place or tiled."""

    def is_computed(node):
        return node.inputs and node.primitive.name not in inlining.VIEWS

    def every_value(nodes, *_):
        return {var for node in nodes for var in node.outputs if is_computed(node)}

    patch.setattr(lower, "stored_values", every_value)
    for name in ("coalesce", "form_chains", "fuse"):
        patch.setattr(compiler, name, lambda steps, *_: steps)


def on_level(level):
    return lambda patch, chance: patch.setenv("TRACER_CPU", level)


def eager_to_share(patch, chance):
    """Even small arrays are split between threads."""
    patch.setattr(costs, "FORK", 0)
    patch.setattr(tiling, "_TURN_WORTH_SHARING", 0)


def any_cpu_plan(patch, chance):
    plan_layout = layout._Planner.plan

    def any_tile(found, users):
        tile = chance.randint(1, found.extent)
        tile = chance.choice([tile, -(-tile // 4)])
        return tiling.Plan(chance.random(), tile, chance.randint(1, -(-found.extent // tile)))

    def any_axis(self, stage, axis):
        return chance.random(), plan_layout(self, stage, axis)[1]

    patch.setenv("TRACER_CPU", chance.choice(["", *runnable_levels()]))
    patch.setattr(chains, "best_plan", any_tile)
    patch.setattr(layout._Planner, "plan", any_axis)
    patch.setattr(register_tiles._Chooser, "cost", lambda *_: chance.random())
    choose_limits(patch, chance, _CPU_LIMITS)
