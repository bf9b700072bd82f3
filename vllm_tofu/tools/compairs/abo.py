"""Products from Amazon Berkeley Objects (ABO), in its published layout."""

import csv
import html
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.jsonl import open_text, read_jsonl
from vllm_tofu.measure.workers import progress_bar

LISTINGS = "listings/metadata/listings_*.json.gz"
IMAGE_INDEX = "images/metadata/images.csv.gz"
IMAGES_PER_PRODUCT = 3
MAX_DESCRIPTION_CHARS = 2000


class Phrase(BaseModel, coerce_numbers_to_str=True):
    language_tag: str | None = None
    value: str


class Listing(BaseModel):
    item_id: str
    product_type: list[Phrase] | str = ""
    """ABO's files hold a list, and its README describes a string."""
    main_image_id: str = ""
    other_image_id: list[str] = []
    item_name: list[Phrase] = []
    color: list[Phrase] = []
    material: list[Phrase] = []
    bullet_point: list[Phrase] = []
    product_description: list[Phrase] = []

    def description(self) -> str:
        """Empty unless there is English prose: a name alone describes nothing."""
        prose = _english(self.bullet_point) + _english(self.product_description)
        if not prose:
            return ""
        facts = [f"Color: {value}" for value in _english(self.color)]
        facts += [f"Material: {value}" for value in _english(self.material)]
        return "\n".join([*_english(self.item_name), *facts, *prose])[:MAX_DESCRIPTION_CHARS]


def _english(phrases: list[Phrase]) -> list[str]:
    """The text in the first English locale, since the others repeat it, without its HTML."""
    english = [phrase for phrase in phrases if (phrase.language_tag or "").startswith("en")]
    values = [each.value for each in english if each.language_tag == english[0].language_tag]
    texts = (html.unescape(re.sub(r"</?[a-zA-Z][^<>]*>", " ", value)).split() for value in values)
    return [" ".join(words) for words in texts if words]


@dataclass(frozen=True)
class Product:
    id: str
    type: str
    description: str
    images: tuple[str, ...]
    """Paths under `images/original`."""


def _image_paths(index: Path) -> dict[str, str]:
    with open_text(index) as file:
        rows = csv.DictReader(file)
        if not {"image_id", "path"} <= set(rows.fieldnames or ()):
            raise TofuError(f"{index}: expected the columns image_id and path")
        return {row["image_id"]: row["path"] for row in rows if row["path"]}


def _listings(shards: list[Path]) -> Iterator[Listing]:
    with progress_bar() as bar:
        for shard in bar.track(shards, description="Reading listings"):
            yield from read_jsonl(shard, Listing)


def load_products(root: Path) -> list[Product]:
    """Those with an English description and enough images, each from one marketplace."""
    if not (shards := sorted(root.glob(LISTINGS))):
        raise TofuError(f"{root}: no {LISTINGS}; unpack abo-listings.tar there")
    paths = _image_paths(root / IMAGE_INDEX)
    products: dict[str, Product] = {}
    for listing in _listings(shards):
        ids = dict.fromkeys([listing.main_image_id, *listing.other_image_id])
        images = tuple(paths[each] for each in ids if each in paths)[:IMAGES_PER_PRODUCT]
        kind = listing.product_type
        kind = kind if isinstance(kind, str) else next((phrase.value for phrase in kind), "")
        if kind and len(images) == IMAGES_PER_PRODUCT and (description := listing.description()):
            products.setdefault(
                listing.item_id, Product(listing.item_id, kind, description, images)
            )
    return list(products.values())
