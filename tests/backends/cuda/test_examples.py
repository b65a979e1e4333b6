"""The first few compiled calls of each example agree with eager evaluation."""

import contextlib
import re

import numpy as np
import pytest

import tracer
from tests.checks import assert_close, eager
from tests.test_examples import EXAMPLES
from tracer import datasets

pytestmark = pytest.mark.gpu

CALLS = 3
# The sampler does all of its work in one call.
SHORTER = {"CHAINS": 40, "WARM_UP": 2, "DRAWS": 3}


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
def test_example_agrees_with_eager(script, monkeypatch, tmp_path):
    jit, devices = tracer.jit, []

    def checked_jit(function):
        compiled = jit(function, backend="gpu")

        def call(*args):
            results = compiled(*args)
            expected = eager(function)(*tracer.device_get(args))
            is_single = any(x.dtype == np.float32 for x in tracer.tree.leaves(results))
            assert_close(results, expected, 1e-5 if is_single else 1e-10)
            devices.append({x.device.platform for x in tracer.tree.leaves(results)})
            if len(devices) == CALLS:
                raise Enough
            return results

        return call

    monkeypatch.setattr(tracer, "jit", checked_jit)
    monkeypatch.setattr(datasets, "mnist", some_digits)
    monkeypatch.chdir(tmp_path)
    source = script.read_text()
    for name, value in SHORTER.items():
        source = re.sub(f"(?m)^{name} = .*", f"{name} = {value}", source)
    with contextlib.suppress(Enough):
        exec(compile(source, script, "exec"), {"__name__": "__main__"})
    assert devices
    assert all(platforms == {"gpu"} for platforms in devices)
