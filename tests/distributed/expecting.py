"""`pytest.raises` for ranks, each of which would spend a third of a second importing pytest."""

import re
from contextlib import contextmanager


@contextmanager
def raises(kind, pattern=""):
    caught = []
    try:
        yield caught
    except kind as error:
        assert re.search(pattern, str(error)), str(error)
        caught.append(error)
    assert caught, f"no {kind.__name__} was raised"
