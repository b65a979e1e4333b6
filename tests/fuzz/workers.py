"""A process that runs functions for us, and whose crash or hang is only an error here."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_parent = None


class WorkerError(Exception):
    pass


class Worker:
    """It starts when it is first called, and again after it has failed."""

    def __init__(self, patience=120, **environment):
        self.patience, self.environment = patience, environment
        self.process = None
        self.last_note = None

    def call(self, function, *arguments):
        if self.process is None:
            self._start()
        self.last_note = None
        try:
            self.connection.send((function, arguments))
            while self.connection.poll(self.patience):
                is_note, value = self.connection.recv()
                if not is_note:
                    return value
                self.last_note = value
        except (EOFError, ConnectionError):
            status = self.process.wait()
            self.close()
            cause = signal.Signals(-status).name if status < 0 else f"status {status}"
            raise WorkerError(f"the process died of {cause}") from None
        self.close()
        raise WorkerError(f"the process hung for {self.patience} s")

    def _start(self):
        ours, theirs = socket.socketpair()
        with theirs:
            script = f"from {__name__} import serve; serve({theirs.fileno()})"
            self.process = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", "-c", script],
                cwd=_ROOT,
                env=os.environ | self.environment,
                pass_fds=[theirs.fileno()],
            )
        self.connection = Connection(ours.detach())

    def close(self):
        # After Ctrl-C, two threads may come here at once.
        process, self.process = self.process, None
        if process is not None:
            process.kill()
            process.wait()
            self.connection.close()


def note(value):
    """In a worker, leave word of what it is about to do."""
    if _parent is not None:
        _parent.send((True, value))


def serve(descriptor):
    global _parent
    _parent = Connection(descriptor)
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            function, arguments = _parent.recv()
            _parent.send((False, function(*arguments)))
