"""Finds a model and tells it apart from every other, without loading it."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tiltlab.config.base import locate
from tiltlab.errors import InputError
from tiltlab.links import links
from tiltlab.lm.renderer import Template
from tiltlab.lm.template import PLAIN_TEMPLATE

TINY = "tiny"
TINY_LAYERS = 2
MODEL_FILES = ("*.json", "*.safetensors", "*.jinja", "*.model", "merges.txt")
ADAPTER, INDEX = "adapter_model.safetensors", "model.safetensors.index.json"
ADAPTED = "adapted_config.json"
"""In the adapters that tiltlab trains: the config of the model that they make of their base."""
HEADS = {"score", "classifier", "classification_head", "logits_proj"}
"""What transformers' sequence classifiers call their head."""
READER_VERSION = 2
"""Of how an existing reward model is given a text."""
VERSIONS = {"template": 2, "adapter": 2, "longrope": 2, "experts": 2}
"""Of how a model with each feature is rendered or loaded. Raise one, and its stored results are not reused."""


@dataclass(frozen=True)
class Model:
    name: str
    location: str
    """A folder, a Hub `id@commit`, an endpoint's address, or `tiny`."""
    fingerprint: str
    step: int | None = None
    """The trainer's step, for a checkpoint of a run."""
    chat_template: str | None = None
    """As it was found in a folder, which its trainer may delete."""


def is_endpoint(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def adapter_base(folder: Path) -> str | None:
    """The `id[@revision]` or folder of the model under the adapter in `folder`, if that is what it holds."""
    if not (config := _read(folder / "adapter_config.json")):
        return None
    if (
        linked := links(folder).get("config.json")
    ) and linked.exists():  # It is in the same study, which may have been moved.
        return str(linked.parent)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not base:
        raise InputError(
            f"The adapter in {folder} names no base. Set `base_model_name_or_path` in its config."
        )
    return f"{base}@{revision}" if revision and not Path(base).is_dir() else base


def weight_files(folder: Path) -> list[Path]:
    """Those that are loaded. A folder can also hold a copy in another layout, such as `consolidated.safetensors`."""
    single = folder / (ADAPTER if adapter_base(folder) else "model.safetensors")
    if single.is_file():
        return [single]
    shards = _read(single.with_suffix(".safetensors.index.json")).get("weight_map", {}).values()
    return sorted({folder / shard for shard in shards})


def saved_model(name: str, folder: Path, step: int | None = None, template: Template = "auto") -> Model:
    fingerprint = _folder_fingerprint(folder, template) + _versions(folder, template)
    return Model(name, str(folder), fingerprint, step, _template_for(folder))


def find_model(name: str, data_dir: Path, template: Template = "auto") -> Model:
    """A Hub model is downloaded, and pinned to its commit. `template` is the one that it will be prompted in."""
    if name == TINY:
        return Model(name, TINY, "tiny-1")
    if is_endpoint(name):
        raise InputError("An endpoint can be measured, but not trained.")
    folder = Path(locate(name, data_dir))
    if folder.is_dir():
        return saved_model(name, folder, template=template)
    snapshot = _downloaded(name)
    check_files(snapshot, name)
    pinned = f"{name.partition('@')[0]}@{snapshot.name}"
    return Model(name, pinned, pinned + _base_fingerprint(snapshot, template) + _versions(snapshot, template))


def check_reward_model(model: Model) -> None:
    """From its config and its files' headers, before any work. Loading it checks every weight."""
    config = _config(model)
    classifies = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    if not classifies or len(config.get("id2label", ())) != 1:
        raise InputError(
            f"{model.name} is not a reward model: that is a whole sequence classifier with one output."
        )
    shapes = weight_shapes(folder_of(model.location))
    if not any(HEADS & {*name.split(".")} and shape[:1] == [1] for name, shape in shapes.items()):
        raise InputError(
            f"{model.name} has no head with one output among its weights, so its scores would be random. "
            f"Save it from {config['architectures'][0]}, under that class's name for the head."
        )


def depth(model: Model) -> int | None:
    """Its number of blocks, if its config says."""
    config = _text_config(model)
    return config.get("num_hidden_layers") or config.get("n_layer")


def context_of(model: Model) -> int | None:
    """The most tokens that it reads, if its config says."""
    config = _text_config(model)
    return config.get("max_position_embeddings") or config.get("n_positions")


def own_template(model: Model) -> str:
    """Its chat template. Empty if it is prompted in the plain format, or by its server."""
    if model.location == TINY or is_endpoint(model.location):
        return ""
    return _template_for(folder_of(model.location)) if model.chat_template is None else model.chat_template


def _template_for(folder: Path) -> str:
    borrows = not (folder / "tokenizer_config.json").exists() and (base := adapter_base(folder))
    return _template_in(folder_of(str(base)) if borrows else folder)


def folder_of(location: str) -> Path:
    """Where this machine has a model's files."""
    folder = Path(location)
    return folder if folder.is_absolute() or folder.is_dir() else _downloaded(location)


def _text_config(model: Model) -> dict[str, Any]:
    config = _config(model)
    return config.get("text_config") or config


def _config(model: Model) -> dict[str, Any]:
    if model.location == TINY or is_endpoint(model.location):
        return {"num_hidden_layers": TINY_LAYERS} if model.location == TINY else {}
    folder = folder_of(model.location)
    base = adapter_base(folder)
    return _read(folder / ADAPTED) or _read((folder_of(base) if base else folder) / "config.json")


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _downloaded(name: str) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    try:
        return Path(
            snapshot_download(
                repository,
                revision=revision or None,
                allow_patterns=list(MODEL_FILES),
                ignore_patterns=["*/*", "consolidated*"],
            )
        )
    except Exception as error:
        raise InputError(f"The model {name} is not a folder, and {why_not_given(error)}") from error


def why_not_given(error: Exception) -> str:
    from huggingface_hub import errors

    login = "run `hf auth login` or set HF_TOKEN."
    match error:
        case errors.GatedRepoError():
            return f"it is gated on the Hub. Accept its terms on its page there, then {login}"
        case errors.RepositoryNotFoundError():
            return f"the Hub has none by that name. Check the spelling; if it is private, {login}"
        case errors.RevisionNotFoundError():
            return "the Hub has no such revision of it. Check what follows the `@`."
        case errors.HFValidationError():
            return "not a Hub id either. Check the path, or write `owner/name`."
        case errors.LocalEntryNotFoundError():
            return "the Hub cannot be reached for it. Check the name, the connection and HF_HUB_OFFLINE."
    return f"the Hub did not give it: {str(error).strip().partition('\n')[0]}"


def check_files(folder: Path, name: str) -> None:
    if not (folder / "config.json").is_file() and not adapter_base(folder):
        raise InputError(f"{name} is not a model: it has no config.json.")
    if not (files := weight_files(folder)):
        raise InputError(
            f"{name} has no .safetensors weights. Pickled weights can run code, and are not loaded."
        )
    if missing := [file.name for file in files if not file.is_file()]:
        raise InputError(f"{name} lacks {missing[0]}, which its index lists. Copy or download it again.")


def weight_shapes(folder: Path) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "numpy") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise InputError(f"{path} is damaged. Copy or download it again.") from error
    return shapes


def _template_in(folder: Path) -> str:
    file = folder / "chat_template.jinja"
    own = (
        file.read_text("utf-8")
        if file.is_file()
        else _read(folder / "tokenizer_config.json").get("chat_template")
    )
    return "" if own in (None, PLAIN_TEMPLATE) else str(own)


def _versions(folder: Path, template: Template) -> str:
    """Nothing for a model with none of the features."""
    config = json.dumps(_read(folder / "config.json"))
    has = {
        "template": template != "plain" and _template_in(folder),
        "adapter": adapter_base(folder),
        "longrope": '"long_factor"' in config,
        "experts": re.search(r'experts": [1-9]', config),
    }
    return "".join(f"+{feature}-{version}" for feature, version in VERSIONS.items() if has[feature])


def _base_fingerprint(folder: Path, template: Template) -> str:
    base = adapter_base(folder)
    return find_model(base, Path(), template).fingerprint if base else ""


def _folder_fingerprint(folder: Path, template: Template) -> str:
    """Of the contents: new weights at the same path are another model."""
    check_files(folder, str(folder))
    digest = hashlib.sha256(_base_fingerprint(folder, template).encode())
    files = {path for pattern in MODEL_FILES for path in folder.glob(pattern)} - {
        folder / "trainer_state.json"
    }
    for path in sorted(files):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
