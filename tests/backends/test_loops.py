"""Loops and updates in place, tested by the structure of their plans."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.backends.programs import Compiled, assert_compiled_matches_eager, normal
from tracer import lax
from tracer.backends.loop_ir.steps import Repeat, While, all_stages, all_steps

SIZE = 100_000


def largest_stage_in_a_loop(compiled):
    loops = [step for step in all_steps(compiled.steps) if isinstance(step, Repeat | While)]
    return max(stage.volume for stage in all_stages(loops))


def relax(i, x):
    return x.at[i].set((x[i - 1] + x[i + 1]) / 2)


def swap(i, x):
    return x.at[i].set(x[i + 1]).at[i + 1].set(x[i])


def when_positive(i, x):
    return lax.cond(x[i] > 0, lambda x: x.at[i].add(1.0), lambda x: x, x)


def nested(i, x):
    return lax.fori_loop(0, 3, lambda j, x: x.at[i + j].multiply(0.5), x)


@pytest.mark.parametrize("end", [50, np.int64(50)], ids=["scan", "while"])
@pytest.mark.parametrize("body", [relax, swap, when_positive, nested])
def test_updating_an_element_touches_nothing_else(body, end):
    x = normal(SIZE)
    if isinstance(end, int):
        function, arguments = lambda x: lax.fori_loop(1, end, body, x), [x]
    else:
        function, arguments = lambda x, end: lax.fori_loop(1, end, body, x), [x, end]
    assert largest_stage_in_a_loop(Compiled(function, *arguments)) == 1
    expected = tnp.asarray(x)
    for i in range(1, end):
        expected = body(i, expected)
    np.testing.assert_array_equal(tracer.jit(function)(*arguments), expected)


def test_the_gradient_of_an_update_loop_is_sparse_too():
    def total(x):
        return (lax.fori_loop(1, 50, relax, x) ** 2).sum()

    assert largest_stage_in_a_loop(Compiled(tracer.grad(total), normal(SIZE))) == 1


def test_code_does_not_grow_with_the_length_of_a_scan():
    def lines(length):
        def run(x):
            return lax.scan(lambda x, _: (tnp.tanh(x) + 0.1, None), x, length=length)[0]

        return Compiled(run, normal(3)).text.count("\n")

    assert lines(1_000_000) == lines(10)


def test_tiny_carries_live_in_registers():
    def run(x):
        return lax.fori_loop(0, 100, lambda _, x: tnp.stack([x[1], x[0] - x[1] / 3]), x)

    compiled = Compiled(run, normal(2))
    assert compiled.writer.arena_bytes == 0
    assert list(compiled.writer.module.functions) == ["program"]


def test_threads_take_whole_lanes_of_a_batched_loop():
    def run(states, w):
        return lax.fori_loop(0, 200, lambda _, h: tnp.tanh(h @ w), states)

    states, w = normal(32, 48), normal(48, 48) / 16
    (chain,) = Compiled(run, states, w).chains
    assert chain.chunks > 1
    assert any(isinstance(step, Repeat) for step in chain.blocks[0])
    assert_compiled_matches_eager(run, states, w)


def test_an_invariant_operand_is_packed_before_the_loop():
    def run(states, w):
        return lax.fori_loop(0, 200, lambda _, h: h @ w.T, states)

    compiled = Compiled(run, normal(1, 16), normal(16, 16))
    (loop,) = [step for step in compiled.steps if isinstance(step, Repeat)]
    assert compiled.program.inputs[1] not in loop.reads


def test_a_donated_table_is_updated_in_place_but_only_after_the_checks():
    def step(table, rows, later_rows):
        return table.at[rows].add(1.0), table[later_rows]

    table, rows = normal(5000, 16), np.array([3, 3, 4999])
    compiled = Compiled(step, table, rows, rows, donated=[0])
    assert compiled.program.results[0].overwrites is compiled.program.inputs[0]

    donating, handle = tracer.jit(step, donate_argnums=0), tnp.asarray(table)
    handle, _ = donating(handle, rows, rows)
    before = np.array(handle)
    with pytest.raises(IndexError, match="5000"):
        donating(handle, rows, rows + 1)
    np.testing.assert_array_equal(handle, before)


def test_no_tile_overwrites_a_donated_input_while_another_may_be_interrupted():
    def run(states, w):
        return states + lax.fori_loop(0, 200, lambda _, h: tnp.tanh(h @ w), states)

    compiled = Compiled(run, normal(512, 8), normal(8, 8), donated=[0])
    (result,) = compiled.program.results
    (looping,) = [x for x in compiled.steps if any(isinstance(y, Repeat) for y in all_steps([x]))]
    assert result.overwrites is not None
    assert looping in compiled.chains
    assert result not in looping.writes


@pytest.mark.parametrize("width", [1, 2, 19])
@pytest.mark.parametrize("shape", [(2, 3), (2, 4), (4, 2), (2, 1, 3), (2, 2, 2), (3, 40)])
def test_the_last_write_wins_whatever_the_shape_of_the_indices(shape, width):
    write = tracer.jit(lambda x, rows, values: x.at[rows].set(values))
    generator, values = np.random.default_rng(0), normal(*shape, width)
    for _ in range(20):
        rows = generator.integers(values.size // width // 2, size=shape)
        expected = np.zeros((rows.size, width), np.float32)
        for place in np.ndindex(shape):
            expected[rows[place]] = values[place]
        np.testing.assert_array_equal(write(np.zeros_like(expected), rows, values), expected)
