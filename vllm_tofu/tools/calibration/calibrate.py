"""Finds the lowest τ that keeps a model within a tolerance of stock, and checks it."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev

import torch
from rich.progress import Progress
from vllm.platforms import current_platform

from vllm_tofu.fusion.reduce import Reducer
from vllm_tofu.fusion.sequence import Image, Reduced, Sequence
from vllm_tofu.measure.intervals import Z
from vllm_tofu.offline import Offline
from vllm_tofu.profile import Calibration, Data, Measured, Method, ModelIdentity, Profile, Verdict
from vllm_tofu.settings import Rule
from vllm_tofu.tools.calibration.network import fit
from vllm_tofu.tools.calibration.samples import Comparison, Sample
from vllm_tofu.tools.calibration.split import Group

HOLD_OUT_EVERY = 4
FOLDS = 3
ENOUGH_HELD_OUT = 20
DEPTHS = (0.0, 12.0)
"""The range of −log(1 − τ) that is searched."""
HALVINGS = 9

Trial = list[tuple[Method, list[Sample]]]
"""Groups of samples, each with a network that has not seen it."""


@dataclass
class Calibrator:
    engine: Offline
    tolerance: float
    min_keep: float
    max_tokens: int
    progress: Progress

    def __post_init__(self) -> None:
        self._device = torch.device(current_platform.device_type)
        self._model = ModelIdentity.of(self.engine.llm.llm_engine.model_config)

    def run(self, questions: list[Group]) -> Profile:
        groups = [
            [Sample.of(self.engine, question, self.max_tokens) for question in group]
            for group in self.progress.track(questions, description="Asking stock")
        ]
        held_out = groups[HOLD_OUT_EVERY - 1 :: HOLD_OUT_EVERY]
        del groups[HOLD_OUT_EVERY - 1 :: HOLD_OUT_EVERY]

        # A network does better on what it was fitted on, and a τ chosen there would be too low.
        trial: Trial = []
        for fold in self.progress.track(range(FOLDS), description="Fitting"):
            others = [s for n, group in enumerate(groups) if n % FOLDS != fold for s in group]
            network = fit(others, self._device)
            trial += [(network, group) for group in groups[fold::FOLDS]]
        tau, fitted = self._search(trial)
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

    def _search(self, trial: Trial) -> tuple[float, Measured]:
        """The upper end of the divergence's interval must be within the tolerance."""
        (low, high), best = DEPTHS, None
        for _ in self.progress.track(range(HALVINGS), description="Searching for τ"):
            depth = (low + high) / 2
            tau = round(-math.expm1(-depth), 8)
            measured = self._measure(trial, tau, f"τ = {tau:.5f}")
            if measured.divergence + (measured.margin or 0) <= self.tolerance:
                high, best = depth, (tau, measured)
            else:
                low = depth
        return best or (1, self._measure(trial, 1, "τ = 1"))

    def _measure(self, trial: Trial, tau: float, title: str) -> Measured:
        groups: list[list[Comparison]] = []
        task = self.progress.add_task(title)
        for method, samples in self.progress.track(trial, task_id=task):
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
        def on_device(image: Image) -> Sequence:
            layout = None if image.layout is None else image.layout.to(self._device)
            return Sequence([Image(image.rows.to(self._device), layout, image.compared_columns)])

        rule = Rule("profile", profile=profile.digest)
        results = Reducer([profile], self._device)([(on_device(i), rule) for i in sample.images])
        return [image for result in results if isinstance(result, list) for image in result]

    def _profile(self, method: Method, tau: float, found: Calibration | None = None) -> Profile:
        return Profile(
            format=1,
            model=self._model,
            tau=tau,
            min_keep=self.min_keep,
            calibration=found,
            method=method,
        )


def verdict(held_out: Measured | None, groups: int, tolerance: float) -> Verdict:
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
