"""From settings to the rule that they come down to on one model."""

from dataclasses import dataclass, replace

from vllm_tofu.methods import METHODS
from vllm_tofu.models.base import Adapter
from vllm_tofu.profiles.format import Profile
from vllm_tofu.rule import Budget, Keep, PaperThreshold, Rule, Threshold
from vllm_tofu.settings import REQUEST_PREFIX, Config, SettingError, Settings

PAPER = Rule("paper", PaperThreshold())
CAUTIOUS = Rule("cautious", Threshold(0.975, floor=0.5))


@dataclass(frozen=True)
class Choice:
    """What a request asks for."""

    rule: Rule | None
    """`None` is vLLM's own path."""
    whole_request: bool = False
    wants_positions: bool = False
    preset: str | None = None
    without_profile: "Choice | None" = None

    @property
    def name(self) -> str:
        return self.rule.name if self.rule else "off"


@dataclass(frozen=True)
class Rules:
    config: Config
    adapter: Adapter
    profile: Profile | None

    def choose(self, model: str | None, asked: dict[str, object] | None = None) -> Choice:
        """`asked` is a request's `vllm_xargs`."""
        settings = self.config.for_request(model, asked)
        preset = model if model in self.config.presets else None
        if settings.tau == "off":
            return Choice(None, preset=preset)
        method = settings.method or "tofu"
        if method not in METHODS:
            problem = f"must be one of {', '.join(METHODS)}, not {method!r:.64}"
            raise SettingError(f"{REQUEST_PREFIX}method", problem)
        METHODS[method].check(self.adapter, settings)

        rule = self._amount(settings)
        # A number and the paper's rule are Algorithm 1 exactly, on all of stock's rows.
        literal = isinstance(settings.tau, float) or rule is PAPER
        skips = bool(rule.profile and self.profile and self.profile.skipping)
        # A baseline encodes everything, and asks what would be skipped only to learn the count.
        skips &= isinstance(rule.amount, Threshold) or not METHODS[method].meets_any_target
        rule = replace(
            rule,
            min_keep=max(rule.min_keep, self.config.min_keep),
            method=method,
            skip=skips and settings.skip is not False,
            seed=0 if method == "tofu" else settings.seed or 0,
        )
        wants_positions = settings.positions == "keep" if settings.positions else not literal
        fallback = replace(self, profile=None).choose(model, asked) if rule.profile else None
        return Choice(rule, settings.scope == "request", wants_positions, preset, fallback)

    def settle(self, choice: Choice, resolutions: set[int]) -> Choice:
        """The profile is used only at resolutions where it was checked."""
        if self.profile and choice.without_profile and not self.profile.was_checked_at(resolutions):
            return choice.without_profile
        return choice

    def _amount(self, settings: Settings) -> Rule:
        if isinstance(settings.tau, float):
            return Rule("fixed", Threshold(settings.tau))
        if settings.tau in ("paper", "cautious"):
            return PAPER if settings.tau == "paper" else CAUTIOUS
        profile = self.profile
        min_keep, digest = (profile.min_keep, profile.digest) if profile else (0, None)
        if settings.keep:
            return Rule("keep", Keep(settings.keep), min_keep, profile=digest)
        if settings.budget:
            return Rule("budget", Budget(settings.budget), min_keep, profile=digest)
        if profile:
            return Rule(f"profile:{digest}", Threshold(profile.tau), min_keep, profile=digest)
        return PAPER if self.adapter.paper_rule_holds else CAUTIOUS
