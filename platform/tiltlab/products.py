"""Faster fp32 matrix products on AMD's CPUs.

torch gives them to MKL, which keeps its AVX-512 code for Intel's. oneDNN, which torch also ships, uses it on any
CPU, at the same precision and about twice the speed. torch has no switch for that, so we replace two kernels.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

FEWEST_PRODUCTS = 2**21
"""Below this many multiplications, preparing a oneDNN kernel costs more than it saves."""
_STOCK = {name: torch.library.get_kernel(f"aten::{name}", "CPU") for name in ("mm", "addmm")}


def pays() -> bool:
    cpu = torch.cpu.get_capabilities()
    return bool(
        "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f") and torch.backends.mkldnn.is_available()
    )


@contextmanager
def quick_products() -> Iterator[None]:
    """For the whole process, backward passes included, until it is closed."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # That kernels are replaced.
            for name, kernel in {"mm": _mm, "addmm": _addmm}.items() if pays() else ():
                library.impl(name, kernel, "CPU", with_keyset=True)
        yield


def _mm(keys: torch.DispatchKeySet, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if _suits(left, right):
        return _product(left, right)
    return _STOCK["mm"].call_boxed(keys, left, right)


def _addmm(
    keys: torch.DispatchKeySet, bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **scales: float
) -> torch.Tensor:
    if _suits(left, right) and bias.dtype == left.dtype and not scales:
        return _product(left, right).add_(bias)
    return _STOCK["addmm"].call_boxed(keys, bias, left, right, **scales)


def _suits(left: torch.Tensor, right: torch.Tensor) -> bool:
    return (
        left.dtype == right.dtype == torch.float32
        and left.dim() == right.dim() == 2
        and left.numel() * right.shape[1] >= FEWEST_PRODUCTS
    )


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    weight = right.T if right.is_contiguous() or right.T.is_contiguous() else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")
