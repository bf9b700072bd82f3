"""What the matrix shows to a model, by name."""

from functools import cache

from PIL import Image, ImageOps

from tests.server import PICTURES
from tests.serving.support import clip
from vllm_tofu.measure.client import user_message


def picture(index, size):
    return Image.open(PICTURES[index]).convert("RGB").resize(size)


def spot(lit):
    """Black, with one white square that is off centre in both directions."""
    image = Image.new("RGB", (672, 448))
    image.paste("white" if lit else "black", (476, 56, 616, 196))
    return image


@cache
def frames(name):
    """One for an image. A name that ends in " negative" has the same size and other content."""
    if name.endswith(" negative"):
        return [ImageOps.invert(frame) for frame in frames(name.removesuffix(" negative"))]
    # The clip is longer than it is wide, and ends on repeats. So the text after it takes its
    # M-RoPE position from tokens that fusion removes.
    film = [picture(index, (128, 96)) for index in (0, 0, 3, 3, *[0] * 8)]
    return {
        "tall": [picture(0, (360, 500))],
        "wide": [picture(5, (500, 300))],
        "clip": film,
        "short clip": film[:4],
        "spot": [spot(lit=True)],
        "small spot": [spot(lit=True).resize((224, 224))],
        "faded": [Image.blend(picture(2, (400, 400)), Image.new("RGB", (400, 400), "red"), 0.8)],
        "black": [spot(lit=False)],
    }[name]


@cache
def content_part(name):
    if len(frames(name)) == 1:
        return user_message(frames(name))["content"][0]
    return clip(frames(name))
