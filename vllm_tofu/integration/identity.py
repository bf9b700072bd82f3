"""Names media by their content and their tenant, in all of vLLM's caches.

vLLM takes a client's `uuid` for the content's hash, in caches that all tenants share. Here media
that is sent is always hashed, and a `uuid` alone finds only what its own `cache_salt` sent.
"""

from threading import Lock
from typing import TYPE_CHECKING

from cachetools import LRUCache
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.parse import parse_mm_uuids

from vllm_tofu.integration.prompts import PromptDict

if TYPE_CHECKING:
    from vllm.renderers.base import BaseRenderer

REMEMBERED_UUIDS = 100_000


class MediaNames:
    def __init__(self, renderer: "BaseRenderer") -> None:
        multimodal = renderer.model_config.multimodal_config
        self._algorithm = multimodal.mm_hasher_algorithm
        # Without this cache vLLM may number the media and not hash it, and ours would never hit.
        self._vllm_hashes = multimodal.mm_processor_cache_gb > 0
        self._parse = renderer.get_mm_processor().info.parse_mm_data
        self._known: LRUCache[str, str] = LRUCache(REMEMBERED_UUIDS)
        self._lock = Lock()

    def assign(self, prompt: PromptDict) -> None:
        uuids, salt = parse_mm_uuids(prompt.get("multi_modal_uuids")), prompt.get("cache_salt")
        named = any(uuid is not None for given in uuids.values() for uuid in given or ())
        if self._vllm_hashes and not salt and not named:
            return
        names = dict(uuids)
        for modality, items in self._parse(prompt["multi_modal_data"]).items():
            given = uuids.get(modality) or [None] * len(items)
            if len(given) == len(items):  # Otherwise vLLM refuses the request.
                contents = items.get_all_items_for_hash()
                # A clip that is sampled in two ways is two sets of frames under one uuid.
                decoding = (prompt.get("media_io_kwargs") or {}).get(modality) or None
                scope = {"salt": salt, "modality": modality, "decoding": decoding}
                names[modality] = [
                    self._name(scope, uuid, None if item is None else content)
                    for uuid, item, content in zip(given, items, contents, strict=True)
                ]
        prompt["multi_modal_uuids"] = names

    def _name(self, scope: dict[str, object], uuid: str | None, content: object) -> str:
        alias = self._hash(**scope, uuid=uuid)
        if content is not None:
            name = self._hash(**scope, content=content)
            with self._lock:
                if uuid is not None:
                    self._known[alias] = name
            return name
        with self._lock:
            if alias in self._known:
                return self._known[alias]
        raise VLLMValidationError(
            f"no {scope['modality']} is known by the uuid {uuid!r:.80}: send its data",
            parameter="uuid",
        )

    def _hash(self, **parts: object) -> str:
        return MultiModalHasher.hash_kwargs(self._algorithm, **parts)
