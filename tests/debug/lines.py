"""Finding the lines that tests expect to be named."""

import inspect
import os


def line_of(function, text):
    """Such as "test_nans.py:12", for the one line of `function` that holds `text`."""
    function = inspect.unwrap(function)
    lines, first = inspect.getsourcelines(function)
    (number,) = [number for number, line in enumerate(lines, first) if text in line]
    return f"{os.path.basename(function.__code__.co_filename)}:{number}"
