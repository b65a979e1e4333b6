from concurrent.futures import ThreadPoolExecutor

import tracer
from tracer.core.context import OPEN_TRACES, Context, context
from tracer.core.tracing import Trace


def test_each_thread_has_a_context_of_its_own():
    with tracer.disable_jit(), tracer.default_matmul_precision("high"), Trace("test"):
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(lambda: vars(context)).result() == vars(Context())
        assert context.in_python and context.trace and any(context.modes.values())
    assert not (context.in_python or context.trace or any(context.modes.values()) or OPEN_TRACES)
