"""Running a test in a process of its own."""

import os
import subprocess
import sys

# A shell starts a job in the background with SIGINT ignored, and Python then leaves it so.
_HEEDS_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"


def run_python(script, **environment):
    """The script's output. It must succeed; the time limit only turns a hang into a failure."""
    finished = subprocess.run(
        [sys.executable, "-c", _HEEDS_CTRL_C + script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout
