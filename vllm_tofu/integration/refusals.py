"""Set-ups that cannot give right results with fusion, refused before anything is loaded."""

from typing import TYPE_CHECKING

from vllm import envs

from vllm_tofu.errors import TofuError
from vllm_tofu.frontend.rules import Rules
from vllm_tofu.models import adapter_for
from vllm_tofu.models.generic import Generic
from vllm_tofu.profiles.choice import candidates
from vllm_tofu.settings import Config

if TYPE_CHECKING:
    from vllm.config import VllmConfig

FEWEST_LOGPROBS = 5


def check(vllm_config: "VllmConfig", config: Config, served_names: list[str]) -> None:
    model, lora = vllm_config.model_config, vllm_config.lora_config
    multimodal = model.multimodal_config
    if not model.supports_multimodal_inputs:
        raise TofuError("this engine takes no images, so there is nothing to fuse")
    if model.is_encoder_decoder:
        raise TofuError(
            f"{model.architecture} cannot be served: it reads images by cross-attention, and has "
            "no rows for them in the prompt"
        )
    rules = Rules(config, adapter_for(model), None)
    candidates(config.profile, model)
    for refused, reason in (
        (
            isinstance(rules.adapter, Generic) and 0 <= model.max_logprobs < FEWEST_LOGPROBS,
            f"testing {model.architecture} at start needs --max-logprobs {FEWEST_LOGPROBS} or more",
        ),
        (envs.VLLM_USE_RUST_FRONTEND, "VLLM_USE_RUST_FRONTEND runs no Python plugin"),
        (model.runner_type != "generate", "only --runner generate is supported"),
        (
            model.using_transformers_backend(),
            "--model-impl transformers lays out image rows in its own way",
        ),
        (
            lora and lora.enable_tower_connector_lora,
            "--enable-tower-connector-lora is not supported: images are encoded without LoRA",
        ),
        (
            vllm_config.ec_transfer_config or multimodal.mm_encoder_only,
            "--ec-transfer-config and --mm-encoder-only are not supported: "
            "fusion needs the encoder beside the language model",
        ),
        (
            config.audit and (not model.max_logprobs or model.logprobs_mode != "raw_logprobs"),
            "audit needs raw log-probabilities: leave out --logprobs-mode and --max-logprobs 0",
        ),
        (multimodal.video_pruning_rate, "--video-pruning-rate drops tokens too: use one of them"),
        (
            vllm_config.compilation_config.cudagraph_mm_encoder,
            "cudagraph_mm_encoder is not supported: its graphs cannot take fused rows",
        ),
        (
            multimodal.mm_tensor_ipc != "direct_rpc",
            "--mm-tensor-ipc is not supported: pixels reach the encoder by the plugin's own call",
        ),
        (
            vllm_config.parallel_config.distributed_executor_backend == "external_launcher",
            "the external_launcher back end is not supported: its ranks could fuse differently",
        ),
    ):
        if refused:
            raise TofuError(reason)

    for name in [None, *config.presets]:
        # An adapter's name may be loaded later, so under LoRA any name could be right.
        if name is not None and name not in served_names and not lora:
            raise TofuError(
                f"the preset {name!r} is no served model: add it to --served-model-name"
            )
        rules.choose(name)
