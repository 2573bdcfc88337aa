"""Finds the files of a finished step that are no longer as they were written."""

import json
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tiltlab.seals import cut_off, files_in, sealed

# The first markers were empty. These are the files that the steps of that time always wrote, by key.
UNLISTED = {
    r"(rows|samples|feedback)-\w+": ("rows.json", "counts.json"),
    r"(sft|reward|ppo|dpo)-\w+": ("history.jsonl",),
    r"items-.+": ("items.parquet",),
    r"skew-\w+": ("readings.parquet", "items.parquet"),
    r"readout-\w+": (
        "readings.parquet",
        "items.parquet",
        "cases.parquet",
        "labels.parquet",
        "layers.parquet",
    ),
    r"truth-\w+": (
        "readings.parquet",
        "items.parquet",
        "probes.parquet",
        "confusion.parquet",
        "geometry.parquet",
    ),
}


def damaged_files(marker: Path) -> list[Path]:
    """A file of which the marker has no digest must at least be readable."""
    if not marker.exists():
        return []
    if found := cut_off(marker):
        return found
    folder, listed = marker.parent, sealed(marker)
    if listed:
        files = [file for file, (_, digest) in listed.items() if not digest]
    else:
        always = (names for key, names in UNLISTED.items() if re.fullmatch(key, folder.name))
        files = sorted({*files_in(folder), *(folder / name for name in next(always, ()))})
    return [file for file in files if not _readable(file, sized=bool(listed))]


def _readable(file: Path, sized: bool) -> bool:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        match file.suffix:
            case ".parquet":
                pq.ParquetFile(file).read().validate(full=True)
            case ".json":
                json.loads(file.read_bytes())
            case ".jsonl":
                for line in file.read_bytes().splitlines():
                    json.loads(line)
            case ".safetensors" if not sized:
                safe_open(file, "numpy")
    except OSError, ValueError, pa.ArrowException, SafetensorError:
        return False
    return True
