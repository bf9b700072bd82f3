"""How often a worker waits for its GPU. Each wait stalls the decoding of all other requests."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from vllm.multimodal.inputs import MultiModalKwargsItem

from tests.models.skipping import profile_with, rating_of_zeros
from tests.simulated_gpu import GPU, marked, simulated_gpu
from vllm_tofu.devices import send
from vllm_tofu.integration.carrier import field
from vllm_tofu.messages import Job, Piece, Step
from vllm_tofu.methods.importance import Importance
from vllm_tofu.models.base import Adapter
from vllm_tofu.models.item import Item
from vllm_tofu.models.tiles import one_after_another
from vllm_tofu.profiles.format import ModelIdentity, Skipping, Thinning
from vllm_tofu.rule import Keep, Rule, Threshold
from vllm_tofu.worker import stages
from vllm_tofu.worker.encode import Encoder

TILES, SIDE, PATCH, WIDTH = 5, 8, 4, 48
TOKENS = TILES * SIDE**2


class Layers(nn.Module):
    def forward(self, inputs_embeds):
        return inputs_embeds.tanh()


class TileEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = Layers()

    def forward(self, pixels):
        return self.layers(nn.functional.unfold(pixels, PATCH, stride=PATCH).mT.contiguous())


class Tiled(Adapter):
    tile_encoders = ("encoder",)

    def tiles(self, item):
        return one_after_another(item.pixels, item.tokens, 2)

    def layout(self, model, item, rows):
        return rows[:, 0] > 0.6


class Tower:
    device, takes_blocks, class_attention = GPU, False, None

    def __init__(self):
        self.model = nn.ModuleDict({"encoder": TileEncoder()})
        self.tile_layers = SimpleNamespace(
            module=self.model.encoder.layers,
            positions=marked(torch.randn(SIDE, SIDE, WIDTH)),
            attending_within=lambda _: nullcontext(),
        )

    def embed(self, items, blocks=None):
        pixels = torch.cat([send(item.pixels, GPU) for item in items])
        return list(self.model.encoder(pixels).flatten(0, 1).split(TOKENS))


def waits_for(images, rule, monkeypatch):
    monkeypatch.setattr(stages, "SHORTEST_SLICE", 60)
    pixels = torch.rand(images, TILES, 3, *[SIDE * PATCH] * 2)
    pixels[..., :20] = 0
    items = [
        Item("image", MultiModalKwargsItem({"pixel_values": field(p)}), TOKENS) for p in pixels
    ]
    pieces = [Piece(Job(str(n), rule, (TOKENS,)), 0, item) for n, item in enumerate(items)]
    thinning, rating = Thinning(change=0.05, share=0.3), rating_of_zeros(WIDTH)
    skipping = Skipping(rating=rating, threshold=2, max_detail=9, least_tiles=2, thinning=thinning)
    profile = profile_with(skipping, ModelIdentity(name="", architecture="", weights=None), WIDTH)
    with simulated_gpu() as gpu:
        encoder = Encoder(Tower(), Tiled(None), skipping)
        worker = stages.Stages(encoder, Importance(profile.method, GPU), GPU, 10**6, reduces=True)
        gpu.waits.clear()
        report = worker.step(Step(pieces))
    assert report.failure is None
    assert [len(result.image.rows) < TOKENS for result in report.results.values()] == [
        True
    ] * images
    assert all((result.image.encoder_work < 0.6) is rule.skip for result in report.results.values())
    return gpu.waits


@pytest.mark.parametrize("images", [1, 6])
@pytest.mark.parametrize(
    ("rule", "besides_scans"),
    [
        (Rule("fixed", Threshold(0.9)), 2),
        (Rule("cautious", Threshold(0.975, floor=0.5)), 2),
        (Rule("keep", Keep(0.4)), 3),
        (Rule("profile", Threshold(0.9), 0.05, profile="some", skip=True), 3),
        (Rule("keep", Keep(0.3), 0.05, profile="some", skip=True), 4),
    ],
    ids=["fixed", "cautious", "keep", "profile", "keep under a profile"],
)
def test_a_batch_waits_a_few_times_whatever_its_size(monkeypatch, images, rule, besides_scans):
    waits = waits_for(images, rule, monkeypatch)
    scans = [place for place in waits if place.startswith("scan ")]
    assert len(waits) - len(scans) == besides_scans, waits
    assert len(scans) == 1 or isinstance(rule.amount, Keep)


def test_the_simulation_sees_waits_and_mixes():
    with simulated_gpu() as gpu:
        rows = torch.ones(3, 2, device=GPU)
        rows[rows[:, 0] > 0].sum().item(), rows[torch.arange(2)], rows.cpu()
        with pytest.raises(RuntimeError, match="both the host and the device"):
            rows + torch.ones(2)
    assert len(gpu.waits) == 4
