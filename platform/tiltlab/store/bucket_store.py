"""A study in a bucket, laid out like a folder. Each node works in a cache, and the bucket is the truth."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from filelock import FileLock

from tiltlab.errors import InputError
from tiltlab.links import LINKS, links
from tiltlab.redaction import redacted
from tiltlab.seals import files_in
from tiltlab.store.bucket import Bucket, BucketError, Stamp
from tiltlab.store.folder import LOCK, MARKER, OWNED, REPORT, SHARED, Store
from tiltlab.store.lease import leased

if TYPE_CHECKING:
    import pandas as pd

type Role = Literal["command", "reader", "worker"]
"""Each has its own cache, so that catching up with the bucket never overwrites what another is writing."""
LOCAL_ONLY = ("ray/", "wandb/cache/", LOCK)


@dataclass(frozen=True)
class BucketStore(Store):
    bucket: Bucket
    remote: ClassVar[bool] = True

    @classmethod
    def at(cls, uri: str, role: Role) -> BucketStore:
        bucket = Bucket.at(uri)
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tiltlab"
        return cls(cache / hashlib.sha256(str(bucket).encode()).hexdigest()[:16] / role, bucket)

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketStore.at, (str(self), "worker")

    def __str__(self) -> str:
        return str(self.bucket)

    def check_ours(self) -> None:
        try:
            names = replace(self.bucket, attempts=4).listing().keys() - {
                LOCK
            }  # A wrong address is told soon.
        except BucketError as error:
            raise InputError(f"Cannot open {error}") from None
        if names and not names & {OWNED, self.manifest_file.name}:
            raise InputError(f"{self} already exists and is not a study folder. Choose another --out.")

    def catch_up(self) -> None:
        self.check_ours()
        there = self.bucket.listing()
        if not there.keys() - {LOCK}:
            shutil.rmtree(self.root, ignore_errors=True)
        self._prune(self.root / "steps", there)
        for name in REPORT:
            if name not in there:  # It was set aside, and must not be sent again.
                (self.root / name).unlink(missing_ok=True)

        def wanted(name: str) -> bool:
            if name.startswith("steps/"):
                return _light(name)
            here = Stamp.of(self.root / name)  # A command that was killed may not have sent its last changes.
            return not name.startswith(LOCAL_ONLY) and not (here and here.modified > there[name].modified)

        self._download({name: there[name] for name in filter(wanted, there)})

    def sync(self) -> None:
        there = self.bucket.listing()
        self._download({name: there[name] for name in there if name.startswith("steps/") and _light(name)})
        own = {self.name(file): file for file in files_in(self.root) if not file.is_symlink()}
        for name in there.keys() - own.keys():
            # The mirror replaces offline runs. Only the lock's holder is sure to have the present ones.
            if name.startswith("wandb/") and self.root.name == "command":
                self.bucket.call("delete_object", name)
        self.share(
            file
            for name, file in own.items()
            if not name.startswith(("steps/", *LOCAL_ONLY)) and _changed(Stamp.of(file), there.get(name))
        )

    @contextmanager
    def locked(self) -> Iterator[Callable[[], None]]:
        self.check_ours()
        with leased(self.bucket, LOCK) as check:
            self.catch_up()
            if self.manifest_file.exists():
                self.manifest()
            (self.root / "steps").mkdir(parents=True, exist_ok=True)
            self.write(OWNED, "")
            try:
                yield check
            except BaseException:
                with suppress(Exception):  # The log may help, but the first error is the one to tell.
                    check()
                    self.sync()
                raise
            check()
            self.sync()

    def done(self, key: str) -> bool:
        return self.bucket.find("head_object", self.name(self.folder(key) / MARKER)) is not None

    def has_weights(self, key: str) -> bool:
        return any(name.endswith(".safetensors") for name in self._listing(self.weights(key)))

    def fail(self, key: str, cause: str) -> None:
        self.bucket.call(
            "put_object", self.name(self.failure_file(key)), Body="" if self.full else redacted(cause)
        )

    def read(self, name: str) -> str | None:
        found = self.bucket.find("get_object", name)
        return found["Body"].read().decode() if found else None

    def write(self, name: str, text: str) -> Path:
        self.share([file := super().write(name, text)])
        return file

    def remove(self, path: Path) -> None:
        for name in self.bucket.listing(self.name(path)):
            if (self.root / name).is_relative_to(path):
                self.bucket.call("delete_object", name)
        super().remove(path)

    def share(self, files: Iterable[Path]) -> None:
        """Of a link, only the file that it stands for is sent, and only if no node has sent it yet."""
        own = [file for file in files if not file.is_symlink()]
        targets = {target for file in own if file.name == LINKS for target in links(file.parent).values()}
        if frozen := [target for target in targets if target.parent == self.shared]:
            sent = {name: stamp.size for name, stamp in self._listing(self.shared).items()}
            own += [file for file in frozen if sent.get(self.name(file)) != file.stat().st_size]
        with self._turn("upload"):
            self.bucket.upload(map(self.name, own), self.root)

    def inside(self, folder: Path) -> list[Path]:
        return [self.root / name for name in self._listing(folder)]

    def fetch_state(self, key: str) -> None:
        there = self._listing(self.folder(key))
        self._prune(self.states(key), there)
        self._download(there)

    def fetch(self, location: str) -> str:
        path = Path(location)
        if path.parts[-5:-4] != (self.root.parent.name,):
            return location
        self._fetch(weights := self.weights(key := path.parent.name))
        for base in self.bases(key):
            self.fetch(str(self.weights(base)))
        if wanted := set(map(self.name, links(weights).values())):
            self._download(
                {name: stamp for name, stamp in self._listing(self.shared).items() if name in wanted}
            )
        return super().fetch(str(weights))

    def rows(self, key: str) -> list[dict[str, Any]]:
        self._fetch(self.folder(key))
        return super().rows(key)

    def counts(self, key: str) -> dict[str, Any]:
        self._fetch(self.folder(key))
        return super().counts(key)

    def tables(self, key: str) -> dict[str, pd.DataFrame]:
        self._fetch(self.folder(key))
        return super().tables(key)

    def evict(self, keys: Iterable[str]) -> None:
        for key in keys:
            shutil.rmtree(self.folder(key), ignore_errors=True)

    def _listing(self, folder: Path) -> dict[str, Stamp]:
        return self.bucket.listing(f"{self.name(folder)}/")

    def _fetch(self, folder: Path) -> None:
        self._download(self._listing(folder))

    def _download(self, objects: dict[str, Stamp]) -> None:
        """Markers come last, so that the cache too never has one without its files."""
        markers = {name: stamp for name, stamp in objects.items() if Path(name).name == MARKER}
        with self._turn("download"):
            self.bucket.download({name: objects[name] for name in objects.keys() - markers}, self.root)
            self.bucket.download(markers, self.root)

    def _prune(self, folder: Path, there: dict[str, Stamp]) -> None:
        with self._turn("download"):
            for file in files_in(folder):
                if self.name(file) not in there:
                    file.unlink(missing_ok=True)

    def _turn(self, name: str) -> FileLock:
        """The processes of a node take turns, so that each file is copied once."""
        return FileLock(self.root.with_name(f"{self.root.name}-{name}.lock"))


def _changed(here: Stamp | None, there: Stamp | None) -> bool:
    """Whether a file was written here. A mere copy has its object's time, which is in whole seconds."""
    return bool(here and (not there or here.modified % 1 or here.modified > there.modified))


def _light(name: str) -> bool:
    """The list of a model's links counts, as it says what must be kept."""
    path = Path(name)
    return path.name == LINKS or not (path.parts[1] == SHARED or {"model", "resume"} & set(path.parts[2:3]))
