"""Which temporaries may share a place in the arena."""

import itertools

from tracer.backends.cpu.chains import Chain
from tracer.backends.cuda.launches import Grid
from tracer.backends.expressions import Buffer
from tracer.backends.memory import plan_arena
from tracer.backends.stages import copy_stage
from tracer.backends.steps import Repeat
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
