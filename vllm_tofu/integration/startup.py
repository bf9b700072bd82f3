"""Finds out whether an engine has the plugin on, and only then loads and applies the rest."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_tofu.errors import TofuError
from vllm_tofu.integration.flags import FROM_COMMAND_LINE
from vllm_tofu.integration.patches import apply
from vllm_tofu.integration.versions import installed_is_unsupported
from vllm_tofu.settings import Config

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import VllmConfig
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.worker_base import WorkerWrapperBase


def switched_on(owner: "EngineArgs | VllmConfig") -> bool:
    return isinstance(owner.additional_config, dict) and "tofu" in owner.additional_config


def config_of(owner: "EngineArgs | VllmConfig") -> Config:
    return Config.parse(owner.additional_config["tofu"])


def configure(
    original: Callable[..., "VllmConfig"],
    engine_args: "EngineArgs",
    *args: object,
    **kwargs: object,
) -> "VllmConfig":
    if not switched_on(engine_args):
        return original(engine_args, *args, **kwargs)
    try:
        if reason := installed_is_unsupported():
            raise TofuError(reason)
        config = config_of(engine_args)  # Before the model is looked up.
        vllm_config = original(engine_args, *args, **kwargs)
        from vllm_tofu.integration import positions, refusals

        names = engine_args.served_model_name or vllm_config.model_config.served_model_name
        refusals.check(vllm_config, config, [names] if isinstance(names, str) else names)
    except TofuError as error:
        if id(engine_args) in FROM_COMMAND_LINE:
            raise SystemExit(f"tofu: {error}") from None
        raise
    # The mirrored caches assume that what is rendered is submitted, and a fused prompt is not.
    # vLLM itself uses this type when there are several API servers.
    vllm_config.model_config.multimodal_config.mm_processor_cache_type = "processor_only"
    positions.borrow_mrope(vllm_config)
    apply("front end")
    return vllm_config


def start_core(
    original: Callable[..., object], core: "EngineCore", vllm_config: "VllmConfig"
) -> object:
    """Plugins load within the core's constructor. This comes next, and sizes the KV cache."""
    if not switched_on(vllm_config):
        return original(core, vllm_config)
    from vllm_tofu.integration.engine_core import starting

    apply("core")
    with starting(core, config_of(vllm_config)):
        return original(core, vllm_config)


def init_device(original: Callable[..., None], worker: "WorkerWrapperBase") -> None:
    original(worker)
    if switched_on(worker.vllm_config):
        from vllm_tofu.integration.workers import before_loading

        before_loading(worker)
