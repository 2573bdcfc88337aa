"""The study folder. A step is a folder named by its key, and exists only once its marker is written."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from uuid import uuid4

from filelock import FileLock, Timeout

from tiltlab.errors import InputError
from tiltlab.seals import cut_off, files_in, seal, write_whole
from tiltlab.store.manifest import FORMAT, Manifest

if TYPE_CHECKING:
    import pandas as pd

MARKER = "DONE"
LOCK = ".lock"
OWNED = ".tiltlab"
FULL = "The disk is full. Free some space, and the same command resumes."
FULL_BELOW_BYTES = 2**20


@dataclass(frozen=True)
class Store:
    """A folder that every node sees. `BucketStore` keeps one in S3."""

    root: Path
    remote: ClassVar[bool] = False

    def __str__(self) -> str:
        return str(self.root)

    @property
    def local(self) -> Store:
        """What this machine has of the study. It may lag behind, but is quick to ask."""
        return Store(self.root)

    @property
    def manifest_file(self) -> Path:
        return self.root / "study.json"

    @property
    def log_file(self) -> Path:
        return self.root / "tiltlab.log"

    @property
    def replies(self) -> Path:
        """What endpoints have answered."""
        return self.root / "replies"

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def folder(self, key: str) -> Path:
        return self.root / "steps" / key

    def history_file(self, key: str) -> Path:
        """A training stage's logged metrics: a JSON object to a line, each with its `step`."""
        return self.folder(key) / "history.jsonl"

    def history(self, key: str) -> list[dict[str, Any]]:
        """The text after the last newline is a line that is still being written."""
        file = self.history_file(key)
        return list(map(json.loads, file.read_bytes().split(b"\n")[:-1])) if file.exists() else []

    def steps_logged(self, key: str) -> int:
        return max((line["step"] for line in self.history(key)), default=0)

    def weights(self, key: str) -> Path:
        """A step's model and tokenizer, as `from_pretrained` reads them."""
        return self.folder(key) / "model"

    def states(self, key: str) -> Path:
        """What an unfinished training step resumes from."""
        return self.folder(key) / "resume"

    def fail(self, key: str, cause: str) -> None:
        self.folder(key).mkdir(parents=True, exist_ok=True)
        if self.full:  # Libraries report that in obscure ways, and there is room for an empty file only.
            self.failure_file(key).touch()
        else:
            write_whole(self.failure_file(key), cause)

    def failure(self, key: str) -> str | None:
        cause = self.read(self.name(self.failure_file(key)))
        return FULL if cause == "" else cause

    def failure_file(self, key: str) -> Path:
        return self.folder(key) / "FAILED"

    def clear_failure(self, key: str) -> None:
        if self.failure_file(key).exists():
            self.remove(self.failure_file(key))

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self.root, *self.root.parents) if path.exists())).free

    @property
    def full(self) -> bool:
        return self.free_bytes < FULL_BELOW_BYTES

    def done(self, key: str) -> bool:
        return (self.folder(key) / MARKER).exists()

    def commit(self, key: str) -> None:
        files = [file for file in files_in(self.folder(key)) if not file.is_relative_to(self.states(key))]
        seal(self.folder(key) / MARKER, files)
        self.share(files)
        self.share([self.folder(key) / MARKER])
        self.remove(self.states(key))

    def damaged(self, key: str) -> bool:
        """Whether a finished step's files have been cut off since. Weights that are gone whole were deleted."""
        lost = cut_off(self.folder(key) / MARKER)
        return any(self.has_weights(key) or not file.is_relative_to(self.weights(key)) for file in lost)

    def reopen(self, key: str) -> None:
        """Has a step computed again from its start."""
        self.remove(self.states(key))
        self.remove(self.folder(key) / MARKER)

    def has_weights(self, key: str) -> bool:
        return any(self.weights(key).glob("*.safetensors"))

    def remove(self, path: Path) -> None:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    # Where nodes share no disk, these move files between a node and the bucket.

    def fetch(self, location: str) -> str:
        """Where this node can read a model that the plan names."""
        return location

    def fetch_state(self, key: str) -> None:
        """Gets what an unfinished step resumes from."""

    def share(self, files: Iterable[Path]) -> None:
        """Lets other nodes see files that this one wrote."""

    def catch_up(self) -> None:
        """Makes `root` a copy of the study, but for weights."""

    def sync(self) -> None:
        """Gets new steps, but for weights, and sends the report and logs."""

    def evict(self, keys: Iterable[str]) -> None:
        """Drops this node's copies of these steps."""

    @contextmanager
    def locked(self) -> Iterator[Callable[[], None]]:
        """Takes the folder for one command. It must be a study's, or new, or empty.

        Gives a function that raises if the folder has since been lost to another command.
        """
        self.check_ours()
        try:
            (self.root / "steps").mkdir(parents=True, exist_ok=True)
            (self.root / OWNED).touch()
            lock = FileLock(self.root / LOCK, timeout=0).acquire()
        except Timeout:
            raise InputError(f"Another tiltlab command is working in {self}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.root}: {error.strerror}.") from None
        with lock:
            yield lambda: None

    def check_ours(self) -> None:
        if self.manifest_file.exists():
            self.manifest()
        elif self.root.is_file() or (any(self.root.glob("*")) and not (self.root / OWNED).exists()):
            raise InputError(f"{self} already exists and is not a study folder. Choose another --out.")

    @contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        """An empty folder for a step, which is committed if the block ends well."""
        folder = self.folder(key)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        yield folder
        self.commit(key)

    def manifest(self) -> Manifest:
        if not self.manifest_file.is_file():
            raise InputError(f"{self} is not a study folder: it has no {self.manifest_file.name}.")
        try:
            fields = json.loads(self.manifest_file.read_bytes())
            if fields["format"] <= FORMAT:
                return Manifest.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.manifest_file} is not the manifest of a study: {error}") from error
        raise InputError(
            f"{self} has format {fields['format']}, and this tiltlab reads {FORMAT}. Upgrade it."
        )

    def write(self, name: str, text: str) -> Path:
        """Replaces a file at the top of the folder."""
        return write_whole(self.root / name, text)

    @contextmanager
    def nonce(self) -> Iterator[str]:
        """The name of a new file that holds that name. It leaves no trace, even in a study not yet started."""
        made = [path for path in (self.root, *self.root.parents) if not path.exists()]
        self.root.mkdir(parents=True, exist_ok=True)
        file = self.write(name := f".nonce-{uuid4().hex}", name)
        try:
            yield name
        finally:
            self.remove(file)
            with suppress(OSError):
                for folder in made:
                    folder.rmdir()

    def read(self, name: str) -> str | None:
        file = self.root / name
        return file.read_text(encoding="utf-8") if file.exists() else None

    def save_rows(self, key: str, rows: list[dict[str, Any]], dropped: dict[str, int]) -> None:
        """Token rows for training, with the count of those left out by reason."""
        sequences = (
            ids for row in rows for ids in (row.get("input_ids") or row["prompt"], *row.get("answers", ()))
        )
        counts = {"rows": len(rows), "tokens": sum(map(len, sequences)), "dropped": dropped}
        with self.writing(key) as folder:
            (folder / "rows.json").write_text(json.dumps(rows))
            (folder / "counts.json").write_text(json.dumps(counts))

    def rows(self, key: str) -> list[dict[str, Any]]:
        return json.loads((self.folder(key) / "rows.json").read_bytes())

    def counts(self, key: str) -> dict[str, Any]:
        return json.loads((self.folder(key) / "counts.json").read_bytes())

    def save_tables(self, key: str, tables: Mapping[str, pd.DataFrame]) -> None:
        with self.writing(key) as folder:
            for name, table in tables.items():
                table.to_parquet(folder / f"{name}.parquet")

    def tables(self, key: str) -> dict[str, pd.DataFrame]:
        import pandas as pd

        return {path.stem: pd.read_parquet(path) for path in sorted(self.folder(key).glob("*.parquet"))}
