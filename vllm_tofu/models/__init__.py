"""A generic default, and a small adapter for each family about which more is known."""

from typing import TYPE_CHECKING

from vllm_tofu.models.base import Adapter
from vllm_tofu.models.generic import Generic
from vllm_tofu.models.idefics3 import Idefics3
from vllm_tofu.models.internvl import InternVL
from vllm_tofu.models.llava import Llava
from vllm_tofu.models.llava_next import LlavaNext
from vllm_tofu.models.phi3v import Phi3V
from vllm_tofu.models.qwen import Qwen2VL, Qwen3VL

if TYPE_CHECKING:
    from vllm.config import ModelConfig

ADAPTERS: tuple[type[Adapter], ...] = (
    Idefics3,
    InternVL,
    Llava,
    LlavaNext,
    Phi3V,
    Qwen2VL,
    Qwen3VL,
)


def adapter_for(model_config: "ModelConfig") -> Adapter:
    known = {name: adapter for adapter in ADAPTERS for name in adapter.architectures}
    return known.get(model_config.architecture, Generic)(model_config)
