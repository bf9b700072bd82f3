"""Runs the encoder of vLLM's model, with the one copy of the weights."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import groupby

import torch
from torch import Tensor, nn
from vllm.distributed.communication_op import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.multimodal.utils import group_and_batch_mm_kwargs

from vllm_tofu.errors import TofuError
from vllm_tofu.integration.blocks import only_blocks, takes_blocks
from vllm_tofu.integration.layers import TileLayers
from vllm_tofu.models.base import Adapter
from vllm_tofu.models.item import Item
from vllm_tofu.models.tiles import ClassAttention
from vllm_tofu.worker.encode import Masks
from vllm_tofu.worker.thinning import Layers


class VllmTower:
    def __init__(
        self, model: nn.Module, device: torch.device, adapter: Adapter, *, compiled: bool
    ) -> None:
        self.model, self.device = model, device
        # Compiled layers would not see their attention replaced, and that mode deals tiles out.
        closed = compiled or adapter.model_config.multimodal_config.mm_encoder_tp_mode == "data"
        tile_encoder = None if closed else adapter.tile_encoder(model)
        self.tile_layers: Layers | None = TileLayers.of(tile_encoder) if tile_encoder else None
        self._block_encoder = adapter.block_encoder(model)
        self.takes_blocks = self._block_encoder is not None and takes_blocks(self._block_encoder)

    def embed(self, items: list[Item], blocks: Masks | None = None) -> list[Tensor]:
        rows: list[Tensor] = []
        masks = blocks or [None] * len(items)
        for modality, alike in groupby(items, lambda item: item.modality):
            inputs = [(modality, item.data) for item in alike]
            # Clips go one by one: some models cannot batch those of different lengths.
            for batch in [inputs] if modality == "image" else [[one] for one in inputs]:
                for _, count, kwargs in group_and_batch_mm_kwargs(
                    batch, device=self.device, pin_memory=self.device.type != "cpu"
                ):
                    these = slice(len(rows), len(rows) + count)
                    with self._only(items[these], masks[these]):
                        rows.extend(self.model.embed_multimodal(**kwargs))  # type: ignore[operator]
        return rows

    def _only(self, items: list[Item], masks: Masks) -> AbstractContextManager[None]:
        if self._block_encoder is None or all(mask is None or mask.all() for mask in masks):
            return nullcontext()
        chosen = [
            torch.ones(item.tokens, dtype=torch.bool) if mask is None else mask
            for item, mask in zip(items, masks, strict=True)
        ]
        return only_blocks(self._block_encoder, torch.cat(chosen))

    @contextmanager
    def class_attention(self) -> Iterator[ClassAttention]:
        modules = self.model.modules()
        layers = [m for m in modules if isinstance(getattr(m, "attn", None), MMEncoderAttention)]
        attention = ClassAttention(torch.empty(0), torch.empty(0))

        def record(name: str, layer: nn.Module, kernel: MMEncoderAttention, inputs: tuple) -> None:
            weights = _of_class_token(inputs[0], inputs[1], kernel.num_heads, kernel.scale)
            if getattr(layer, "tp_size", 1) > 1:
                weights = tensor_model_parallel_all_reduce(weights)
            setattr(attention, name, weights)

        with ExitStack() as hooks:
            for name, layer in ("first", layers[0]), ("last", layers[-1]):
                kernel = layer.get_submodule("attn")
                hooks.enter_context(kernel.register_forward_pre_hook(partial(record, name, layer)))
            yield attention
        if not len(attention.last):
            raise TofuError(
                "attention can be read only of pixels, in an encoder that is not compiled"
            )


def _of_class_token(queries: Tensor, keys: Tensor, heads: int, scale: float) -> Tensor:
    """[T, 1 + h·w, heads·d] queries and keys to [T, h, w]."""
    query = queries[:, 0].unflatten(-1, (heads, -1)).float()
    scores = torch.einsum("thd,tphd->thp", query, keys.unflatten(-1, (heads, -1)).float())
    weights = (scores * scale).softmax(-1).sum(1)[:, 1:].contiguous()
    return weights.unflatten(1, (math.isqrt(weights.shape[1]), -1))
