"""Every patch of vLLM in one table, and how one is applied.

`names.py` lists what else the plugin uses of vLLM.
"""

import pkgutil
from collections.abc import Awaitable, Callable
from functools import cache, partial, wraps
from inspect import getattr_static, iscoroutinefunction
from typing import cast

_OPENAI = "vllm.entrypoints.openai"
_ENGINE = "vllm.v1.engine"
_CORE = f"{_ENGINE}.core"
_PROCESSOR = "vllm.multimodal.processing.processor:BaseMultiModalProcessor"

# stage: {vLLM's method: its wrapper in this package}
PATCHES = {
    # Always. These do nothing unless the plugin is switched on.
    "flags": {
        "vllm.engine.arg_utils:EngineArgs.add_cli_args": "flags:add_cli_args",
        "vllm.engine.arg_utils:EngineArgs.from_cli_args": "flags:from_cli_args",
        "vllm.engine.arg_utils:EngineArgs.create_engine_config": "startup:configure",
    },
    "detect engine": {
        f"{_CORE}:EngineCore._initialize_kv_caches": "startup:start_core",
        "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device": "startup:init_device",
    },
    # In a process that configures an engine with the plugin on.
    "front end": {
        f"{_ENGINE}.async_llm:AsyncLLM.__init__": "served:start",
        f"{_ENGINE}.async_llm:AsyncLLM.get_supported_tasks": "served:prove_first",
        f"{_ENGINE}.async_llm:AsyncLLM.shutdown": "served:shutdown",
        f"{_ENGINE}.llm_engine:LLMEngine.__init__": "llm_engine:start",
        f"{_ENGINE}.llm_engine:LLMEngine.add_request": "llm_engine:add_request",
        f"{_ENGINE}.llm_engine:LLMEngine.step": "llm_engine:step",
        "vllm.entrypoints.common.offline:OfflineInferenceMixin._render_and_add_requests": (
            "llm_engine:add_requests"
        ),
        # Rendering.
        "vllm.multimodal.media.image:ImageMediaIO.__init__": "exchange:note_reader",
        "vllm.multimodal.media.image:ImageMediaIO.load_bytes": "exchange:load_bytes",
        "vllm.renderers.base:BaseRenderer._apply_prompt_extras": "front_end:name_media",
        f"{_PROCESSOR}._merge_mm_kwargs": "processor:merge_mm_kwargs",
        f"{_PROCESSOR}._get_mm_prompt_updates": "processor:note_cuts",
        f"{_ENGINE}.input_processor:InputProcessor.process_inputs": "front_end:limit_answer",
        # Routes.
        "vllm.renderers.online_renderer:OnlineRenderer.preprocess_chat": "routes:preprocess_chat",
        f"{_OPENAI}.chat_completion.serving:OpenAIServingChat.create_chat_completion": (
            "routes:handle"
        ),
        f"{_OPENAI}.chat_completion.batch_serving:"
        "OpenAIServingChatBatch.create_batch_chat_completion": "routes:handle",
        f"{_OPENAI}.chat_completion.batch_serving:"
        "OpenAIServingChatBatch.render_batch_chat_request": "routes:render_batch",
        f"{_OPENAI}.responses.serving:OpenAIServingResponses.create_responses": "routes:handle",
        f"{_OPENAI}.responses.protocol:ResponsesResponse.from_request": "routes:with_report",
        f"{_ENGINE}.async_llm:AsyncLLM.generate": "answers:generate",
        # vLLM's limits on queued requests count those that wait for the encoder too.
        f"{_ENGINE}.async_llm:AsyncLLM.check_admission": "exchange:check_admission",
        f"{_ENGINE}.async_llm:AsyncLLM.add_request": "exchange:add_request",
        f"{_ENGINE}.output_processor:OutputProcessor.get_num_unfinished_requests": (
            "served:count_requests"
        ),
        f"{_ENGINE}.output_processor:OutputProcessor.get_num_queued_tokens": "served:count_tokens",
    },
    # In the core of such an engine.
    "core": {
        f"{_CORE}:EngineCoreProc.has_work": "engine_core:has_work",
        f"{_CORE}:EngineCoreProc._process_engine_step": "engine_core:step",
        f"{_CORE}:EngineCoreProc._reject_add_in_shutdown": "engine_core:reject_request",
        f"{_CORE}:EngineCoreProc._reject_utility_in_shutdown": "engine_core:reject_utility",
        "vllm.v1.serial_utils:MsgpackDecoder.decode": "utility:decode",
        f"{_CORE}:EngineCore.preprocess_add_request": "engine_core:redeem",
        f"{_CORE}:EngineCore.add_request": "engine_core:add_request",
        f"{_CORE}:EngineCore.reset_mm_cache": "engine_core:reset_cache",
        f"{_CORE}:EngineCore.reset_encoder_cache": "engine_core:reset_cache",
        f"{_CORE}:EngineCore.reset_prefix_cache": "engine_core:reset_cache",
        f"{_CORE}:EngineCore.collective_rpc": "engine_core:collective_rpc",
    },
}
# In its workers, on the one model object, where it has the method. Until the weights are loaded,
# the model's class also has `load_weights` wrapped, by `workers.before_loading`.
MODEL_PATCHES = {
    "embed_multimodal": "carrier:embed_multimodal",
    "get_mrope_input_positions": "positions:get_mrope_input_positions",
}
BORROWED_MROPE_PATCHES = {"forward": "positions:forward"}

Function = Callable[..., object]


@cache
def apply(stage: str) -> None:
    for target, name in PATCHES[stage].items():
        path, _, method = target.rpartition(".")
        owner = pkgutil.resolve_name(path)
        original = getattr_static(owner, method)
        if isinstance(original, staticmethod | classmethod):
            setattr(owner, method, type(original)(_wrap(original.__func__, _wrapper(name))))
        else:
            setattr(owner, method, _wrap(original, _wrapper(name)))


def apply_to(model: object, patches: dict[str, str], *arguments: object) -> None:
    for method, name in patches.items():
        if hasattr(model, method):
            setattr(model, method, partial(_wrapper(name), getattr(model, method), *arguments))


def _wrapper(name: str) -> Function:
    return pkgutil.resolve_name(f"{__package__}.{name}")


def _wrap(original: Function, wrapper: Function) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    async def call_async(*args: object, **kwargs: object) -> object:
        return await cast(Awaitable[object], wrapper(original, *args, **kwargs))

    return wraps(original)(call_async if iscoroutinefunction(original) else call)
