"""Engines under a profile that skips all that it may, and what they should then answer."""

import sys
import zlib
from contextlib import contextmanager
from unittest.mock import patch

import torch
from PIL import Image, ImageDraw, ImageFont

from tests.models.answer import QUESTION
from tests.models.engine import conversation
from tests.models.oracle import answer_from, stock_rows, transformers_model
from tests.models.probes import adapter_of, counting_input, tile_side
from vllm_tofu.integration.layers import TileLayers
from vllm_tofu.integration.offline import Offline
from vllm_tofu.measure.planting import INKS
from vllm_tofu.profiles.format import (
    CONTEXT_FEATURES,
    Profile,
    Rating,
    Skipping,
    Thinning,
    Weighting,
)
from vllm_tofu.rows import SKIPPED
from vllm_tofu.tools.calibration.calibrate import MAX_DETAIL
from vllm_tofu.worker.detail import PIXEL_FIGURES
from vllm_tofu.worker.thinning import Thinner


def zeros(features):
    weights = bytes(4 * (features + 2))
    return {"offset": 0, "weights": weights, "checksum": zlib.crc32(weights)}


def rating_of_zeros(width):
    return Rating(features=2 * width + PIXEL_FIGURES, **zeros(2 * width + PIXEL_FIGURES))


def profile_with(skipping, model, width, **fields):
    method = Weighting(
        slack_power=0, mass_power=0, columns=width, **zeros(width + CONTEXT_FEATURES)
    )
    fields = {"min_keep": 0, "skipping": skipping} | fields
    return Profile(format=2, model=model, tau=1, method=method, **fields)


@contextmanager
def skipping(engine, max_detail=MAX_DETAIL, min_keep=0, elsewhere=False, instead=None):
    offline, width = Offline(engine.llm), engine.llm.llm_engine.model_config.get_hidden_size()
    most = Skipping(
        rating=rating_of_zeros(width),
        threshold=2,
        max_detail=max_detail,
        image_change=0,
        clip_change=0,
    )
    resolutions = [{"size": 1} if elsewhere else offline.resolution({})]
    profile = profile_with(
        instead or most, offline.identity, width, min_keep=min_keep, resolutions=resolutions
    )
    engine.forget()
    offline.use(profile)
    try:
        yield offline
    finally:
        offline.use(None)


def ask(engine, media, max_detail, min_keep=0, elsewhere=False, **settings):
    with skipping(engine, max_detail, min_keep, elsewhere):
        return engine.ask(media, **settings)


@torch.inference_mode()
def against_the_oracle(engine, media):
    """The answer, the oracle's for the same choice, and the share of the encoder's work done."""
    engine.forget()
    with counting_input(engine) as stock:
        engine.ask(media, tau="off")
    with skipping(engine) as offline:
        with counting_input(engine) as batches:
            answer = engine.ask(media)
        prompt = offline.render(conversation(media))
        chosen = [image.groups != SKIPPED for image in offline.reduce(prompt).images]
    if offline.adapter.block_encoder(engine.model) is None:
        rows = [stock_rows(engine, name)[0] for name in media]
    else:
        rows = [
            by_transformers(engine, s.item, c) for s, c in zip(prompt.slots, chosen, strict=True)
        ]
    gaps = offline.adapter.model_config.architecture != "Phi3VForCausalLM"
    expected = answer_from(engine, media, QUESTION, torch.cat(rows), torch.cat(chosen), None, gaps)
    return answer, expected, sum(batches) / sum(stock)


@torch.inference_mode()
def thinned(engine, media):
    """The answer; stock's, when each patch is given its group's mean; the share of patches run."""
    layers, seen, groups = TileLayers.of(adapter_of(engine).tile_encoder(engine.model)), [], []
    thinning = Thinning(change=0.05, share=0.3)
    with skipping(engine, instead=Skipping(thinning=thinning)) as offline:
        for slot in offline.render(conversation(media)).slots:
            thinner, pixels = Thinner(thinning, layers), offline.adapter.tile_inputs(slot.item)[0]
            groups += thinner.groups(offline.adapter.tiles(slot.item), thinner.shades(pixels))
        with layers.kernels[0].register_forward_pre_hook(
            lambda _, inputs: seen.append(inputs[0].shape[0] * inputs[0].shape[1])
        ):
            answer = engine.ask(media)
    waiting, whole = iter(groups), []

    def averaged(_, args, kwargs):
        for tile in (*args, kwargs.get("inputs_embeds"))[0]:
            whole.append(len(tile))
            if (found := next(waiting)) is not None:
                patches, labels = tile[-found.numel() :], found.flatten()
                for label in labels.unique():
                    patches[labels == label] = patches[labels == label].mean(0)

    engine.forget()
    with layers.module.register_forward_pre_hook(averaged, with_kwargs=True):
        expected = engine.ask(media, tau="off")
    engine.forget()
    return answer, expected, sum(seen) / sum(whole)


def by_transformers(engine, item, chosen):
    """Transformers' encoder on the whole grid, where nothing attends to blocks made NaN."""
    encoder = transformers_model(engine.path).model.visual
    pixels = engine.model.visual.input_norm(item.pixels, torch.float32).clone()
    pixels.view(len(chosen), -1)[~chosen] = torch.nan

    def attend(module, queries, keys, values, attention_mask, scaling, **_):
        scores = (queries @ keys.nan_to_num().mT * scaling).masked_fill(
            keys.isnan().any(-1)[:, :, None], -torch.inf
        )
        return (scores.softmax(-1) @ values.nan_to_num()).transpose(1, 2), None

    with patch.object(sys.modules[type(encoder).__module__], "eager_attention_forward", attend):
        output = encoder(pixels, grid_thw=item[f"{item.modality}_grid_thw"][None])
    return torch.cat([output.pooler_output, *getattr(output, "deepstack_features", [])], dim=1)


def encoded_with_print(engine):
    """The tokens encoded of a smooth picture, and of the same with a label in each ink."""
    smooth = Image.linear_gradient("L").resize([2 * tile_side(engine)] * 2).convert("RGB")
    pictures = [smooth]
    for paper, ink in INKS:
        pictures.append(Image.blend(smooth, Image.new("RGB", smooth.size, paper), 0.8))
        ImageDraw.Draw(pictures[-1]).text((20, 30), "No. 4827", ink, ImageFont.load_default(12))
    with skipping(engine):
        answers = [
            engine.ask([{"type": "image_pil", "image_pil": picture}]) for picture in pictures
        ]
    return [answer.tofu["tokens_encoded"] for answer in answers]
