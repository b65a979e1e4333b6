"""Choices of a stage's schedule."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.backends.programs import Compiled, assert_compiled_matches_eager, normal
from tests.checks import assert_close
from tracer import lax
from tracer.backends.codegen.host import current_target
from tracer.backends.cpu.schedule import layout, register_tiles


def chain(x):
    return tnp.tanh(tnp.log1p(tnp.exp(tnp.sin(x))))


def test_only_a_long_chain_takes_vectors_of_several_registers():
    target, x = current_target(), np.ones(20_000, np.float32)
    broad = f"<{target.vector_bytes // 4 * (target.registers // 8)} x float>"
    assert broad in Compiled(chain, x).text
    assert broad not in Compiled(tnp.exp, x).text


@pytest.mark.parametrize("axis", [(), 0, 1])
def test_such_vectors_have_tails_and_sums(axis):
    def total(x):
        return chain(x).sum(axis)

    x = normal(41, 301, dtype=np.float32)
    assert_close(tracer.jit(total)(x), total(x), 1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_transposed_load_keeps_to_its_mask(monkeypatch, axis):
    """The mask holds at the block's first point, and not throughout."""

    def pooled(x):
        v = x - x.T.reshape(x.shape) / 2
        return lax.reduce_window(v, -9, lax.max, [1, 3], [3, 1], "SAME", [1, 1], [2, 1])

    def prefer_transposing(search, unrolling, _):
        return -sum(unrolling.get(across, 0) for across in search.transposed)

    monkeypatch.setenv("TRACER_CHECK", "1")
    monkeypatch.setattr(layout._LayoutChooser, "cost_along", lambda *x: (x[-1] != axis, []))
    monkeypatch.setattr(register_tiles._Search, "cost", prefer_transposing)
    assert_compiled_matches_eager(pooled, normal(63, 5))
