"""Gives the test process, and those that it starts, a CUDA driver."""

import ctypes
import functools
import importlib.util
import os
import subprocess
import sys
from typing import NamedTuple

from .library import NAME, build_library
from .toolchain import missing_tool

# Asked in another process, since a library cannot be unloaded to make way for the stand-in.
_CARD_CHECK = f"""
import ctypes, sys
driver = ctypes.CDLL("{NAME}")
sys.exit(hasattr(driver, "standin_count") or driver.cuInit(0))
"""


class Driver(NamedTuple):
    is_standin: bool = False
    problem: str | None = None  # why GPU tests cannot run


def has_card():
    check = subprocess.run([sys.executable, "-S", "-c", _CARD_CHECK], capture_output=True)
    return check.returncode == 0


@functools.cache
def load_driver():
    """A real card if there is one, and otherwise the stand-in."""
    has_pycuda = importlib.util.find_spec("pycuda") is not None
    no_pycuda = "PyCUDA is not installed: run `python -m tests.standin`"
    if has_card():
        return Driver(problem=None if has_pycuda else no_pycuda)
    if missing_tool() or not has_pycuda:
        return Driver(problem=missing_tool() or no_pycuda)

    try:
        folder = build_library()
    except RuntimeError as error:
        return Driver(problem=f"the stand-in driver does not build: {error}")
    # The loader reads the variable at start-up only, but it knows a loaded library by its name.
    ctypes.CDLL(str(folder / NAME), ctypes.RTLD_GLOBAL)
    paths = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
    return Driver(is_standin=True)
