"""How many cores this process can keep busy."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")

_shares: list[int] = []


def take_share(cores: int, ranks: int) -> None:
    """From now on use at most so many cores, and an equal part of a quota that `ranks` share."""
    _shares.extend([cores, *(math.ceil(quota / ranks) for quota in _quotas())])


def usable_cores() -> int:
    if sys.platform != "linux":
        return min([os.cpu_count() or 1, *_shares])
    # Threads beyond a container's quota would only spend it sooner, and then all be stopped.
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _quotas()), *_shares])


def _quotas() -> Iterator[float]:
    """In cores, of the process's control group and of those above it."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers:
            yield from _quotas_along(_GROUPS, group, ["cpu.max"])
        elif "cpu" in controllers.split(","):  # The first version of control groups
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            yield from _quotas_along(_GROUPS / "cpu", group, files)


def _quotas_along(root: Path, group: str, files: list[str]) -> Iterator[float]:
    path = Path(group.lstrip("/"))
    for folder in (path, *path.parents):
        # A container may see only the root. No quota is "max" or -1.
        with suppress(OSError, ValueError):
            text = " ".join((root / folder / file).read_text() for file in files)
            quota, period = map(int, text.split())
            if quota > 0:
                yield quota / period
