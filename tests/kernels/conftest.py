import os

import numpy as np
import pytest
import torch

from vllm_tofu.kernels import cpu, kernel

# Triton reads this as it is imported, so test_triton.py runs test_kernel.py in another process.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
KERNELS = ["native-screen", "float32-screen", "no-onednn"] + ["cuda"] * torch.cuda.is_available()


def refuse_stray_addresses(monkeypatch):
    """The interpreter reads and writes anywhere, where a GPU could end the process."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    copy_arguments, buffers = GridExecutor._init_args_hst, []

    def remembered(*args):
        copies = copy_arguments(*args)
        buffers[:] = [each for each in copies[0] if isinstance(each, torch.Tensor)]
        return copies

    def checked(access, mask_at):
        def within_buffers(builder, pointers, *rest):
            addresses = pointers.data[rest[mask_at].data.astype(bool)]
            starts = np.array([[each.data_ptr()] for each in buffers], dtype=np.uint64)
            sizes = np.array([[each.nbytes] for each in buffers], dtype=np.uint64)
            assert (addresses - starts < sizes).any(0).all(), "an address is outside every buffer"
            return access(builder, pointers, *rest)

        return within_buffers

    monkeypatch.setattr(GridExecutor, "_init_args_hst", remembered)
    for name, mask_at in ("create_masked_load", 0), ("create_masked_store", 1):
        access = getattr(InterpreterBuilder, name)
        monkeypatch.setattr(InterpreterBuilder, name, checked(access, mask_at))


@pytest.fixture(params=["interpreter"] if INTERPRETING else KERNELS)
def device(request, monkeypatch):
    """Selects each way in which a scan can run here, and gives the device to put tokens on."""
    if request.param == "interpreter":
        from vllm_tofu.kernels import gpu

        monkeypatch.setattr(kernel, "_backend", lambda _: gpu)
        # Short sequences then cross panels and chunks.
        monkeypatch.setattr(gpu, "TUNING", gpu.Tuning(panel=64, chunk=32))
        refuse_stray_addresses(monkeypatch)
        # New memory is often zero, which would hide a read of what no kernel wrote.
        monkeypatch.setattr(gpu.Batch, "_empty", lambda _, size: torch.full((size,), torch.nan))
    if request.param in ("float32-screen", "no-onednn"):
        monkeypatch.setattr(cpu, "screen_dtype", lambda: cpu.FLOAT32)
    if request.param == "no-onednn":
        monkeypatch.setattr(cpu, "_has_onednn", lambda: False)
    return "cuda" if request.param == "cuda" else "cpu"
