"""Running a test in a process of its own."""

import os
import subprocess
import sys


def run_python(script, **environment):
    """The script's output. It must succeed; the time limit only turns a hang into a failure."""
    finished = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout
