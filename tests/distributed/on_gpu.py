"""What each of two ranks checks with its arrays on a GPU."""

import numpy as np
from numpy.testing import assert_allclose

import tracer
from tests.distributed import training
from tests.distributed.collectives import RANK, RANKS, assert_each_kind, each_kind, everyones, own
from tracer import lax, nn, optim, random, train, tree
from tracer.backends.cuda.runtime.gpu import gpu_of
from tracer.core.graph import Type
from tracer.distributed import all_sum, barrier
from tracer.distributed.world import open_link

GPU = tracer.device_put(0, "gpu").device


def arrays(rank):
    return own(rank), own(rank, (4200,)), own(rank, dtype=np.int32)


def check_ranks_take_the_cards_in_turn():
    assert GPU.id == RANK % len(tracer.devices("gpu"))


def check_collectives_go_through_the_host():
    for function in each_kind, tracer.jit(each_kind):
        found = function(tracer.device_put(arrays(RANK), "gpu"))
        assert {x.device for x in tree.leaves(found)} == {GPU}
        assert_each_kind(found, [arrays(rank) for rank in RANKS])


def check_a_gradient_through_a_loop():
    def loss(x):
        barrier()
        return lax.scan(lambda total, row: (total + all_sum(row) ** 2, None), 0 * x[0], x)[0].sum()

    slopes = tracer.jit(tracer.grad(loss), backend="gpu")(own())
    assert_allclose(slopes, 2 * len(RANKS) * everyones().sum(0))


def check_a_cuda_aware_mpi_is_given_the_devices_addresses():
    """A mock of one, which fetches each message from where it is told that it lies."""
    link, gpu, sent = open_link(), gpu_of(GPU), []
    was_aware, exchange = link.is_cuda_aware, link.exchange

    def from_device(message, source, target):
        if not link.sends_from_gpu(message):
            return exchange(message, source, target)
        values = gpu.read(source, Type((message.count,), message.dtype))
        result = np.empty(message.count * (len(RANKS) if message.kind == "gather" else 1))
        exchange(message, values.ctypes.data, result.ctypes.data)
        gpu.write(target, result)
        sent.append(message.kind)

    link.is_cuda_aware, link.exchange = True, from_device
    found = tracer.jit(each_kind)(tracer.device_put(arrays(RANK), "gpu"))
    link.is_cuda_aware, link.exchange = was_aware, exchange
    assert_each_kind(found, [arrays(rank) for rank in RANKS])
    assert sent == ["sum", "gather", "broadcast"]


def check_fit():
    x, y = training.X[:9, 0], training.Y[:9]
    model = nn.Dense(4, 3, key=random.key(0), dtype=float)
    slopes = tracer.grad(lambda model: nn.cross_entropy(model(x), y))(model)
    result = train.fit(tracer.device_put(model, "gpu"), nn.cross_entropy, optim.sgd(1.0), x, y)
    assert result.model.weight.device == GPU
    assert_allclose(result.model.weight, model.weight - slopes.weight)
