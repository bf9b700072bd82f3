"""Qwen2-VL to Qwen3.5."""

from pathlib import Path

import transformers as hf

from tests.checkpoints import text
from tests.checkpoints.weights import save_model

WIDTH = text.LANGUAGE_MODEL["hidden_size"]
# In pixels: up to 256 tokens an image at a patch of 14.
AREA = {"shortest_edge": 64 * 64, "longest_edge": 448 * 448}
# The 16 rotary frequencies of a head, shared among time, height and width.
ROPE = text.LANGUAGE_MODEL["rope_parameters"] | {"mrope_section": [6, 5, 5]}
TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
ENCODER = {
    "depth": 2,
    "num_heads": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "out_hidden_size": WIDTH,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def qwen2(folder: Path) -> None:
    parts = hf.Qwen2VLImageProcessor(size=AREA), hf.Qwen2VLVideoProcessor(size=AREA)
    encoder = {"depth": 2, "num_heads": 2, "embed_dim": 64, "hidden_size": WIDTH}
    save(folder, hf.Qwen2VLForConditionalGeneration, hf.Qwen2VLProcessor, *parts, encoder)


def qwen2_5(folder: Path) -> None:
    parts = hf.Qwen2VLImageProcessor(size=AREA), hf.Qwen2VLVideoProcessor(size=AREA)
    encoder = ENCODER | {"fullatt_block_indexes": [1], "tokens_per_second": 2}
    save(folder, hf.Qwen2_5_VLForConditionalGeneration, hf.Qwen2_5_VLProcessor, *parts, encoder)


def qwen3(folder: Path, model_class=hf.Qwen3VLForConditionalGeneration, **changes) -> None:
    save_qwen3(
        folder,
        model_class,
        {"depth": 3, "deepstack_visual_indexes": [0, 1]},
        # Rows added after the last layer would not reach the answer.
        num_hidden_layers=3,
        head_dim=32,
        rope_parameters=ROPE | {"mrope_interleaved": True},
        **changes,
    )


def qwen3_moe(folder: Path) -> None:
    qwen3(folder, hf.Qwen3VLMoeForConditionalGeneration, **EXPERTS, norm_topk_prob=True)
    # Transformers writes the experts transposed to the published ones, so the engine seeds them.
    (folder / "model.safetensors").unlink()


def qwen3_8b_widths(folder: Path) -> None:
    """Its rows are as wide as Qwen3-VL-8B's, for measuring what moving them costs."""
    images = hf.Qwen2VLImageProcessor(size=AREA | {"longest_edge": 2048 * 2048}, patch_size=16)
    encoder = ENCODER | {"depth": 3, "deepstack_visual_indexes": [0, 1, 2], "hidden_size": 32}
    save(
        folder,
        hf.Qwen3VLForConditionalGeneration,
        hf.Qwen3VLProcessor,
        images,
        hf.Qwen3VLVideoProcessor(size=AREA),
        encoder | {"out_hidden_size": 4096, "num_position_embeddings": 64},
        **{"hidden_size": 4096, "intermediate_size": 32, "num_hidden_layers": 3, "head_dim": 32},
        **{"num_attention_heads": 1, "num_key_value_heads": 1},
        rope_parameters=ROPE | {"mrope_interleaved": True},
    )


def qwen3_8b_proportions(folder: Path) -> None:
    """Qwen3-VL-8B at half of its widths and a ninth of its depths, for speed benchmarks.

    In Qwen3-VL-8B, a visual token costs 3.3 GFLOP in the encoder's 27 linear blocks, 0.3 in its
    four mergers and 13.9 in the language model's 36. Each is 1/36 here, but a merger has no depth
    to lose. So there is only one, and an inner width of 1744 in place of 2152 takes out its excess.
    """
    size = AREA | {"longest_edge": 4096 * 4096}
    encoder = {"depth": 3, "num_heads": 8, "hidden_size": 576, "intermediate_size": 1744}
    save(
        folder,
        hf.Qwen3VLForConditionalGeneration,
        hf.Qwen3VLProcessor,
        hf.Qwen2VLImageProcessor(size=AREA, patch_size=16),
        hf.Qwen3VLVideoProcessor(size=size),
        encoder | {"out_hidden_size": 2048, "deepstack_visual_indexes": []},
        **{"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 4},
        **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128},
        rope_parameters=ROPE | {"mrope_section": [24, 20, 20], "mrope_interleaved": True},
    )


def qwen3_8b_size(folder: Path) -> None:
    """Qwen3-VL-8B, but for its vocabulary. It has no weights, and the engine seeds them."""
    encoder = {"depth": 27, "num_heads": 16, "hidden_size": 1152, "intermediate_size": 4304}
    configure(
        folder,
        hf.Qwen3VLForConditionalGeneration,
        hf.Qwen3VLProcessor,
        hf.Qwen2VLImageProcessor(size=AREA | {"longest_edge": 2048 * 2048}, patch_size=16),
        hf.Qwen3VLVideoProcessor(size=AREA),
        encoder | {"out_hidden_size": 4096, "deepstack_visual_indexes": [8, 16, 24]},
        **{"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
        rope_parameters=ROPE | {"mrope_section": [24, 20, 20], "mrope_interleaved": True},
    ).save_pretrained(folder)


def qwen3_5(folder: Path) -> None:
    save_qwen3(folder, hf.Qwen3_5ForConditionalGeneration, {}, **text.HYBRID)


def qwen3_5_moe(folder: Path) -> None:
    experts = EXPERTS | {"shared_expert_intermediate_size": 64}
    save_qwen3(folder, hf.Qwen3_5MoeForConditionalGeneration, {}, **text.HYBRID, **experts)


def save_qwen3(folder: Path, model_class, encoder, **changes) -> None:
    parts = hf.Qwen2VLImageProcessor(size=AREA, patch_size=16), hf.Qwen3VLVideoProcessor(size=AREA)
    encoder = ENCODER | {"num_position_embeddings": 64, "deepstack_visual_indexes": []} | encoder
    save(folder, model_class, hf.Qwen3VLProcessor, *parts, encoder, **changes)


def save(folder: Path, model_class, *parts, **changes) -> None:
    save_model(folder, model_class, configure(folder, model_class, *parts, **changes))


def configure(folder: Path, model_class, processor_class, images, videos, encoder, **changes):
    """Saves the processor, and returns the model's configuration."""
    template = text.chat_template(
        "<|vision_start|><|image_pad|><|vision_end|>", "<|vision_start|><|video_pad|><|vision_end|>"
    )
    tokenizer = text.tokenizer(list(TOKENS.values()), template)
    processor_class(
        image_processor=images, video_processor=videos, tokenizer=tokenizer, chat_template=template
    ).save_pretrained(folder)
    return model_class.config_class(
        architectures=[model_class.__name__],
        vision_config=encoder,
        text_config=text.LANGUAGE_MODEL | {"rope_parameters": ROPE} | changes,
        tie_word_embeddings=False,
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in TOKENS.items()},
    )
