"""The cost model may only decide the speed: with its choices made by chance, results stay right.

This reaches on small arrays the tiles, tails, copies and unrollings that large ones get.
"""

import random
from contextlib import contextmanager

import pytest
from hypothesis import given, note, settings

from tests.backends.programs import check_program
from tests.test_random_programs import EXAMPLES, LENGTHS, SEEDS
from tracer.backends import coalesce, inlining
from tracer.backends.cpu import chains, costs, layout, nest, parts, schedule, tiling
from tracer.backends.cpu.target import runnable_levels


@contextmanager
def choices_by_chance(seed):
    chance = random.Random(seed)
    plan_layout = layout._Planner.plan

    def any_tile(found, users):
        tile = chance.randint(1, found.extent)
        tile = chance.choice([tile, -(-tile // 4)])
        return tiling.Plan(chance.random(), tile, chance.randint(1, -(-found.extent // tile)))

    def any_axis(self, stage, axis):
        return chance.random(), plan_layout(self, stage, axis)[1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRACER_CPU", chance.choice(["", *runnable_levels()]))
        patch.setattr(chains, "best_plan", any_tile)
        patch.setattr(layout._Planner, "plan", any_axis)
        patch.setattr(schedule._Chooser, "cost", lambda *_: chance.random())
        for module, name, values in [
            (costs, "FORK", [0, 0, 6000]),
            (costs, "GATHER", [0, 100]),
            (costs, "SCATTER", [0, 100]),
            (costs, "FAR_BYTES", [0, 2**21]),
            (chains, "_TOLERANCE", [1, 100]),
            (coalesce, "_SMALLEST_RESULT", [0, 2**15]),
            (inlining, "_SMALLEST_INLINED_JOIN", [0, 4096]),
            (inlining, "_WORTH_RECOMPUTING", [0, 4, 40]),
            (nest, "_SUM_BLOCK", [4, 128]),
            (nest, "_PRODUCT_BLOCK", [4, 1024]),
            (parts, "_LONGEST_BLOCK", [0, 2500]),
            (parts, "_LONGEST_PART", [1, 20]),
        ]:
            patch.setattr(module, name, chance.choice(values))
        yield


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize("largest", [100, 3000])
@settings(max_examples=EXAMPLES)
@given(seed=SEEDS, length=LENGTHS)
def test_any_plan_gives_the_same_results(largest, differentiated, seed, length):
    note(f"check_program({seed}, {length}, {largest}, {differentiated})")
    check_program(seed, length, largest, differentiated, "cpu", choices_by_chance)
