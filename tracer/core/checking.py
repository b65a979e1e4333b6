"""The switch of the checking mode, in which the compiler and its code check themselves."""

import os


def is_checking() -> bool:
    setting = os.environ.get("TRACER_CHECK") or "0"
    if setting not in ("0", "1"):
        raise ValueError(
            f"TRACER_CHECK must be 0 or 1, got {setting!r}.\nUnset it to compile without checks."
        )
    return setting == "1"
