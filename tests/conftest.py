"""Settings and fixtures for the whole suite."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Nothing may depend on the clock or on an earlier run, so that a failure always repeats.
settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def mnist_dir():
    """The folder that holds the real MNIST files."""
    folder = os.environ.get("MNIST_DIR")
    if not folder:
        pytest.skip("needs MNIST, and tests never download it: set MNIST_DIR to its folder")
    return Path(folder).expanduser().resolve()
