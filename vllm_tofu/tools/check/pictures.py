"""The check's own pictures: a drawn scene, with a small label whose number is known."""

import random

from PIL import Image, ImageDraw, ImageFilter, ImageOps

from vllm_tofu.measure.planting import Planted, plant

SIZE = 768, 512
COLOURS = ("firebrick", "gold", "forestgreen", "navy", "darkorange", "purple", "white")


def labelled_scene(seed: int) -> Planted:
    chance, (width, height) = random.Random(seed), SIZE
    scene = ImageOps.colorize(Image.linear_gradient("L").resize(SIZE), "skyblue", "wheat")
    draw = ImageDraw.Draw(scene)
    for colour in chance.sample(COLOURS, 4):
        side = chance.randint(60, 160)
        left, top = chance.randint(0, width - side), chance.randint(0, height - side)
        chance.choice([draw.ellipse, draw.rectangle])((left, top, left + side, top + side), colour)
    return plant(scene.filter(ImageFilter.GaussianBlur(1)), f"check {seed}")
