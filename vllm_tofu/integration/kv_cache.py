"""What a token takes in the KV cache, from what each layer tells vLLM."""

from collections import Counter
from typing import TYPE_CHECKING

from vllm.v1.kv_cache_interface import AttentionSpec

from vllm_tofu.integration.versions import kv_specs_and_policies
from vllm_tofu.messages import KvLayers

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore


def layers_of(core: "EngineCore") -> tuple[KvLayers, ...]:
    """Recurrent layers have a state of one size, and so save nothing."""
    config, by_reach = core.vllm_config, Counter[int | None]()
    for spec, policy in kv_specs_and_policies(core):
        if isinstance(spec, AttentionSpec):
            window = getattr(policy, "sliding_window", None)
            reach = window or getattr(policy, "attention_chunk_size", None)
            by_reach[reach] += spec.unpadded_page_size_bytes // spec.block_size
    # Without that manager, a model with full attention in any layer keeps every token in all.
    if config.scheduler_config.disable_hybrid_kv_cache_manager and None in by_reach:
        by_reach = Counter({None: by_reach.total()})
    shards = config.parallel_config.decode_context_parallel_size
    return tuple(KvLayers(size // shards, reach) for reach, size in by_reach.items())
