"""A prefix in S3, or in a store like it, and the copying of files between it and a folder."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tiltlab.redaction import redacted

TRANSFERS = 8


class BucketError(OSError):
    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(redacted(message))
        self.code = code


class Stamp(NamedTuple):
    """A local copy is given its object's time, so equal stamps mean that there is nothing to copy."""

    modified: float
    size: int

    @classmethod
    def of(cls, file: Path) -> Stamp | None:
        return cls(file.stat().st_mtime, file.stat().st_size) if file.is_file() else None


@dataclass(frozen=True)
class Bucket:
    """Keys, region and endpoint come from each node's own AWS settings, and so never travel with a study."""

    name: str
    prefix: str
    """Empty, or ending in a slash."""
    attempts: int = 10
    """The waits between them double, and come to about four minutes."""

    @classmethod
    def at(cls, uri: str) -> Bucket:
        name, *folders = uri.partition("://")[2].split("/")
        return cls(name, "".join(f"{folder}/" for folder in folders if folder))

    def __str__(self) -> str:
        return f"s3://{self.name}/{self.prefix}".rstrip("/")

    @cached_property
    def client(self) -> Any:
        # In the standard mode all threads share 35 retries, which an outage uses up within a second.
        retries = {"mode": "legacy", "total_max_attempts": self.attempts}
        config = Config(retries=retries, connect_timeout=10, max_pool_connections=10 * TRANSFERS)
        with self._translated():
            return boto3.Session().client("s3", config=config)

    def call(self, operation: str, name: str, **options: Any) -> dict[str, Any]:
        with self._translated():
            return getattr(self.client, operation)(Bucket=self.name, Key=self.prefix + name, **options)

    def find(self, operation: str, name: str) -> dict[str, Any] | None:
        """`call`, for an object that may not exist."""
        try:
            return self.call(operation, name)
        except BucketError as error:
            if error.code in ("404", "NoSuchKey"):
                return None
            raise

    def listing(self, start: str = "") -> dict[str, Stamp]:
        """The objects whose names begin with `start`, but for any that would be written outside a folder."""
        with self._translated():
            pages = self.client.get_paginator("list_objects_v2").paginate(
                Bucket=self.name, Prefix=self.prefix + start
            )
            found = {
                item["Key"].removeprefix(self.prefix): Stamp(
                    int(item["LastModified"].timestamp()), item["Size"]
                )
                for page in pages
                for item in page.get("Contents", ())
            }
        return {name: stamp for name, stamp in found.items() if not {"", ".", ".."} & set(name.split("/"))}

    def download(self, objects: dict[str, Stamp], root: Path) -> None:
        def one(name: str) -> None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                with self._translated():
                    self.client.download_file(self.name, self.prefix + name, str(root / name))
            except BucketError as error:
                if error.code not in ("404", "NoSuchKey"):  # It was removed after the listing.
                    raise
            else:
                os.utime(root / name, (objects[name].modified,) * 2)

        with ThreadPoolExecutor(TRANSFERS) as threads:
            list(threads.map(one, [name for name in objects if Stamp.of(root / name) != objects[name]]))

    def upload(self, names: Iterable[str], root: Path) -> None:
        def one(name: str) -> None:
            before = Stamp.of(root / name)
            if before in (None, self._stamp(name)):
                return
            with self._translated():
                self.client.upload_file(str(root / name), self.name, self.prefix + name)
            if (stamp := self._stamp(name)) and Stamp.of(root / name) == before:
                os.utime(root / name, (stamp.modified,) * 2)

        with ThreadPoolExecutor(TRANSFERS) as threads:
            list(threads.map(one, names))

    def _stamp(self, name: str) -> Stamp | None:
        found = self.find("head_object", name)
        return Stamp(int(found["LastModified"].timestamp()), found["ContentLength"]) if found else None

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            raise BucketError(f"{self}: {error}", error.response["Error"].get("Code", "")) from None
        except (BotoCoreError, Boto3Error) as error:
            raise BucketError(f"{self}: {error}") from None
