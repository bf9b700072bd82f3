"""A picture that comes again is decoded only if its pixels are needed, and is the same picture."""

import copy
import io
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import ExifTags, Image
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.media.image import ImageMediaIO

from tests.server import PICTURES
from vllm_tofu.integration import decoding

STOCK = getattr(ImageMediaIO.load_bytes, "__wrapped__", ImageMediaIO.load_bytes)


@pytest.fixture(autouse=True)
def forget():
    decoding._decoded.clear()


def file(mode, kind, orientation=1):
    with Image.open(PICTURES[0]) as photo:
        picture, exif, out = photo.resize((60, 40)).convert(mode), Image.Exif(), io.BytesIO()
    if mode == "RGBA":
        picture.putalpha(100)
    exif[ExifTags.Base.Orientation] = orientation
    picture.save(out, kind, exif=exif)
    return out.getvalue()


def name(found):
    return MultiModalHasher.hash_kwargs("sha256", image=found)


@pytest.mark.parametrize("use", [lambda i: i, lambda i: i.resize((9, 7)), copy.deepcopy])
@pytest.mark.parametrize(
    "saved", [("RGB", "JPEG"), ("RGB", "JPEG", 6), ("RGBA", "PNG"), ("P", "GIF"), ("CMYK", "TIFF")]
)
def test_the_second_time_gives_the_same_name_and_pixels_and_decodes_late(saved, use):
    data, decode = file(*saved), Mock(wraps=STOCK)
    first, second = (decoding.load_bytes(decode, ImageMediaIO(), data) for _ in range(2))
    assert (name(second), second.size, decode.call_count) == (name(first), first.size, 1)
    assert np.array_equal(use(second.media), use(first.media))
    assert decode.call_count == 2


def test_other_settings_give_another_picture():
    data, readers = file("RGBA", "PNG"), [ImageMediaIO(rgba_background_color=(0, 0, 0))]
    for reader in [*readers, ImageMediaIO(), ImageMediaIO(None)] * 2:
        found, stock = decoding.load_bytes(STOCK, reader, data), STOCK(reader, data)
        assert name(found) == name(stock) and np.array_equal(found.media, stock.media)


def test_a_damaged_file_is_refused_every_time():
    for _ in range(2):
        with pytest.raises(ValueError, match="Failed to load image"):
            decoding.load_bytes(STOCK, ImageMediaIO(), file("RGB", "JPEG")[:-200])
