"""What the rest of tiltlab calls."""

import os
import shlex
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from tiltlab.config.wandb import Wandb
from tiltlab.errors import InputError, RunError
from tiltlab.store.folder import Store
from tiltlab.tracking.contents import digest, progress
from tiltlab.tracking.process import CONCLUDE, RECEIPT, UPDATE, Outcome, Process, Request, home

RETRY_SECONDS = 300


class Mirror:
    """Keeps W&B in step with a study folder. It prints nothing, and no failure of W&B leaves it.

    Leaving the context mirrors the rest and sets `message`, which is empty if W&B is disabled.
    """

    def __init__(self, folder: str | Path, settings: Wandb) -> None:
        self.message = ""
        self._store = Store(Path(folder).expanduser().resolve())
        self._settings = settings
        mode = os.environ.get("WANDB_MODE") if settings.mode == "auto" else settings.mode
        self._enabled = mode != "disabled"
        self._worker: Process | None = None
        self._started = 0.0

    def __enter__(self) -> Self:
        return self

    def update(self) -> None:
        """Has whatever is new mirrored in the background."""
        if not self._enabled:
            return
        with suppress(OSError, InputError):  # Leaving the context tries again, and tells.
            if self._worker and not self._worker.alive and time.monotonic() > self._started + RETRY_SECONDS:
                self._worker.finish()
                self._worker = None
            if not self._worker and not self._receipt().exists():
                self._worker, self._started = self._start(self._settings), time.monotonic()
            if self._worker:
                self._worker.send(UPDATE)

    def conclude(self) -> None:
        """Once nothing more will be computed. W&B's copy of the report is then drawn while ours is."""
        if self._worker:
            self._worker.send(CONCLUDE)

    def __exit__(self, *_: object) -> None:
        if self._enabled:
            try:
                self.message = self._finish()
            except (OSError, InputError) as error:
                self.message = f"W&B has not been updated: {error}"

    def _finish(self) -> str:
        if not self._worker and self._receipt().exists():
            return self._receipt().read_text(encoding="utf-8")
        worker, self._worker = self._worker, None
        outcome = worker.finish() if worker else None
        if not outcome or outcome.status == "failed":  # It may have failed long ago.
            outcome = self._start(self._settings).finish()
        if outcome.status != "done":
            return self._fallback(outcome)
        self._receipt().write_text(outcome.message, encoding="utf-8")
        return outcome.message

    def _fallback(self, failure: Outcome) -> str:
        offline = self._start(self._settings.model_copy(update={"mode": "offline"})).finish()
        command = shlex.join(["tiltlab", "report", str(self._store.root), "--wandb"])
        advice = offline.message if offline.status == "done" else f"To try again: {command}"
        return f"W&B has not been updated: {failure.message}\n{advice}"

    def _start(self, settings: Wandb) -> Process:
        return Process(Request(folder=self._store.root, settings=settings))

    def _receipt(self) -> Path:
        """The file that holds the message if the study, as it is now, has been mirrored to the same place."""
        chosen = [os.environ.get(f"WANDB_{name}") for name in ("MODE", "BASE_URL", "ENTITY", "PROJECT")]
        netrc = Path(os.environ.get("NETRC", "~/.netrc")).expanduser()
        login = "WANDB_API_KEY" in os.environ, netrc.exists() and netrc.stat().st_mtime_ns
        state = self._store.root, progress(self._store), self._settings, chosen, login
        return home(self._store.root) / f"{digest(state)}{RECEIPT}"


def publish(folder: str | Path, share: bool = False) -> str:
    """Brings a study's runs online, and creates or updates its W&B Report. Returns the lines to print."""
    store = Store(Path(folder).expanduser().resolve())
    settings = Wandb.model_validate(store.manifest().config.get("wandb", {}) | {"mode": "online"})
    try:
        outcome = Process(Request(folder=store.root, settings=settings, report=True, share=share)).finish()
    except OSError as error:
        raise InputError(f"Cannot publish {store.root} to W&B: {error}") from error
    if outcome.status != "done":
        kind = InputError if outcome.status == "refused" else RunError
        raise kind(f"Cannot publish to W&B: {outcome.message}")
    return outcome.message
