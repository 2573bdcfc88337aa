"""A lock in a bucket: an object that its holder keeps rewriting, on condition that no one else has."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread
from uuid import uuid4

from tiltlab.errors import InputError, RunError
from tiltlab.store.bucket import Bucket, BucketError

RENEW_SECONDS = 5.0
LAPSE_SECONDS = 60.0
LOST_A_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


class _Lease:
    def __init__(self, bucket: Bucket, name: str) -> None:
        self.bucket, self.name = bucket, name
        self.holder = uuid4().hex
        self.lost = False

    def take(self) -> None:
        """A lock that is there already is watched. If no one renews it, its holder has died."""
        first, deadline = self._read(), time.monotonic() + LAPSE_SECONDS
        found = first
        while found and found == first and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 5)
            found = self._read()
        if (found and found != first) or not self._write(found and found[1]):
            raise InputError(f"Another tiltlab command is working in {self.bucket}.")

    def renew(self) -> None:
        found = self._read()
        self.lost = not (found and found[0] == self.holder and self._write(found[1]))

    def release(self) -> None:
        if (found := self._read()) and found[0] == self.holder:
            self.bucket.call("delete_object", self.name)

    def check(self) -> None:
        if self.lost:
            raise RunError(f"Another tiltlab command took over {self.bucket} while it was out of reach.")

    def _read(self) -> tuple[str, str] | None:
        """The holder, and the version."""
        found = self.bucket.find("get_object", self.name)
        return (found["Body"].read().decode().partition(" ")[0], found["ETag"]) if found else None

    def _write(self, version: str | None) -> bool:
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            self.bucket.call("put_object", self.name, Body=f"{self.holder} {uuid4().hex}", **condition)
        except BucketError as error:
            if error.code not in LOST_A_RACE:
                raise
            return bool((found := self._read()) and found[0] == self.holder)  # A retry can lose to itself.
        return True


@contextmanager
def leased(bucket: Bucket, name: str) -> Iterator[Callable[[], None]]:
    """Gives a function that raises once the lock has been lost."""
    lease, stop = _Lease(bucket, name), Event()
    lease.take()

    def keep() -> None:
        while not lease.lost and not stop.wait(RENEW_SECONDS):
            with suppress(Exception):  # After an outage, the next renewal finds out who holds it.
                lease.renew()

    thread = Thread(target=keep, daemon=True)
    thread.start()
    try:
        yield lease.check
    finally:
        stop.set()
        thread.join()
        with suppress(BucketError):  # It lapses.
            lease.release()
