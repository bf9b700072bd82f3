"""A picture that comes again is decoded only if its pixels are needed, and is the same picture."""

import copy
import io
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import ExifTags, Image
from vllm.config import MultiModalConfig
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.media.image import ImageMediaIO

from tests.server import PICTURES
from vllm_tofu.integration.decoded import DecodedFiles

STOCK = getattr(ImageMediaIO.load_bytes, "__wrapped__", ImageMediaIO.load_bytes)


def files(gigabytes=1):
    return DecodedFiles(MultiModalConfig(mm_processor_cache_gb=gigabytes))


@pytest.fixture
def load():
    return partial(files().load, None)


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
def test_the_second_time_gives_the_same_name_and_pixels_and_decodes_late(load, saved, use):
    data, decode = file(*saved), Mock(wraps=STOCK)
    first, second = (load(decode, ImageMediaIO(), data) for _ in range(2))
    assert (name(second), second.size, decode.call_count) == (name(first), first.size, 1)
    assert np.array_equal(use(second.media), use(first.media))
    assert decode.call_count == 2


def test_other_settings_give_another_picture(load):
    data, readers = file("RGBA", "PNG"), [ImageMediaIO(rgba_background_color=(0, 0, 0))]
    for reader in [*readers, ImageMediaIO(), ImageMediaIO(None)] * 2:
        found, stock = load(STOCK, reader, data), STOCK(reader, data)
        assert name(found) == name(stock) and np.array_equal(found.media, stock.media)


def test_a_damaged_file_is_refused_every_time(load):
    for _ in range(2):
        with pytest.raises(ValueError, match="Failed to load image"):
            load(STOCK, ImageMediaIO(), file("RGB", "JPEG")[:-200])


@pytest.mark.parametrize(("gigabytes", "salts"), [(1, ["a", "b", None]), (0, [None] * 3)])
def test_another_tenant_or_a_server_with_no_processor_cache_decodes_at_once(gigabytes, salts):
    known, data, decode = files(gigabytes), file("RGB", "JPEG"), Mock(wraps=STOCK)
    for salt in salts:
        known.load(salt, decode, ImageMediaIO(), data)
    assert decode.call_count == 3
