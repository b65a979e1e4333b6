"""Where the tools are, and where what they build is kept."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

TOOLKIT = Path(os.environ.get("CUDA_ROOT") or os.environ.get("CUDA_HOME") or "/usr/local/cuda")
COMPILER = os.environ.get("CXX", "g++")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tracer-tests"


def missing_tool():
    """Why nothing can be built here, or None."""
    if sys.platform != "linux":
        return "the stand-in CUDA driver needs Linux"
    if not (TOOLKIT / "include" / "cuda.h").exists():
        return f"there is no CUDA toolkit in {TOOLKIT}: install one, or set CUDA_ROOT"
    if not shutil.which(COMPILER):
        return f"there is no C++ compiler named {COMPILER}: install one, or set CXX"
    return None


def run(*command, **options):
    """Run a tool, and show what it says only if it fails."""
    finished = subprocess.run(command, capture_output=True, text=True, **options)
    if finished.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{finished.stdout}{finished.stderr}")


@contextmanager
def building(folder):
    """Gives a scratch folder, whose `out` becomes `folder` in one step if all goes well."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        out = Path(scratch, "out")
        out.mkdir()
        yield Path(scratch)
        try:
            out.rename(folder)
        except OSError:
            # Another process may have built the same thing meanwhile.
            if not folder.exists():
                raise
