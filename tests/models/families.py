"""The matrix: one row for each generated checkpoint."""

from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True)
class Family:
    checkpoint: str
    video: bool = False
    layout: bool = False
    """Some of an image's rows are newlines or separators."""
    tiled: bool = True
    """A large image is split into tiles that are encoded independently."""
    mrope: bool = False
    gaps: bool = True
    """Survivors can keep their positions."""
    cautious_merges: bool = True
    """Generated position embeddings can keep all rows further apart than that rule allows."""
    hired: bool = False
    sparse_picture: str = "spot"
    """One of which some can be skipped. OneVision mixes the tiles of a large one."""
    by_transformers: bool = False
    """Transformers can be the oracle."""
    generic: bool = False
    """The plugin has no entry for it."""
    drawn: bool = True
    """It is known which pixels a row stands for."""
    kv_bytes: int | None = None
    """What a token takes in the cache, by hand from the checkpoint's sizes."""
    block: int | None = 128
    """The tokens in a block of the prefix cache. vLLM has none for MLA on a CPU."""
    rounding: float = 0.005
    """In log-probability. MiniCPM pads a batch's pictures, which shows in bfloat16."""
    unforeseen: bool = False
    """It was picked after the generic default was written, and gets fewer checks."""
    quick: bool = False
    """Runs in `make test`."""


Generic = partial(Family, generic=True, tiled=False, drawn=False)
Unforeseen = partial(Generic, unforeseen=True)

FAMILIES = [
    Family("internvl", video=True, hired=True, quick=True),
    Family("llava", tiled=False, hired=True),
    Family("idefics3"),
    Family("internvl-phi3", hired=True),
    Family("internvl-internlm2", hired=True),
    Family("internvl-internlm2.5", hired=True),
    Family("internvl-llama3", hired=True),
    Family("internvl-hf", video=True, hired=True),
    Family("smolvlm"),
    Family("llava-interleave", tiled=False, cautious_merges=False),
    Family("llava-next", layout=True, hired=True, quick=True),
    Family("llava-onevision", video=True, layout=True, sparse_picture="small spot"),
    Family("phi3v", layout=True, gaps=False, hired=True),
    Family("qwen2-vl", video=True, tiled=False, mrope=True, by_transformers=True),
    Family("qwen2.5-vl", video=True, tiled=False, mrope=True, by_transformers=True),
    Family("qwen3-vl", video=True, tiled=False, mrope=True, by_transformers=True, quick=True),
    Family("qwen3-vl-moe", video=True, tiled=False, mrope=True),
    # One of its two layers has a cache: keys and values, for two heads of 64 in bfloat16.
    Family("qwen3.5", video=True, tiled=False, mrope=True, block=256, kv_bytes=2 * 2 * 64 * 2),
    Family("qwen3.5-moe", video=True, tiled=False, mrope=True, block=256),
    # Both prompts are longer than the window, so only the other layer saves.
    Generic("gemma3", drawn=True, quick=True, kv_bytes=2 * 2 * 32 * 4),
    Generic("gemma4", video=True),
    Generic("mistral3", drawn=True),
    # On a CPU its encoder fails on a single tile, so the plugin leaves none out.
    Generic("llama4", drawn=True),
    Generic("glm-4v", video=True, mrope=True, drawn=True),
    Generic("minicpm-v4.6", video=True, mrope=True, block=256, rounding=0.1),
    # Two layers of one latent vector and its rotary part, in float32.
    Generic("kimi-k2.5", block=None, kv_bytes=2 * (512 + 64) * 4),
    Generic("paddleocr-vl", mrope=True),
    Generic("deepseek-ocr", layout=True, cautious_merges=False),
    Unforeseen("aria"),
    Unforeseen("glm-ocr", video=True, mrope=True, drawn=True),
    Unforeseen("blip2", gaps=False),
    Unforeseen("lfm2-vl"),
    Unforeseen("cohere2-vision", tiled=True, drawn=True),
]
FAMILY = {family.checkpoint: family for family in FAMILIES}
