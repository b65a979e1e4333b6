"""Deep products, which are summed in blocks."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.backends.programs import assert_compiled_matches_eager, normal
from tracer.backends.cpu import pipeline
from tracer.backends.cpu.cost_model import CostModel, using_model
from tracer.backends.loop_ir.steps import all_stages


@pytest.fixture
def counts(monkeypatch):
    """How many blocks each matmul gets, untiled and with a cache so small that these are deep."""
    found, plan = [], pipeline.plan

    def noting(*arguments):
        program = plan(*arguments)
        schedules = [stage.schedule for stage in all_stages(program.steps) if stage.factors]
        found.extend(sum(piece.k_blocks for piece in x.pieces) for x in schedules)
        return program

    monkeypatch.setattr(pipeline, "plan", noting)
    with using_model(CostModel(l2_bytes=4096, k_block_reuse=1, least_chain=1e9)):
        yield found


@pytest.mark.parametrize("terms", [600, 601])
@pytest.mark.parametrize("ending", [lambda x: x, lambda x: (tnp.maximum(x, 0), x > 1)])
def test_a_product_in_blocks(counts, terms, ending):
    assert_compiled_matches_eager(lambda a, b: ending(a @ b), normal(13, terms), normal(terms, 35))
    assert counts == [3]


def test_a_product_that_updates_its_operand_in_place(counts):
    w, a, b = normal(13, 35), normal(13, 600), normal(600, 35)
    found = tracer.jit(lambda w, a, b: w - a @ b, donate_argnums=0)(tnp.array(w), a, b)
    np.testing.assert_allclose(found, w - a @ b, atol=1e-3)
    assert counts == [0]


def test_the_greatest_of_products_is_no_sum(counts):
    assert_compiled_matches_eager(
        lambda a, b: (a[:, :, None] * b).max(1), normal(13, 600), normal(600, 35)
    )
    assert counts == [0]
