import os

import pytest
import torch

from vllm_tofu.kernels import cpu, kernel

# Triton reads this as it is imported, so test_triton.py runs test_kernel.py in another process.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
KERNELS = ["native-screen", "float32-screen", "no-onednn"] + ["cuda"] * torch.cuda.is_available()


@pytest.fixture(params=["interpreter"] if INTERPRETING else KERNELS)
def device(request, monkeypatch):
    """Selects each way in which a scan can run here, and gives the device to put tokens on."""
    if request.param == "interpreter":
        from vllm_tofu.kernels import gpu

        monkeypatch.setattr(kernel, "_backend", lambda _: gpu)
        # Short sequences then cross panels and chunks.
        monkeypatch.setattr(gpu, "TUNING", gpu.Tuning(panel=64, chunk=32))
    if request.param in ("float32-screen", "no-onednn"):
        monkeypatch.setattr(cpu, "screen_dtype", lambda: cpu.FLOAT32)
    if request.param == "no-onednn":
        monkeypatch.setattr(cpu, "_has_onednn", lambda: False)
    return "cuda" if request.param == "cuda" else "cpu"
