"""InternVL in its original format, `InternVLChatModel`."""

import json
import shutil
from pathlib import Path

from transformers import AutoConfig

from tests.checkpoints import SOURCES, text
from tests.checkpoints.weights import ENCODER, Shapes, affine, language_model_shapes, save_weights

# 64 tokens a tile.
INTERN_VIT = ENCODER | {
    "image_size": 224,
    "hidden_act": "gelu",
    "norm_type": "layer_norm",
    "layer_norm_eps": 1e-6,
    "initializer_factor": 1.0,
    "qkv_bias": True,
    "qk_normalization": False,
}
INTERN_VIT_6B = INTERN_VIT | {"norm_type": "rms_norm", "qkv_bias": False, "qk_normalization": True}


def qwen2(folder: Path) -> None:
    """As InternVL 2.5 and 3. Only Qwen backbones take video in vLLM."""
    save(folder, backbone("qwen2", "Qwen2ForCausalLM"))


def phi3(folder: Path) -> None:
    """As InternVL2-4B."""
    save(folder, backbone("phi3", "Phi3ForCausalLM"))


def internlm2_5(folder: Path) -> None:
    """As InternVL2-8B: InternLM2.5 is the InternLM2 architecture, here with dynamic RoPE."""
    rope = text.LANGUAGE_MODEL["rope_parameters"] | {"rope_type": "dynamic", "factor": 2.0}
    save(folder, backbone("internlm2", "InternLM2ForCausalLM", rope_parameters=rope))


def internlm2(folder: Path) -> None:
    """As InternVL2-26B, whose larger encoder normalises its queries and keys."""
    save(folder, backbone("internlm2", "InternLM2ForCausalLM"), INTERN_VIT_6B)


def llama3(folder: Path) -> None:
    """As InternVL2-Llama3-76B."""
    save(folder, backbone("llama", "LlamaForCausalLM"), INTERN_VIT_6B)


def proportions_of_8b(folder: Path) -> None:
    """InternVL2-8B at a quarter of its widths, depths and tokens a tile, for speed benchmarks.

    In InternVL2-8B a visual token costs, in GFLOP and in a prompt of T = 14,600 tokens:

        encoder        2.89  (24 · 1025 · (2 · 12 · 1024² + 4 · 1025 · 1024) + projector) / 256
        linear layers 13.96  32 · 2 · (2 · 4096² + 2 · 4096 · 1024 + 3 · 4096 · 14336)
        attention      7.65  32 · 4 · T · 4096, or half of that where masked scores are skipped

    Keeping 0.4 of the tokens leaves 2.89 + 0.4 · 13.96 + 0.16 · 7.65 of 24.5: a limit of 2.53×,
    or of 2.28× with attention at half. Each term is a depth times two of widths and lengths, so
    each is 1/64 here, at T = 3,650. The projector has no depth to lose, and an inner width of 864
    in place of 1024 takes its excess out of the encoder.
    """
    llm = backbone(
        "internlm2",
        "InternLM2ForCausalLM",
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=2,
    )
    encoder = INTERN_VIT | {
        "hidden_size": 256,
        "intermediate_size": 864,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
    }
    save(folder, llm, encoder, max_tiles=12)


def size_of_8b(folder: Path) -> None:
    """InternVL2-8B, but for its vocabulary. It has no weights, and the engine seeds them."""
    llm = backbone(
        "internlm2",
        "InternLM2ForCausalLM",
        **{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
        **{"num_attention_heads": 32, "num_key_value_heads": 8},
    )
    encoder = INTERN_VIT | {"image_size": 448, "hidden_size": 1024, "intermediate_size": 4096}
    save_configs(folder, llm, encoder | {"num_hidden_layers": 24, "num_attention_heads": 16}, 12)


def backbone(model_type: str, architecture: str, **changes) -> dict:
    return text.language_model(model_type, architectures=[architecture], **changes)


def save(folder: Path, llm: dict, encoder: dict = INTERN_VIT, max_tiles: int = 6) -> None:
    save_configs(folder, llm, encoder, max_tiles)
    if llm["model_type"] == "internlm2":
        language = internlm2_shapes(llm)
    else:
        language = language_model_shapes(AutoConfig.for_model(**llm), "language_model.")
    save_weights(folder, {**vision_shapes(encoder, llm["hidden_size"]), **language})


def save_configs(folder: Path, llm: dict, encoder: dict, max_tiles: int) -> None:
    config = {
        "architectures": ["InternVLChatModel"],
        "model_type": "internvl_chat",
        "auto_map": {"AutoConfig": "configuration_internvl_chat.InternVLChatConfig"},
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "llm_config": llm,
        "vision_config": encoder,
        "force_image_size": encoder["image_size"],
        "downsample_ratio": 0.5,
        "ps_version": "v2",
        "select_layer": -1,
        "dynamic_image_size": True,
        "min_dynamic_patch": 1,
        "max_dynamic_patch": max_tiles,
        "use_thumbnail": True,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    shutil.copy(SOURCES / "remote_code/configuration_internvl_chat.py", folder)
    special = ["<img>", "</img>", "<IMG_CONTEXT>", "<|video_pad|>"]
    text.tokenizer(special, text.chat_template("<image>\n", "<video>\n")).save_pretrained(folder)


def vision_shapes(encoder: dict, llm_width: int) -> Shapes:
    width, inner, patch = (
        encoder["hidden_size"],
        encoder["intermediate_size"],
        encoder["patch_size"],
    )
    positions = (encoder["image_size"] // patch) ** 2 + 1
    shapes = {
        "vision_model.embeddings.class_embedding": (1, 1, width),
        "vision_model.embeddings.position_embedding": (1, positions, width),
        **affine("vision_model.embeddings.patch_embedding", width, 3, patch, patch),
        **affine("mlp1.0", 4 * width),
        **affine("mlp1.1", llm_width, 4 * width),
        **affine("mlp1.3", llm_width, llm_width),
    }
    for index in range(encoder["num_hidden_layers"]):
        layer = f"vision_model.encoder.layers.{index}"
        shapes |= {
            f"{layer}.ls1": (width,),
            f"{layer}.ls2": (width,),
            **affine(f"{layer}.norm1", width, bias=encoder["norm_type"] == "layer_norm"),
            **affine(f"{layer}.norm2", width, bias=encoder["norm_type"] == "layer_norm"),
            **affine(f"{layer}.attn.qkv", 3 * width, width, bias=encoder["qkv_bias"]),
            **affine(f"{layer}.attn.proj", width, width),
            **affine(f"{layer}.mlp.fc1", inner, width),
            **affine(f"{layer}.mlp.fc2", width, inner),
        }
        if encoder["qk_normalization"]:
            shapes |= {f"{layer}.attn.{side}_norm.weight": (width,) for side in "qk"}
    return shapes


def internlm2_shapes(llm: dict) -> Shapes:
    width, inner = llm["hidden_size"], llm["intermediate_size"]
    key_width = width // llm["num_attention_heads"] * llm["num_key_value_heads"]
    shapes = {
        "model.tok_embeddings": (llm["vocab_size"], width),
        "model.norm": (width,),
        "output": (llm["vocab_size"], width),
    }
    for index in range(llm["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        shapes |= {
            f"{layer}.attention_norm": (width,),
            f"{layer}.attention.wqkv": (width + 2 * key_width, width),
            f"{layer}.attention.wo": (width, width),
            f"{layer}.ffn_norm": (width,),
            f"{layer}.feed_forward.w1": (inner, width),
            f"{layer}.feed_forward.w2": (width, inner),
            f"{layer}.feed_forward.w3": (inner, width),
        }
    return {f"language_model.{name}.weight": shape for name, shape in shapes.items()}
