"""Logging in, opening a run, and the ways in which the W&B client fails."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import wandb

from tiltlab.config.wandb import Wandb
from tiltlab.errors import InputError, RunError, refuse_secrets
from tiltlab.redaction import redacted
from tiltlab.seals import write_whole

SETTINGS: dict[str, Any] = {
    "reinit": "create_new",
    "init_timeout": 30,
    "finish_timeout_raises": True,
    "stop_fn": lambda: None,  # W&B's Stop button would interrupt the worker, not the training.
    "symlink": False,
    # The machine, code and console would be the worker's, and the monitor asks a cloud metadata address.
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "save_code": False,
    "console": "off",
}
LOST = re.compile(
    r'"level":"ERROR[^"]*","msg":"(filestream: fatal error|sender: failed to log artifact|runfiles: |file transfer: )'
)


@dataclass(frozen=True)
class Destination:
    server: str
    """The address of its pages; empty when offline."""
    entity: str
    project: str
    weights: bool

    @property
    def address(self) -> str:
        return f"{self.server}/{quote(self.entity)}/{quote(self.project)}"


def connect(settings: Wandb) -> Destination | None:
    """Where runs go, by the study's settings and the user's own for W&B. None if it is disabled."""
    # The client writes its address to its logs, which are in the study's folder.
    refuse_secrets({name: os.environ.get(name) for name in ("WANDB_BASE_URL", "WANDB_APP_URL")})
    client = wandb.setup().settings
    if client.mode == "disabled":
        return None
    server, entity = "", client.entity
    if client.mode not in ("offline", "dryrun"):
        try:
            api = wandb.Api()
            server, entity = client.app_url.rstrip("/"), entity or api.default_entity
        except wandb.errors.UsageError:
            if settings.mode == "online":
                raise InputError("you are not logged in. Run `wandb login`, or set WANDB_API_KEY.") from None
        except wandb.errors.AuthenticationError as error:
            if "did not respond" in str(error):  # The client blames its own service for this.
                raise RunError(f"{client.base_url} does not answer.") from error
            raise InputError(f"{error}. Run `wandb login --relogin`.") from error
    return Destination(server, entity or "", client.project or "tiltlab", settings.weights)


def open_run(destination: Destination, folder: Path, exists: bool, **identity: Any) -> wandb.Run | None:
    """Starts or resumes a run. None if it has been deleted: W&B never takes its id again."""
    try:
        return wandb.init(
            project=destination.project,
            entity=destination.entity or None,
            dir=folder,
            mode="online" if destination.server else "offline",
            # An offline copy holds every row from the first. Synced without `resume`, its rows take the
            # places of those that the server already has; with it they would be appended.
            # Online, `must` finds a deleted run at once, where `allow` retries until it times out.
            resume=("must" if exists else "allow") if destination.server else None,
            settings=wandb.Settings(**SETTINGS, finish_timeout=3600 if destination.weights else 120),
            **identity,
        )
    except wandb.Error as error:
        if "previously created and deleted" in str(error) or (exists and "`resume`" in str(error)):
            return None
        raise


def check_uploads(run: wandb.Run) -> None:
    """When the server refuses an upload, the client only logs it, and the run seems to finish well."""
    for line in Path(run.settings.log_internal).read_text(encoding="utf-8").split("\n")[:-1]:
        if LOST.search(line):
            redact_log(run)
            raise RunError(f"the server refused an upload ({json.loads(line)['msg']})")


def redact_log(run: wandb.Run) -> None:
    """Once it has been read for the last time. It has the signed address of any upload that went wrong."""
    log = Path(run.settings.log_internal)
    write_whole(log, redacted(log.read_text(encoding="utf-8")))
