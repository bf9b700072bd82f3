"""The baseline that keeps random tokens."""

import torch
from torch import Tensor

from vllm_tofu.methods.base import Dropping
from vllm_tofu.rows import Encoded


class RandomSampling(Dropping):
    def choose(self, image: Encoded, count: int, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return torch.randperm(image.visual_count, generator=generator)[:count]
