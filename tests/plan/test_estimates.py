import pytest
from transformers import AutoModelForCausalLM

from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.config.resources import Resources
from tiltlab.errors import InputError
from tiltlab.plan.estimates import estimate, size_of, worker_bytes
from tiltlab.runtime.preflight import check_storage
from tiltlab.store.folder import Store


def planned(model, out, *overrides):
    design = load_design("smoke", [f"model={model}", "only=[skew]", *overrides])
    _, plan, store = lay_out(design, out)
    return plan, design.config, store


def test_parameters_are_counted_without_loading_them(tiny_model):
    model, size = AutoModelForCausalLM.from_pretrained(tiny_model), size_of(str(tiny_model))
    assert size.whole == model.num_parameters()
    assert size.blocks == tuple(sum(p.numel() for p in block.parameters()) for block in model.model.layers)


@pytest.mark.parametrize(
    ("settings", "device", "host"),
    [
        ({"workers": 1}, 16, 0),
        ({"workers": 64}, 2 + 14 / 64, 0),
        ({"workers": 64, "zero_stage": 3}, 16 / 64, 0),
        ({"workers": 4, "offload": True}, 2, 14 / 4),
    ],
)
def test_mixed_precision_adam_takes_sixteen_bytes_a_parameter_before_sharding(settings, device, host):
    assert worker_bytes(1, 1, 0, Resources(precision="bf16", **settings)) == (device, host)


@pytest.mark.parametrize(
    ("overrides", "files"), [([], 7), (["resources.keep=final"], 5), (["resources.precision=bf16"], 3.5)]
)
def test_disk_is_that_of_the_files_to_be_kept(tiny_model, tmp_path, overrides, files):
    """One SFT model, and for each of two arms a reward model and two checkpoints."""
    one = (tiny_model / "model.safetensors").stat().st_size
    assert estimate(*planned(tiny_model, tmp_path, *overrides)).weights == pytest.approx(
        files * one, rel=0.02
    )


def test_a_plan_too_large_for_the_disk_is_refused(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Store, "free_bytes", 2_000_000)
    check_storage(*planned(tiny_model, tmp_path))
    with pytest.raises(InputError, match=r"2\.0 MB free, and the weights still to be saved take 3\.4 MB"):
        check_storage(*planned(tiny_model, tmp_path, "align.updates=10"))
    check_storage(*planned(tiny_model, tmp_path, "align.updates=10", "resources.keep=final"))
