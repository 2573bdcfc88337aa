"""The errors that users see."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from tiltlab.redaction import masked, redacted


class _Redacted(Exception):
    """A message may quote a value, or another library's error."""

    def __init__(self, message: object = "") -> None:
        super().__init__(redacted(str(message)))


class InputError(_Redacted, ValueError):
    """A config, file or model that cannot be used. The message names the cause; the exit status is 2."""


class RunError(_Redacted, RuntimeError):
    """Work that started and failed. The exit status is 1."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all."""
    known = sorted(choices)
    nearest = get_close_matches(word, known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."


def refuse_secrets(settings: dict[str, Any], under: str = "") -> None:
    """Settings are saved, shown and sent to W&B, whether or not they are used."""
    for key, value in settings.items():
        if masked({key: value}) == {key: value}:
            continue
        if isinstance(value, dict):
            refuse_secrets(value, f"{under}{masked(key)}.")
        raise InputError(
            f"`{under}{masked(key)}` holds a key, or an address with a login or a query. "
            "Leave that out, and give any key in an environment variable."
        )


def cause_of(error: BaseException) -> str:
    """An error in a line or two, from under Ray's wrappers."""
    while isinstance(inner := getattr(error, "cause", None), BaseException):
        error = inner
    message = " ".join(redacted(str(error)).split())[:300]
    return message if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {message}"
