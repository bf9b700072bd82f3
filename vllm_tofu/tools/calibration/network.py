"""Fits the network that predicts, from an image alone, which tokens answers will lean on."""

import zlib

import torch
from torch import Tensor, nn

from vllm_tofu.methods.importance import features
from vllm_tofu.profiles.format import CONTEXT_FEATURES, Weighting
from vllm_tofu.tools.calibration.samples import Sample

HIDDEN_UNITS = 32
MAX_ROWS = 100_000
BATCH, EPOCHS, STEPS = 1024, 60, (200, 4000)
LEARNING_RATE, WEIGHT_DECAY = 5e-3, 1.0
TARGET_POWER = 0.35
"""A few tokens have nearly all of the effect, and would be all that the fit sees."""
FULLY_PROTECTED = 0.1
"""The share of tokens that merge only above τ itself."""
SLACK_POWER, MASS_POWER = 2.0, 3.0


def fit(samples: list[Sample], device: torch.device) -> Weighting:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        inputs, targets = (tensor.to(device) for tensor in _examples(samples))
        centre, scale = inputs.mean(0), inputs.std(0, correction=0)
        # A token's columns share one scale, so that those that hardly vary stay small.
        scale[:-CONTEXT_FEATURES] = scale[:-CONTEXT_FEATURES].square().mean().sqrt()
        scale = scale.where(scale > 0, 1)
        inner, outer = _train(inputs.sub_(centre).div_(scale), targets)

    with torch.no_grad():
        # The score is the logarithm of the effect's square root, less that at the top's edge.
        output = outer.weight[0] / (2 * TARGET_POWER)
        offset = -float((inner(inputs).relu() @ output).quantile(1 - FULLY_PROTECTED))
        weights = inner.weight / scale
        units = torch.column_stack([weights, inner.bias - weights @ centre, output])
    packed = units.cpu().numpy().astype("<f4").tobytes()
    return Weighting(
        slack_power=SLACK_POWER,
        mass_power=MASS_POWER,
        columns=inputs.shape[1] - CONTEXT_FEATURES,
        offset=round(offset, 4),
        checksum=zlib.crc32(packed),
        weights=packed,
    )


def _examples(samples: list[Sample]) -> tuple[Tensor, Tensor]:
    share = MAX_ROWS / sum(len(effect) for sample in samples for effect in sample.effects)
    inputs, targets = [], []
    for sample in samples:
        for image, effect in zip(sample.images, sample.effects, strict=True):
            chosen = torch.rand(len(effect)) < share
            inputs.append(features(image.visual[:, : image.compared_columns])[chosen])
            targets.append(effect[chosen] ** TARGET_POWER)
    target = torch.cat(targets)
    return torch.cat(inputs), target / target.mean()


def _train(inputs: Tensor, targets: Tensor) -> tuple[nn.Linear, nn.Linear]:
    inner, outer = nn.Linear(inputs.shape[1], HIDDEN_UNITS), nn.Linear(HIDDEN_UNITS, 1)
    network = nn.Sequential(inner, nn.ReLU(), outer).to(inputs.device)
    steps = min(max(EPOCHS * len(inputs) // BATCH, STEPS[0]), STEPS[1])
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=steps)
    for _ in range(steps):
        batch = torch.randint(len(inputs), (BATCH,))
        optimizer.zero_grad()
        # This loss predicts the mean over questions, so a token that few of them need still counts.
        nn.functional.poisson_nll_loss(network(inputs[batch])[:, 0], targets[batch]).backward()
        optimizer.step()
        schedule.step()
    return inner, outer
