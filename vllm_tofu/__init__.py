"""ToFu visual token fusion for vLLM."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_tofu.kernels.kernel import Fused, fuse

__all__ = ["Fused", "fuse"]


def __getattr__(name: str) -> Any:
    # vLLM imports this package in every process, and the command's --help must not wait for torch.
    if name in __all__:
        from vllm_tofu.kernels import kernel

        return getattr(kernel, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
