"""Rewrites the list of architectures in docs/compatibility.md from the installed vLLM's registry.

python -m scripts.architectures
"""

import json
import re
from pathlib import Path

import vllm
from vllm.model_executor.models.registry import _MULTIMODAL_MODELS

from tests.checkpoints import checkpoint
from tests.models.families import FAMILIES

PAGE = Path(__file__).parents[1] / "docs" / "compatibility.md"
LISTED = re.compile(r"(?<=<!-- architectures -->\n).*(?=<!-- end -->)", re.DOTALL)
# What the start refuses, as it shows in a model's source.
OBSTACLES = {
    "EncDecMultiModalProcessor": "refused: cross-attention",
    "mm_prefix_span_leading_pad_modulus": "refused: pads an image by its place in the prompt",
}


def source_of(module: str) -> str:
    """Read and not imported, since some need a GPU's libraries."""
    root = Path(vllm.__file__).parent
    if "." not in module:
        return (root / "model_executor" / "models" / f"{module}.py").read_text(encoding="utf-8")
    package = root.parent / module.replace(".", "/")
    configs = root.glob(f"transformers_utils/configs/{package.name}.py")
    return "".join(f.read_text(encoding="utf-8") for f in (*package.rglob("*.py"), *configs))


def table() -> str:
    configs = (json.loads((checkpoint(f.checkpoint) / "config.json").read_text()) for f in FAMILIES)
    tested = {config["architectures"][0] for config in configs}
    groups: dict[str, list[str]] = {"tested": [], "generic": []}
    for name, (module, _) in sorted(_MULTIMODAL_MODELS.items()):
        source = source_of(module)
        if name in tested:
            groups["tested"].append(name)
        elif '"audio"' not in source or re.search('"(image|video)"', source):
            status = next((text for sign, text in OBSTACLES.items() if sign in source), "generic")
            groups.setdefault(status, []).append(name)
    rows = [f"| {status} | {len(names)} | {', '.join(names)} |" for status, names in groups.items()]
    return "\n".join(["| status | count | architectures |", "|---|--:|---|", *rows, ""])


if __name__ == "__main__":
    PAGE.write_text(LISTED.sub(lambda _: table(), PAGE.read_text("utf-8")), "utf-8")
