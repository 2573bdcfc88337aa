"""Stops a study that can no longer go on, and would otherwise wait for ever."""

import time
from collections.abc import Callable
from math import inf

from tiltlab.config.resources import Resources
from tiltlab.errors import InputError, RunError
from tiltlab.runtime.cluster import fit_to
from tiltlab.store.folder import FULL, Store

SECONDS_BETWEEN_LOOKS = 2
MINUTES_FOR_NEW_NODES = 30


class Watch:
    def __init__(
        self, store: Store, resources: Resources, nodes: Callable[[], list[dict[str, float]]]
    ) -> None:
        self.store, self.resources, self.nodes = store, resources, nodes
        self.looked = -inf
        self.fitted = time.monotonic()

    def look(self) -> None:
        if (now := time.monotonic()) < self.looked + SECONDS_BETWEEN_LOOKS:
            return
        self.looked = now
        if self.store.full:
            raise RunError(FULL)
        try:
            fit_to(self.nodes(), self.resources)
            self.fitted = now
        except InputError as error:
            if now > self.fitted + 60 * MINUTES_FOR_NEW_NODES:
                raise RunError(
                    f"Nodes were lost, and none took their place in {MINUTES_FOR_NEW_NODES} minutes. {error}"
                ) from None
