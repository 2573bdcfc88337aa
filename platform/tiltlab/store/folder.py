"""The study folder. A step is a folder named by its key, and exists only once its marker is written."""

import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from uuid import uuid4

from filelock import FileLock, Timeout

from tiltlab.errors import InputError
from tiltlab.links import LINKS, links, relink
from tiltlab.redaction import masked, redacted
from tiltlab.seals import DRAFT, FINDERS, files_in, seal, write_whole
from tiltlab.store.damage import damaged_files
from tiltlab.store.manifest import FORMAT, Manifest
from tiltlab.wording import listed

if TYPE_CHECKING:
    import pandas as pd

MARKER = "DONE"
LOCK = ".lock"
OWNED = ".tiltlab"
EARLIER = "earlier"
SHARED = "frozen"
REPORT = (
    "report.html",
    "metrics.csv",
    "drift.csv",
    "contrasts.csv",
    "effects.csv",
    "search.csv",
    "forecast.csv",
)
CURE = "Run the study again with the same --out, and that is computed again."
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
    def intact(self) -> Store:
        """`local`, with its damaged steps taken as not done."""
        return _Without(self.root, frozenset(self.local.damage()))

    @cached_property
    def home(self) -> Path:
        """The folder that has its steps. Earlier results share those of the study that replaced them."""
        earlier = self.root.parent.name == EARLIER and (self.root.parents[1] / "study.json").is_file()
        return self.root.parents[1] if earlier else self.root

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
        return path.relative_to(self.root, walk_up=True).as_posix()

    def folder(self, key: str) -> Path:
        return self.home / "steps" / key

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

    @property
    def shared(self) -> Path:
        """The frozen tensors of the study's models, each file once."""
        return self.folder(SHARED)

    def bases(self, key: str) -> set[str]:
        """The keys of the steps whose weights are a part of this one's."""
        targets = links(self.weights(key)).values()
        return {target.parts[-3] for target in targets if target.parent.name != SHARED}

    def dependants(self, keys: Collection[str]) -> set[str]:
        """The keys of the weights that have those of these steps as a part. They may be of earlier results."""
        linking = (file.parents[1].name for file in self.home.glob(f"steps/*/model/{LINKS}"))
        return {key for key in linking if not self.bases(key).isdisjoint(keys)}

    def drop_unshared(self) -> None:
        """Deletes the frozen tensors of no model. Call it only while nothing trains."""
        folders = (file.parent for file in self.home.glob(f"steps/*/model/{LINKS}"))
        used = {target.name for folder in folders for target in links(folder).values()}
        for file in self.inside(self.shared):
            if file.name not in used:
                self.remove(file)

    def inside(self, folder: Path) -> list[Path]:
        return list(folder.glob("*"))

    def states(self, key: str) -> Path:
        """What an unfinished training step resumes from."""
        return self.folder(key) / "resume"

    def fail(self, key: str, cause: str) -> None:
        self.folder(key).mkdir(parents=True, exist_ok=True)
        if self.full:  # Libraries report that in obscure ways, and there is room for an empty file only.
            self.failure_file(key).touch()
        else:
            write_whole(self.failure_file(key), redacted(cause))

    def failure(self, key: str) -> str | None:
        cause = self.read(self.name(self.failure_file(key)))
        return FULL if cause == "" else cause and redacted(cause)

    def failure_file(self, key: str) -> Path:
        return self.folder(key) / "FAILED"

    def activity_file(self, key: str) -> Path:
        """It exists while a step runs, and says how far that is. As a draft, it is never sealed."""
        return self.folder(key) / f"running{DRAFT}"

    def activity(self, key: str) -> str | None:
        with suppress(FileNotFoundError):
            return self.activity_file(key).read_text(encoding="utf-8")
        return None

    @contextmanager
    def running(self, key: str) -> Iterator[Callable[[str], object]]:
        """Gives a function to call with the step's progress."""
        self.folder(key).mkdir(parents=True, exist_ok=True)
        tell = partial(self.write, self.name(self.activity_file(key)))
        tell("")
        try:
            yield tell
        finally:
            self.remove(self.activity_file(key))

    def clear_failure(self, key: str) -> None:
        """A step that was killed has also left word that it runs."""
        for file in filter(Path.exists, (self.failure_file(key), self.activity_file(key))):
            self.remove(file)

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
        weights = self.weights(key)
        # A link is sealed as the file that it stands for, since a copy of the study may lack the link itself.
        targets = {
            weights / name: weights / os.path.relpath(to, weights) for name, to in links(weights).items()
        }
        kept = {targets.get(file, file) for file in (*files, *targets)} - {self.failure_file(key)}
        seal(self.folder(key) / MARKER, sorted(kept))
        self.share(files)
        self.share([self.folder(key) / MARKER])
        self.remove(self.states(key))

    def damage(self, keys: Iterable[str] | None = None) -> dict[str, str]:
        """For each finished step whose files have changed since, a sentence that names them."""
        if keys is None:
            keys = sorted(marker.parent.name for marker in self.home.glob(f"steps/*/{MARKER}"))
        found = {}
        for key in dict.fromkeys(keys):
            folder, weights = self.folder(key), self.weights(key)
            files = damaged_files(folder / MARKER)
            if not self.local.has_weights(key):  # Weights that are gone whole were deleted.
                files = [file for file in files if not file.is_relative_to(weights)]
            if files:
                names = listed(file.relative_to(folder) for file in files)
                found[key] = f"The step {key} is damaged ({names})."
        return found

    def check(self, keys: Iterable[str]) -> None:
        """Before these steps are read."""
        if found := self.damage(keys):
            raise InputError(" ".join([*list(found.values())[:3], CURE]))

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
        if (path := Path(location)).is_relative_to(self.home / "steps"):
            for key in (path.parent.name, *self.bases(path.parent.name)):
                relink(self.weights(key))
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
        if self.home != self.root:
            raise InputError(f"{self} holds earlier results, which are only read. Give --out {self.home}.")
        used = any(not path.name.startswith(FINDERS) for path in self.root.glob("*"))
        if self.manifest_file.exists():
            self.manifest()
        elif self.root.is_file() or (used and not (self.root / OWNED).exists()):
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
                clean = masked(fields["config"]) == fields["config"]  # Version 0.1.0 saved any setting.
                return Manifest.model_validate(fields if clean else masked(fields))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.manifest_file} is not the manifest of a study: {error}\n"
                "If it was damaged, delete it and run the study again."
            ) from None
        raise InputError(
            f"{self} has format {fields['format']}, and this tiltlab reads {FORMAT}. Upgrade it."
        )

    def write(self, name: str, text: str) -> Path:
        """Replaces a file at the top of the folder."""
        return write_whole(self.root / name, text)

    def set_aside(self) -> str:
        """Keeps the manifest and the report in a new folder under `earlier/`, and gives its address."""
        names = (f"{EARLIER}/{number}" for number in count(1))
        name = next(name for name in names if not self.read(f"{name}/study.json"))
        (self.root / name).mkdir(parents=True, exist_ok=True)
        report = [file for file in map(self.root.joinpath, REPORT) if file.exists()]
        self.share([shutil.copyfile(file, self.root / name / file.name) for file in report])
        self.write(f"{name}/study.json", self.manifest().model_dump_json(indent=1))
        for file in report:
            self.remove(file)
        return f"{self}/{name}"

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
        counts = {"rows": len(rows), "tokens": tokens_in(rows), "dropped": dropped}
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

        return {path.stem: pd.read_parquet(path) for path in sorted(self.folder(key).glob("[!.]*.parquet"))}


def tokens_in(rows: list[dict[str, Any]]) -> int:
    return sum(
        len(ids) for row in rows for ids in (row.get("input_ids") or row["prompt"], *row.get("answers", ()))
    )


@dataclass(frozen=True)
class _Without(Store):
    keys: frozenset[str]

    def done(self, key: str) -> bool:
        return key not in self.keys and super().done(key)
