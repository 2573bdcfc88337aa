import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors
from peft import LoraConfig, get_peft_model

from tiltlab.errors import InputError
from tiltlab.lm.identity import find_model, weight_files
from tiltlab.lm.loading import load_model, load_renderer
from tiltlab.lm.runs import find_models
from tiltlab.lm.scorer import Scorer
from tiltlab.lm.tiny import save_tiny_model

PAIRS = [("Once upon", " a time")]


def test_an_adapter_is_scored_on_its_base_and_changes_with_it(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    save_tiny_model(base)
    tuned = get_peft_model(load_model(base), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tuned.save_pretrained(adapter)
    loaded = Scorer.from_pretrained(adapter)
    merged = Scorer(tuned.merge_and_unload(), loaded.renderer)
    np.testing.assert_allclose(loaded.loglikelihood(PAIRS), merged.loglikelihood(PAIRS), atol=1e-4)
    assert not np.allclose(
        loaded.loglikelihood(PAIRS), Scorer.from_pretrained(base).loglikelihood(PAIRS), atol=1e-3
    )

    before = find_model(str(adapter), Path()).fingerprint
    save_tiny_model(base, seed=1)
    assert find_model(str(adapter), Path()).fingerprint != before


def test_a_trainers_final_model_follows_its_checkpoints_unless_it_is_the_last(tmp_path):
    for step in (2, 10):
        save_tiny_model(tmp_path / f"checkpoint-{step}", seed=step)
    (tmp_path / "checkpoint-10/trainer_state.json").write_text('{"max_steps": 13}')

    def steps():
        return [model.step for model in find_models(str(tmp_path), Path())]

    assert steps() == [2, 10]
    save_tiny_model(tmp_path, seed=10)
    assert steps() == [2, 10]
    save_tiny_model(tmp_path, seed=13)
    assert steps() == [2, 10, 13]


def test_only_the_weights_that_load_are_listed(tiny_model, tmp_path):
    load_model(tiny_model).save_pretrained(tmp_path, max_shard_size="60KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    shutil.copy(tiny_model / "model.safetensors", tmp_path / "consolidated.safetensors")
    assert weight_files(tmp_path) == shards
    shards[1].unlink()
    with pytest.raises(InputError, match=f"lacks {shards[1].name}"):
        find_model(str(tmp_path), Path())


@pytest.mark.parametrize(
    ("chat_template", "template", "config", "version"),
    [
        (None, "auto", {}, ""),
        ("{{ messages }}", "plain", {}, ""),
        ("{{ messages }}", "auto", {}, "+template-2"),
        (None, "auto", {"rope_scaling": {"long_factor": [1]}}, "+longrope-2"),
        (None, "auto", {"text_config": {"num_local_experts": 4}}, "+experts-2"),
    ],
)
def test_a_version_enters_only_the_fingerprints_of_the_models_that_it_affects(
    tiny_model, tmp_path, chat_template, template, config, version
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    load_renderer(folder).tokenizer.save_pretrained(folder)  # with the plain template, as our checkpoints are
    if chat_template:
        (folder / "chat_template.jinja").write_text(chat_template)
    (folder / "config.json").write_text(json.dumps(config))
    files = b"".join(
        file.name.encode() + hashlib.sha256(file.read_bytes()).digest() for file in sorted(folder.iterdir())
    )
    assert (
        find_model(str(folder), Path(), template).fingerprint == hashlib.sha256(files).hexdigest() + version
    )


@pytest.mark.parametrize(
    ("kind", "cure"),
    [
        (errors.GatedRepoError, "Accept its terms"),
        (errors.RepositoryNotFoundError, "Check the spelling"),
        (errors.RevisionNotFoundError, "Check what follows the `@`"),
        (errors.LocalEntryNotFoundError, "the connection"),
        (errors.HFValidationError, "Check the path"),
    ],
)
def test_a_model_that_the_hub_does_not_give_is_one_line_with_the_cure(monkeypatch, kind, cure):
    def refuse(*_, **__):
        raise kind.__new__(kind, "401 Client Error. (Request ID: 1)\n\nMore")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(InputError, match=rf"^The model org/name .*{cure}.*\.$"):
        find_model("org/name", Path())


def test_a_reward_model_is_checked_without_torch(foreign_reward_model):
    check = f"identity.check_reward_model(identity.find_model('{foreign_reward_model}', identity.Path()))"
    code = f"import sys; from tiltlab.lm import identity; {check}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
