"""The first few compiled calls of each example agree with eager evaluation."""

import contextlib
import re
import sys

import numpy as np
import pytest

import tracer
from tests.checks import assert_close, eager
from tests.test_examples import EXAMPLES
from tracer import datasets
from tracer.core.tracing import Tracer
from tracer.train import steps

pytestmark = pytest.mark.gpu

CALLS = 3
# What to replace, where the stand-in would take minutes. The sampler does all its work in one call.
SHORTER = {
    "autoencoder": {"784, 500": "784, 24"},
    "hmc": {"CHAINS = .*": "CHAINS = 40", "WARM_UP = .*": "WARM_UP = 2", "DRAWS = .*": "DRAWS = 3"},
    "mnist_cnn": {"batch_size=128": "batch_size=2", r"\b800\b": "24", r"\b32\b": "4"},
    "mnist_mlp": {"batch_size=300": "batch_size=30"},
}


class Enough(Exception):
    pass


def some_digits():
    rng = np.random.default_rng(0)
    split = datasets.Split(
        rng.integers(256, size=(1000, 28, 28), dtype=np.uint8),
        rng.integers(10, size=1000, dtype=np.uint8),
    )
    return datasets.Dataset(split, split)


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_example_agrees_with_eager(script, monkeypatch, tmp_path):
    jit, devices = tracer.jit, []

    def checked_jit(function, donate_argnums=None):
        compiled = jit(function, backend="gpu", donate_argnums=donate_argnums)

        def call(*args):
            if any(isinstance(x, Tracer) for x in tracer.tree.leaves(args)):
                return function(*args)
            expected = eager(function)(*tracer.device_get(args))
            results = compiled(*args)
            is_single = any(x.dtype == np.float32 for x in tracer.tree.leaves(results))
            assert_close(results, expected, 1e-5 if is_single else 1e-10)
            devices.append({x.device.platform for x in tracer.tree.leaves(results)})
            if len(devices) == CALLS:
                raise Enough
            return results

        return call

    monkeypatch.setattr(tracer, "jit", checked_jit)
    monkeypatch.setattr(steps, "jit", checked_jit)
    monkeypatch.setattr(steps, "_jitted", steps._jitted.__wrapped__)
    monkeypatch.setattr(sys, "argv", [script.name])
    monkeypatch.setattr(datasets, "mnist", some_digits)
    monkeypatch.chdir(tmp_path)
    source = script.read_text()
    for pattern, shorter in SHORTER.get(script.stem, {}).items():
        source, count = re.subn(pattern, shorter, source)
        assert count, pattern
    with contextlib.suppress(Enough):
        exec(compile(source, script, "exec"), {"__name__": "__main__"})
    assert devices
    assert all(platforms == {"gpu"} for platforms in devices)
