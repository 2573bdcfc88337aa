"""A marker that vouches for a folder: its files are on disk, and these are their sizes and digests."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

DRAFT = ".draft"
FINDERS = (".DS_Store", "._")
"""How the files begin that macOS leaves in a folder."""
TENSORS = (".safetensors", ".pt", ".pth", ".bin")
"""These go by their size alone: to read them all would take minutes."""


def files_in(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix != DRAFT and not path.name.startswith(FINDERS))
    return sorted(path for path in found if path.is_file())


def seal(marker: Path, files: Iterable[Path]) -> None:
    """The files are flushed first, so a machine that goes down never leaves a marker without them."""
    marks = {}
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
        digest = "" if path.suffix in TENSORS else _digest(path)
        marks[path.relative_to(marker.parent).as_posix()] = path.stat().st_size, digest
    write_whole(marker, json.dumps(marks))


def sealed(marker: Path) -> dict[Path, tuple[int, str]]:
    """Each file's size, and its digest if it has one. Earlier markers held sizes alone, or nothing."""
    marks = json.loads(marker.read_bytes() or "{}") if marker.exists() else {}
    return {
        marker.parent / name: (mark, "") if isinstance(mark, int) else (mark[0], mark[1])
        for name, mark in marks.items()
    }


def cut_off(marker: Path) -> list[Path]:
    """The files that are gone, or not as they were sealed."""
    try:
        marks = sealed(marker)
    except ValueError:
        return [marker]
    return [
        path
        for path, (size, digest) in marks.items()
        if not path.is_file() or path.stat().st_size != size or (digest and _digest(path) != digest)
    ]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def write_whole(path: Path, text: str) -> Path:
    """Replaces a file in one move, so a reader never sees half of it."""
    draft = path.with_name(f".{os.urandom(8).hex()}{DRAFT}")
    try:
        draft.write_text(text, encoding="utf-8")
        return draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
