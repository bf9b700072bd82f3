"""Random weights under which a model's output depends on each visual row and on its position.

The usual initialisation gives nearly uniform attention, which is blind to both.
"""

import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, PreTrainedConfig

from tests.checkpoints.text import PRINTABLE

Shapes = Mapping[str, tuple[int, ...]]

# Rows that are added to, or stand in for, activations: their name's ending, and their deviation.
# Encoder positions are weak, so that plain regions of a picture are similar but not identical.
TABLES = {
    ("embed_tokens.weight", "tok_embeddings.weight", "image_newline", "_GN"): 1.0,
    ("class_embedding", "cls_token"): 1.0,
    ("position_embedding", "position_embeddings", "position_embedding.weight"): 0.4,
    ("pos_embed.weight",): 0.4,
}
HEADS = ("lm_head.weight", "language_model.output.weight")
# Queries are large, so that attention is sharp; a fused projection shares the gain with its keys.
GAINS = {"q_proj.weight": 4, "qkv_proj.weight": 2, "wqkv.weight": 2}
ENCODERS = ("vision", "visual")

# The size of a CLIP, SigLIP or InternViT encoder.
ENCODER = {
    "image_size": 112,
    "patch_size": 14,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def random_weight(name: str, shape: tuple[int, ...], device="cpu") -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(shape, generator=generator, device=device)
    for endings, deviation in TABLES.items():
        if name.endswith(endings):
            return noise * deviation
    if noise.ndim == 1:
        return noise * 0.02 + (0 if name.endswith("bias") else 1)
    weight = noise / noise[0].numel() ** 0.5
    if name.endswith(HEADS):
        # Greedy answers are printable and never end early.
        weight[PRINTABLE.stop :] = 0
        return weight * 2
    if any(word in name for word in ENCODERS):
        return weight
    return weight * GAINS.get(".".join(name.split(".")[-2:]), 1)


def random_weights(shapes: Shapes) -> dict[str, torch.Tensor]:
    return {name: random_weight(name, shape).bfloat16() for name, shape in shapes.items()}


def save_weights(folder: Path, shapes: Shapes) -> None:
    save_file(random_weights(shapes), folder / "model.safetensors", {"format": "pt"})


def save_model(folder: Path, model_class: type, config: PreTrainedConfig) -> None:
    """Save an architecture that Transformers has, under its published weight names."""
    with torch.device("meta"):
        model = model_class(config)
    model.load_state_dict(random_weights(shapes_of(model)), assign=True)
    model.save_pretrained(folder)


def shapes_of(module: torch.nn.Module, prefix: str = "") -> Shapes:
    return {prefix + name: tuple(weight.shape) for name, weight in module.state_dict().items()}


def language_model_shapes(config: PreTrainedConfig, prefix: str = "") -> Shapes:
    with torch.device("meta"):
        return shapes_of(AutoModelForCausalLM.from_config(config), prefix)


def affine(name: str, *shape: int, bias: bool = True) -> Shapes:
    """A linear, convolution or normalisation module."""
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})
