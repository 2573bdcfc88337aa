"""What counts as a secret, and how text and settings are kept free of one."""

import os
import re
from collections.abc import Iterator
from typing import Any

MASK = "[secret]"
SHORTEST = 6

_VARIABLE = re.compile(r"(^|[_.-])(KEY|KEY_ID|TOKEN|SECRET|PASS(WORD|WD)?|HEADERS)$|API_?KEY", re.I)
# `eos_token` and `answer_key` are not among these.
_NAMES = (
    r"(?:(?:hub|hf|auth|access|api|session|security|secret|private)[_-]?(?:token|key)"
    r"|(?<![\w-])token|secret|password|authorization)"
)
_SETTING = re.compile(rf"{_NAMES}$", re.I)
_ASSIGNED = re.compile(rf"""({_NAMES}["']?\s?[:=]\s?["'\[]*(?:Bearer |Basic )?)[^\s"',&\]]{{8,}}""", re.I)
_ISSUED = re.compile(r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|wandb_v1_\w{20,}|gh[pousr]_\w{20,})")
_RANDOM = re.compile(r"(?=.*\d)[\w+/=.-]{12,}")
_LOGIN = re.compile(
    r"(?<=://)(?:[^\s/@\[]*:(?:(?!\d+/)\S*|[^\s#]*)|[^\s/]+)(?=@)"  # A password may hold a / or a #.
    r"|(?<![\w.-])[\w.-]+:[^\s/@]{1,200}(?=@[\w.-]+[:/])"
)
_PARAMETER = re.compile(r"""([?&][\w-]*(?:key|token|secret|password|sig|signature)=)([^\s&#"']+)""", re.I)
_QUERY = re.compile(r"""(://[^\s?"']*\?)[^\s"']+""")


def without_keys(text: str) -> str:
    """Masks the secrets that this process's environment holds, and nothing else."""
    for key in sorted(_keys(), key=len, reverse=True):
        text = text.replace(key, MASK)
    return text


def redacted(text: str) -> str:
    """For messages and logs, in which masking too much does no harm."""
    text = _ASSIGNED.sub(rf"\1{MASK}", text)
    return _QUERY.sub(rf"\1{MASK}", _without_credentials(text))


def masked(settings: Any, name: str = "") -> Any:
    """A tree of settings with its secrets masked, in its keys too. It is equal to one that has none."""
    match settings:
        case dict():
            return {masked(key): masked(value, str(key)) for key, value in settings.items()}
        case list() | tuple():
            return type(settings)(masked(value, name) for value in settings)
        case str() | int() if _SETTING.search(name) and len(str(settings)) >= SHORTEST:
            return MASK
        case str() if _VARIABLE.search(name) and _RANDOM.fullmatch(settings):
            return MASK
        case str():
            text = _without_credentials(settings)
            return text if " " in text else _QUERY.sub(rf"\1{MASK}", text)  # Prose may cite a page.
    return settings


def _without_credentials(text: str) -> str:
    text = _PARAMETER.sub(rf"\1{MASK}", _LOGIN.sub(MASK, text))
    return without_keys(_ISSUED.sub(MASK, text))


def _keys() -> Iterator[str]:
    for name, value in os.environ.items():
        parts = [login.rpartition(":")[2] for login in _LOGIN.findall(value)] if "@" in value else []
        if "://" in value and "?" in value:
            parts += [key for _, key in _PARAMETER.findall(value)]
        if _VARIABLE.search(name):
            parts += re.findall(r"(\S+)\s*$", value, re.M)  # Of a header, its last word.
        yield from filter(_is_unguessable, parts)


def _is_unguessable(value: str) -> bool:
    """A local server's placeholder, such as `lm-studio`, could be part of an answer or a path."""
    mixed = re.search(r"\d", value) and not value.isdigit()
    return len(value) >= (SHORTEST if mixed else 2 * SHORTEST)
