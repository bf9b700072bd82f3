"""Profiles as files, and the parts of `calibrate` and `inspect` that need no engine."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints import checkpoint
from tests.server import ROOT
from tests.serving.support import picture
from vllm_tofu.errors import TofuError
from vllm_tofu.integration.reading import effect
from vllm_tofu.measure.files import whole
from vllm_tofu.measure.questions import Question
from vllm_tofu.profiles import choice
from vllm_tofu.profiles.fingerprint import fingerprint, sample_files, sample_tensor
from vllm_tofu.profiles.format import Measured, load_profile
from vllm_tofu.tools.calibration import search
from vllm_tofu.tools.calibration.bounds import least_tolerance, verdict
from vllm_tofu.tools.calibration.split import group_by_image
from vllm_tofu.tools.cli import main
from vllm_tofu.tools.inspection import DROPPED, overlay

SHIPPED = ROOT / "tests" / "released" / "smolvlm-profile.json"


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: json.dumps(json.loads(text), sort_keys=True),
    ],
)
def test_a_profile_saved_by_another_program_is_the_same(tmp_path, resave):
    (tmp_path / "p.json").write_bytes(resave(SHIPPED.read_text()).encode())
    assert load_profile(tmp_path / "p.json").digest == load_profile(SHIPPED).digest


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-200], "damaged: Invalid JSON: .* line"),
        (lambda text: "", "damaged: Invalid JSON"),
        (lambda text: "[" * 100_000, "damaged: Invalid JSON"),
        (lambda text: text[:-200] + text[-200:-100].swapcase() + text[-100:], "checksum"),
        (lambda text: text.replace('"tau": 0', '"tau": 1'), "tau: .* less than or equal to 1"),
        (lambda text: text.replace('"columns": 576', '"columns": 575'), "damaged: method"),
        (lambda text: text.replace('"format": 1', '"new": 0, "format": 3'), "a later vllm-tofu"),
        (lambda text: " " * 2**25, "over 16 MiB"),
    ],
)
def test_a_damaged_profile_is_refused_with_the_cause(tmp_path, damage, cause):
    (tmp_path / "p.json").write_text(damage(SHIPPED.read_text()))
    with pytest.raises(TofuError, match=cause):
        load_profile(tmp_path / "p.json")


def served_as(model):
    return SimpleNamespace(
        model=str(model),
        revision=None,
        architecture="Idefics3ForConditionalGeneration",
        get_hidden_size=lambda: 576,
    )


def test_a_profile_for_other_weights_is_refused():
    lookalike = served_as(checkpoint("idefics3"))
    with pytest.raises(TofuError, match="fitted for HuggingFaceTB/SmolVLM-256M-Instruct"):
        choice.choose(str(SHIPPED), lookalike, "0123")
    assert choice.choose(None, lookalike, "0123") is None


@pytest.mark.parametrize("name", ["partly downloaded", "s3://bucket/model", "acme/not-here-yet"])
def test_a_profile_is_judged_by_the_weights_that_were_loaded(tmp_path, name):
    (tmp_path / "model-1-of-2.safetensors").write_bytes(b"\x10")
    model, profile = served_as(tmp_path if " " in name else name), load_profile(SHIPPED)
    assert choice.candidates(str(SHIPPED), model) == [profile]
    assert choice.choose(str(SHIPPED), model, profile.model.weights) == profile
    assert choice.choose(None, model, profile.model.weights).model == profile.model


def test_tensors_have_the_fingerprint_of_their_file(tmp_path):
    tensors = {"a": torch.randn(30, 40).bfloat16(), "b": torch.tensor(1.5), "c": torch.arange(5)}
    save_file(tensors, tmp_path / "model.safetensors")
    in_memory = fingerprint([sample_tensor(tensor) for tensor in tensors.values()])
    assert in_memory == fingerprint(sample_files(str(tmp_path), None)) is not None


def test_a_profile_that_exceeded_its_tolerance_opens_and_is_not_served(tmp_path):
    (path := tmp_path / "p.json").write_text(SHIPPED.read_text().replace('"holds"', '"exceeded"'))
    assert load_profile(path).calibration.verdict == "exceeded"
    with pytest.raises(TofuError, match="exceeded its tolerance"):
        choice.candidates(str(path), served_as("any"))


def test_the_effect_is_that_of_leaving_a_token_out():
    queries, keys, values = torch.randn(3, 2, 400, 8, generator=torch.Generator().manual_seed(0))
    queries = queries.repeat(2, 1, 1)[:, -3:] / 2

    def attend(without):
        allowed = torch.ones(3, 400, dtype=torch.bool).tril(397).index_fill(1, without, False)
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(queries, keys, values, allowed, scale=0.3, enable_gqa=True)

    found = effect(queries, keys, values, 0.3)
    for token in (0, 123, 399):
        change = attend(torch.tensor([token])) - attend(torch.tensor([], dtype=torch.long))
        expected = float(change.square().sum((0, 2)).mean())
        assert float(found[token]) == pytest.approx(expected, rel=0.05)


def test_questions_that_share_a_picture_are_held_out_together(tmp_path):
    for name, seed in zip("abcde", (0, 1, 2, 3, 0), strict=True):
        picture(seed, (8, 8)).save(tmp_path / f"{name}.png")
    questions = [
        Question(id=names, images=[tmp_path / f"{name}.png" for name in names], question="?")
        for names in ("a", "bc", "d", "ce", "b")
    ]
    groups = [
        sorted(question.id for question in group)
        for group in group_by_image(list(map(whole, questions)))
    ]
    assert sorted(groups) == [["a", "b", "bc", "ce"], ["d"]]


@pytest.mark.parametrize(
    ("groups", "divergence", "expected"),
    [
        (30, 0.03, "holds"),
        (5, 0.03, "too few to tell"),
        (30, 0.045, "too few to tell"),
        (30, 0.06, "exceeded"),
    ],
)
def test_the_verdict(groups, divergence, expected):
    found = Measured(questions=groups, kept=0.5, divergence=divergence, margin=0.01, same_answers=0)
    assert verdict(found, groups, tolerance=0.04) == expected


def measured(divergence, **fields):
    return Measured(questions=9, kept=1, divergence=divergence, margin=0, same_answers=0, **fields)


def test_a_tolerance_bounds_each_task_the_worst_images_and_small_print():
    assert least_tolerance(measured(0.01)) == 0.01
    assert least_tolerance(measured(0.01, tasks={"a": 0, "b": 0.08})) == 0.04
    assert least_tolerance(measured(0.01, worst_images=0.2)) == 0.05
    assert least_tolerance(measured(0.01, small_print=(19, 20))) == 0.01
    assert least_tolerance(measured(0.01, small_print=(18, 20))) > 1
    assert verdict(measured(0.01, small_print=(4, 24)), 30, 0.03) == "exceeded"
    one_ruined = measured(0.07, tasks={"receipt": 0.245}).model_copy(update={"margin": 0.12})
    assert verdict(one_ruined, 6, 0.03) == "exceeded"


@pytest.mark.parametrize(
    ("gains", "tolerance", "expected"),
    [((0.1, 0.001), 0.03, (3, 0)), ((0.001, 0.1), 0.03, (0, 3)), ((0.1, 0.05), 0.065, (4, 2))],
)
def test_the_tolerance_goes_where_it_buys_the_most_time(gains, tolerance, expected):
    def time(levels):
        return 1 - gains[0] * levels[0] - gains[1] * levels[1]

    def measure(levels):
        return measured(sum(levels) / 101, time=time(levels))

    found = search.explore((4, 4), time, measure, tolerance)
    assert search.best(found, tolerance) == expected
    assert len(found) < 12


def test_a_profile_of_format_one_opens_whole():
    profile = load_profile(SHIPPED)
    assert profile.model_dump(mode="json", exclude_unset=True) == json.loads(SHIPPED.read_text())
    assert load_profile(SHIPPED.with_name("llava-profile.json")).digest == "705ff704"


def test_only_fused_patches_are_tinted_and_a_group_has_one_colour():
    groups = torch.tensor([0, 1, 0, 2, 2, -1])
    colours = overlay(groups, torch.tensor([2, 1, 2])).tolist()
    assert colours[0] == colours[2] != colours[3] == colours[4]
    assert (colours[0][3] > 0, colours[1][3], colours[5]) == (True, 0, list(DROPPED))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("calibrate MODEL . -o a.png", "a.png exists"),
        ("calibrate MODEL .", "broken.jpg.*image"),
        ("inspect MODEL a.png -o a.png", "would be overwritten"),
        ("inspect MODEL a.png -o picture", "picture format"),
        ("inspect MODEL a.png -s keep=40", "keep must be"),
        ("inspect MODEL broken.jpg", "broken.jpg: not a readable image"),
    ],
)
def test_mistakes_are_reported_before_the_model_is_loaded(tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    picture(0).save("a.png")
    (tmp_path / "broken.jpg").write_text("no picture")
    with pytest.raises(SystemExit, match=cause):
        main(words.split())
