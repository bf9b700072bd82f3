"""Finds the lowest τ that keeps a model within a tolerance of stock, and checks it."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev

import torch
from rich.progress import Progress

from vllm_tofu.integration.offline import Offline
from vllm_tofu.kernels.steps import finish
from vllm_tofu.measure.intervals import Z
from vllm_tofu.methods.importance import Importance
from vllm_tofu.methods.series import Series
from vllm_tofu.profiles.format import Calibration, Data, Finding, Measured, Profile, Weighting
from vllm_tofu.rows import Encoded, Reduced
from vllm_tofu.rule import Rule, Threshold
from vllm_tofu.tools.calibration.network import fit
from vllm_tofu.tools.calibration.samples import Comparison, Sample
from vllm_tofu.tools.calibration.split import Group
from vllm_tofu.worker.reduce import reduce

HOLD_OUT_EVERY = 4
FOLDS = 3
ENOUGH_HELD_OUT = 20
DEPTHS = (0.0, 12.0)
"""The range of −log(1 − τ) that is searched."""
HALVINGS = 9

Folds = list[tuple[Weighting, list[Sample]]]
"""Groups of samples, each with a network that has not seen it."""


@dataclass
class Calibrator:
    engine: Offline
    tolerance: float
    min_keep: float
    max_tokens: int
    progress: Progress

    def __post_init__(self) -> None:
        self._device = torch.device(self.engine.device)
        self._model = self.engine.identity

    def run(self, questions: list[Group]) -> Profile:
        groups = [
            [Sample.of(self.engine, question, self.max_tokens) for question in group]
            for group in self.progress.track(questions, description="Asking stock")
        ]
        held_out = groups[HOLD_OUT_EVERY - 1 :: HOLD_OUT_EVERY]
        del groups[HOLD_OUT_EVERY - 1 :: HOLD_OUT_EVERY]

        # A network does better on what it was fitted on, and a τ chosen there would be too low.
        folds: Folds = []
        for fold in self.progress.track(range(FOLDS), description="Fitting"):
            others = [s for n, group in enumerate(groups) if n % FOLDS != fold for s in group]
            network = fit(others, self._device)
            folds += [(network, group) for group in groups[fold::FOLDS]]
        tau, fitted = self._search(folds)
        method = fit([sample for group in groups for sample in group], self._device)

        checked = None
        if held_out:
            checked = self._measure([(method, group) for group in held_out], tau, "Checking")
        calibration = Calibration(
            data=_size_of([sample for group in (*groups, *held_out) for sample in group]),
            tolerance=self.tolerance,
            fitted=fitted,
            held_out=checked,
            verdict=verdict(checked, len(held_out), self.tolerance),
        )
        return self._profile(method, tau, calibration)

    def _search(self, folds: Folds) -> tuple[float, Measured]:
        """The upper end of the divergence's interval must be within the tolerance."""
        (low, high), best = DEPTHS, None
        for _ in self.progress.track(range(HALVINGS), description="Searching for τ"):
            depth = (low + high) / 2
            tau = round(-math.expm1(-depth), 8)
            measured = self._measure(folds, tau, f"τ = {tau:.5f}")
            if measured.divergence + (measured.margin or 0) <= self.tolerance:
                high, best = depth, (tau, measured)
            else:
                low = depth
        return best or (1, self._measure(folds, 1, "τ = 1"))

    def _measure(self, folds: Folds, tau: float, title: str) -> Measured:
        groups: list[list[Comparison]] = []
        task = self.progress.add_task(title)
        for method, samples in self.progress.track(folds, task_id=task):
            profile = self._profile(method, tau)
            groups.append([s.compare(self.engine, self._reduce(s, profile)) for s in samples])
        self.progress.remove_task(task)
        each = [comparison for group in groups for comparison in group]
        # Questions about one image are not independent, so each group counts once.
        means = [fmean(comparison.divergence for comparison in group) for group in groups]
        return Measured(
            questions=len(each),
            kept=round(sum(c.tokens_out for c in each) / sum(c.tokens_in for c in each), 4),
            divergence=round(fmean(means), 5),
            margin=round(Z * stdev(means) / len(means) ** 0.5, 5) if len(means) > 1 else None,
            same_answers=sum(comparison.same_answer for comparison in each),
        )

    def _reduce(self, sample: Sample, profile: Profile) -> list[Reduced]:
        rule = Rule("profile", Threshold(profile.tau), profile.min_keep, profile=profile.digest)

        def on_device(image: Encoded) -> Series:
            layout = None if image.layout is None else image.layout.to(self._device)
            return Series(
                [Encoded(image.rows.to(self._device), layout, image.compared_columns)], rule
            )

        batch = list(map(on_device, sample.images))
        return [
            image for (image,) in finish(reduce(batch, Importance(profile.method, self._device)))
        ]

    def _profile(self, method: Weighting, tau: float, found: Calibration | None = None) -> Profile:
        return Profile(
            format=1,
            model=self._model,
            tau=tau,
            min_keep=self.min_keep,
            calibration=found,
            method=method,
        )


def verdict(held_out: Measured | None, groups: int, tolerance: float) -> Finding:
    if held_out is None:
        return "too few to tell"
    if groups >= ENOUGH_HELD_OUT and held_out.divergence <= tolerance:
        return "holds"
    clearly_over = held_out.divergence - (held_out.margin or math.inf) > tolerance
    return "exceeded" if clearly_over else "too few to tell"


def _size_of(samples: list[Sample]) -> Data:
    images = [image for sample in samples for image in sample.images]
    tokens = sum(len(image.rows) for image in images)
    return Data(questions=len(samples), images=len(images), visual_tokens=tokens)
