"""A process that ends what is left of a private Ray, however the command ends.

When a command is killed, Ray's workers go on writing for some seconds, and its agents can stay for good.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import uuid4

import psutil

MARK = "TILTLAB_RAY"


@contextmanager
def guarded() -> Iterator[dict[str, str]]:
    """Gives the environment in which to start the processes that must end with the block."""
    mark = uuid4().hex
    # It waits for its input to close, which the system does if this process dies.
    with subprocess.Popen(
        [sys.executable, "-P", __file__, mark], stdin=subprocess.PIPE, start_new_session=True
    ):
        yield {MARK: mark, "SPT_NOENV": "1"}  # Otherwise a worker's title overwrites its environment.


def _end(mark: str) -> None:
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):  # On macOS, a system process gives the latter.
            if process.environ().get(MARK) == mark:
                process.kill()


if __name__ == "__main__":
    os.read(0, 1)
    for _ in range(2):  # A process may start another as it dies.
        _end(sys.argv[1])
