import pytest
import torch

from tiltlab import products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def through_a_layer(dtype=torch.float32):
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(192, 160).to(dtype), torch.randn(200, 384).to(dtype).requires_grad_()
    with torch.profiler.profile() as profile:
        out = layer(rows[:, ::2])
        out.square().sum().backward()
    calls = sum("_linear_pointwise" in event.name for event in profile.events())
    return calls, (out, rows.grad, layer.weight.grad, layer.bias.grad)


def test_onednn_takes_both_passes_and_agrees_with_double_precision(monkeypatch):
    monkeypatch.setattr(products, "pays", lambda: True)
    with products.quick_products():
        calls, quick = through_a_layer()
        untouched, exact = through_a_layer(torch.float64)
    assert (calls, untouched, through_a_layer()[0]) == (3, 0, 0)
    for ours, theirs in zip(quick, exact, strict=True):
        assert (ours - theirs).norm() < 1e-6 * theirs.norm()
