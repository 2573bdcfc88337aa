"""The records in a table file, as people save it, or in a Hub data set."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection
from pathlib import Path
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

import pyarrow.parquet as pq

from tiltlab.config.base import HUB_NAME, Source
from tiltlab.data.files.cells import Numbered, column_name, numbered
from tiltlab.data.files.grids import delimited, records_under_header
from tiltlab.data.files.hub import hub_records, with_class_names
from tiltlab.data.files.workbook import first_sheet
from tiltlab.errors import InputError

MAX_FILE_BYTES = 4 * 2**30
SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
LONE_COLUMNS = frozenset({"prompt", "instruction", "question", "query", "input", "messages", "conversations"})
"""Those that can be all that a file has."""


def records_in(name: str, source: Source) -> Numbered:
    path = Path(name)
    suffix = suffix_of(name)
    if not path.is_file():
        if not (path.is_dir() or (suffix not in SUFFIXES and HUB_NAME.fullmatch(name))):
            raise InputError(f"{name}: no such file.")
        yield from hub_records(name, source)
        return
    if suffix not in SUFFIXES:
        raise InputError(f"{name}: cannot read {suffix or 'such'} files. Use {', '.join(SUFFIXES)}.")
    try:
        yield from _parsed(contents_of(path), suffix, lone_columns(source))
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8."
        ) from None
    except (
        ValueError,
        OSError,
        EOFError,
        csv.Error,
        BadZipFile,
        ParseError,
        zlib.error,
        RecursionError,
    ) as error:
        raise InputError(f"{name}: {error}") from None


def suffix_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def lone_columns(source: Source) -> frozenset[str]:
    return LONE_COLUMNS.union(map(column_name, source.mapping.values()))


def _parsed(raw: bytes, suffix: str, lone: Collection[str]) -> Numbered:
    match suffix:
        case ".parquet":
            return _parquet(raw)
        case ".xlsx":
            _check_size(sum(part.file_size for part in ZipFile(io.BytesIO(raw)).infolist()))
            return records_under_header(first_sheet(raw), lone)
        case ".csv" | ".tsv":
            return records_under_header(delimited(decoded_text(raw), lone), lone)
    text = decoded_text(raw)
    return numbered(json.loads(text)) if re.match(r"\s*\[", text) else _json_lines(text.split("\n"))


def contents_of(path: Path) -> bytes:
    _check_size(path.stat().st_size)
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    with gzip.open(path) as file:
        _check_size(file.seek(MAX_FILE_BYTES + 1))  # It stops at the end, and keeps nothing in memory.
        file.rewind()
        return file.read()


def _check_size(unpacked: int) -> None:
    if unpacked > MAX_FILE_BYTES:
        raise ValueError(
            f"it holds more than {MAX_FILE_BYTES / 2**30:g} GiB, the limit for one file. Give a sample of it."
        )


def decoded_text(raw: bytes) -> str:
    """A code fence around it all, as pasted from a chat, becomes blank lines."""
    text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] if fenced else text


def _json_lines(lines: list[str]) -> Numbered:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not JSON ({error.msg}, column {error.colno}).") from None


def _parquet(raw: bytes) -> Numbered:
    file = pq.ParquetFile(io.BytesIO(raw))
    _check_size(sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)))
    table = file.read()
    if b"huggingface" not in (table.schema.metadata or {}):
        return numbered(table.to_pylist())
    from datasets import Dataset

    return with_class_names(Dataset(table, fingerprint="unhashed"))
