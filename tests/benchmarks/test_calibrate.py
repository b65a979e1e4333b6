"""The fitting of the CPU's cost model, on made-up times."""

import itertools
import math
from dataclasses import replace
from functools import partial

import tracer.numpy as tnp
from benchmarks import calibrate
from benchmarks.workloads import WORKLOADS
from tracer.backends.cpu.cost_model import CostModel

MODEL = CostModel()
THREADED = replace(MODEL, fork=15_000, migration=1, least_chain=0.01)


def test_the_fit_finds_the_weights_that_matter_and_leaves_the_others():
    matter = "latency", "from_l3"
    wanted = replace(MODEL, latency=MODEL.latency * 8, from_l3=MODEL.from_l3 / 2)

    def error(model):
        return sum(abs(math.log(getattr(model, x) / getattr(wanted, x))) for x in matter)

    def is_better(new, old):
        return error(new) < error(old) - 1e-9

    assert calibrate.refit(MODEL, is_better) == wanted
    assert calibrate.refit(MODEL, is_better, has_time=lambda: False) == MODEL


def subject_with(threaded_times):
    """A program that takes 2 s on one thread, and each of these times in turn on several."""

    def clock(call):
        (key,) = [key for key, other in subject.calls.items() if other is call]
        return next(threaded_times) if "tile" in str(key) else 2.0

    subject = calibrate.Subject(tnp.exp, (60_000,), clock=clock)
    return subject


def test_regret_falls_on_a_machine_where_threads_do_not_pay():
    subject = subject_with(itertools.repeat(3.0))
    after = calibrate.refit(THREADED, partial(calibrate.is_faster, [subject]), ["fork"])
    assert after.fork > THREADED.fork
    assert subject.regrets([THREADED, after]) == [1.5, 1]


def test_a_gain_that_does_not_repeat_moves_nothing():
    subject = subject_with(itertools.chain([3.0], itertools.repeat(2.0)))
    subject.choice(THREADED)
    assert calibrate.refit(THREADED, partial(calibrate.is_faster, [subject]), ["fork"]) == THREADED


def test_the_programs_are_not_the_workloads():
    assert not {name.replace(" ", "_") for name in calibrate.PROGRAMS} & set(WORKLOADS)
