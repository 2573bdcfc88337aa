"""What all settings share: strict keys, and one way to name data."""

import re
from pathlib import Path
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from tiltlab.errors import InputError, suggest

HUB_NAME = re.compile(r"(?P<id>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>\S+))?")


def optional(default: Any = None) -> Any:
    """A field that is left out of step keys and of the saved config while it is not in use."""
    return Field(default, exclude_if=lambda value: value == default)


class Settings(BaseModel):
    """A frozen block of settings that refuses unknown keys. Each field's docstring documents it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key, value in given.items():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
            if isinstance(default := cls.model_fields[key].default, Source) and isinstance(value, dict):
                # `data.limit=10` alone keeps the bundled set.
                given = given | {key: {"path": default.path} | value}
        return given

    @field_validator("*", mode="wrap")
    @classmethod
    def _no_flag_for_a_number(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        if _flag_became_number(given, value := validate(given)):
            raise ValueError("this takes a number, and YAML reads yes, no, on and off as true or false.")
        return value


def _flag_became_number(given: Any, value: Any) -> bool:
    if isinstance(given, dict) and isinstance(value, dict):
        given, value = list(given.values()), list(value.values())
    if isinstance(given, list | tuple) and isinstance(value, list | tuple):
        return any(map(_flag_became_number, given, value, strict=False))
    return isinstance(given, bool) and type(value) in (int, float)


class Source(Settings):
    """Where rows come from. A bare string, or a list of strings, stands for `path`."""

    path: tuple[str, ...] = Field(min_length=1, examples=["rows.jsonl"])
    """Files that are read as one table, a Hub data set as `id[@revision]`, or the name of a bundled set. A
    Hub set follows its main branch unless a revision is named, and a gated one needs `HF_TOKEN` or
    `hf auth login`.
    """
    subset: str | None = None
    """The configuration of a Hub data set."""
    split: str = "train"
    """The split of a Hub data set."""
    columns: dict[str, str | tuple[str, ...]] = {}
    """The name tiltlab expects → the name in the file; and `unused` → the columns to pass over."""
    limit: PositiveInt | None = None
    """Keep at most this many records, drawn at random and the same every time."""
    without: tuple[NonNegativeInt, ...] = optional(())
    """Training data: rows to leave out after `limit`, by their numbers from 0."""

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str | Path | list | tuple) else given

    @field_validator("path", mode="before")
    @classmethod
    def _located(cls, given: Any, info: ValidationInfo) -> Any:
        folder = (info.context or {}).get("data_dir", Path())
        paths = given if isinstance(given, list | tuple) else [given]
        return [locate(str(path), folder) if isinstance(path, str | Path) else path for path in paths]

    @field_validator("columns", mode="before")
    @classmethod
    def _named_columns(cls, given: Any) -> Any:
        for ours, theirs in given.items() if isinstance(given, dict) else ():
            for name in theirs if ours == "unused" and isinstance(theirs, list | tuple) else [theirs]:
                if not isinstance(name, str):
                    raise ValueError(f"`{ours}` takes a column's name, not {name!r}. Put the name in quotes.")
        return given

    @classmethod
    def of(cls, path: str | Path | list[str] | list[Path], **settings: Any) -> Source:
        return cls.model_validate({"path": path, **settings})

    @property
    def name(self) -> str:
        """A short name for tables: the first file's, without folder or extension."""
        on_hub = HUB_NAME.fullmatch(self.path[0])
        return Path(on_hub["id"] if on_hub else self.path[0]).name.partition(".")[0]

    @property
    def mapping(self) -> dict[str, str]:
        """`columns` without `unused`."""
        return {ours: str(theirs) for ours, theirs in self.columns.items() if ours != "unused"}

    @property
    def unused(self) -> tuple[str, ...]:
        names = self.columns.get("unused", ())
        return (names,) if isinstance(names, str) else names


def locate(name: str, folder: Path) -> str:
    """The absolute path of `name` in `folder` or the working directory; `name` itself if it is in neither."""
    path = Path(name).expanduser()
    found = {place.resolve() for place in (folder / path, path) if place.exists()}
    if len(found) > 1:
        raise InputError(f"{name!r} could be {' or '.join(sorted(map(str, found)))}. Give the full path.")
    return str(found.pop()) if found else name
