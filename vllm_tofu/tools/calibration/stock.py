"""What stock makes of a sample: its answer, and which rows that answer leans on."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_tofu.errors import TofuError
from vllm_tofu.frontend.prompt import Slot
from vllm_tofu.integration.offline import Offline
from vllm_tofu.integration.prompts import RenderedPrompt
from vllm_tofu.measure.divergence import Likeliest
from vllm_tofu.methods.importance import features
from vllm_tofu.models.tiles import is_mosaic
from vllm_tofu.profiles.format import Costs
from vllm_tofu.rows import DROPPED, Reduced
from vllm_tofu.tools.calibration.samples import Sample
from vllm_tofu.worker.detail import Mosaic
from vllm_tofu.worker.store import TensorStore

LIKELIEST = 64
"""How many tokens of each of stock's distributions are kept; the rest count as one."""
EXAMPLES = 512
"""The most rows of one sample that a network learns from."""

Examples = tuple[Tensor, Tensor]
"""[n, features], and [n]: how much the answer leans on each."""


@dataclass
class Stock:
    answer: Tensor
    """[A] token ids."""
    likeliest: Tensor
    logprobs: Tensor
    """Both [A, LIKELIEST]."""
    sizes: Tensor
    """Each item's tokens."""
    is_clip: Tensor
    row_features: Tensor
    row_effects: Tensor
    cell_features: Tensor
    cell_effects: Tensor
    """For the cells of mosaics' tiles, as they are seen before they are encoded."""

    def by_token(self, logprobs: Tensor) -> list[Likeliest]:
        """[A, LIKELIEST] log-probabilities, as `divergence` takes them."""
        pairs = zip(self.likeliest.tolist(), logprobs.tolist(), strict=True)
        return [dict(zip(tokens, values, strict=True)) for tokens, values in pairs]


def render(engine: Offline, sample: Sample) -> RenderedPrompt:
    try:
        return engine.render(**sample.request())
    except ValueError as error:
        raise TofuError(f"question {sample.id!r}: {error}") from None


def stock_of(engine: Offline, sample: Sample, store: TensorStore) -> Stock:
    if stored := store.get(sample.key):
        return Stock(**stored)
    prompt = render(engine, sample)
    try:
        unfused = engine.reduce(prompt, tau=1, scope="image")
        answer = engine.answer(unfused.prompt, sample.max_tokens, cached=True)
    except ValueError as error:
        raise TofuError(f"question {sample.id!r}: {error}") from None
    reading = engine.read(unfused.prompt, answer, with_attention=True)
    # Latent attention cannot be read, and all of such a model's tokens then count alike.
    leaning = reading.effect if reading.effect.ndim else torch.ones(prompt.length)
    rows: list[Examples] = []
    cells: list[Examples] = []
    for slot, image, offsets in zip(
        prompt.slots, unfused.images, prompt.row_offsets(), strict=True
    ):
        compared, effects = (
            image.rows[:, : engine.adapter.compared_columns],
            leaning[offsets],
        )
        visual = image.groups != DROPPED
        rows.append((features(compared[visual]), effects[visual]))
        cells += _cell_examples(engine, slot, image, effects)
    logprobs, likeliest = reading.logprobs.topk(LIKELIEST)
    sizes = torch.tensor([slot.item.tokens for slot in prompt.slots])
    is_clip = torch.tensor([slot.item.modality != "image" for slot in prompt.slots])
    stock = Stock(
        torch.tensor(answer), likeliest, logprobs, sizes, is_clip, *_some(rows), *_some(cells)
    )
    store.put(sample.key, vars(stock))
    return stock


def _cell_examples(engine: Offline, slot: Slot, image: Reduced, effects: Tensor) -> list[Examples]:
    if slot.item.modality != "image" or slot.item.pixels is None:
        return []
    if not is_mosaic(tiles := engine.adapter.tiles(slot.item)):
        return []
    mosaic = Mosaic.of(tiles, torch.stack([tile.pixels for tile in tiles]))
    cells = torch.stack([tile.grid.flatten() for tile in mosaic.tiles])
    overview = image.rows[mosaic.thumbnail.grid][..., : engine.adapter.compared_columns]
    return [(mosaic.features(overview)[cells >= 0], effects[cells[cells >= 0]])]


def _some(examples: list[Examples]) -> Examples:
    if not examples:
        return torch.empty(0), torch.empty(0)
    inputs, effects = (torch.cat(parts) for parts in zip(*examples, strict=True))
    chosen = torch.randperm(len(effects), generator=torch.Generator().manual_seed(0))[:EXAMPLES]
    return inputs[chosen].bfloat16(), effects[chosen]


def measure_costs(engine: Offline, sample: Sample) -> Costs:
    """With no store and no cache. The first run warms up, unless it is too slow to need that."""
    prompt, seconds = render(engine, sample), (0.0, 0.0)
    for run in range(4):
        prompt.data["cache_salt"] = f"costs {run}"
        unfused = engine.reduce(prompt, tau=1, scope="image")
        started = time.perf_counter()
        engine.answer(unfused.prompt, 1)
        timed = unfused.report.encode_seconds, time.perf_counter() - started
        seconds = min(timed, seconds) if run else timed
        if sum(timed) > 5:
            break
    return Costs(
        encoder=seconds[0] / unfused.report.tokens_in, language_model=seconds[1] / prompt.length
    )
