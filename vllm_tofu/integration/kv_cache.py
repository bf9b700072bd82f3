"""What a token takes in the KV cache, from what each layer tells vLLM."""

from collections import Counter
from typing import TYPE_CHECKING

from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    ChunkedLocalAttentionSpec,
    EncoderOnlyAttentionSpec,
    KVCacheSpec,
    SlidingWindowSpec,
)

from vllm_tofu.messages import KvLayers

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def layers_of(workers: list[dict[str, KVCacheSpec]], config: "VllmConfig") -> tuple[KvLayers, ...]:
    """Recurrent layers have a state of one size, and so save nothing."""
    by_reach: Counter[int | None] = Counter()
    for spec in (spec for layers in workers for spec in layers.values()):
        if isinstance(spec, AttentionSpec) and not isinstance(spec, EncoderOnlyAttentionSpec):
            by_reach[_reach(spec)] += spec.unpadded_page_size_bytes // spec.block_size
    # Without that manager, a model with full attention in any layer keeps every token in all.
    if config.scheduler_config.disable_hybrid_kv_cache_manager and None in by_reach:
        by_reach = Counter({None: by_reach.total()})
    shards = config.parallel_config.decode_context_parallel_size
    return tuple(KvLayers(size // shards, reach) for reach, size in by_reach.items())


def _reach(spec: AttentionSpec) -> int | None:
    if isinstance(spec, SlidingWindowSpec):
        return spec.sliding_window
    return spec.attention_chunk_size if isinstance(spec, ChunkedLocalAttentionSpec) else None
