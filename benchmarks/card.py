"""Whether there is a GPU to time, asked of the CUDA driver itself."""

import ctypes
import os
import re
from pathlib import Path

LIBRARY = "libcuda.so.1"
_REFUSAL = "the CUDA driver is the tests' stand-in, whose times mean nothing"


class _Symbol(ctypes.Structure):
    """`Dl_info`."""

    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def name() -> str:
    """The name of the first card. Raises `NotImplementedError` unless it is a real one."""
    try:
        driver = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise NotImplementedError(f"there is no CUDA driver ({error})") from None
    if _has_stand_in_exports(driver):
        raise NotImplementedError(_REFUSAL)

    device, text = ctypes.c_int(), ctypes.create_string_buffer(256)
    if status := (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(text, len(text), device)
    ):
        raise NotImplementedError(f"the CUDA driver finds no device (error {status})")
    if re.search(rb"stand.?in", text.value, re.IGNORECASE):
        raise NotImplementedError(_REFUSAL)
    return text.value.decode()


def _has_stand_in_exports(driver: ctypes.CDLL) -> bool:
    """A library cannot be asked to list its names, but its file has each one after a zero byte."""
    symbol = _Symbol()
    ctypes.CDLL(None).dladdr(driver.cuInit, ctypes.byref(symbol))
    return b"\0standin_" in Path(os.fsdecode(symbol.file)).read_bytes()
