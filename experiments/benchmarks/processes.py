"""What a command, with every process that it starts, or a call, costs in time and memory."""

import contextlib
import gc
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
from timing import row, timed

from tiltlab.cli import app

TILTLAB = Path(sys.executable).with_name("tiltlab")


@dataclass(frozen=True)
class Cost:
    seconds: float
    """Of CPU."""
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.gigabytes * 1000:,.0f} MB"


def command_cost(*words: object) -> tuple[Cost, float]:
    """And its wall time. Ray's processes are not waited for, so they are sampled as they run."""
    start, peak, seconds = time.perf_counter(), 0, Counter[psutil.Process]()
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = psutil.Popen([TILTLAB, *map(str, words)], stdout=sys.stderr, env=environment)
    while command.poll() is None:
        memory = 0
        for process in {command, *command.children(recursive=True), *seconds}:
            with contextlib.suppress(psutil.Error):
                seconds[process] = sum(process.cpu_times()[:2])
                memory += process.memory_full_info().pss
        peak = max(peak, memory)
        time.sleep(1)
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, command.args)
    return Cost(seconds.total(), peak / 1e9), time.perf_counter() - start


def command_here(*words: object) -> None:
    """A command in this process, which leaves out the time to import."""
    if status := app(list(map(str, words)), standalone_mode=False):
        raise SystemExit(status)


def call_cost(call: Callable[[], object]) -> Cost:
    """In a fork, so that the peak of memory, above what the process held before, is this call's own."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def work() -> None:
        gc.freeze()  # Otherwise one collection of the benchmark's own imports outweighs a small call.
        before = psutil.Process().memory_info().rss
        with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):
            seconds, _ = timed(call)
        results.put(Cost(seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e9))

    (fork := context.Process(target=work)).start()
    fork.join()
    if fork.exitcode:
        raise SystemExit(fork.exitcode)
    return results.get()


def growth(work: str, small: Cost, large: Cost) -> None:
    """The row of an input and one ten times as large. A fifth is allowed for noise."""
    time, memory = large.seconds / small.seconds, large.gigabytes / small.gigabytes
    row(
        work,
        str(large),
        f"A tenth of it, {small}",
        f"{time:.1f}×, {memory:.1f}×",
        "12× at most",
        max(time, memory) <= 12,
    )
