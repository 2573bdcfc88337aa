"""Finds a model and tells it apart from every other, without loading it."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiltlab.config.base import locate
from tiltlab.errors import InputError
from tiltlab.lm.endpoint import Endpoint

TINY = "tiny"
TINY_LAYERS = 2
MODEL_FILES = ("*.json", "*.safetensors", "*.jinja", "*.model", "merges.txt")


@dataclass(frozen=True)
class Model:
    name: str
    location: str
    """A folder, a Hub `id@commit`, an endpoint's address, or `tiny`."""
    fingerprint: str
    step: int | None = None
    """The trainer's step, for a `checkpoint-N`."""


def is_endpoint(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def adapter_base(folder: Path) -> str | None:
    """The model under the LoRA adapter in `folder`, if that is what it holds."""
    file = folder / "adapter_config.json"
    return json.loads(file.read_bytes())["base_model_name_or_path"] if file.is_file() else None


def find_models(name: str, data_dir: Path) -> list[Model]:
    """The model called `name`, or each `checkpoint-N` of a trainer's folder in order."""
    if is_endpoint(name):
        address = str(Endpoint(name, Path()))  # It refuses an address that holds a secret.
        return [Model(address, address, address)]
    folder = Path(locate(name, data_dir))
    numbered = {
        int(match[1]): child
        for child in (folder.iterdir() if folder.is_dir() else ())
        if (match := re.fullmatch(r"checkpoint-(\d+)", child.name))
    }
    if not numbered:
        return [find_model(name, data_dir)]
    return [
        saved_model(str(Path(name) / child.name), child, step) for step, child in sorted(numbered.items())
    ]


def saved_model(name: str, folder: Path, step: int | None = None) -> Model:
    return Model(name, str(folder), _folder_fingerprint(folder), step)


def find_model(name: str, data_dir: Path) -> Model:
    """A Hub model is downloaded, and pinned to its commit."""
    if name == TINY:
        return Model(name, TINY, "tiny-1")
    if is_endpoint(name):
        raise InputError("An endpoint can be measured, but not trained.")
    folder = Path(locate(name, data_dir))
    if folder.is_dir():
        return saved_model(name, folder)
    snapshot = _downloaded(name)
    _check_files(snapshot, name)
    pinned = f"{name.partition('@')[0]}@{snapshot.name}"
    return Model(name, pinned, pinned + _base_fingerprint(snapshot))


def check_reward_model(model: Model) -> None:
    """transformers would give any other model a random head, and only warn."""
    config = _config(model)
    classifies = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    if not classifies or len(config.get("id2label", ())) != 1:
        raise InputError(
            f"{model.name} is not a reward model: that is a whole sequence classifier with one output."
        )


def depth(model: Model) -> int | None:
    """Its number of blocks, if its config says."""
    config = _config(model)
    config = config.get("text_config") or config
    return config.get("num_hidden_layers") or config.get("n_layer")


def folder_of(location: str) -> Path:
    """Where this machine has a model's files."""
    folder = Path(location)
    return folder if folder.is_absolute() or folder.is_dir() else _downloaded(location)


def _config(model: Model) -> dict[str, Any]:
    if model.location == TINY or is_endpoint(model.location):
        return {"num_hidden_layers": TINY_LAYERS} if model.location == TINY else {}
    file = folder_of(model.location) / "config.json"
    return json.loads(file.read_bytes()) if file.exists() else {}


def _downloaded(name: str) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    try:
        return Path(
            snapshot_download(
                repository, revision=revision or None, allow_patterns=list(MODEL_FILES), ignore_patterns="*/*"
            )
        )
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The model {name} is not a folder, and the Hub did not give it: {reason}"
        ) from error


def _check_files(folder: Path, name: str) -> None:
    if not (folder / "config.json").is_file() and not adapter_base(folder):
        raise InputError(f"{name} is not a model: it has no config.json.")
    if not any(folder.glob("*.safetensors")):
        raise InputError(
            f"{name} has no .safetensors weights. Pickled weights can run code, and are not loaded."
        )


def _base_fingerprint(folder: Path) -> str:
    base = adapter_base(folder)
    return find_model(base, Path()).fingerprint if base else ""


def _folder_fingerprint(folder: Path) -> str:
    """Of the contents: new weights at the same path are another model."""
    _check_files(folder, str(folder))
    digest = hashlib.sha256(_base_fingerprint(folder).encode())
    files = {path for pattern in MODEL_FILES for path in folder.glob(pattern)} - {
        folder / "trainer_state.json"
    }
    for path in sorted(files):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
