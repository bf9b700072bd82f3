"""Fits the networks that predict, from an image alone, what answers will lean on."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from vllm_tofu.profiles.format import CONTEXT_FEATURES, Rating, Weighting
from vllm_tofu.tools.calibration.stock import Examples
from vllm_tofu.worker.detail import PIXEL_FIGURES

HIDDEN_UNITS = 32
MAX_VALUES = 2**28
"""In all the examples of one fit."""
BATCH, EPOCHS, STEPS = 1024, 60, (200, 3000)
LEARNING_RATE, WEIGHT_DECAY = 5e-3, 1.0
TARGET_POWER = 0.35
"""A few tokens have nearly all of the effect, and would be all that the fit sees."""
FULLY_PROTECTED = 0.1
"""The share of tokens that merge only above τ itself."""
SLACK_POWER, MASS_POWER = 2.0, 3.0


def fit_weighting(examples: Iterable[Examples], count: int, device: str) -> Weighting:
    """From the rows of `count` samples."""
    inputs, targets = _gather(examples, count, device)
    units, _ = _fit(inputs, targets, CONTEXT_FEATURES)
    # The score is the logarithm of the effect's square root, less that at the top's edge.
    units[:, -1] /= 2 * TARGET_POWER
    scores = (inputs @ units[:, :-2].T + units[:, -2]).relu() @ units[:, -1]
    packed = _packed(units)
    return Weighting(
        slack_power=SLACK_POWER,
        mass_power=MASS_POWER,
        columns=inputs.shape[1] - CONTEXT_FEATURES,
        offset=round(-float(scores.quantile(1 - FULLY_PROTECTED)), 4),
        checksum=zlib.crc32(packed),
        weights=packed,
    )


def fit_rating(examples: Iterable[Examples], count: int, device: str) -> Rating | None:
    """From the cells of `count` samples, if any has a mosaic."""
    inputs, targets = _gather(examples, count, device)
    if not len(inputs):
        return None
    units, offset = _fit(inputs, targets, PIXEL_FIGURES)
    packed = _packed(units)
    return Rating(
        features=inputs.shape[1], offset=offset, checksum=zlib.crc32(packed), weights=packed
    )


def _gather(examples: Iterable[Examples], count: int, device: str) -> Examples:
    inputs, targets = [torch.empty(0)], [torch.empty(0)]
    for features, effects in examples:
        if len(effects):  # They come shuffled.
            taken = max(MAX_VALUES // count // features.shape[1], 1)
            inputs.append(features[:taken].float())
            targets.append(effects[:taken] ** TARGET_POWER)
    target = torch.cat(targets).to(device)
    return torch.cat(inputs).to(device), target / target.mean()


def _fit(inputs: Tensor, targets: Tensor, figures: int) -> tuple[Tensor, float]:
    """The [units, features + 2] weights for inputs as they are, and the output's bias."""
    centre, scale = inputs.mean(0), inputs.std(0, correction=0)
    # Columns of rows share one scale, so that those that hardly vary stay small.
    scale[:-figures] = scale[:-figures].square().mean().sqrt()
    scale = scale.where(scale > 0, 1)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        inner, outer = _train((inputs - centre).div_(scale), targets)
    weights = inner.weight.detach() / scale
    units = torch.column_stack([weights, inner.bias - weights @ centre, outer.weight[0]])
    return units.detach(), round(outer.bias.item(), 4)


def _packed(units: Tensor) -> bytes:
    return units.cpu().numpy().astype("<f4").tobytes()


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
