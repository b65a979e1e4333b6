"""Randomly composed programs. Set TRACER_TEST_EXAMPLES to try more of them."""

import os

import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, batch_and_loop, check_derivatives, eager, on_each_backend
from tests.programs import random_program

EXAMPLES = int(os.environ.get("TRACER_TEST_EXAMPLES", "20"))
TOLERANCES = {"float32": 2e-4, "float64": 1e-11}
# Arrays of the last size are tiled, and split between threads.
TINY, MIDDLING, LARGE = 40, 3000, 300_000

SEEDS = st.integers(0, 2**32 - 1)
LENGTHS = st.integers(1, 14)


def example(seed, length, largest, dtype):
    program = random_program(seed, length, largest)
    note(f"random_program({seed}, {length}, {largest}) in {dtype}: {program}")
    return program, program.arguments(dtype, np.random.default_rng(seed))


@on_each_backend
@pytest.mark.parametrize("largest", [TINY, MIDDLING, LARGE])
@pytest.mark.parametrize("dtype", TOLERANCES)
@settings(max_examples=EXAMPLES)
@given(seed=SEEDS, length=LENGTHS)
def test_compiled_matches_eager(backend, largest, dtype, seed, length):
    program, args = example(seed, length, largest, dtype)
    results = tracer.jit(program.function, backend=backend)(*args)
    assert all(result.dtype == dtype for result in results)
    assert_close(results, eager(program.unrolled)(*args), TOLERANCES[dtype])


@pytest.mark.parametrize("largest", [TINY, 400])
@settings(max_examples=EXAMPLES)
@given(seed=SEEDS, length=LENGTHS)
def test_derivatives_match_finite_differences(largest, seed, length):
    program, args = example(seed, length, largest, "float64")
    order = 2 if largest == TINY else 1
    check_derivatives(eager(program.function), args, np.random.default_rng(seed + 1), order)


@on_each_backend
@pytest.mark.parametrize("largest", [TINY, MIDDLING, LARGE])
@settings(max_examples=EXAMPLES)
@given(seed=SEEDS, length=LENGTHS)
def test_compiled_gradient_matches_eager(backend, largest, seed, length):
    program, args = example(seed, length, largest, "float64")

    def gradient(function):
        return tracer.value_and_grad(lambda args: sum(tnp.sin(y).sum() for y in function(*args)))

    expected = gradient(program.unrolled)(args)
    assert_close(tracer.jit(gradient(program.function), backend=backend)(args), expected, 1e-9)


@on_each_backend
@pytest.mark.parametrize("largest", [TINY, MIDDLING])
@settings(max_examples=EXAMPLES)
@given(seed=SEEDS, length=LENGTHS, size=st.sampled_from([3, 1, 17]))
def test_vmap_matches_a_loop(backend, largest, seed, length, size):
    program, _ = example(seed, length, largest, "float64")
    rng = np.random.default_rng(seed)
    in_axes = [(0, -1, None)[rng.integers(3)] for _ in program.shapes]
    in_axes[rng.integers(len(in_axes))] = 0
    note(f"{in_axes = }")
    examples = [program.arguments("float64", rng) for _ in range(size)]
    batch, expected = batch_and_loop(eager(program.unrolled), examples, in_axes)
    batched = tracer.vmap(program.function, tuple(in_axes))
    assert_close(eager(batched)(*batch), expected, TOLERANCES["float64"])
    assert_close(tracer.jit(batched, backend=backend)(*batch), expected, TOLERANCES["float64"])


def test_programs_include_loops_branches_and_indexing():
    sources = "".join(random_program(seed, 10, TINY).source for seed in range(25))
    loops = ("lax.scan", "lax.while_loop", "lax.fori_loop", "lax.cond", "lax.switch")
    for part in (*loops, "lax.dynamic_slice", "lax.dynamic_update_slice", "].set(", "].add("):
        assert part in sources
