"""Tiny seeded checkpoints of real architectures, generated offline and cached on disk."""

import hashlib
import importlib
import json
import tempfile
from pathlib import Path

from filelock import FileLock

SOURCES = Path(__file__).parent
CACHE = SOURCES.parents[1] / ".checkpoint_cache"
SHARED_SOURCES = ("text.py", "weights.py", "generic.py")

# Name -> the module of this package and its function that writes the checkpoint into a folder.
GENERATORS = {
    "internvl": ("internvl", "qwen2"),
    "internvl-phi3": ("internvl", "phi3"),
    "internvl-internlm2": ("internvl", "internlm2"),
    "internvl-internlm2.5": ("internvl", "internlm2_5"),
    "internvl-llama3": ("internvl", "llama3"),
    "internvl-8b-proportions": ("internvl", "proportions_of_8b"),
    "internvl-8b": ("internvl", "size_of_8b"),
    "internvl-hf": ("internvl_hf", "internvl"),
    "idefics3": ("idefics3", "idefics3"),
    "smolvlm": ("idefics3", "smolvlm"),
    "llava": ("llava", "llava"),
    "llava-interleave": ("llava", "interleave"),
    "llava-next": ("llava", "llava_next"),
    "llava-onevision": ("llava", "onevision"),
    "phi3v": ("phi3v", "phi3v"),
    "qwen2-vl": ("qwen", "qwen2"),
    "qwen2.5-vl": ("qwen", "qwen2_5"),
    "qwen3-vl": ("qwen", "qwen3"),
    "qwen3-vl-8b-widths": ("qwen", "qwen3_8b_widths"),
    "qwen3-vl-8b-proportions": ("qwen", "qwen3_8b_proportions"),
    "qwen3-vl-8b": ("qwen", "qwen3_8b_size"),
    "qwen3-vl-moe": ("qwen", "qwen3_moe"),
    "qwen3.5": ("qwen", "qwen3_5"),
    "qwen3.5-moe": ("qwen", "qwen3_5_moe"),
    "gemma3": ("generic", "gemma3"),
    "gemma4": ("generic", "gemma4"),
    "mistral3": ("generic", "mistral3"),
    "llama4": ("generic", "llama4"),
    "glm-4v": ("generic", "glm4v"),
    "minicpm-v4.6": ("generic", "minicpmv4_6"),
    "kimi-k2.5": ("generic", "kimi_k25"),
    "paddleocr-vl": ("generic", "paddleocr_vl"),
    "deepseek-ocr": ("generic", "deepseek_ocr"),
    "aria": ("unforeseen", "aria"),
    "glm-ocr": ("unforeseen", "glm_ocr"),
    "blip2": ("unforeseen", "blip2"),
    "lfm2-vl": ("unforeseen", "lfm2_vl"),
    "cohere2-vision": ("unforeseen", "cohere2_vision"),
}


def checkpoint(name: str) -> Path:
    """The checkpoint's folder, generated unless the same source has already written it."""
    module, function = GENERATORS[name]
    sources = [SOURCES / file for file in (*SHARED_SOURCES, f"{module}.py")]
    sources += sorted((SOURCES / "remote_code").glob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    folder = CACHE / digest[:12] / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / f"{name}.lock"):
        if not folder.exists():
            generate = getattr(importlib.import_module(f"{__name__}.{module}"), function)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                draft = Path(scratch) / name
                draft.mkdir()
                generate(draft)
                draft.rename(folder)
    return folder


def serve_flags(name: str) -> list[str]:
    """What `vllm serve` needs for this checkpoint, as it does for the published one."""
    config = json.loads((checkpoint(name) / "config.json").read_text())
    return ["--trust-remote-code"] if "auto_map" in config else []
