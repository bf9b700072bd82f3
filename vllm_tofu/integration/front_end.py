"""The state of a process that takes requests, served or offline."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from http import HTTPStatus
from typing import TYPE_CHECKING

from vllm.exceptions import (
    GenerationError,
    GracefulHTTPError,
    RetryableRequestError,
    VLLMClientError,
    VLLMValidationError,
)

from vllm_tofu.errors import Refusal
from vllm_tofu.frontend.cache import FusedCache
from vllm_tofu.frontend.metrics import Metrics, outcome_of_status
from vllm_tofu.frontend.pipeline import Courier, Limits, Pipeline
from vllm_tofu.frontend.rules import Rules
from vllm_tofu.integration.identity import MediaNames
from vllm_tofu.integration.positions import gaps, positions_of
from vllm_tofu.integration.prompts import PromptDict, RenderedPrompt
from vllm_tofu.integration.proof import Proof
from vllm_tofu.integration.specimens import Specimens
from vllm_tofu.integration.startup import config_of
from vllm_tofu.integration.state import State
from vllm_tofu.measure.divergence import Steps
from vllm_tofu.messages import Status
from vllm_tofu.models import adapter_for
from vllm_tofu.models.generic import Generic
from vllm_tofu.profiles.format import Profile
from vllm_tofu.profiles.resolution import Resolution, code_of, resolution_of

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.renderers.base import BaseRenderer
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.input_processor import InputProcessor

logger = logging.getLogger("vllm.tofu")


class FrontEnd:
    pipeline: Pipeline
    status: Status
    """Both are there once the core has first been heard."""

    def __init__(self, processor: "InputProcessor") -> None:
        self.vllm_config = processor.vllm_config
        self.config = config_of(self.vllm_config)
        self.adapter = adapter_for(self.vllm_config.model_config)
        self.positions = positions_of(self.vllm_config)
        self.media_names = MediaNames(processor.renderer)
        self._processor = processor
        for owner in processor.renderer, processor.renderer.get_mm_processor():
            FRONT_END.set(owner, self)

    def hear(self, status: Status) -> None:
        if not hasattr(self, "pipeline"):
            if isinstance(self.adapter, Generic) and status.traits:
                self.adapter.learn(status.traits)
            self.pipeline = self._build_pipeline(status)
        self.status = status
        self.pipeline.set_epoch(status.epoch)

    async def prove(
        self, courier: Courier, answer: Callable[[PromptDict], Awaitable[Steps]]
    ) -> None:
        """Raises if this is an unknown model that cannot be served."""
        if isinstance(self.adapter, Generic):
            specimens = Specimens(self._processor.renderer.get_mm_processor())
            await Proof(self.pipeline, self.adapter, specimens, courier, answer).run()

    def prompt(self, data: PromptDict) -> RenderedPrompt:
        return RenderedPrompt(data, self.adapter.modalities)

    def resolution(self, options: Mapping[str, object]) -> Resolution:
        """Under a request's `mm_processor_kwargs`, over the server's."""
        info = self._processor.renderer.get_mm_processor().info
        return resolution_of(info.get_hf_processor(), info.ctx.get_merged_mm_kwargs(options))

    def check_sampling(self, params: "SamplingParams") -> None:
        """As vLLM will after the first trip. Its check settles some fields, so it gets a copy."""
        self._processor._validate_params(deepcopy(params), ("generate",))

    def _build_pipeline(self, status: Status) -> Pipeline:
        config, name = self.config, self.vllm_config.model_config.served_model_name
        profile = Profile.model_validate_json(status.profile) if status.profile else None
        rules = Rules(config, self.adapter, profile)
        resolution = self.resolution({})

        def rule_of(preset: str | None) -> str:
            return rules.settle(rules.choose(preset), {code_of(resolution)}).name

        rule = rule_of(None)
        source = (config.profile or "the one shipped for these weights") if profile else "none"
        presets = "".join(f"; {name} has the rule {rule_of(name)}" for name in config.presets)
        logger.info("tofu: the rule is %s, and the profile is %s%s", rule, source, presets)
        if profile and not profile.was_checked_at({code_of(resolution)}):
            message = "tofu: the profile is not used at %s, since it was checked only at %s"
            logger.warning(message, resolution, profile.resolutions)
        largest_item = self._processor.mm_encoder_cache_size
        return Pipeline(
            rules,
            self.positions,
            Limits(largest_item, status.max_series_tokens, config.max_request_tokens),
            FusedCache(int(config.cache_gb * 2**30)),
            Metrics(name, config.presets, rule),
            status.kv_layers,
        )


FRONT_END = State(FrontEnd)


@contextmanager
def as_vllm_errors() -> Iterator[None]:
    """Raises a `Refusal` as the error for which vLLM has that status."""
    try:
        yield
    except Refusal as refusal:
        if refusal.status == HTTPStatus.BAD_REQUEST:
            raise VLLMValidationError(str(refusal), parameter=refusal.field) from None
        if refusal.status == HTTPStatus.TOO_MANY_REQUESTS:
            raise GracefulHTTPError(str(refusal), refusal.status) from None
        retry = refusal.status == HTTPStatus.SERVICE_UNAVAILABLE
        raise (RetryableRequestError if retry else GenerationError)(f"tofu: {refusal}") from None


def outcome_of(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError | KeyboardInterrupt):
        return "cancelled"
    if isinstance(error, GracefulHTTPError):
        return outcome_of_status(error.http_status)
    return "invalid" if isinstance(error, VLLMClientError | ValueError) else "failed"


def name_media(
    original: Callable[..., None],
    renderer: "BaseRenderer",
    prompts: Sequence[PromptDict],
    prompt_extras: object,
) -> None:
    """This is where every way of rendering has just put the `cache_salt` on its prompts."""
    original(renderer, prompts, prompt_extras)
    if front_end := FRONT_END.get(renderer):
        for prompt in prompts:
            if prompt.get("multi_modal_data"):
                front_end.media_names.assign(prompt)


def limit_answer(
    original: Callable[..., "EngineCoreRequest"],
    processor: "InputProcessor",
    *args: object,
    **kwargs: object,
) -> "EngineCoreRequest":
    """Every request passes here, and its answer must end where the model's positions do."""
    request = original(processor, *args, **kwargs)
    if (front_end := FRONT_END.get(processor.renderer)) and (params := request.sampling_params):
        length = len(request.prompt_token_ids or request.prompt_embeds)
        taken = length + gaps(feature.data for feature in request.mm_features or [])
        with as_vllm_errors():
            room = front_end.positions.answer_room(taken, length, params.min_tokens)
        params.max_tokens = min(params.max_tokens, room or params.max_tokens)
    return request
