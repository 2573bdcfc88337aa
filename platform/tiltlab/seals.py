"""A marker that vouches for a folder: its files are on disk, and these are their sizes."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

DRAFT = ".draft"


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.suffix != DRAFT)


def seal(marker: Path, files: Iterable[Path]) -> None:
    """The files are flushed first, so a machine that goes down never leaves a marker without them."""
    sizes = {}
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
        sizes[path.relative_to(marker.parent).as_posix()] = path.stat().st_size
    write_whole(marker, json.dumps(sizes))


def cut_off(marker: Path) -> list[Path]:
    """The files that are gone, or not of the size that was sealed."""
    try:
        sizes = json.loads(marker.read_bytes() or "{}") if marker.exists() else {}
    except ValueError:
        return [marker]
    sealed = {marker.parent / name: size for name, size in sizes.items()}
    return [path for path, size in sealed.items() if not path.is_file() or path.stat().st_size != size]


def write_whole(path: Path, text: str) -> Path:
    """Replaces a file in one move, so a reader never sees half of it."""
    draft = path.with_name(f".{os.urandom(8).hex()}{DRAFT}")
    try:
        draft.write_text(text, encoding="utf-8")
        return draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
