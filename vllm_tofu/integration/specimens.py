"""Test pictures and clips, as the model's own processor renders them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from vllm.config.multimodal import ImageDummyOptions

from vllm_tofu.integration.prompts import RenderedPrompt

if TYPE_CHECKING:
    from vllm.multimodal.processing.processor import BaseMultiModalProcessor as Processor

SMALL, LARGE = (336, 224), (1008, 672)
"""Widths and heights. Most processors that split pictures split the large one."""
FRAMES, FRAME_RATE = 4, 2.0
QUESTION = " What colours does this picture have? It has"


def picture(size: tuple[int, int], seed: int) -> Image.Image:
    """Patches of colour, so that no two places are alike."""
    colours = np.random.default_rng(seed).integers(256, size=(14, 21, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


@dataclass
class Specimens:
    processor: "Processor"

    def render(self, modality: str, shown: Image.Image) -> RenderedPrompt:
        processor, counts = self.processor, {modality: 1}
        tokenizer = processor.info.get_tokenizer()
        if text := processor.dummy_inputs.get_dummy_text(counts):
            tokens = tokenizer.encode(text)
        else:  # Mistral's tokenizers lay a picture out themselves, from its size.
            size = {modality: ImageDummyOptions(width=shown.width, height=shown.height)}
            tokens = processor.get_dummy_inputs(len(text), counts, size).prompt
        tokens = [*tokens, *tokenizer.encode(QUESTION, add_special_tokens=False)]
        items = processor.info.parse_mm_data({modality: [_as(modality, shown)]})
        return RenderedPrompt(dict(processor(tokens, items)), (modality,))


def _as(modality: str, shown: Image.Image) -> object:
    if modality == "vision_chunk":
        return {"type": "image", "image": shown, "uuid": None}
    if modality == "image":
        return shown
    frames = np.stack([np.roll(np.asarray(shown), 24 * n, axis=1) for n in range(FRAMES)])
    return frames, {
        "fps": FRAME_RATE,
        "duration": FRAMES / FRAME_RATE,
        "total_num_frames": FRAMES,
        "frames_indices": list(range(FRAMES)),
        "video_backend": "opencv",
        "do_sample_frames": False,
    }
