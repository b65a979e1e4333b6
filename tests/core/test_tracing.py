"""The cyclic collector, which tracing pauses."""

import gc
import threading

import pytest

import tracer
from tracer.core import tracing


@pytest.mark.parametrize("enabled", [True, False])
def test_the_users_setting_survives_an_error(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError):
            tracer.grad(tracer.grad(lambda x: 1 / 0))(1.0)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_traces_that_overlap_on_two_threads_leave_it_running():
    entered, may_leave = threading.Event(), threading.Event()
    waits = tracer.grad(lambda x: (entered.set(), may_leave.wait(), x)[-1])
    thread = threading.Thread(target=waits, args=(1.0,))
    tracer.grad(lambda x: (thread.start(), entered.wait(), x)[-1])(1.0)
    may_leave.set()
    thread.join()
    assert gc.isenabled()


def test_a_forked_child_resumes_it():
    with tracing.Trace("jit"):
        assert not gc.isenabled()
        tracing._resume_collection_in_child()
        assert gc.isenabled()
