"""Families that the plugin has no entry for. Each is its tokens, its processor and its sizes."""

import json
from pathlib import Path

import transformers as hf

from tests.checkpoints import text
from tests.checkpoints.weights import ENCODER, save_model

WIDTH = text.LANGUAGE_MODEL["hidden_size"]
AREA = {"shortest_edge": 64 * 64, "longest_edge": 448 * 448}
ROPE = text.LANGUAGE_MODEL["rope_parameters"]
LANGUAGE = {key: value for key, value in text.LANGUAGE_MODEL.items() if key != "hidden_act"}
# Shorter than a picture's prompt, and longer than a fused picture.
WINDOWED = LANGUAGE | {
    "head_dim": 32,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {"sliding_attention": ROPE, "full_attention": ROPE},
}


class Words:
    """A tokenizer with a family's special tokens, and the chat template that uses them."""

    def __init__(self, image: str, video: str = "", special: tuple[str, ...] = (), **named: str):
        template = text.chat_template(image.format(**named), video.format(**named))
        self.tokenizer = text.tokenizer(list(special), template, **named)

    def __getitem__(self, name: str) -> int:
        return self.tokenizer.convert_tokens_to_ids(getattr(self.tokenizer, name, name))

    def save(self, folder: Path, processor_class: type, **parts) -> None:
        template = self.tokenizer.chat_template
        processor = processor_class(tokenizer=self.tokenizer, chat_template=template, **parts)
        processor.save_pretrained(folder)


def save(folder: Path, model_class: type, **settings) -> None:
    config = model_class.config_class(**{"tie_word_embeddings": False} | settings)
    save_model(folder, model_class, config)


def save_config(folder: Path, model_class: type, architecture: str = "", **settings) -> None:
    """Where vLLM expects other names for the weights than Transformers writes. The test engine
    fills such a model with seeded ones."""
    settings = {"tie_word_embeddings": False} | settings
    names = [architecture or model_class.__name__]
    model_class.config_class(architectures=names, **settings).save_pretrained(folder)


def gemma3(folder: Path) -> None:
    words = Words("{boi_token}", boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    words.tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    images = hf.Gemma3ImageProcessor(size={"height": 224, "width": 224})
    words.save(folder, hf.Gemma3Processor, image_processor=images, image_seq_length=64)
    save_config(
        folder,
        hf.Gemma3ForConditionalGeneration,
        text_config=WINDOWED | {"query_pre_attn_scalar": 32},
        vision_config=ENCODER | {"image_size": 224, "vision_use_head": False},
        mm_tokens_per_image=64,
        **{f"{name}_index": words[name] for name in ("boi_token", "eoi_token", "image_token")},
    )


def gemma4(folder: Path) -> None:
    names = ["boi", "eoi", "image", "boa", "eoa", "audio"]
    named = {f"{name}_token": f"<|{name}|>" for name in names}
    words = Words("{image_token}", "<|video|>", ("<|video|>",), **named)
    words.save(
        folder,
        hf.Gemma4Processor,
        image_processor=hf.Gemma4ImageProcessor(max_soft_tokens=70),
        video_processor=hf.Gemma4VideoProcessor(),
        feature_extractor=hf.Gemma4AudioFeatureExtractor(),
    )
    encoder = {key: value for key, value in ENCODER.items() if key != "image_size"}
    by_layer = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 384}
    save(
        folder,
        hf.Gemma4ForConditionalGeneration,
        text_config=WINDOWED
        | by_layer
        | {"global_head_dim": 32, "use_bidirectional_attention": "vision"},
        vision_config=encoder
        | {"patch_size": 16, "num_key_value_heads": 2, "head_dim": 32}
        | {"position_embedding_size": 128, "default_output_length": 70},
        video_token_id=words["<|video|>"],
        **{f"{name}_token_id": words[f"{name}_token"] for name in names[:3]},
    )


def mistral3(folder: Path) -> None:
    words = Words("[IMG]", special=("[IMG]", "[IMG_BREAK]", "[IMG_END]"))
    images = hf.PixtralImageProcessor(size={"longest_edge": 336}, patch_size=14)
    words.save(
        folder, hf.PixtralProcessor, image_processor=images, patch_size=14, spatial_merge_size=2
    )
    save(
        folder,
        hf.Mistral3ForConditionalGeneration,
        text_config=text.language_model("mistral", head_dim=32, sliding_window=None),
        vision_config=ENCODER | {"model_type": "pixtral", "image_size": 336},
        image_token_index=words["[IMG]"],
    )


def llama4(folder: Path) -> None:
    names = "image", "image_start", "image_end", "patch", "tile_x_separator", "tile_y_separator"
    words = Words("<|image|>", special=tuple(f"<|{name}|>" for name in names))
    images = hf.Llama4ImageProcessor(size={"height": 168, "width": 168}, max_patches=4)
    words.save(folder, hf.Llama4Processor, image_processor=images)
    projector = dict.fromkeys(("projector_input_dim", "projector_output_dim"), WIDTH)
    save(
        folder,
        hf.Llama4ForConditionalGeneration,
        text_config=text.LANGUAGE_MODEL
        | {"head_dim": 32, "intermediate_size_mlp": 256, "num_local_experts": 2}
        | {"no_rope_layer_interval": 2, "attention_chunk_size": 256},
        vision_config=ENCODER
        | projector
        | {"image_size": 168, "intermediate_size": 256, "vision_output_dim": WIDTH},
        image_token_index=words["<|patch|>"],
    )


def glm4v(folder: Path, model_class=hf.Glm4vForConditionalGeneration, save=save) -> None:
    tokens = {
        f"{kind}{part}_token_id": f"<|{marker}{kind}|>"
        for kind in ("image", "video")
        for part, marker in (("", ""), ("_start", "begin_of_"), ("_end", "end_of_"))
    }
    image, video = (f"<|begin_of_{k}|><|{k}|><|end_of_{k}|>" for k in ("image", "video"))
    words = Words(image, video, tuple(tokens.values()))
    words.save(
        folder,
        hf.Glm4vProcessor,
        image_processor=hf.Glm4vImageProcessor(size=AREA | {"longest_edge": 2 * 448 * 448}),
        video_processor=hf.Glm4vVideoProcessor(size=AREA),
    )
    rope = ROPE | {"mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5}
    save(
        folder,
        model_class,
        text_config=text.LANGUAGE_MODEL | {"rope_parameters": rope},
        vision_config={"depth": 2, "num_heads": 2, "hidden_size": 64, "image_size": 112}
        | {"intermediate_size": 128, "out_hidden_size": WIDTH},
        **{name: words[token] for name, token in tokens.items()},
    )


def minicpmv4_6(folder: Path) -> None:
    pairs = {"image": "image", "slice": "slice", "image_id": "image_id"}
    named = {f"{name}_start_token": f"<{tag}>" for name, tag in pairs.items()}
    named |= {f"{name}_end_token": f"</{tag}>" for name, tag in pairs.items()}
    named |= {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    words = Words("{image_token}", "{video_token}", **named)
    slices = {"max_slice_nums": 2, "scale_resolution": 336}
    words.save(
        folder,
        hf.MiniCPMV4_6Processor,
        image_processor=hf.MiniCPMV4_6ImageProcessor(**slices),
        video_processor=hf.MiniCPMV4_6VideoProcessor(**slices),
    )
    save(
        folder,
        hf.MiniCPMV4_6ForConditionalGeneration,
        text_config=text.language_model("qwen3_5_text", **text.HYBRID),
        vision_config=ENCODER | {"insert_layer_id": 0},
        insert_layer_id=0,
        image_size=336,
        image_token_id=words["image_token"],
        video_token_id=words["video_token"],
    )


def kimi_k25(folder: Path) -> None:
    tokens = tuple(f"<|media_{name}|>" for name in ("begin", "content", "pad", "end"))
    words = Words("{}image{}{}{}".format(*tokens), special=tokens)
    words.tokenizer.save_pretrained(folder)
    limits = ("in_patch_limit", "in_patch_limit_each_frame", "in_patch_limit_video")
    media = dict.fromkeys(limits, 512) | dict.fromkeys(("image_mean", "image_std"), (0.5,) * 3)
    media |= {"patch_size": 14, "merge_kernel_size": 2, "temporal_merge_kernel_size": 4}
    media |= {"patch_limit_on_one_side": 64, "fixed_output_tokens": None}
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": media}))
    latent = {"kv_lora_rank": 512, "q_lora_rank": 64, "qk_rope_head_dim": 64}
    latent |= {"qk_nope_head_dim": 32, "v_head_dim": 32, "num_key_value_heads": 4}
    save_config(
        folder,
        hf.Kimi_K25ForConditionalGeneration,
        "KimiK25ForConditionalGeneration",
        text_config=text.language_model("deepseek_v3", **latent, first_k_dense_replace=2),
        vision_config={key: value for key, value in ENCODER.items() if key != "image_size"},
        projection_hidden_size=64,
        use_unified_vision_chunk=True,
        image_token_id=words["<|media_pad|>"],
    )


def paddleocr_vl(folder: Path) -> None:
    start, end = "<|IMAGE_START|>", "<|IMAGE_END|>"
    words = Words(
        start + "{image_token}" + end, special=(start, end), image_token="<|IMAGE_PLACEHOLDER|>"
    )
    words.save(
        folder, hf.PaddleOCRVLProcessor, image_processor=hf.PaddleOCRVLImageProcessor(size=AREA)
    )
    rope = ROPE | {"mrope_section": [6, 5, 5]}
    save_config(
        folder,
        hf.PaddleOCRVLForConditionalGeneration,
        text_config=text.LANGUAGE_MODEL | {"head_dim": 32, "rope_parameters": rope},
        vision_config=ENCODER,
        image_token_id=words["image_token"],
        vision_start_token_id=words[start],
        vision_end_token_id=words[end],
    )


def deepseek_ocr(folder: Path) -> None:
    Words("<image>", special=("<image>",)).tokenizer.save_pretrained(folder)
    (folder / "processor_config.json").write_text('{"processor_class": "DeepseekOCRProcessor"}')
    dense = {"use_mla": False, "first_k_dense_replace": 2, "num_key_value_heads": 4}
    dense |= dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 0)
    dense |= {"kv_lora_rank": None, "q_lora_rank": None}
    config = {
        "architectures": ["DeepseekOCRForCausalLM"],
        "model_type": "deepseek_vl_v2",
        "tile_tag": "2D",
        "tie_word_embeddings": False,
        "language_config": text.LANGUAGE_MODEL | dense | {"architectures": ["DeepseekForCausalLM"]},
        "projector_config": {"projector_type": "linear", "input_dim": 2048, "n_embed": WIDTH},
    }
    (folder / "config.json").write_text(json.dumps(config))
