"""Makes the choices of the GPU's compiler by chance."""

from tracer.backends.cuda import cost_model as gpu_costs
from tracer.backends.cuda.schedule import chains as gpu_chains
from tracer.backends.cuda.schedule import horizontal_fusion as launches
from tracer.backends.cuda.schedule import matmul_tiles as tiles
from tracer.backends.cuda.schedule import memory_spaces as homes
from tracer.backends.cuda.schedule import search, thread_mapping
from tracer.backends.cuda.schedule import split_reduction as splits
from tracer.backends.cuda.schedule import tile_sizes as gpu_tiling

from .cost_models import choose_limits

_GPU_LIMITS = [
    (gpu_costs, "HOST_WAIT", [-1e6, 1e6]),
    (gpu_tiling, "_LARGEST_ROW_OF_A_THREAD", [0, 16, 64]),
    (gpu_tiling, "_MOST_WORK_OF_ONE_THREAD", [0, 64, 1000]),
    (gpu_chains, "_SMALLEST_WORTH_SHARING", [0, 2**22]),
    (gpu_chains, "_LONGEST_CHAIN", [1, 96, 96]),
    (homes, "PRIVATE_BYTES", [200, 2**15]),
    (launches, "_MOST_PARTS", [1, 32]),
    (splits, "_SMALLEST_VOLUME", [2, 2**14]),
    (splits, "_FEWEST_TERMS", [2, 64]),
    (tiles, "_SMALLEST_VOLUME", [0, 2**18]),
]


def any_gpu_plan(patch, chance):
    def any_cost(*_):
        return chance.uniform(1, 10) * gpu_costs.LAUNCH

    def anywhere(space, choice):
        for _ in range(chance.randrange(8)):
            moved = chance.choice([choice, *space.moves(choice)])
            choice = moved if space.schedule(moved).cost < thread_mapping.UNFIT else choice
        return space.schedule(choice)._replace(cost=any_cost())

    patch.setattr(gpu_costs, "launch_time", any_cost)
    patch.setattr(search._Search, "descend", anywhere)
    patch.setattr(search, "_search", search._search.__wrapped__)
    choose_limits(patch, chance, _GPU_LIMITS)
