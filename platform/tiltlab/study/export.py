"""One of a study's checkpoints as a folder that transformers alone loads."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from tiltlab.errors import InputError, suggest
from tiltlab.links import LINKS
from tiltlab.lm.identity import MODEL_FILES, adapter_base, find_model, folder_of, is_endpoint
from tiltlab.store.folder import Store
from tiltlab.store.manifest import Checkpoint, Manifest, Run
from tiltlab.wording import listed


def export(store: Store, checkpoint: str, folder: str | Path, arm: str | None, seed: int | None) -> Path:
    target = Path(folder).expanduser().resolve()
    if "://" in str(folder):
        raise InputError("Weights are exported to a folder on this machine, not to an address.")
    if target.is_file() or any(target.glob("*")):
        raise InputError(f"{target} already exists. Choose a new folder.")
    run, at = _chosen(store.manifest(), checkpoint, arm, seed)
    source = _files(store, run, at)
    for given in run.checkpoints:  # An adapter is right only on the base that it was trained on.
        if given.source and given.source == adapter_base(source):
            _files(store, run, given)
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent) as scratch:  # so that the target is whole or absent
        (draft := Path(scratch) / "model").mkdir()
        if adapter_base(source):
            from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

            from tiltlab.lm.loading import load_model, load_renderer

            kind = AutoModelForSequenceClassification if at.stage == "reward" else AutoModelForCausalLM
            load_model(source, kind).save_pretrained(draft)
            load_renderer(source).tokenizer.save_pretrained(draft)
        else:
            for file in {file for pattern in (*MODEL_FILES, "vocab.*") for file in source.glob(pattern)}:
                if file.name != LINKS:
                    shutil.copyfile(file, draft / file.name)
        return draft.rename(target)


def _chosen(manifest: Manifest, name: str, arm: str | None, seed: int | None) -> tuple[Run, Checkpoint]:
    runs = manifest.runs
    for what, wanted in (("arm", arm), ("seed", seed)):
        known = {str(getattr(run, what)) for run in runs}
        if wanted is not None and not (runs := [run for run in runs if getattr(run, what) == wanted]):
            raise InputError(f"There is no {what} {wanted!r}. {suggest(str(wanted), known)}")
    every = [(run, at) for run in runs for at in (*run.checkpoints, *run.rewards)]
    if not (found := [(run, at) for run, at in every if at.name == name]):
        raise InputError(
            f"There is no checkpoint {name!r}. There are: {listed((at.name for _, at in every), 40)}."
        )
    if len({at.identity or _key(run, at) for run, at in found}) > 1:
        choices = listed((f"--arm {run.arm!r} --seed {run.seed}" for run, _ in found), 40)
        raise InputError(f"Several runs have a {name}. The choices are {choices}.")
    return found[0]


def _key(run: Run, at: Checkpoint) -> str | None:
    """Of the step that trained it, if this study did."""
    stage = next((one for one in run.stages if (one.name, one.round) == (at.stage, at.round)), None)
    if not stage or at.stage in ("sft", "reward"):
        return stage.key if stage else None
    earlier = max(one.step for one in run.checkpoints if one.round < at.round)
    return f"{stage.key}-{at.step - earlier}"


def _files(store: Store, run: Run, at: Checkpoint) -> Path:
    if key := _key(run, at):
        if not (store.done(key) and store.has_weights(key)):
            why = "deleted; `resources.keep=all` keeps them" if store.done(key) else "not trained yet"
            raise InputError(f"The weights of {at.name} are {why}.")
        folder = Path(store.fetch(str(store.weights(key))))
        store.check([key])
        return folder
    if not at.source or is_endpoint(at.source):
        raise InputError(f"This study did not train {at.name}, and knows of no files for it.")
    if Path(at.source).is_absolute() and not Path(at.source).is_dir():
        raise InputError(f"The weights of {at.name} are no longer in {at.source}.")
    if all(find_model(at.source, Path(), form).fingerprint != at.identity for form in ("auto", "plain")):
        raise InputError(f"{at.source} has changed since it was measured as {at.name}.")
    return folder_of(at.source)
