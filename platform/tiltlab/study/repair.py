"""Writes the user's preferences again, without the rows that an explanation cuts."""

from collections import defaultdict
from pathlib import Path

from tiltlab.config.base import Source
from tiltlab.data.files.copies import copy_without
from tiltlab.data.rows import read_rows
from tiltlab.data.training import read_records


def write_repaired(source: Source, cut: list[int], stem: Path) -> list[Path]:
    """A file for each of the source's. Under a `limit`, they hold just the rows that were drawn."""
    rows, gone = read_rows(source), {*cut, *source.without}
    if source.limit:
        gone |= set(range(len(rows))) - {number for number, _ in read_records(source, "preferences").origins}
    places = defaultdict(set)
    for row in map(rows.__getitem__, gone):
        places[row.path].add(int(row.origin.rpartition(" ")[2]))
    written = []
    for number, name in enumerate(source.path, 1):
        ending, contents = copy_without(name, source, places[name])
        written.append(stem.with_name(stem.name + f"-{number}" * (len(source.path) > 1) + ending))
        written[-1].write_bytes(contents)
    return written
