"""Whether the source files are still those from which this process was loaded."""

import os
import time


def _folder_identity() -> tuple[int, int] | None:
    try:
        status = os.stat(os.path.dirname(__file__))
    except OSError:
        return None
    return status.st_dev, status.st_ino


IMPORTED_AT = time.time_ns()
IMPORTED_FROM = _folder_identity()


def are_as_imported(last_change: int) -> bool:
    """Renaming a folder, or pointing a link elsewhere, can put older files in their place."""
    return last_change <= IMPORTED_AT and _folder_identity() == IMPORTED_FROM
