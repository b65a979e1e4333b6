"""Runs every section."""

import sys

from . import command, kernels, sweep

if __name__ == "__main__":
    sys.exit(command.main("benchmarks.devices", [sweep.SECTION, *kernels.SECTIONS]))
