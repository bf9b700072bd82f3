"""Renders pages, screenshots and labelled photos with known answers, for `eval` and `calibrate`.

python -m benchmarks.small_print OUT --photos FOLDER --count 24 --seed 1
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps
from rich.progress import track

from vllm_tofu.measure import planting
from vllm_tofu.tools.cli.arguments import positive

WORDS = (  # noqa: SIM905
    "the a of to and for with each all any order goods delivery payment month customer service "
    "terms within days after before notice shall may must include receive return keep copy this "
    "agreement price tax supply report period review change request office team plan"
).split()
FIELDS = ["Invoice", "Account", "Order", "Ticket", "Customer", "Contract", "Parcel", "Room"]
THEMES = [("white", "black"), ("white", "#999999"), ("#1e1e24", "#d0d0d0"), ("#f4f0e0", "#2050b0")]

Rendered = tuple[Image.Image, str, str]
"""A picture, a question and its answer."""


def sentence(chance: random.Random, words: int) -> str:
    return " ".join(chance.choices(WORDS, k=words)).capitalize()


def numbered(chance: random.Random, count: int) -> dict[str, str]:
    return {name: str(chance.randint(1000, 9999)) for name in chance.sample(FIELDS, count)}


def asking(picture: Image.Image, fields: dict[str, str], chance: random.Random) -> Rendered:
    name = chance.choice(list(fields))
    return picture, f"What is the {name.lower()} number? Answer with the number.", fields[name]


def page(chance: random.Random) -> Rendered:
    """A4 at 150 dpi, in 10 to 12 points, with a few numbered lines among its paragraphs."""
    paper, ink = chance.choice(THEMES[:2])
    picture, size = Image.new("RGB", (1240, 1754), paper), chance.randint(21, 25)
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(size)
    draw.text((120, 110), sentence(chance, 3), "black", ImageFont.load_default(44))
    fields = numbered(chance, 3)
    lines = [sentence(chance, 11) + "." for _ in range(chance.randint(6, 30))] + [""] * 4
    lines += [f"{name} number: {number}" for name, number in fields.items()]
    chance.shuffle(lines)
    draw.multiline_text((120, 220), "\n".join(lines), ink, font, spacing=size * 0.6)
    return asking(picture, fields, chance)


def screenshot(chance: random.Random) -> Rendered:
    """A full-HD window with a title bar, a menu and cards."""
    paper, ink = chance.choice(THEMES)
    picture, size = Image.new("RGB", (1920, 1080), paper), chance.randint(18, 24)
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(size)
    draw.rectangle((0, 0, 1920, 64), "#3060a0")
    draw.text((24, 18), sentence(chance, 2), "white", ImageFont.load_default(26))
    menu = "\n".join(sentence(chance, 2) for _ in range(7))
    draw.multiline_text((24, 100), menu, ink, font, spacing=28)
    fields = numbered(chance, chance.randint(2, 5))
    for (name, number), slot in zip(fields.items(), chance.sample(range(12), 5), strict=False):
        left, top = 340 + slot % 4 * 390, 120 + slot // 4 * 310
        draw.rounded_rectangle((left, top, left + 350, top + 150), 10, outline="#888888")
        text = f"{name} number: {number}\n{sentence(chance, 3)}"
        draw.multiline_text((left + 20, top + 30), text, ink, font, spacing=24)
    return asking(picture, fields, chance)


def labelled(path: Path, chance: random.Random) -> Rendered:
    with Image.open(path) as photo:
        planted = planting.plant(ImageOps.exif_transpose(photo), str(chance.random()))
    return planted.picture, planting.QUESTION, planted.number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--photos", type=Path, default=Path("demo/pictures"), help="of JPEGs")
    parser.add_argument("--count", type=positive, default=24, help="of each kind (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="fit on one, and score on another")
    args = parser.parse_args()
    if not (photos := sorted(args.photos.rglob("*.jpg"))):
        parser.error(f"{args.photos} has no .jpg file")
    kinds = {
        "page": page,
        "screenshot": screenshot,
        "labelled photo": lambda chance: labelled(chance.choice(photos), chance),
    }
    args.output.mkdir(parents=True)
    with (args.output / "questions.jsonl").open("w") as questions:
        for number in track(range(args.count), "Rendering"):
            for task, render in kinds.items():
                picture, question, answer = render(random.Random(f"{args.seed} {task} {number}"))
                name = f"{task.split()[-1]}-{number}"
                picture.save(args.output / f"{name}.png", compress_level=1)
                record = {"id": name, "task": task, "images": [f"{name}.png"], "question": question}
                print(json.dumps(record | {"answer": answer, "scoring": "digits"}), file=questions)


if __name__ == "__main__":
    main()
