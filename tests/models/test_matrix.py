"""Every check on every family that it applies to, through real vLLM on generated checkpoints."""

from importlib.metadata import version

import pytest

from tests.models.families import FAMILIES, FAMILY
from tests.models.remote import Remote, RemoteError, start_child

TAU = 0.85
IMAGES = ["tall", "wide"]
# A deliberate fault must move a log-probability by this much more than rounding may.
SEEN = 0.045

CHECKS = []


def check(applies=lambda family: True, unforeseen=False):
    def is_wanted(family):
        return applies(family) and (unforeseen or not family.unforeseen)

    return lambda function: CHECKS.append((function, is_wanted))


def assert_same(engine, answer, expected):
    assert answer.prompt_length == expected.prompt_length
    if FAMILY[engine.checkpoint].rounding > SEEN:  # Enough to turn a near tie.
        answer, expected = answer.shared_with(expected), expected.shared_with(answer)
    else:
        assert answer.tokens == expected.tokens
    assert answer.distance(expected) < FAMILY[engine.checkpoint].rounding


def assert_fuses_rightly(engine, media, **settings):
    answer = engine.ask(media, tau=TAU, **settings)
    expected, counts = engine.expect(media, TAU, **settings)
    assert [image["tokens_out"] for image in answer.tofu["images"]] == counts
    assert all(1 < image["tokens_out"] < image["tokens_in"] for image in answer.tofu["images"])
    assert_same(engine, answer, expected)
    return answer


def everything(family):
    return ["clip", *IMAGES] if family.video else IMAGES


@check()
def tau_1_equals_stock(engine, family):
    answer = engine.ask(everything(family), tau=1)
    assert answer.tofu["rule"] == "fixed"
    assert_same(engine, answer, engine.ask(everything(family), tau="off"))


@check()
def fused_images_match_the_oracle(engine, family):
    assert_fuses_rightly(engine, IMAGES)


@check()
def a_request_fused_as_one_sequence_matches_the_oracle(engine, family):
    assert_fuses_rightly(engine, IMAGES, scope="request")


@check()
def the_prompt_shrinks_by_the_reported_count(engine, family):
    fused, stock = (engine.ask(everything(family), tau=tau) for tau in (TAU, "off"))
    saved = fused.tofu["tokens_in"] - fused.tofu["tokens_out"]
    assert stock.prompt_length - fused.prompt_length == saved > 0


@check()
def the_default_matches_the_oracle_at_the_original_positions(engine, family):
    media = [*IMAGES, "faded"]
    answer = engine.ask(media)
    assert answer.tofu["rule"] == "cautious"
    assert (answer.tofu["tokens_out"] < answer.tofu["tokens_in"]) is family.cautious_merges
    taus = [image["tau"] for image in answer.tofu["images"]]
    expected, _ = engine.expect(media, taus, positions="keep" if family.gaps else "close")
    assert_same(engine, answer, expected)


@check(lambda family: family.gaps)
def positions_are_a_setting(engine, family):
    media = everything(family)
    kept, closed = (assert_fuses_rightly(engine, media, positions=way) for way in ("keep", "close"))
    assert (kept.distance(closed) > family.rounding + SEEN) is not family.mrope
    searched = engine.ask(IMAGES, keep=0.5)
    taus = [image["tau"] for image in searched.tofu["images"]]
    assert_same(engine, searched, engine.expect(IMAGES, taus, positions="keep")[0])


@check(lambda family: family.mrope and not family.generic)
def no_position_passes_the_models(engine, family):
    reckoned, real = engine.call("probes:positions_taken", everything(family))
    assert reckoned == real
    # The last token of an answer is never read.
    assert engine.call("probes:fill_the_positions", room=5) == (5, 1)
    with pytest.raises(RemoteError, match=r"VLLMValidationError: the prompt takes .* positions"):
        engine.call("probes:fill_the_positions", room=-3000)


@check(lambda family: family.tiled and not family.generic)
def the_processor_gives_the_mosaics_shape(engine, family):
    rows, columns = engine.call("probes:mosaic_of", (1, 2))
    assert columns > rows
    assert engine.call("probes:mosaic_of", (2, 1)) == (columns, rows)


@check(lambda family: not family.quick or family.mrope)
def calibrate_follows_the_tolerance_and_encodes_once(engine, family):
    (lax, first), (strict, again) = engine.call("probes:calibrate", [1, 0.001])
    assert strict.divergence <= 0.001 < lax.divergence
    assert 0.2 <= lax.kept < strict.kept
    assert again == 0 < first


@check(lambda family: family.tiled or family.by_transformers, unforeseen=True)
def what_is_encoded_matches_the_oracle_and_the_rest_is_not_run(engine, family):
    media = ["clip"] * family.video + [family.sparse_picture, "wide"]
    answer, expected, share_run = engine.call("skipping:against_the_oracle", media)
    assert_same(engine, answer, expected)
    tofu = answer.tofu
    assert all(i["tokens_out"] == i["tokens_encoded"] < i["tokens_in"] for i in tofu["images"][:-1])
    assert share_run <= tofu["tokens_encoded"] / tofu["tokens_in"] + 0.03 * family.layout


@check(lambda family: family.tiled, unforeseen=True)
def thinning_equals_stock_on_averaged_patches_and_runs_fewer(engine, family):
    media = [family.sparse_picture]
    answer, expected, share_run = engine.call("skipping:thinned", media)
    assert_same(engine, answer, expected)
    assert answer.distance(engine.ask(media, tau="off")) > family.rounding
    assert share_run <= answer.tofu["encoder_work"] + 0.03 < 0.9


@check(lambda family: family.tiled, unforeseen=True)
def small_print_is_encoded_also_when_faint_or_coloured(engine, family):
    blank, *printed = engine.call("skipping:encoded_with_print")
    assert all(blank < count for count in printed)


@check(lambda family: family.checkpoint == "internvl")
def settings_decide_what_is_skipped(engine, family):
    def encoded(**settings):
        tofu = engine.call("skipping:ask", ["wide"], **settings).tofu
        return tofu["tokens_encoded"] / tofu["tokens_in"], tofu["tokens_out"] / tofu["tokens_in"]

    default = encoded(max_detail=9)
    assert default[0] == default[1] < 0.3
    for settings in {"skip": False}, {"tau": 0.9}, {"tau": "paper"}, {"elsewhere": True}:
        assert encoded(max_detail=9, **settings)[0] == 1
    assert encoded(max_detail=9, method="random") == (1, default[1])
    share, kept = encoded(max_detail=9, keep=0.5)
    assert 0.475 <= kept <= 0.5 <= share < 0.7
    assert 0.6 <= encoded(max_detail=9, min_keep=0.6)[1] < 0.8


@check(lambda family: family.video)
def a_clip_before_an_image_matches_the_oracle(engine, family):
    clip, _ = assert_fuses_rightly(engine, ["clip", "tall"]).tofu["images"]
    # Its last eight frames repeat the first, and add nothing.
    (start,) = engine.ask(["short clip"], tau=TAU).tofu["images"]
    assert clip["tokens_out"] <= start["tokens_in"] < clip["tokens_in"] / 2


@check(lambda family: family.video and "glm" not in family.checkpoint)  # They take one clip.
def clips_of_two_lengths_fuse_in_one_request(engine, family):
    engine.call("engine:Engine.forget")
    media = ["clip", "short clip"]
    report = engine.ask(media, tau=0.9, scope="request").tofu
    alone = [engine.ask([name], tau=0.9).tofu for name in media]
    assert [image["tokens_in"] for image in report["images"]] == [a["tokens_in"] for a in alone]
    assert report["images"][0]["tokens_out"] == alone[0]["tokens_out"]


@check()
def a_prefix_cache_hit_matches_the_oracle(engine, family):
    # Longer than a block, so that the hit covers every item, whose data vLLM then strips.
    shared = "Look closely. " * ((family.block or 0) // 14 + 1)
    engine.ask(everything(family), shared + "Which?", tau=TAU)
    answer = assert_fuses_rightly(engine, everything(family), question=shared + "Where?")
    assert not family.block or answer.prompt_length - answer.cached_tokens < len(shared) + 30
    assert all(image["cached"] for image in answer.tofu["images"])


@check(lambda family: family.layout and not family.generic)
def layout_is_found_in_supplied_embeddings(engine, family):
    supplied = engine.ask([engine.call("oracle:as_embeddings", "tall")], tau=TAU)
    assert_same(engine, supplied, engine.ask(["tall"], tau=TAU))


@check()
def the_comparison_sees_faults(engine, family):
    faults = ["rows swapped"]
    faults += ["layout moved"] * family.layout
    faults += ["time frozen", "answer shifted"] * family.mrope
    # MiniCPM's three positions are equal.
    faults += ["positions transposed"] * (family.mrope and "minicpm" not in family.checkpoint)
    answer = engine.ask(everything(family), tau=TAU)
    for fault in faults:
        wrong, _ = engine.expect(everything(family), TAU, fault=fault)
        assert answer.distance(wrong) > family.rounding + SEEN, fault


@check(lambda family: family.drawn, unforeseen=True)
def tiles_map_pixels_to_their_rows(engine, family):
    found = engine.call("probes:follow_the_spot")
    assert found["rows in tiles"] == found["visual rows"]
    assert found["lit rows"]
    assert found["lit rows"] <= set(found["rows by change"][: 3 * len(found["lit rows"])])
    # The picture is wide, and its spot is up and to the right.
    if found["places"]:
        rows, columns = (last + 1 for last in found["places"][-1])
        assert columns >= rows
        assert found["lit places"]
        assert all(row < rows / 2 and column >= columns / 2 for row, column in found["lit places"])


@check(lambda family: family.tiled)
def identical_tiles_are_encoded_once(engine, family):
    # Tiles of both that are all black are the same.
    (answer, encoded), (stock, all_tiles) = (
        engine.call("probes:tiles_encoded", ["spot", "black"], tau) for tau in (1, "off")
    )
    assert encoded < all_tiles
    assert_same(engine, answer, stock)


@check(lambda family: family.checkpoint in ("internvl", "qwen3-vl"))
def requests_are_encoded_together(engine, family):
    names = ["tall", None, "wide", "tall"]
    alone = [engine.ask([name] if name else [], tau=TAU) for name in names]
    together, batches = engine.call("probes:several_requests", names, tau=TAU)
    assert batches == [2]
    for answer, expected in zip(together, alone, strict=True):
        assert_same(engine, answer, expected)


@check(lambda family: family.unforeseen, unforeseen=True)
def half_of_the_tokens_match_the_oracle(engine, family):
    media = ["clip"] * family.video + ["tall"]
    assert_same(engine, engine.ask(media, tau=1), engine.ask(media, tau="off"))
    answer = engine.ask(media, keep=0.5)
    taus = [image["tau"] for image in answer.tofu["images"]]
    expected, _ = engine.expect(media, taus, positions="keep" if family.gaps else "close")
    assert_same(engine, answer, expected)
    wrong, _ = engine.expect(media, taus, fault="rows swapped")
    assert answer.distance(wrong) > family.rounding


@check(lambda family: family.checkpoint == "gemma3")
def the_proof_sees_wrong_rows_and_positions(engine, family):
    with pytest.raises(RemoteError, match="cannot be served: image is not fused: at τ = 1"):
        engine.call("probes:prove_with", "rows")
    assert "tokens cannot keep their positions" in engine.call("probes:prove_with", "positions")


@check(lambda family: family.generic, unforeseen=True)
def the_start_finds_out_what_the_family_is(engine, family):
    traits = engine.call("probes:traits")
    assert ("video" in traits.modalities) is family.video
    assert bool(traits.geometry) is family.drawn
    assert traits.tile_encoder or not family.tiled
    assert (traits.thumbnail is not None) is family.tiled
    assert traits.positions_by_grid is (family.mrope and "minicpm" not in family.checkpoint)
    assert ("some rows are layout" in traits.findings) is family.layout
    assert ("tokens keep their positions" in traits.findings) is family.gaps


@check(lambda family: family.kv_bytes)
def the_kv_bytes_saved_are_those_of_its_layers(engine, family):
    tokens, size = engine.call("probes:kv_saved", IMAGES, "Look closely. " * 10, TAU)
    assert size == tokens * family.kv_bytes > 0


@check(lambda family: family.checkpoint.startswith("gemma"))
def bidirectional_attention_covers_exactly_the_fused_images(engine, family):
    ranges, rows = engine.call("probes:bidirectional_ranges", everything(family), TAU)
    assert [index for first, last in ranges for index in range(first, last + 1)] == rows
    assert len(ranges) >= len(everything(family))


@check(lambda family: not family.hired)
def hired_is_refused_with_the_reason(engine, family):
    with pytest.raises(
        RemoteError, match=r"class token, and this model's encoder (has none|is not known)"
    ):
        engine.ask(IMAGES, method="hired", keep=0.2)


@check(lambda family: family.hired)
def hired_meets_its_budget(engine, family):
    for image in engine.ask(everything(family), method="hired", keep=0.2).tofu["images"]:
        assert image["tokens_out"] == image["tokens_in"] // 5
    with pytest.raises(RemoteError, match="within one image"):
        engine.ask(IMAGES, method="hired", keep=0.2, scope="request")


@check(lambda family: family.checkpoint == "llava")
def hired_keeps_what_the_class_token_attends_to(engine, family):
    answer = engine.ask(["tall"], method="hired", keep=0.25)
    expected = engine.call("probes:hired_on_llava", "tall", answer.tofu["tokens_out"])
    assert_same(engine, answer, expected)


@pytest.fixture(scope="module")
def child():
    with start_child() as process:
        yield process


@pytest.mark.serving
@pytest.mark.parametrize(
    ("family", "function"),
    [
        pytest.param(
            family,
            function,
            id=f"{family.checkpoint}-{function.__name__}",
            marks=[] if family.quick else [pytest.mark.slow],
        )
        for family in FAMILIES
        for function, applies in CHECKS
        if applies(family)
    ],
)
def test_family(child, family, function):
    if family.checkpoint == "internvl-phi3" and version("vllm").startswith("0.36."):
        pytest.skip("vLLM 0.36 fails in this backbone's attention, with or without the plugin")
    function(Remote(child, family.checkpoint), family)
