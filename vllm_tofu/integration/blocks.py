"""Gives Qwen's encoders only some blocks of a picture, each at its own position.

A block is the patches that become one row. The encoder works out its position embeddings, rotary
angles and attention sequences for the whole grid, and the chosen blocks' share is taken from that.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_tofu.worker.replacing import replacing

EncoderMetadata = dict[str, Tensor]


def takes_blocks(encoder: nn.Module) -> bool:
    """FlashInfer's sequences are padded offsets into its own buffers."""
    return encoder.attn_backend != AttentionBackendEnum.FLASHINFER


@contextmanager
def only_blocks(encoder: nn.Module, chosen: Tensor) -> Iterator[None]:
    """`chosen` is [rows] bool, for all the pictures of the one call inside."""
    forward = encoder.forward

    def with_chosen(pixels: Tensor, grid_thw: Tensor | list[list[int]]) -> Tensor:
        grids = torch.as_tensor(grid_thw).tolist()
        whole = encoder.prepare_encoder_metadata(grids)  # type: ignore[operator]
        mask, patches = chosen.to(pixels.device), len(pixels) // len(chosen)
        metadata = _share(whole, mask, patches)
        rows = forward(pixels[mask.repeat_interleave(patches)], grids, encoder_metadata=metadata)
        return rows.new_zeros(len(chosen), rows.shape[1]).masked_scatter_(mask[:, None], rows)

    with replacing(encoder, "forward", with_chosen):
        yield


def _share(whole: EncoderMetadata, chosen: Tensor, patches: int) -> EncoderMetadata:
    """The longest sequence stays as it is: kernels need only a bound."""
    share = dict(whole)
    if "window_index" in whole:  # Qwen2.5-VL sorts the blocks by window, and all else follows.
        order = whole["window_index"]
        share["window_index"] = (chosen.cumsum(0) - 1)[order[chosen[order]]]
        share["reverse_indices"] = share["window_index"].argsort()
        chosen = chosen[order]
    by_patch = chosen.repeat_interleave(patches)
    before = nn.functional.pad(by_patch.cumsum(0), (1, 0))
    for key in whole.keys() & {"pos_embeds", "rotary_pos_emb_cos", "rotary_pos_emb_sin"}:
        share[key] = whole[key][by_patch]
    for key in whole.keys() & {"cu_seqlens", "cu_window_seqlens"}:
        share[key] = before[whole[key].long()].unique_consecutive().to(whole[key])
    return share
