"""Deep products, which are summed in blocks."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.backends.programs import assert_compiled_matches_eager, normal
from tracer.backends.cpu import cost_model as costs
from tracer.backends.cpu.schedule import k_blocking as depth


@pytest.fixture
def counts(monkeypatch):
    """How many blocks each product gets, with a cache so small that these are deep."""
    found, in_blocks = [], depth.in_blocks

    def noting(stage):
        blocks = in_blocks(stage)
        found.extend([sum(count for _, count in blocks)] if stage.factors else [])
        return blocks

    monkeypatch.setattr(costs, "L2_BYTES", 4096)
    monkeypatch.setattr(depth, "_LEAST_REUSE", 1)
    monkeypatch.setattr(depth, "in_blocks", noting)
    monkeypatch.setattr(tracer.backends.cpu.pipeline, "form_chains", lambda steps, _: steps)
    return found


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
