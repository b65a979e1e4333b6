"""Choices of a stage's schedule."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.backends.programs import Compiled, normal
from tests.checks import assert_close
from tracer.backends.codegen.host import current_target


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
