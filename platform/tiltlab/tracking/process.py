"""Starts the worker and talks to it.

The client is set up through environment variables, prints, keeps global state and can wait long for a
server. In a process of its own, none of that reaches the study or the user's other W&B runs.
"""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from pydantic import BaseModel, ValidationError

from tiltlab.config.wandb import Wandb

UPDATE, FINISH, CONCLUDE = b"u", b"f", b"c"
"""The last also finishes, and tells that the study's report is being written."""
RECEIPT = ".receipt"
# These tie a process to somebody else's run.
FOREIGN = ("WANDB_SERVICE", "WANDB_SWEEP", "WANDB_LAUNCH", "WANDB_RESUME", "WANDB_FORK")


class Request(BaseModel):
    folder: Path
    settings: Wandb
    report: bool = False
    share: bool = False


class Outcome(BaseModel):
    status: Literal["done", "refused", "failed"]
    """`refused` is for the user to put right, such as a missing login."""
    message: str


def home(folder: Path) -> Path:
    """Where a study keeps everything about W&B."""
    return folder / "wandb"


class Process:
    def __init__(self, request: Request) -> None:
        self._log = home(request.folder) / "mirror.log"
        self._log.parent.mkdir(exist_ok=True)
        for receipt in self._log.parent.glob(f"*{RECEIPT}"):  # What it vouches for is about to change.
            receipt.unlink(missing_ok=True)
        self._scratch = TemporaryDirectory(prefix="tiltlab-", ignore_cleanup_errors=True)
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tiltlab.tracking.worker", request.model_dump_json()],
                env=_environment(request) | {"TMPDIR": self._scratch.name},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,  # Ctrl-C stops the study; what it has done is still mirrored.
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, order: bytes) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `finish` tells why it ended.
            self._process.stdin.write(order)

    def finish(self) -> Outcome:
        """Waits for the worker to mirror the rest."""
        assert self._process.stdout
        with self._scratch, self._process:
            try:
                self.send(FINISH)
                return Outcome.model_validate_json(self._process.stdout.readline())
            except ValidationError:
                return Outcome(status="failed", message=f"its client stopped; see {self._log}")
            except KeyboardInterrupt:
                self._process.kill()
                raise


def _environment(request: Request) -> dict[str, str]:
    settings, files = request.settings, home(request.folder)
    chosen = {
        "WANDB_MODE": None if settings.mode == "auto" else settings.mode,
        "WANDB_ENTITY": settings.entity,
        "WANDB_PROJECT": settings.project,
    }
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(FOREIGN)},
        **{name: value for name, value in chosen.items() if value},
        "WANDB_DATA_DIR": str(files / "data"),
        "WANDB_CACHE_DIR": str(files / "cache"),
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
