"""The releases of vLLM that the plugin runs on, and the differences that it must heed."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.engine.core import EngineCore

OLDEST, NEWEST = (0, 32), (0, 36)


def unsupported(version: str) -> str | None:
    release = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    if OLDEST <= release <= NEWEST:
        return None
    return "vLLM {} is not supported; {}.{} to {}.{} are".format(version, *OLDEST, *NEWEST)


def step_is_half_sent(core: "EngineCore") -> bool:
    """Later releases can put off a step's sampling, and a blocking call would wait for that."""
    return getattr(core, "deferred_step", None) is not None


def slots_follow_positions(vllm_config: "VllmConfig") -> bool:
    """The V1 runner's drafters take their KV slots from positions. Later releases have only V2."""
    drafter = vllm_config.speculative_config
    if not drafter or getattr(vllm_config, "use_v2_model_runner", True):
        return False
    return drafter.uses_draft_kv_cache()


def kv_specs_and_policies(core: "EngineCore") -> list[tuple[object, object]]:
    """Each layer's format, and what has its window. Until 0.34 the two are one object."""
    executor = core.model_executor
    if hasattr(executor, "get_kv_cache_specs"):
        return [
            (spec, spec) for worker in executor.get_kv_cache_specs() for spec in worker.values()
        ]
    layers = (
        layer for worker in executor.get_kv_cache_layer_configs() for layer in worker.values()
    )
    return [(layer.spec, layer.manager_config.params) for layer in layers]


def installed_is_unsupported() -> str | None:
    from vllm.version import __version__

    return unsupported(__version__)
