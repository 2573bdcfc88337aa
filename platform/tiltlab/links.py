"""The files that a saved model shares with others in its study.

Each is a relative symbolic link, so that transformers reads the folder as it is, wherever the study is moved. A list
beside them lets the links be made again after a copy that drops them, as a bucket does.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tiltlab.errors import InputError
from tiltlab.seals import write_whole

LINKS = "tiltlab_links.json"


def links(folder: Path) -> dict[str, Path]:
    """The name of each link in a step's model → the file that it stands for."""
    try:
        listed = json.loads((folder / LINKS).read_bytes())
    except FileNotFoundError, ValueError:  # A list that is damaged is found by its step's seal.
        return {}
    found = {name: Path(os.path.normpath(folder / target)) for name, target in listed.items()}
    steps = Path(os.path.normpath(folder / "../.."))
    if any(Path(name).name != name or not target.is_relative_to(steps) for name, target in found.items()):
        raise InputError(f"{folder / LINKS} names a file outside its study.")
    return found


def link(folder: Path, targets: Mapping[str, Path]) -> None:
    if targets:
        relative = {name: os.path.relpath(target, folder) for name, target in targets.items()}
        write_whole(folder / LINKS, json.dumps(relative, indent=1))
        relink(folder)


def relink(folder: Path) -> None:
    """Makes those that are missing."""
    for name, target in links(folder).items():
        if not (folder / name).exists():
            with suppress(FileExistsError):  # Another process was quicker.
                (folder / name).symlink_to(os.path.relpath(target, folder))
