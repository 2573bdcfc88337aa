"""While a study runs, the terminal shows its progress and everything else goes to the log."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryFile
from threading import Event, Thread
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from tiltlab.plan.progress import Work, activities
from tiltlab.redaction import redacted
from tiltlab.store.folder import Store

SECONDS_BETWEEN_LINES = 30
SECONDS_BETWEEN_COPIES = 0.2


@contextmanager
def logged(file: Path) -> Iterator[Console]:
    """Sends this process's output, and its children's, to `file`. The console still reaches the user."""
    with ExitStack() as stack:
        log = stack.enter_context(_redacting(file))
        screen = stack.enter_context(os.fdopen(os.dup(2), "w", encoding="utf-8"))
        console = Console(
            file=screen if sys.stderr is sys.__stderr__ else sys.stderr, markup=False, highlight=False
        )
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(log.fileno(), descriptor)
        stack.enter_context(redirect_stdout(log))
        stack.enter_context(redirect_stderr(log))
        yield console


@contextmanager
def _redacting(file: Path) -> Iterator[IO[str]]:
    """A nameless file whose lines are copied to `file` without their secrets. A pipe could fill, and block."""
    # Left open: libraries keep the stream that they found in their log handlers.
    raw = TemporaryFile("a+", buffering=1, encoding="utf-8")  # noqa: SIM115
    copied = 0

    def copy(last: bool = False) -> None:
        nonlocal copied
        new = os.pread(raw.fileno(), os.fstat(raw.fileno()).st_size - copied, copied)
        lines = new if last else new[: new.rfind(b"\n") + 1]
        copied += len(lines)
        with file.open("a", encoding="utf-8") as log:
            log.write(redacted(lines.decode(errors="replace")))

    try:
        with every(SECONDS_BETWEEN_COPIES, copy):
            yield raw
    finally:
        raw.flush()
        copy(last=True)


@contextmanager
def every(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    """Repeats `action` in the background while the block runs."""
    stop = Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            try:
                action()
            except Exception:
                logging.getLogger(__name__).exception("A background update failed")

    thread = Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def showing_progress(work: list[Work], store: Store, console: Console) -> Iterator[None]:
    """Bars on a terminal; elsewhere, a line now and then."""
    live = console.is_terminal or console.is_jupyter
    columns = (
        TextColumn("{task.description}"),
        BarColumn(20),
        TextColumn("{task.fields[note]}", markup=False, table_column=Column(overflow="fold")),
    )
    bars = Progress(*columns, console=console, disable=not live, redirect_stdout=False, redirect_stderr=False)
    labels = {label: bars.add_task(label, note="") for label in dict.fromkeys(part.label for part in work)}
    overall = bars.add_task("Study", total=1, note="")
    cached = {part: part.steps_done(store) for part in work}
    total = sum(part.cost * (1 - steps / part.steps) for part, steps in cached.items()) or 1
    started, told = time.monotonic(), set[str]()

    def refresh() -> None:
        done = {part: part.steps_done(store) for part in work}
        for part in work:
            if (cause := store.failure(part.key)) and cause not in told:
                told.add(cause)
                console.print(f"{part.label} failed, and the rest goes on: {cause}", soft_wrap=True)
        counts, doing = [], activities(work, store)
        for label, bar in labels.items():
            parts = [part for part in work if part.label == label]
            steps, of = sum(done[part] for part in parts), sum(part.steps for part in parts)
            note = f"{steps}/{of}" + (f" ({doing[label]})" if label in doing else "")
            bars.update(bar, completed=steps, total=of, note=note)
            counts.append(f"{label} {note}")
        share = sum(part.cost * (done[part] - cached[part]) / part.steps for part in work) / total
        left = _time_left(time.monotonic() - started, share)
        bars.update(overall, completed=share, note=left)
        if not live:
            console.print(" · ".join([*counts, left]), soft_wrap=True)

    if live:
        refresh()
    with bars, every(1 if live else SECONDS_BETWEEN_LINES, refresh):
        yield
        refresh()


def _time_left(elapsed: float, share: float) -> str:
    if share > 0.9999:
        return f"took {duration(elapsed)}"
    return (
        f"about {duration(elapsed * (1 - share) / share)} left"
        if share > 0.01
        else f"{duration(elapsed)} so far"
    )


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
