"""One arm under one seed, as one W&B run."""

import shutil

import wandb
from filelock import FileLock, Timeout

from tiltlab.store.manifest import Run
from tiltlab.study.results import Study
from tiltlab.tracking import attachments, history
from tiltlab.tracking.client import Destination, check_uploads, open_run, redact_log
from tiltlab.tracking.contents import digest, is_complete, progress, run_progress
from tiltlab.tracking.ledger import Ledger
from tiltlab.tracking.process import home


class MirroredRun:
    """With `verify`, it asks the server even when the ledger says that everything was delivered."""

    def __init__(self, study: Study, run: Run, destination: Destination, verify: bool) -> None:
        self.run = run
        self.leads = run == study.manifest.runs[0]
        """The first run also carries what belongs to the whole study."""
        self.busy = False
        """Whether another process was writing it."""
        self._store, self._destination, self._verify = study.store, destination, verify
        self._file = home(study.store.root) / "ledgers" / f"{digest((run.arm, run.seed))}.json"
        self._file.parent.mkdir(exist_ok=True)
        self._lock = FileLock(self._file.with_suffix(".lock"))
        self._client: wandb.Run | None = None
        self._defined: set[str] = set()
        self._mirrored = ""
        self.ledger = Ledger.read(self._file)

    def state(self) -> str:
        """A digest of how far the run has come and where it goes."""
        reached = progress(self._store) if self.leads else run_progress(self._store, self.run)
        # An offline copy names its artifacts' files by their full paths.
        return digest((reached, self._destination, self._destination.server or self._store.root))

    def update(self, study: Study, state: str, finish: bool, reported: bool) -> None:
        """`state` must be taken before `study` is read, or what arrives in between would never be sent."""
        if state != self._mirrored and (self._client or self._open(study, state)):
            self._log(study)
        self._mirrored = state
        if self._client:
            check_uploads(self._client)
            if finish:
                self._finish(study, self._client, reported)

    def _open(self, study: Study, state: str) -> bool:
        """Whether there is something to send, and it is this process's to send."""
        try:  # W&B allows one writer. Publishing leaves a run to the study that is still writing it.
            self._lock.acquire(timeout=0 if self._verify else -1)
        except Timeout:
            self.busy = True
            return False
        self.ledger = Ledger.read(self._file)
        if self.ledger.delivered == state and not self._verify:
            self._lock.release()
            return False
        for copy in home(self._store.root).glob(f"offline-run-*-{self.ledger.id}*"):
            self.ledger.delivered = ""
            self.ledger.write(self._file)
            shutil.rmtree(copy)
        sources = history.sources(self.run)
        if not self.ledger.agrees_with(sources):
            self.ledger = Ledger()
        self.ledger.sources |= sources
        if self.ledger.delivered != state:
            self.ledger.delivered = ""
        while not (client := self._resume(study)):
            self.ledger = Ledger(sources=sources)
        self._client, self._defined = client, set()
        return True

    def _resume(self, study: Study) -> wandb.Run | None:
        """The ledger's run, unless it needs a new id."""
        self.ledger.write(self._file)
        client = open_run(
            self._destination,
            self._store.root,
            exists=self.ledger.project == self._destination.address,
            id=self.ledger.id,
            group=study.manifest.name,
            name=f"{self.run.arm}, seed {self.run.seed}",
            job_type="train" if self.run.stages else "measure",
            config=attachments.config(study.manifest, self.run),
        )
        if client and client.step > len(self.ledger.rows):  # A copy of this folder has added to it.
            client.finish()
            return None
        if client and self._destination.server:
            self.ledger.project = self._destination.address
        return client

    def _log(self, study: Study) -> None:
        client = self._client
        assert client
        self.ledger.add(history.rows(study, self.run))
        self.ledger.write(self._file)
        sent = client.step
        for step, row in enumerate(self.ledger.rows):
            for name in row.values.keys() - self._defined:
                hidden = name == row.axis or name.startswith("checkpoint/") or name.endswith(history.BOUNDS)
                client.define_metric(name, None if name == row.axis else row.axis, hidden=hidden)
                self._defined.add(name)
            if step >= sent:
                client.log(row.values, step=step, commit=True)
        client.summary.update(history.summary(self.ledger.rows))

    def _finish(self, study: Study, client: wandb.Run, reported: bool) -> None:
        if not self.ledger.delivered:
            tables = attachments.run_tables(study, self.run)
            if self.leads:
                tables |= attachments.study_tables(study)
                client.log_artifact(attachments.results(study, client.id, reported))
            for name, rows in tables.items():  # In the summary, a table takes no step and replaces the last.
                client.summary[name] = attachments.as_table(rows)
            if self._destination.weights and (model := attachments.weights(self._store, self.run, client.id)):
                client.log_artifact(model)
        client.finish(exit_code=0 if is_complete(self._store, self.run) else 1)
        check_uploads(client)
        redact_log(client)
        self._client = None
        self.ledger.delivered = self._mirrored
        self.ledger.write(self._file)
        self._lock.release()
