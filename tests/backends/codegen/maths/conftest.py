import numpy as np
import pytest

from tracer.backends.codegen.host import current_target


@pytest.fixture(params=["", "x86-64-v3", "x86-64-v2"], ids=["host", "v3", "v2"])
def target(request, monkeypatch):
    monkeypatch.setenv("TRACER_CPU", request.param)
    try:
        return current_target()
    except ValueError:
        pytest.skip(f"this machine does not run {request.param}")


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield
