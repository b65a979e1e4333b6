"""Settings and fixtures for the whole suite."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.standin.controls import StandIn
from tests.standin.loading import load_driver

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
# Many tests patch the compiler, which a cache on disk cannot know. Subprocesses inherit this.
os.environ["TRACER_CACHE_MB"] = "0"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on a card, or else over the stand-in driver")
    config.addinivalue_line("markers", "slow: runs in CI, but not in a plain `make test`")
    load_driver()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Over the stand-in, it is slow to repeat for the GPU each test that the CPU also runs."""
    if load_driver().is_standin:
        for item in items:
            if item.get_closest_marker("gpu") and "cuda" not in item.path.parts:
                item.add_marker("slow")


def pytest_runtest_setup(item):
    problem = load_driver().problem
    if problem and _uses_gpu(item):
        if os.environ.get("TRACER_TEST_REQUIRE_GPU") == "1":
            pytest.fail(f"GPU tests must run here, but {problem}", pytrace=False)
        pytest.skip(problem)


def _uses_gpu(item):
    return bool(item.get_closest_marker("gpu")) or "standin" in getattr(item, "fixturenames", ())


@pytest.fixture(autouse=True)
def _no_fault_on_gpu(request):
    """Fails a test that leaves a fault, even in work that it never waited for."""
    yield
    if load_driver().is_standin and _uses_gpu(request.node):
        controls = StandIn()
        controls.finish()
        if fault := controls.take_fault():
            pytest.fail(f"the stand-in GPU found a fault: {fault}", pytrace=False)


@pytest.fixture
def standin():
    """The stand-in's controls, with its counts at zero. On a real card the test is skipped."""
    if not load_driver().is_standin:
        pytest.skip("needs the stand-in driver, and a real card is in use")
    controls = StandIn()
    controls.finish()
    controls.reset_counts()
    return controls


@pytest.fixture
def dot_program():
    if not shutil.which("dot"):
        if os.environ.get("TRACER_TEST_REQUIRE_GRAPHVIZ") == "1":
            pytest.fail("pictures must be drawn here, but `dot` is not on PATH", pytrace=False)
        pytest.skip("needs Graphviz's `dot` program")


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """Switches the cache on disk on, in a folder that does not exist yet."""
    monkeypatch.setenv("TRACER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TRACER_CACHE_MB", "")
    # Editing a source while the tests run would switch it off.
    for name in ("_compiler", "_described_with"):
        monkeypatch.setattr(
            f"tracer.backends.runtime.disk_cache.{name}", lambda *_: "this compiler"
        )
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def mnist_dir():
    """The folder that holds the real MNIST files."""
    folder = os.environ.get("MNIST_DIR")
    if not folder:
        pytest.skip("needs MNIST, and tests never download it: set MNIST_DIR to its folder")
    return Path(folder).expanduser().resolve()
