"""Plants small print with a known answer in a picture."""

import io
import random
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFont

from vllm_tofu.measure.client import inline

QUESTION = "What is the PIN? Answer with the number."
"""It names the label, since a chart or a receipt has many other numbers."""
SIDES = (1536, 3072)
"""The range of the longest side. At less, a thumbnail would show the print as well as a tile."""
HEIGHTS = (1 / 90, 1 / 60)
"""Of the letters, as a share of that side."""
INKS = [
    ("white", "black"),
    ("white", "#aaaaaa"),
    ("black", "white"),
    ("#fadc3c", "#c81e1e"),
    ("#3c9646", "#d2463c"),
]
"""Paper and ink: plain, faint, inverted, coloured, and two colours that are alike in grey."""


@dataclass(frozen=True)
class Planted:
    picture: Image.Image
    number: str

    def url(self) -> str:
        self.picture.save(buffer := io.BytesIO(), "JPEG", quality=92, subsampling=0)
        return inline("image/jpeg", buffer.getvalue())


def plant(picture: Image.Image, seed: str) -> Planted:
    chance = random.Random(seed)
    side = min(max(*picture.size, SIDES[0]), SIDES[1])
    size = [max(round(length * side / max(picture.size)), 1) for length in picture.size]
    canvas = picture.convert("RGB").resize((size[0], size[1]), Image.Resampling.LANCZOS)
    number, (paper, ink) = str(chance.randint(1000, 9999)), chance.choice(INKS)
    font = ImageFont.load_default(height := round(side * chance.uniform(*HEIGHTS)))
    draw, text = ImageDraw.Draw(canvas), f"PIN: {number}"
    width = draw.textlength(text, font)
    left = chance.uniform(0.05, 0.95) * (canvas.width - width)
    top = chance.uniform(0.05, 0.95) * (canvas.height - height)
    margin = height / 3
    draw.rectangle(
        (left - margin, top - margin, left + width + margin, top + height + margin), paper
    )
    draw.text((left, top), text, ink, font)
    return Planted(canvas, number)
