"""Architectures that were picked from vLLM's registry after the generic default was written."""

from pathlib import Path

import transformers as hf

from tests.checkpoints import text
from tests.checkpoints.generic import WIDTH, WINDOWED, Words, glm4v, save_config
from tests.checkpoints.weights import ENCODER


def aria(folder: Path) -> None:
    words = Words("{image_token}", image_token="<|img|>")
    words.save(folder, hf.AriaProcessor, image_processor=hf.AriaImageProcessor(max_image_size=490))
    save_config(
        folder,
        hf.AriaForConditionalGeneration,
        text_config=text.language_model("aria_text", moe_num_experts=2),
        vision_config=ENCODER | {"image_size": 490, "num_hidden_layers": 1},
        image_token_index=words["image_token"],
    )


def glm_ocr(folder: Path) -> None:
    glm4v(folder, hf.GlmOcrForConditionalGeneration, save_config)


def blip2(folder: Path) -> None:
    """OPT's positions are absolute, so gaps in them cannot be confirmed."""
    words = Words("", image_token="<image>")
    images = hf.BlipImageProcessor(size={"height": 112, "width": 112})
    hf.Blip2Processor(images, words.tokenizer, num_query_tokens=32).save_pretrained(folder)
    opt = {"ffn_dim": 256, "word_embed_proj_dim": WIDTH, "max_position_embeddings": 2048}
    sizes = {key: text.LANGUAGE_MODEL[key] for key in ENCODER if key in text.LANGUAGE_MODEL}
    save_config(
        folder,
        hf.Blip2ForConditionalGeneration,
        text_config=sizes | opt | {"model_type": "opt", "vocab_size": 384},
        vision_config=ENCODER,
        qformer_config=sizes | {"encoder_hidden_size": 64},
        image_token_index=words["image_token"],
    )


def lfm2_vl(folder: Path) -> None:
    markers = ["<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
    markers += [f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5)]
    words = Words("{image_token}", special=tuple(markers), image_token="<image>")
    images = hf.Lfm2VlImageProcessor(
        max_tiles=4, tile_size=192, min_image_tokens=16, max_image_tokens=36
    )
    words.save(folder, hf.Lfm2VlProcessor, image_processor=images)
    encoder = {key: value for key, value in ENCODER.items() if key != "image_size"}
    save_config(
        folder,
        hf.Lfm2VlForConditionalGeneration,
        text_config=text.language_model(
            "lfm2",
            layer_types=["conv", "full_attention"],
            conv_dim=WIDTH,
            block_dim=WIDTH,
            block_ff_dim=256,
        ),
        vision_config=encoder | {"model_type": "siglip2_vision_model", "patch_size": 16},
        projector_hidden_size=WIDTH,
        image_token_id=words["image_token"],
    )


def cohere2_vision(folder: Path) -> None:
    names = "boi", "eoi", "image", "img_line_break"
    words = Words("{image_token}", **{f"{name}_token": f"<|{name}|>" for name in names})
    images = hf.Cohere2VisionImageProcessor(
        size={"height": 168, "width": 168}, max_patches=6, patch_size=6
    )
    words.save(folder, hf.Cohere2VisionProcessor, image_processor=images)
    rope = {"rope_parameters": text.LANGUAGE_MODEL["rope_parameters"], "logit_scale": 0.1}
    save_config(
        folder,
        hf.Cohere2VisionForConditionalGeneration,
        text_config=WINDOWED | rope | {"model_type": "cohere2", "tie_word_embeddings": True},
        vision_config=ENCODER | {"model_type": "siglip_vision_model", "image_size": 168},
        alignment_intermediate_size=256,
        image_token_id=words["image_token"],
        tie_word_embeddings=True,
    )
