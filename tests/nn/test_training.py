"""`train`: every mask is fresh and every update arrives, or else an error says why not."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tracer
from tests.checks import assert_close, assert_same
from tracer import lax, nn, random, tree
from tracer.core.errors import ShapeError

KEY = random.key(0)
ONES = np.ones((2, 64), np.float32)
DROP, NORM = nn.Dropout(0.5), nn.BatchNorm(64, momentum=0.5)


class Using(nn.Layer):
    """Calls `use(self, x)`."""

    def __init__(self, layer, use):
        self.layer, self.use = layer, use

    def __call__(self, x):
        return self.use(self, x)


INSIDE = {
    "jit": lambda self, x: tracer.jit(self.layer)(x),
    "vmap": lambda self, x: tracer.vmap(self.layer)(x[None])[0],
    "scan": lambda self, x: lax.scan(lambda x, _: (self.layer(x), None), x, length=2)[0],
    "checkpoint": lambda self, x: tracer.checkpoint(self.layer)(x),
}


def test_only_train_trains():
    model = nn.Sequential(DROP, NORM)
    before = model(ONES)
    _, trained = model.train(ONES, key=KEY)
    with pytest.raises(ValueError, match=r"Dropout needs random numbers.*\n.*key=key"):
        model.train(ONES)
    assert_same(model(ONES), before)
    assert not np.any(model[1].mean.value) and np.any(trained[1].mean.value)
    for call in model.next_key, lambda: NORM.mean.update(ONES[0]):
        with pytest.raises(RuntimeError, match=r"only under `model\.train"):
            call()


def test_a_layer_used_twice_draws_twice_and_updates_twice():
    def twice(self, x):
        return self.layer(x), self.layer(x)

    first, second = Using(DROP, twice).train(ONES, key=KEY)[0]
    assert np.any(first != second)
    assert_same(Using(NORM, twice).train(ONES)[1].layer.mean, 0.75 * ONES[0])


def test_a_layer_and_its_copy_are_two_layers():
    model = nn.Sequential(NORM, copy.deepcopy(NORM)).train(ONES)[1]
    assert_same([layer.mean for layer in model], [ONES[0] / 2, ONES[0] * 0])


def test_compiled_training_matches_eager_and_state_has_no_gradient():
    def loss(model):
        y, model = model.train(ONES, key=KEY)
        return (y * y).sum() + model(ONES).sum() + model[1].mean.value.sum(), model

    model, step = nn.Sequential(DROP, NORM), tracer.grad(loss, has_aux=True)
    grads, trained = tracer.jit(step)(model)
    assert_close((grads, trained), step(model), 1e-5)
    assert not np.any(grads[1].mean.value) and not np.any(grads[1].variance.value)
    assert not np.any(tracer.grad(lambda x: NORM.train(x)[1].mean.value.sum())(ONES))


@pytest.mark.parametrize("transform", INSIDE)
def test_inside_a_transform(transform):
    with pytest.raises(RuntimeError, match=f"inside `{transform}`, from which its update"):
        tracer.make_ir(Using(NORM, INSIDE[transform]).train)(ONES)
    model = Using(DROP, INSIDE[transform])
    if transform == "checkpoint":
        slopes = tracer.grad(lambda x: model.train(x, key=KEY)[0].sum())(ONES)
        assert_same(slopes, DROP.train(ONES, key=KEY)[0])
    else:
        with pytest.raises(RuntimeError, match=f"inside `{transform}`, whose steps"):
            model.train(ONES, key=KEY)


def test_dropout_works_in_what_runs_once():
    uses = [
        lambda self, x: lax.cond(x.sum() > 0, self.layer, lambda x: x, x),
        lambda self, x: lax.switch(x.argmax(), [self.layer, lambda x: x], x),
        lambda self, x: tracer.grad(lambda x: self.layer(x).sum())(x),
        lambda self, x: tracer.jvp(self.layer, (x,), (x,))[1],
        lambda self, x: tracer.vjp(self.layer, x)[1](x)[0],
    ]
    for use in uses:
        assert_same(Using(DROP, use).train(ONES, key=KEY)[0], DROP.train(ONES, key=KEY)[0])


def test_a_program_for_one_mode_is_not_used_for_the_other():
    shift = tracer.jit(lambda x: x + DROP.is_training)
    drop = tracer.jit(lambda x: DROP(x))
    model = nn.Sequential(shift)
    for _ in range(2):
        assert_same((model(ONES), model.train(ONES)[0], drop(ONES)), (ONES, ONES + 1, ONES))
    with pytest.raises(RuntimeError, match="inside `jit`"):
        nn.Sequential(drop).train(ONES, key=KEY)


def test_a_stack_of_layers_trains_in_a_scan():
    def scanned(self, x):
        def step(_, inputs):
            layer, key = inputs
            return None, layer.train(x, key=key)

        _, (ys, trained) = lax.scan(step, None, (self.layer, random.split(self.next_key(), 2)))
        self.layer.keep_state(trained)
        return ys

    stack = tree.map(lambda x: np.stack([x, x]), nn.Sequential(DROP, NORM))
    ys, model = Using(stack, scanned).train(ONES, key=KEY)
    assert np.any(ys[0] != ys[1])
    assert np.all(np.any(model.layer[1].mean.value, 1))


def test_no_update_is_lost():
    with pytest.raises(RuntimeError, match="drops the new State"):
        Using(NORM, lambda self, x: self.layer.train(x)[0]).train(ONES)
    with pytest.raises(RuntimeError, match="not part of the model"):
        Using(NORM, lambda self, x: self.layer.replace(eps=1.0)(x)).train(ONES)
    with pytest.raises(ShapeError, match=r"value like f32\[64\]"):
        Using(NORM, lambda self, x: self.layer.mean.update(x)).train(ONES)


def test_infer_holds_a_part_still():
    part = nn.Sequential(DROP, NORM)
    y, model = Using(part, lambda self, x: self.layer.infer(x)).train(ONES)
    assert_same((y, model), (part(ONES), part))


def test_other_threads_do_not_train():
    with ThreadPoolExecutor(1) as pool:
        bystander = Using(None, lambda self, x: pool.submit(DROP, x).result())
        assert_same(bystander.train(ONES, key=KEY)[0], ONES)
        with pytest.raises(RuntimeError, match="another thread"):
            Using(DROP, lambda self, x: pool.submit(self.layer, x).result()).train(ONES, key=KEY)


def test_threads_train_one_model_at_once():
    both = threading.Barrier(2, timeout=30)
    model = Using(NORM, lambda self, x: (both.wait(), self.layer(x), both.wait()))
    with ThreadPoolExecutor(2) as pool:
        means = [new.layer.mean for _, new in pool.map(model.train, [2 * ONES, 4 * ONES])]
    assert_same(means, [ONES[0], 2 * ONES[0]])
