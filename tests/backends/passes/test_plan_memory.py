"""Which temporaries may share a place in the arena."""

import itertools

from tracer.backends.cpu.schedule.chains import Chain
from tracer.backends.cuda.ir import Grid
from tracer.backends.loop_ir.expressions import Buffer
from tracer.backends.loop_ir.stages import copy_stage
from tracer.backends.loop_ir.steps import Repeat
from tracer.backends.passes.plan_memory import plan_arena
from tracer.core.dtypes import FLOAT32


def test_steps_that_threads_may_be_at_together_share_no_memory():
    buffers = [Buffer((1024,), FLOAT32) for _ in range(4)]
    blocks = [[copy_stage(*pair) for pair in itertools.pairwise(buffers)]]

    def places(step):
        offsets, _ = plan_arena([step], {buffer: buffer.nbytes for buffer in buffers})
        return len(set(offsets.values()))

    assert places(Repeat(blocks=blocks, count=2, counter="turn")) == 2
    assert places(Chain(blocks=blocks, extent=1024, tile=8, chunks=2, private={}, streams=[])) == 4
    assert places(Grid(blocks=blocks)) == 4
