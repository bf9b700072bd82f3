"""Finds the fastest profile that keeps a model within a tolerance of stock, and checks it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from rich.progress import Progress

from vllm_tofu.errors import Refusal
from vllm_tofu.integration.offline import Offline
from vllm_tofu.measure.journal import digest, open_journal
from vllm_tofu.measure.jsonl import Json
from vllm_tofu.profiles.format import Calibration, Data, Measured, Profile, Skipping, Thinning
from vllm_tofu.tools.calibration import search
from vllm_tofu.tools.calibration.bounds import least_tolerance, verdict
from vllm_tofu.tools.calibration.measuring import Comparison, Folds, Meter
from vllm_tofu.tools.calibration.network import fit_rating, fit_weighting
from vllm_tofu.tools.calibration.samples import Sample, samples_of
from vllm_tofu.tools.calibration.split import Group
from vllm_tofu.tools.calibration.stock import measure_costs, render
from vllm_tofu.worker.store import TensorStore

HOLD_OUT_EVERY = 4
FOLDS = 3
SKIP_LEVELS = (
    *((0.25, 3, 0), (0.45, 3, 0.005), (0.6, 2, 0.01)),
    *((0.8, 2, 0.02), (1, 1, 0.03), (1.5, 0, 0.05)),
)
"""A tile's threshold, the fewest tiles, and the change up to which pixels repeat."""
THINNING_LEVELS = (Thinning(change=0.05, share=0.3),)
"""Each has the images encoded again, so they are few."""
LEVELS = "Skipping {}, thinning {}, fusing {}"
TIMED_IMAGES = 8
"""Of each fold: enough to tell whether a level is worth measuring."""
MAX_DETAIL = 0.47
"""Print of up to 20 pixels measures more, however faint. Enlarged photos mostly measure less."""
FUSION_LEVELS = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2)
"""The shares of a usual image that the levels' τ keep."""

Groups = list[list[Sample]]


@dataclass
class Calibrator:
    engine: Offline
    tolerance: float
    min_keep: float
    max_tokens: int
    progress: Progress

    def run(self, questions: list[Group], work: Path, also_at: Sequence[Json] = ()) -> Profile:
        """`work` keeps what has been computed. `also_at` are other `mm_processor_kwargs`."""
        engine, model = self.engine, self.engine.adapter.model_config
        tracked = self.progress.track(questions, description="Reading the images")
        groups = [samples_of(group, index, self.max_tokens) for index, group in enumerate(tracked)]
        setup = model.dtype, model.quantization, model.multimodal_config.mm_processor_kwargs
        folder = work / digest(
            engine.identity.weights or model.model, repr(setup), engine.resolution({})
        )
        with open_journal(folder / "comparisons.jsonl", Comparison) as journal:
            engine.use(None)
            costs = measure_costs(engine, groups[0][0])
            stores = TensorStore(folder / "encoder"), TensorStore(folder / "stock")
            self._meter = Meter(engine, costs, *stores, journal, self.progress)
            return self._calibrate(groups, also_at)

    def _calibrate(self, groups: Groups, also_at: Sequence[Json]) -> Profile:
        meter, data = self._meter, self._ask_stock(groups)
        held_out = groups[HOLD_OUT_EVERY - 1 :: HOLD_OUT_EVERY]
        del groups[HOLD_OUT_EVERY - 1 :: HOLD_OUT_EVERY]

        # A network does better on what it was fitted on, and levels chosen there would be too high.
        parts = [[g for n, g in enumerate(groups) if n % FOLDS != fold] for fold in range(FOLDS)]
        *blind, final = map(self._fit, self.progress.track([*parts, groups], description="Fitting"))
        taus = self._taus(final, groups)

        def folds(levels: search.Levels) -> Folds:
            return [(_at(p, levels, taus), groups[n::FOLDS]) for n, p in enumerate(blind)]

        found = search.explore(
            (len(SKIP_LEVELS), len(THINNING_LEVELS), len(taus)),
            lambda levels: meter.time([(p, _spread(g, TIMED_IMAGES)) for p, g in folds(levels)]),
            lambda levels: meter.measure(folds(levels), LEVELS.format(*levels)),
            self.tolerance,
        )
        levels = search.best(found, self.tolerance)
        profile = _at(final, levels, taus)
        checked = meter.measure([(profile, held_out)], "Checking") if held_out else None
        elsewhere = [
            (self.engine.resolution(options), self._check_at(options, profile, held_out or groups))
            for options in also_at
        ]
        holding = [
            resolution
            for resolution, result in elsewhere
            if least_tolerance(result, with_margin=False) <= self.tolerance
        ]
        calibration = Calibration(
            data=data,
            tolerance=self.tolerance,
            fitted=found[levels],
            held_out=checked,
            verdict=verdict(checked, len(held_out), self.tolerance),
            costs=meter.costs,
            tried=list(found.values()),
            no_profile=meter.measure([(None, groups)], "With no profile"),
            elsewhere=elsewhere,
        )
        resolutions = [self.engine.resolution({}), *holding]
        return profile.changed(calibration=calibration, resolutions=resolutions)

    def _ask_stock(self, groups: Groups) -> Data:
        self.engine.use(None, self._meter.encodings)
        samples = [sample for group in groups for sample in group]
        tracked = self.progress.track(samples, description="Asking stock")
        sizes = [size for sample in tracked for size in self._meter.stock(sample).sizes.tolist()]
        return Data(questions=len(samples), images=len(sizes), visual_tokens=sum(sizes))

    def _fit(self, groups: Groups) -> Profile:
        """With networks for all that the data has, and no level set."""
        samples, device = [sample for group in groups for sample in group], self.engine.device
        rows = ((s.row_features, s.row_effects) for s in map(self._meter.stock, samples))
        cells = ((s.cell_features, s.cell_effects) for s in map(self._meter.stock, samples))
        kinds = {kind for s in map(self._meter.stock, samples) for kind in s.is_clip.tolist()}
        skipping = Skipping(
            rating=fit_rating(cells, len(samples), device),
            max_detail=MAX_DETAIL,
            image_change=0 if False in kinds else None,
            clip_change=0 if True in kinds else None,
        )
        method = fit_weighting(rows, len(samples), device)
        model, least = self.engine.identity, self.min_keep
        return Profile(
            format=2, model=model, tau=1, min_keep=least, skipping=skipping, method=method
        )

    def _taus(self, profile: Profile, groups: Groups) -> list[float]:
        """τ has no scale that carries over between models, so a few images set it."""
        self.engine.use(profile, self._meter.encodings)
        found: dict[float, list[float]] = {share: [] for share in FUSION_LEVELS}
        for group in _spread(groups, 8):
            prompt = render(self.engine, group[0])
            for share, taus in found.items():
                try:
                    images = self.engine.reduce(
                        prompt, keep=share, skip=False, scope="image"
                    ).images
                except Refusal:
                    break
                taus += [image.tau or 1 for image in images]
        return sorted({median(taus) for taus in found.values() if taus} - {1}, reverse=True)

    def _check_at(self, options: Json, profile: Profile, groups: Groups) -> Measured:
        moved = [[replace(sample, options=options) for sample in group] for group in groups]
        return self._meter.measure([(profile, moved)], f"Checking at {options}")


def _spread(groups: Groups, count: int) -> Groups:
    """At most so many, from all tasks."""
    return groups[:: max(-(-len(groups) // count), 1)]


def _at(profile: Profile, levels: search.Levels, taus: list[float]) -> Profile:
    (skip, thin, fuse), fitted = levels, profile.skipping
    assert fitted
    thinning = [None, *THINNING_LEVELS][thin]
    skipping = Skipping(thinning=thinning) if thinning else None
    if skip:
        threshold, least, change = SKIP_LEVELS[skip - 1]
        kinds = [key for key in ("image_change", "clip_change") if getattr(fitted, key) is not None]
        chosen = {"threshold": threshold, "least_tiles": least, "thinning": thinning}
        skipping = fitted.model_copy(update=chosen | dict.fromkeys(kinds, float(change)))
    return profile.changed(skipping=skipping, tau=[1, *taus][fuse])
