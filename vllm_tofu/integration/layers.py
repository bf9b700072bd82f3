"""The transformer layers of vLLM's tile encoders, opened for thinning."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from vllm.model_executor.layers.attention import MMEncoderAttention

from vllm_tofu.worker.replacing import replacing


@dataclass
class TileLayers:
    module: nn.Module
    positions: Tensor
    kernels: list[MMEncoderAttention]

    @classmethod
    def of(cls, tile_encoder: nn.Module) -> Self | None:
        """`None` unless it is laid out as CLIP's is, with learned positions for a square."""
        stacks = [m for name, m in tile_encoder.named_modules() if name.split(".")[-1] == "encoder"]
        tables = [p for name, p in tile_encoder.named_parameters() if "position_embedding" in name]
        if len(stacks) != 1 or len(tables) != 1:
            return None
        if next(iter(signature(stacks[0].forward).parameters), None) != "inputs_embeds":
            return None
        kernels = [m for m in stacks[0].modules() if isinstance(m, MMEncoderAttention)]
        table = tables[0].detach().flatten(0, -2)
        side = math.isqrt(len(table))
        positions = table[-(side**2) :].unflatten(0, (side, side))
        return cls(stacks[0], positions, kernels) if kernels else None

    @contextmanager
    def attending_within(self, counts: list[Tensor]) -> Iterator[None]:
        sizes = [len(part) for part in counts]
        biases = [part.log().to(self.positions.dtype)[None, None, None] for part in counts]

        def attend(kernel: MMEncoderAttention, *inputs: Tensor) -> Tensor:
            by_head = (part.reshape(1, sum(sizes), -1, kernel.head_size) for part in inputs)
            by_tile = (part.transpose(1, 2).split(sizes, dim=2) for part in by_head)
            outputs = [
                scaled_dot_product_attention(queries, keys, values, bias, scale=kernel.scale)
                for queries, keys, values, bias in zip(*by_tile, biases, strict=True)
            ]
            return torch.cat([part.transpose(1, 2) for part in outputs], 1).view(inputs[0].shape)

        with ExitStack() as stack:
            for kernel in self.kernels:
                stack.enter_context(replacing(kernel, "forward", partial(attend, kernel)))
            yield
