"""A sample of the sweep, and tests that a store which is too wide does not go unseen."""

import random

import pytest

from tests.backends.programs import drop_masks_of_stores
from tests.fuzz import sweep
from tests.fuzz.comparisons import Comparison, compare
from tests.fuzz.programs import Program


def _failures(cases):
    return "\n\n".join(filter(None, [sweep.failure_of(*case) for case in cases]))


def test_a_sample_of_the_sweep_agrees():
    assert not _failures(random.Random(0).sample(sweep.cases(), 60))


@pytest.mark.parametrize("level", sweep.levels())
def test_narrowing_casts_agree_in_a_tail_of_one_lane(level):
    pairs = [("float32", "uint8"), ("int64", "int32"), ("int32", "int16"), ("uint16", "int8")]
    assert not _failures([(level, *pair, 1, "beside row sums") for pair in pairs])


def test_the_sweep_reports_a_store_that_is_too_wide(monkeypatch):
    drop_masks_of_stores(monkeypatch)
    assert "wrote outside result0" in sweep.failure_of("tuned", "int32", "int8", 3, "alone")


def test_a_stray_write_is_noticed_in_the_code_that_a_user_gets(monkeypatch):
    drop_masks_of_stores(monkeypatch)
    # The pool rounds up the size of the call's own result, so the stray element harms nothing.
    program = Program("def program(x):\n    return [x + 1]", {"x": ((1027,), "float32")})
    with pytest.raises(AssertionError, match="the machine code wrote outside result 0"):
        compare(program, Comparison("tuned"))
