"""Stops a study that can no longer go on, and would otherwise wait for ever."""

import time
from collections.abc import Callable
from math import inf

from tiltlab.errors import InputError, RunError
from tiltlab.runtime.cluster import Fit, Node, fit_to
from tiltlab.store.folder import FULL, Store

SECONDS_BETWEEN_LOOKS = 2
MINUTES_FOR_NEW_NODES = 30


class Watch:
    def __init__(self, store: Store, fit: Fit, nodes: Callable[[], list[Node]]) -> None:
        self.store, self.fit, self.nodes = store, fit, nodes
        self.looked = -inf
        self.fitted = time.monotonic()

    def look(self) -> None:
        if (now := time.monotonic()) < self.looked + SECONDS_BETWEEN_LOOKS:
            return
        self.looked = now
        if self.store.full:
            raise RunError(FULL)
        try:
            if fit_to(self.nodes(), self.fit.resources).on_one_node < self.fit.on_one_node:
                raise InputError("No node holds a trial's workers now. The same command resumes on several.")
            self.fitted = now
        except InputError as error:
            if now > self.fitted + 60 * MINUTES_FOR_NEW_NODES:
                raise RunError(
                    f"Nodes were lost, and none took their place in {MINUTES_FOR_NEW_NODES} minutes. {error}"
                ) from None
