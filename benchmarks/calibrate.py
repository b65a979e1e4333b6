"""Refit the weights of the CPU's cost model on this machine, and report its regret.

It compiles varied programs under random models, and times each different schedule that results.
Then it moves one weight at a time, and keeps a move if the schedules that the model then chooses
are faster. Regret is the time of the model's choice over that of the best schedule found. A third
of the programs are held out of the fit, and none is one of the benchmark's workloads.
"""

import dataclasses
import itertools
import math
import os
import random
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, partial

import numpy as np

import tracer
import tracer.numpy as tnp
from tracer import grad, lax, nn
from tracer.backends.codegen.host import current_target
from tracer.backends.cpu.cost_model import CostModel, Fitted, host_model, using_model
from tracer.backends.cpu.pipeline import plan
from tracer.backends.cpu.runtime.loading import compile_graph
from tracer.backends.cpu.schedule.chains import Chain
from tracer.backends.loop_ir.steps import all_stages, all_steps
from tracer.backends.runtime.stubs import dispatcher, flat_stub

from . import command

WEIGHTS = [field.name for field in dataclasses.fields(CostModel) if field.type is Fitted]
# Sampling varies these limits too, so that the best schedule may be one that no weights reach.
_LIMITS = ["l1_bytes", "l2_bytes", "packing_reuse", "tile_rows", "tile_vectors", "map_unrolling"]
_SPREAD_OCTAVES = 3
_MOVES = (2, 1 / 2, 4, 1 / 4)
LEAST_GAIN = 0.007
"""The share of the mean time that a move must save. Noise alone often gives less."""
_TURN_SECONDS, _BATCHES = 0.008, 4
_FINALISTS, _ROUNDS = 3, 7
# The shares of the time by which the sampling and the fit must end
_SAMPLING_ENDS, _FITTING_ENDS = 0.25, 0.85


def _standardised(x, axis):
    centred = x - x.mean(axis, keepdims=True)
    return centred / tnp.sqrt((centred**2).mean(axis, keepdims=True) + 1e-5)


def _smoothed(u):
    return lax.fori_loop(0, 6, lambda _, u: (tnp.roll(u, 1, 0) + tnp.roll(u, -1, 1) + u) / 3, u)


def _recurrent(h, w):
    return lax.fori_loop(0, 12, lambda _, h: tnp.tanh(h @ w), h)


PROGRAMS: dict[str, tuple] = {
    "square matmul": (tnp.matmul, (210, 210), (210, 210)),
    "tall matmul": (tnp.matmul, (5000, 40), (40, 24)),
    "deep matmul": (tnp.matmul, (72, 6000), (6000, 90)),
    "wide matmul": (tnp.matmul, (20, 300), (300, 2600)),
    "gram matrix": (lambda x: x.T @ x, (9000, 36)),
    "small matmul": (tnp.matmul, (30, 50), (50, 70)),
    "transposed matmul": (lambda a, b: a @ b.T, (150, 700), (330, 700)),
    "batched matmul": (tnp.matmul, (120, 20, 28), (120, 28, 36)),
    "matrix by vector": (tnp.matmul, (900, 1100), (1100,)),
    "vector by matrix": (tnp.matmul, (700,), (700, 1300)),
    "large matmul": (tnp.matmul, (400, 900), (900, 640)),
    "dense layer": (lambda x, w: nn.relu(x @ w + 1), (640, 110), (110, 200)),
    "row sums": (lambda x: (x * x).sum(1), (3000, 90)),
    "column sums": (lambda x: x.sum(0), (1500, 700)),
    "middle maximum": (lambda x: x.max(1), (60, 50, 130)),
    "short softmax": (nn.softmax, (14000, 12)),
    "long softmax": (nn.softmax, (300, 2100)),
    "row norm": (partial(_standardised, axis=1), (2200, 330)),
    "column norm": (partial(_standardised, axis=0), (5000, 70)),
    "transposed sum": (lambda a, b: a + b.T, (520, 610), (610, 520)),
    "permutation": (lambda x: 2 * x.transpose(2, 0, 1), (70, 90, 20)),
    "short map": (lambda x, y: tnp.exp(x) * y, (26000,), (26000,)),
    "long map": (lambda x, y: 2 * x + y, (1_100_000,), (1_100_000,)),
    "strided map": (lambda x: x[:, 0] * x[:, 1] - x[:, 2], (70000, 3)),
    "distances": (lambda x, y: ((x[:, None] - y) ** 2).sum(-1).min(1), (1700, 6), (90, 6)),
    "layer gradient": (grad(lambda w, x: tnp.tanh(x @ w).var()), (60, 44), (2500, 60)),
    "smoothing loop": (_smoothed, (330, 410)),
    "recurrent loop": (_recurrent, (96, 56), (56, 56)),
    "outer product": (lambda x, y: tnp.abs(x[:, None] - y), (800,), (450,)),
    "total": (lambda x, y: tnp.abs(x - y).sum(), (170_000,), (170_000,)),
}
"""Each is a function, and the shapes of its float32 arguments."""


def seconds_of(call: Callable[[], object]) -> float:
    """Return the time of one call, from the quickest of a few short batches."""
    call()
    times = []
    for _ in range(_BATCHES):
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < _TURN_SECONDS / _BATCHES or not calls:
            call()
            calls += 1
        times.append(elapsed / calls)
    return min(times)


class Subject:
    """A program, with the code and the time of each schedule that some model has chosen for it."""

    def __init__(self, function: Callable, *shapes: tuple, clock: Callable = seconds_of) -> None:
        rng = np.random.default_rng(0)
        self.arguments = [rng.standard_normal(shape, np.float32) for shape in shapes]
        self.graph, self.clock = tracer.make_ir(function)(*self.arguments), clock
        self.calls: dict[Hashable, Callable[[], object]] = {}
        self.seconds: dict[Hashable, float] = {}
        self.choice = cache(self._choose)

    def _choose(self, model: CostModel) -> Hashable:
        """Return the schedules that a model chooses. They are timed if they are new."""
        with using_model(model):
            steps = plan(self.graph, (), current_target()).steps
            chunks = [step.chunks for step in all_steps(steps) if isinstance(step, Chain)]
            stages = [(str(x.schedule), *[y.order for y in x.buffers]) for x in all_stages(steps)]
            if (key := (*chunks, *stages)) not in self.calls:
                run = dispatcher([flat_stub(compile_graph(self.graph), ())], None)
                self.calls[key] = partial(run, *self.arguments)
                self.seconds[key] = self.clock(self.calls[key])
        return key

    def retime(self, keys: Sequence[Hashable]) -> None:
        """Time some schedules afresh and in turns, since the least of many noisy times is low."""
        rounds = [[self.clock(self.calls[key]) for key in keys] for _ in range(_ROUNDS)]
        self.seconds.update(zip(keys, map(float, np.median(rounds, axis=0)), strict=True))

    def regrets(self, models: Sequence[CostModel]) -> list[float]:
        """Return the time of each model's choice, over that of the best schedule yet found."""
        chosen = [self.choice(model) for model in models]
        keys = [*{*chosen, *sorted(self.seconds, key=self.seconds.__getitem__)[:_FINALISTS]}]
        self.retime(keys)
        return [self.seconds[key] / min(self.seconds[x] for x in keys) for key in chosen]


def scaled(model: CostModel, factors: dict[str, float]) -> CostModel:
    values = {name: getattr(model, name) * factor for name, factor in factors.items()}
    limits = {name: math.ceil(value) for name, value in values.items() if name not in WEIGHTS}
    return dataclasses.replace(model, **values | limits)


def sample(subjects: Iterable[Subject], model: CostModel, chance: random.Random) -> None:
    """Time the schedules of one random model near this one."""
    octaves = {x: chance.uniform(-_SPREAD_OCTAVES, _SPREAD_OCTAVES) for x in WEIGHTS + _LIMITS}
    other = scaled(model, {name: 2**x for name, x in octaves.items() if chance.random() < 0.5})
    for subject in subjects:
        subject.choice(other)


def is_faster(subjects: Sequence[Subject], new: CostModel, old: CostModel) -> bool:
    """Tell whether a model's schedules beat another's, both as first timed and when timed again."""
    pairs = [(x, x.choice(new), x.choice(old)) for x in subjects]

    def gains() -> bool:
        ratios = [x.seconds[a] / x.seconds[b] for x, a, b in pairs]
        return statistics.geometric_mean(ratios) < 1 - LEAST_GAIN

    if not gains():
        return False
    for subject, a, b in pairs:
        if a != b:
            subject.retime([a, b])
    return gains()


def refit(
    model: CostModel,
    is_better: Callable[[CostModel, CostModel], bool],
    weights: Sequence[str] = WEIGHTS,
    has_time: Callable[[], bool] = lambda: True,
) -> CostModel:
    """Return the model after coordinate descent, once no move is better or the time is up."""
    start = None
    while model is not start:
        start = model
        for factor, name in itertools.product(_MOVES, weights):
            if has_time() and is_better(moved := scaled(model, {name: factor}), model):
                model = moved
    return model


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.parser_of("benchmarks.calibrate", __doc__, {})
    add = parser.add_argument
    add("--seconds", type=command.positive(float), default=110, help="about how long to take")
    add("--programs", type=command.positive(int), help="use only so many of the programs")
    add("--seed", type=int, default=0, help="for the choice of programs and of random models")
    options, start = parser.parse_args(arguments), time.perf_counter()
    os.environ["TRACER_CACHE_MB"] = "0"  # Hundreds of trial programs would crowd out the user's.

    def is_before(share: float) -> bool:
        return time.perf_counter() - start < share * options.seconds

    chance, before = random.Random(options.seed), host_model()
    names = chance.sample(list(PROGRAMS), len(PROGRAMS))[: options.programs]
    subjects = {name: Subject(*PROGRAMS[name]) for name in names}
    held_out = names[2::3]
    fitted = [name for name in names if name not in held_out]
    while is_before(_SAMPLING_ENDS):
        sample(subjects.values(), before, chance)
    is_better = partial(is_faster, [subjects[name] for name in fitted])
    after = refit(before, is_better, has_time=partial(is_before, _FITTING_ENDS))

    print(f"{'regret':<20}{'schedules':>10}{'before':>8}{'after':>8}")
    for title, group in {"fitted": fitted, "held out": held_out}.items():
        regrets = {name: subjects[name].regrets([before, after]) for name in group}
        for name, (old, new) in regrets.items():
            print(f"{name:<20}{len(subjects[name].calls):>10}{old:>8.2f}{new:>8.2f}")
        if group:
            old, new = map(statistics.geometric_mean, zip(*regrets.values(), strict=True))
            print(f"{'mean, ' + title:<30}{old:>8.3f}{new:>8.3f}\n")
    changed = [name for name in WEIGHTS if getattr(after, name) != getattr(before, name)]
    print("Refitted, for backends/cpu/cost_model.py:" if changed else "No weight has changed.")
    for name in changed:
        print(f"    {name}: Fitted = {getattr(after, name):.4g}  # was {getattr(before, name):.4g}")


if __name__ == "__main__":
    main()
