"""Seeing how much Python a jitted call runs."""

import functools
import gc
import sys


class Counted:
    """A function that counts how often it is traced."""

    def __init__(self, function):
        functools.update_wrapper(self, function)
        self.traces = 0

    def __call__(self, *args, **kwargs):
        self.traces += 1
        return self.__wrapped__(*args, **kwargs)


def python_calls(function, *args):
    """The names of the Python functions that a call enters."""
    names = []

    def record(frame, event, _):
        if event == "call":
            names.append(frame.f_code.co_name)

    earlier = sys.getprofile()
    gc.disable()  # A collection would run other objects' finalisers.
    sys.setprofile(record)
    try:
        function(*args)
    finally:
        sys.setprofile(earlier)
        gc.enable()
    return names
