"""Runs the fuzzer for long. It prints each failure as a script, to run in the repository's root."""

import argparse
import itertools
import queue
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import hypothesis
import llvmlite
import llvmlite.binding as llvm

from .comparisons import COMPARISONS
from .trials import Outcome, possible_comparisons, recipes, run_trial
from .workers import Worker, WorkerError

_BATCH = 200


def endless_recipes(seed, names):
    """Hypothesis begins every run with its simplest example, so each is salted for its run."""
    salts, drawn = random.Random(seed), []

    @hypothesis.settings(max_examples=_BATCH, database=None, deadline=None, derandomize=False)
    @hypothesis.given(recipes(*names))
    def collect(recipe):
        drawn.append(recipe)

    while True:
        salt = salts.getrandbits(48)
        hypothesis.seed(salt)(collect)()
        yield from (recipe._replace(seed=recipe.seed ^ salt) for recipe in drawn)
        drawn.clear()


def outcome_in(worker, recipe):
    try:
        return worker.call(run_trial, recipe)
    except WorkerError as error:
        return Outcome(b"", Counter(), f"{worker.last_note or f'# {recipe}'}\n# {error}")


def fuzz(count, seed, workers, names=(), stops_at_failure=False):
    """Run `count` distinct programs, and tell whether all of them passed."""
    idle = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def attempt(recipe):
        worker = idle.get()
        try:
            return outcome_in(worker, recipe)
        finally:
            idle.put(worker)

    drawn, start = endless_recipes(seed, names), time.monotonic()
    passed, counts, failures = set(), Counter(), 0
    with suppress(KeyboardInterrupt), ThreadPoolExecutor(len(workers)) as threads:
        while left := count - len(passed) - failures:
            batch = itertools.islice(drawn, min(left, _BATCH))
            for outcome in threads.map(attempt, batch):
                counts.update(outcome.counts)
                if outcome.failure:
                    failures += 1
                    print(f"\n# Program {len(passed) + failures} fails:\n{outcome.failure}\n")
                    if stops_at_failure:
                        threads.shutdown(cancel_futures=True)
                        return False
                else:
                    passed.add(outcome.digest)
            print(
                f"# {len(passed)} passed and {failures} failed in {time.monotonic() - start:.0f} s"
            )
    print(f"# {len(passed)} distinct programs agreed with eager mode. The comparisons were:")
    for name in dict.fromkeys([*COMPARISONS, *counts]):
        lacking = name in COMPARISONS and name not in possible_comparisons()
        print(f"# {counts[name]:7} {name}{', which this machine cannot make' * lacking}")
    return len(passed) == count


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=20_000, help="of distinct programs")
    parser.add_argument("--seed", type=int, default=random.getrandbits(32), help="else a new one")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--only", action="append", default=[], choices=possible_comparisons())
    parser.add_argument("--exitfirst", action="store_true", help="stop at the first failure")
    options = parser.parse_args(arguments)
    if options.count < 1 or options.processes < 1:
        parser.error("--count and --processes must be at least 1")
    version = ".".join(map(str, llvm.llvm_version_info))
    print(f"# Seed {options.seed}, on llvmlite {llvmlite.__version__} with LLVM {version}")
    settings = dict(TRACER_NUM_THREADS="3", TRACER_CACHE_MB="0", OPENBLAS_NUM_THREADS="1")
    workers = [Worker(**settings) for _ in range(options.processes)]
    try:
        agree = fuzz(options.count, options.seed, workers, options.only, options.exitfirst)
        return 0 if agree else 1
    finally:
        for worker in workers:
            worker.close()


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main())
