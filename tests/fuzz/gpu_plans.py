"""Makes the choices of the GPU's compiler by chance."""

import math
from dataclasses import replace

import tracer
from tracer.backends.cuda.cost_model import CostModel
from tracer.backends.cuda.schedule import chains, thread_mapping
from tracer.backends.cuda.target import Target

from .cost_models import random_model


def use_costs(patch, costs):
    """Have the first GPU compile with this cost model."""
    from tracer.backends.cuda.runtime.gpu import gpu_of  # which needs a driver

    gpu = gpu_of(tracer.devices("gpu")[0])
    patch.setattr(gpu, "target", replace(gpu.target, costs=costs))


def any_gpu_plan(patch, chance):
    costs = random_model(CostModel(), chance)
    if chance.random() < 0.4:  # These would seldom all be low at once.
        costs = replace(costs, smallest_split=1, fewest_split_terms=1, smallest_matmul=1)
    use_costs(patch, costs)
    if chance.random() < 0.6:
        _ignore_estimates(patch, chance, costs)


def _ignore_estimates(patch, chance, costs):
    """Reach the choices that no model would favour on small arrays, such as idle threads."""

    def any_cost(*_):
        return chance.uniform(1, 10) * costs.launch

    def anywhere(search, choice):
        for _ in range(chance.randrange(8)):
            moved = chance.choice([choice, *search.moves(choice)])
            choice = moved if search.estimate(moved).mapping.cost < math.inf else choice
        found = search.estimate(choice)
        return found._replace(mapping=found.mapping._replace(cost=any_cost()))

    by_host = chance.choice([0, 1e9 * costs.launch])
    patch.setattr(chains, "estimate_by_host", lambda *_: by_host)
    patch.setattr(Target, "launch_time", any_cost)
    patch.setattr(thread_mapping._Search, "descend", anywhere)
    patch.setattr(thread_mapping, "_search", thread_mapping._search.__wrapped__)
