"""From a folder of pictures, through `calibrate`, to a server with the profile and `inspect`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.checkpoints import checkpoint
from tests.server import PICTURES, serve
from tests.serving.support import cold, embeds, logprobs, picture, same, saved
from vllm_tofu import fuse
from vllm_tofu.kernels.reference import fuse_reference
from vllm_tofu.methods.importance import Importance
from vllm_tofu.profiles.format import load_profile

pytestmark = pytest.mark.serving
POSITIONS = 1024
FLAGS = ["--dtype", "float32", "--max-model-len", POSITIONS]
FLAGS += ["--hf-overrides", json.dumps({"text_config": {"max_position_embeddings": POSITIONS}})]


def command(name, *arguments, flags=()):
    program = Path(sys.executable).with_name("vllm-tofu")
    words = [program, name, checkpoint("llava"), *arguments, "--", *FLAGS, *flags]
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrate")
    for seed in range(8):
        picture(seed).save(folder / f"{seed}.png")
    options = [
        "-o",
        folder / "profile.json",
        "--tolerance",
        0.3,
        "--max-tokens",
        4,
        "--min-keep",
        0.2,
    ]
    done = command("calibrate", folder, *options, "--also-at", '{"do_resize": true}')
    assert "Only 8 images" in done.stderr
    assert all(text in done.stdout for text in ("time saved", "no profile", "too few to tell"))
    return folder / "profile.json"


@pytest.fixture(scope="module")
def profiled(path):
    flags = ["--tofu-config.profile", path, "--enable-mm-embeds", "--enable-prompt-tokens-details"]
    with serve(checkpoint("llava"), *FLAGS, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def rows():
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(10, 128, generator=generator).repeat_interleave(20, 0)
    return rows + 0.001 * torch.randn(rows.shape, generator=generator)


def test_the_profile_records_how_it_was_made(path):
    profile = load_profile(path)
    found = profile.calibration
    # Each image has its question and a description, and every third a planted label.
    assert found.data.questions == found.fitted.questions + found.held_out.questions == 19
    assert set(found.fitted.tasks) == {"default", "long descriptions", "planted small print"}
    assert profile.resolutions[0]["size"] == {"shortest_edge": 112}
    assert 0 < found.fitted.divergence <= found.tolerance == 0.3
    assert found.fitted.kept < 0.9


@torch.inference_mode()
def by_transformers(reply, rows, groups, mass, keep_positions):
    """The log-probabilities of the reply's answer, with each group's mean at its first place."""
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(checkpoint("llava"), dtype=torch.float32)
    means, stays = rows.clone(), torch.zeros(len(rows), dtype=torch.bool)
    for members in (groups == group for group in groups.unique()):
        first = members.nonzero()[0]
        means[first], stays[first] = mass[members] @ rows[members] / mass[members].sum(), True
    assert saved(reply) == (~stays).sum() > 0

    fused, answer = reply["prompt_token_ids"], reply["choices"][0]["token_ids"]
    start = fused.index(model.config.image_token_id)
    tokens = torch.tensor(
        fused[:start] + [fused[start]] * saved(reply) + fused[start:] + answer[:-1]
    )
    is_row = tokens == model.config.image_token_id
    inputs = model.get_input_embeddings()(tokens).masked_scatter(is_row[:, None], means)
    kept = (~is_row).masked_scatter(is_row, stays).nonzero()[:, 0]
    logits = model(
        inputs_embeds=inputs[None, kept],
        attention_mask=torch.ones(1, len(kept)),
        position_ids=(kept if keep_positions else torch.arange(len(kept)))[None],
    ).logits[0, -len(answer) :]
    return logits.log_softmax(-1)[range(len(answer)), answer].tolist()


@pytest.mark.parametrize(("padding", "keeps_positions"), [(200, True), (800, False)])
def test_a_profile_gives_weighted_means_at_their_first_places(
    profiled, path, rows, padding, keeps_positions
):
    """The second prompt is too long for the model's positions unless its gaps are closed."""
    image, tenant = [embeds(rows)], cold()
    replies = [profiled.chat(image, "x" * padding, return_token_ids=True, **tenant) for _ in "12"]
    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] > 100
    assert logprobs(replies[1]) == same(replies[0])
    profile, reply = load_profile(path), replies[0]
    assert reply["tofu"]["rule"] == f"profile:{profile.digest}"

    keys, slack, mass = Importance(profile.method, "cpu")(rows)
    groups = fuse_reference(keys, reply["tofu"]["images"][0]["tau"], slack).assignment
    assert by_transformers(reply, rows, groups, mass, keeps_positions) == same(reply)
    assert by_transformers(reply, rows, groups, mass, not keeps_positions) != same(reply)


def test_a_numeric_tau_is_still_algorithm_one(profiled, rows):
    reply = profiled.chat([embeds(rows)], tofu={"tau": 0.9}, **cold())
    stock = profiled.chat([embeds(fuse(rows, 0.9).tokens)], tofu={"tau": "off"}, **cold())
    assert logprobs(reply) == same(stock)


def test_the_cautious_rule_keeps_positions(profiled, rows):
    reply = profiled.chat([embeds(rows)], tofu={"tau": "cautious"}, return_token_ids=True, **cold())
    groups = fuse(rows, reply["tofu"]["images"][0]["tau"]).assignment
    assert by_transformers(reply, rows, groups, torch.ones(len(rows)), True) == same(reply)


def test_an_answer_ends_where_the_positions_do(profiled, rows):
    endless = {"max_tokens": None, "ignore_eos": True}
    fused, stock = (
        profiled.chat([embeds(rows)], "x" * 640, {"tau": tau}, **endless) for tau in ("auto", "off")
    )
    assert saved(fused) > 0
    assert fused["usage"]["completion_tokens"] == stock["usage"]["completion_tokens"]


def test_a_beam_search_ends_where_the_positions_do(profiled, rows):
    beams = {"use_beam_search": True, "max_tokens": None, "ignore_eos": True}
    reply = profiled.chat([embeds(rows)], "x" * 660, **beams)
    assert reply["usage"]["total_tokens"] + saved(reply) == POSITIONS


@pytest.mark.parametrize("padding", [560, 600, 640])
@pytest.mark.parametrize("length", [{"min_tokens": 300}, {"ignore_eos": True}])
def test_gaps_close_for_an_answer_of_a_stated_length(profiled, rows, padding, length):
    reply = profiled.chat([embeds(rows)], "x" * padding, max_tokens=300, **length)
    assert reply["usage"]["completion_tokens"] == 300


@pytest.mark.parametrize("settings", [{"budget": 3}, {"keep": 0.05}, {"scope": "request"}])
def test_the_profiles_floor_holds_for_each_image(profiled, path, settings):
    images = profiled.chat([PICTURES[0]] * 2, tofu=settings)["tofu"]["images"]
    least = min(image["tokens_out"] / image["tokens_in"] for image in images)
    assert 0 < load_profile(path).min_keep <= least < 0.25


@pytest.mark.parametrize("settings", [{"keep": 0.4}, {"budget": 20}])
def test_searches_reach_their_target(profiled, settings):
    tofu = profiled.chat(PICTURES[:1], tofu=settings)["tofu"]
    target = settings.get("budget") or 0.4 * tofu["tokens_in"]
    assert int(0.95 * target) <= tofu["tokens_out"] <= target


def test_inspect_counts_as_the_server_does(profiled, path, tmp_path):
    settings = {"auto": {}, "0.8,scope=request": {"tau": 0.8, "scope": "request"}}
    options = ["-s", *settings, "off", "-o", tmp_path / "new" / "fused.png"]
    said = command("inspect", *PICTURES[:2], *options, flags=["--tofu-config.profile", path]).stdout
    for text, tofu in (settings | {"off": {"tau": "off"}}).items():
        images = profiled.chat(PICTURES[:2], tofu=tofu)["tofu"]["images"]
        for file, image in zip(PICTURES, images, strict=False):
            assert f"{file.name}, {text}: {image['tokens_in']} → {image['tokens_out']} " in said
    with Image.open(tmp_path / "new" / "fused.png") as drawn:
        assert drawn.width > drawn.height
