"""Views into the encoder that do not depend on the adapters."""

from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from PIL import Image
from rich.progress import Progress
from torch.nn.functional import adaptive_avg_pool2d
from transformers import AutoImageProcessor

from tests.models.answer import QUESTION, Answer
from tests.models.engine import conversation, greedy, results_of
from tests.models.media import frames
from tests.models.oracle import answer_from, encode, stock_prompt, stock_rows, transformers_model
from tests.server import PICTURES
from vllm_tofu.integration import carrier
from vllm_tofu.integration.llm_engine import OFFLINE
from vllm_tofu.integration.offline import Offline
from vllm_tofu.integration.tower import VllmTower
from vllm_tofu.measure.inputs import load_queries
from vllm_tofu.profiles.format import Costs
from vllm_tofu.tools.calibration.calibrate import Calibrator
from vllm_tofu.tools.calibration.split import group_by_image

STEMS = (
    "patch_embedding",
    "patch_embeddings.projection",
    "patch_embed",
)
COSTS = Costs(encoder=1, language_model=1)


@torch.inference_mode()
def hired_on_llava(engine, name, count):
    """One tile, so HiRED is a top-k of the attention that Transformers reports."""
    model = transformers_model(engine.path)
    pixels = AutoImageProcessor.from_pretrained(engine.path)(frames(name), return_tensors="pt")
    attentions = model.model.vision_tower(pixels.pixel_values, output_attentions=True).attentions
    importance = attentions[model.config.vision_feature_layer][0, :, 0, 1:].sum(0)
    rows, _ = stock_rows(engine, name)
    stays = torch.zeros(len(rows), dtype=torch.bool).index_fill(0, importance.topk(count)[1], True)
    return answer_from(engine, [name], QUESTION, rows, stays, with_gaps=True)


def adapter_of(engine):
    return Offline(engine.llm).adapter


def traits(engine):
    return adapter_of(engine).traits


def prove_with(engine, fault):
    """The findings of the proof at start, on a model that gets wrong rows or is moved by gaps."""
    front_end, model = OFFLINE.of(engine.llm.renderer), engine.model
    embed, forward = model.embed_multimodal, model.forward

    def reversed_rows(**inputs):
        return [rows.flip(0) if carrier.ROWS in inputs else rows for rows in embed(**inputs)]

    def squared(positions, **inputs):
        return forward(positions=positions**2 // 64, **inputs)

    faults = {"rows": {"embed_multimodal": reversed_rows}, "positions": {"forward": squared}}
    before = front_end.adapter.traits, front_end.pipeline.positions
    engine.forget()
    try:
        with patch.multiple(model, **faults[fault]):
            front_end.prove_now(engine.llm.llm_engine)
        return front_end.adapter.traits.findings
    finally:
        front_end.adapter.learn(before[0])
        front_end.pipeline.positions = before[1]
        engine.forget()


def kv_saved(engine, media, question, tau):
    offline = Offline(engine.llm)
    report = offline.reduce(offline.render(conversation(media, question)), tau=tau).report
    return report.tokens_in - report.tokens_out, report.kv_bytes_saved


def bidirectional_ranges(engine, media, tau):
    """What a GPU's attention would be given, which a CPU's ignores, and the rows' places."""
    assert engine.llm.llm_engine.model_config.is_mm_prefix_lm
    with results_of(engine.llm.llm_engine.input_processor, "process_inputs") as requests:
        engine.ask(media, tau=tau)
    (request,), placeholders = requests, {stock_rows(engine, name)[1] for name in media}
    rows = [n for n, token in enumerate(request.prompt_token_ids) if token in placeholders]
    return [r for f in request.mm_features for r in f.mm_position.extract_embeds_range()], rows


@torch.inference_mode()
def follow_the_spot(engine):
    """Where the adapter's tiles put a white spot, and which rows it changes in the model."""
    offline = Offline(engine.llm)
    (slot,) = offline.render(conversation(["spot"])).slots
    tiles = adapter_of(engine).tiles(slot.item)
    black = min(tile.pixels.float().mean(0).min() for tile in tiles)
    white = max(tile.pixels.float().mean(0).max() for tile in tiles)
    lit = []
    for tile in tiles:
        brightness = adaptive_avg_pool2d(tile.pixels.float(), tile.grid.shape).mean(0)
        lit.append(set(tile.grid[brightness > (black + white) / 2].tolist()) - {-1})
    spot = encode(engine, "spot")
    change = (spot.rows - stock_rows(engine, "black")[0]).norm(dim=1)
    return {
        "rows in tiles": {row for tile in tiles for row in tile.grid.flatten().tolist()} - {-1},
        "visual rows": set((~spot.layout).nonzero()[:, 0].tolist()),
        "lit rows": set().union(*lit),
        "rows by change": change.argsort(descending=True).tolist(),
        "lit places": {tile.place for tile, rows in zip(tiles, lit, strict=True) if rows} - {None},
        "places": [tile.place for tile in tiles if tile.place],
    }


@contextmanager
def counting_input(engine):
    """How many tiles, or patches, reach the encoder's first layer in each call."""
    stem = next(m for name, m in engine.model.named_modules() if name.endswith(STEMS))
    batches, forward = [], stem.forward

    def counted(pixels, *rest):
        batches.append(len(pixels))
        return forward(pixels, *rest)

    with patch.object(stem, "forward", counted):
        yield batches


def tiles_encoded(engine, media, tau):
    engine.forget()
    with counting_input(engine) as batches:
        return engine.ask(media, tau=tau), sum(batches)


def several_requests(engine, names, **tofu):
    """Their answers, and how many pictures each call of the encoder got."""
    engine.forget()
    engine.chat([])  # The front end hears of the reset.
    chats = [conversation([name] if name else []) for name in names]
    with results_of(VllmTower, "embed") as calls:
        outputs = engine.llm.chat(chats, greedy(**tofu), use_tqdm=False)
    return list(map(Answer.of, outputs)), list(map(len, calls))


def calibrate(engine, tolerances):
    """What each tolerance chose, and how often the model's encoder ran for it."""
    groups = group_by_image(load_queries(PICTURES[0].parent)[:3])
    offline, silent, found = Offline(engine.llm), Progress(disable=True), []
    quick = {
        "SKIP_LEVELS": ((1.0, 0, 0.01),),
        "FUSION_LEVELS": (0.6,),
        "measure_costs": lambda *_: COSTS,
    }
    with (
        TemporaryDirectory() as work,
        patch.multiple("vllm_tofu.tools.calibration.calibrate", **quick),
        patch("vllm_tofu.tools.calibration.network.STEPS", (20, 20)),
        patch("vllm_tofu.tools.calibration.samples.DESCRIPTION_TOKENS", 4),
    ):
        for tolerance in tolerances:
            # Stored tiles still pass through the model, and stored pictures do not.
            by_tiles = offline.adapter.tile_encoder(engine.model)
            counting = counting_input(engine) if by_tiles else results_of(VllmTower, "embed")
            with counting as batches:
                profile = Calibrator(offline, tolerance, 0.2, 3, silent).run(groups, Path(work))
            found.append((profile.calibration.fitted, len(batches)))
    offline.use(None)
    return found


def tile_side(engine):
    (slot,) = Offline(engine.llm).render(conversation(["spot"])).slots
    return adapter_of(engine).tiles(slot.item)[0].pixels.shape[-1]


def mosaic_of(engine, shape):
    """The rows and columns for a picture that is so many tiles high and wide, and shows nothing."""
    size = [count * tile_side(engine) for count in reversed(shape)]
    blank = {"type": "image_pil", "image_pil": Image.new("RGB", size, "white")}
    (slot,) = Offline(engine.llm).render(conversation([blank])).slots
    row, column = max(tile.place or (0, 0) for tile in adapter_of(engine).tiles(slot.item))
    return row + 1, column + 1


def positions_taken(engine, media):
    """By the adapter, and by the model."""
    prompt, adapter = Offline(engine.llm).render(conversation(media)), adapter_of(engine)
    saved = sum(slot.item.tokens - adapter.positions_taken(slot.item) for slot in prompt.slots)
    return prompt.length - saved, int(stock_prompt(engine, media, QUESTION)[1].max()) + 1


def fill_the_positions(engine, room):
    """Strips that leave `room` positions. The answer's length, and the positions left unread."""
    strip = {"type": "image_pil", "image_pil": Image.new("RGB", (5600, 28), "grey")}
    count = engine.llm.llm_engine.model_config.hf_text_config.max_position_embeddings
    one, two = (positions_taken(engine, [strip] * copies)[1] for copies in (1, 2))
    copies, rest = divmod(count - room - one, two - one)
    params, seen = greedy(budget=2), []
    params.max_tokens, params.ignore_eos = 50, True
    forward = engine.model.forward

    def watch(positions, **inputs):
        seen.append(int(positions.max()))
        return forward(positions=positions, **inputs)

    with patch.object(engine.model, "forward", watch):
        messages = conversation([strip] * (copies + 1), QUESTION + "x" * rest)
        (output,) = engine.llm.chat(messages, params, use_tqdm=False)
    return len(output.outputs[0].token_ids), count - 1 - max(seen)
