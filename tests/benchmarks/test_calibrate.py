"""The fitting of the CPU's cost model, on made-up times."""

import math
from dataclasses import replace
from functools import partial

import tracer.numpy as tnp
from benchmarks import calibrate
from benchmarks.workloads import WORKLOADS
from tracer.backends.cpu.cost_model import CostModel

MODEL = CostModel()


def test_the_fit_finds_the_weights_that_matter_and_leaves_the_others():
    wanted = replace(MODEL, latency=MODEL.latency * 8, from_l3=MODEL.from_l3 / 2)

    def loss(model):
        errors = [math.log(getattr(model, x) / getattr(wanted, x)) for x in ("latency", "from_l3")]
        return 1 + sum(map(abs, errors))

    assert calibrate.refit(MODEL, loss) == wanted
    assert calibrate.refit(MODEL, loss, has_time=lambda: False) == MODEL


def test_a_gain_within_the_noise_moves_nothing():
    assert calibrate.refit(MODEL, lambda x: 1 - calibrate.LEAST_GAIN / 2 * (x != MODEL)) == MODEL


def test_regret_falls_on_a_machine_where_threads_do_not_pay():
    def clock(call):
        (key,) = [key for key, other in subject.calls.items() if other is call]
        return 3.0 if "tile" in str(key) else 2.0

    subject = calibrate.Subject(tnp.exp, (60_000,), clock=clock)
    before = replace(MODEL, fork=15_000, migration=1, least_chain=0.01)
    after = calibrate.refit(before, partial(calibrate.mean_seconds, [subject]), ["fork"])
    assert after.fork > before.fork
    assert subject.regrets([before, after]) == [1.5, 1]


def test_the_programs_are_not_the_workloads():
    assert not {name.replace(" ", "_") for name in calibrate.PROGRAMS} & set(WORKLOADS)
