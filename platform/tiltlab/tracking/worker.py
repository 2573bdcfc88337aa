"""The process that runs the W&B client. Orders come on its input, and it answers once, when it ends.

It never repairs a failure: it reports it and ends, and the next worker goes on from the ledgers.
"""

import os
import shlex
import sys
import traceback
from collections import Counter
from pathlib import Path
from urllib.parse import quote

from tiltlab.errors import InputError
from tiltlab.redaction import redacted
from tiltlab.store.manifest import Run
from tiltlab.study.results import Study
from tiltlab.tracking.client import connect
from tiltlab.tracking.contents import WITHHELD, is_complete, step_keys
from tiltlab.tracking.process import CONCLUDE, FINISH, Outcome, Request, home
from tiltlab.tracking.runs import MirroredRun


def serve(request: Request) -> str:
    if not (destination := connect(request.settings)):
        return ""
    study = _without_causes(request.folder)
    runs = [MirroredRun(study, run, destination, verify=request.report) for run in study.manifest.runs]
    users = Counter(step for run in study.manifest.runs for step in set(step_keys(run)))
    last = False
    while not last:
        orders = os.read(sys.stdin.fileno(), 2**16)
        # With no orders, the study's process has died.
        last = not orders or FINISH in orders or CONCLUDE in orders
        reported = CONCLUDE in orders or (request.folder / "report.html").exists()
        seen = [(each, is_complete(study.store, each.run), each.state()) for each in runs]
        study = _without_causes(request.folder)
        for each, complete, state in seen:
            if last or complete or each.leads or _has_begun(study, each.run, users):
                each.update(study, state, finish=last or (complete and not each.leads), reported=reported)
    if not destination.server:
        command = shlex.join(["wandb", "sync", str(home(request.folder))])
        return f"W&B runs are saved offline. To upload them, log in and run: {command}"
    message = f"W&B runs: {destination.address}/groups/{quote(study.manifest.name, safe='')}"
    if request.report:
        from tiltlab.tracking.report import publish_report  # Slow to import, and rarely needed.

        message += "\n" + publish_report(study, [each.ledger for each in runs], destination, request.share)
    if any(each.busy for each in runs):
        message += "\nThe study is still writing some of its runs. Publish again when it has ended."
    return message


def _without_causes(folder: Path) -> Study:
    study = Study(folder)
    study.failures = study.failures.assign(cause=WITHHELD)
    return study


def _has_begun(study: Study, run: Run, users: Counter[str]) -> bool:
    """A shared base model gives every run a reading at once, which is no reason to open them all."""
    return any(users[step] == 1 and study.store.folder(step).exists() for step in step_keys(run))


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    try:
        outcome = Outcome(status="done", message=serve(Request.model_validate_json(sys.argv[1])))
    except Exception as error:
        print(redacted(traceback.format_exc()), file=sys.stderr, flush=True)
        cause = " ".join(redacted(str(error)).split()) or type(error).__name__
        outcome = Outcome(status="refused" if isinstance(error, InputError) else "failed", message=cause)
    try:
        print(outcome.model_dump_json(), file=answers, flush=True)
    finally:
        if outcome.status != "done":
            os._exit(1)  # A normal exit would wait for each open run to reach the server.


if __name__ == "__main__":
    main()
