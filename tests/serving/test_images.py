"""Odd images are answered as stock answers them, and tenants stay apart."""

import pytest
from PIL import Image

from tests.serving.support import cached, clip, cold, encoded, logprobs, part, picture, same

pytestmark = pytest.mark.serving


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(picture(1, (448, 224)), "JPEG", exif=exif)


def with_alpha(alpha):
    image = picture(2).convert("RGBA")
    image.putalpha(alpha)
    return encoded(image)


ODD_IMAGES = {
    "1x1": lambda: encoded(picture(1, (1, 1))),
    "3x22": lambda: encoded(picture(1, (3, 22))),
    "3x3": lambda: encoded(picture(1, (3, 3))),
    "a strip": lambda: encoded(picture(1, (4000, 2))),
    "white": lambda: encoded(Image.new("RGB", (640, 480), "white")),
    "black": lambda: encoded(Image.new("RGB", (640, 480), "black")),
    "CMYK": lambda: encoded(picture(1).convert("CMYK"), "JPEG"),
    "rotated by EXIF": rotated,
    "broken EXIF": lambda: encoded(picture(1), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"),
    "palette transparency": lambda: encoded(picture(1).quantize(8), transparency=0),
    "transparent": lambda: with_alpha(0),
    "one bit": lambda: encoded(picture(1).convert("1")),
    "sixteen bits": lambda: encoded(picture(1).convert("L").convert("I;16")),
    "animated GIF": lambda: encoded(picture(1), "GIF", save_all=True, append_images=[picture(2)]),
    "WebP": lambda: encoded(picture(1), "WEBP"),
}


@pytest.mark.parametrize("name", ODD_IMAGES)
def test_an_odd_image(server, name):
    images = [part(ODD_IMAGES[name]())]
    stock = server.chat(images, tofu={"tau": "off"}, **cold())
    assert logprobs(server.chat(images, tofu={"tau": 1}, **cold())) == same(stock)
    for settings in ({}, {"keep": 0.4}, {"tau": "paper"}):
        tofu = server.chat(images, tofu=settings)["tofu"]
        assert 1 <= tofu["tokens_out"] <= tofu["tokens_in"] == stock["tofu"]["tokens_in"]


def test_images_that_differ_only_in_transparency(server):
    opaque = server.chat([part(with_alpha(255))], logprobs=True)
    faint = server.chat([part(with_alpha(30))], logprobs=True)
    assert cached(faint) == [False]
    assert logprobs(faint) != same(opaque)


def test_the_most_repetitive_input_saves_what_the_floor_allows(server):
    for media in Image.new("RGB", (640, 480), "white"), clip([picture(1, (64, 64))] * 16):
        tofu = server.chat([media])["tofu"]
        assert 0.5 <= tofu["tokens_out"] / tofu["tokens_in"] <= 0.53


def test_the_same_image_twice(server):
    twice = [picture(3)] * 2
    first, second = server.chat(twice, tofu={"tau": 0.99}, **cold())["tofu"]["images"]
    assert first == second
    reply = server.chat(twice, tofu={"tau": 0.9999, "scope": "request"}, **cold())
    assert reply["tofu"]["images"][1]["tokens_out"] == 1


@pytest.mark.parametrize("data", [b"no image", encoded(picture(5), "JPEG")[:1500], b""])
def test_bytes_that_are_no_image(server, data):
    statuses = [server.post([picture(6), part(data)]).status_code for _ in range(2)]
    assert statuses[0] == statuses[1]
    assert 400 <= statuses[0] < 500


@pytest.mark.parametrize("tau", [0.9, "off"])
def test_a_request_refused_after_its_first_trip_is_refused_again(server, tau):
    images = [picture(7)]
    for _ in range(2):
        assert server.post(images, tofu={"tau": tau}, logit_bias={"99999": 1}).status_code == 400
    server.chat(images, tofu={"tau": tau})


def by_uuid(name):
    return {"type": "image_url", "image_url": None, "uuid": name}


@pytest.mark.parametrize("tau", [0.9, "off"])
@pytest.mark.parametrize("salts", [(None, None), ("a", "a"), ("a", "b"), ("a", None)])
def test_a_reused_uuid_means_the_picture_that_was_sent(server, tau, salts):
    def ask(image, salt):
        return server.chat([image], tofu={"tau": tau}, cache_salt=salt, logprobs=True)

    name = f"photo-{tau}-{salts}"
    old = ask(part(encoded(picture(8)), uuid=name), salts[0])
    new = ask(part(encoded(picture(9)), uuid=name), salts[1])
    assert logprobs(new) == same(server.chat([picture(9)], tofu={"tau": tau}, **cold()))
    assert logprobs(new) != same(old)
    assert logprobs(ask(by_uuid(name), salts[1])) == same(new)
    assert logprobs(ask(by_uuid(name), salts[0])) == same(new if salts[0] == salts[1] else old)


def test_a_clips_uuid_remembers_each_sampling(server):
    def tokens(media, frames):
        sampling = {"media_io_kwargs": {"video": {"num_frames": frames}}}
        return server.chat([media | {"uuid": "film"}], **sampling)["tofu"]["tokens_in"]

    film = clip([picture(seed, (64, 64)) for seed in range(8)])
    few, many = tokens(film, 2), tokens(film, 4)
    alone = {"type": "video_url", "video_url": None}
    assert (tokens(alone, 2), tokens(alone, 4)) == (few, many) == (few, 2 * few)


@pytest.mark.parametrize("salt", ["someone else", None])
def test_a_uuid_alone_tells_a_stranger_nothing(server, salt):
    def answer():
        response = server.post([by_uuid(name)], cache_salt=salt)
        return response.status_code, response.text

    name = f"secret-{salt}"
    before = answer()
    server.chat([part(encoded(picture(10)), uuid=name)], cache_salt="owner")
    assert answer() == before
    assert before[0] == 400
