"""An offline `LLM` with the plugin on and its core in this process, so that tests can look in."""

import gc
import json
import pkgutil
import sys
from contextlib import contextmanager
from unittest.mock import patch

from vllm import LLM, ModelRegistry, SamplingParams
from vllm.model_executor.models import deepencoder
from vllm.platforms import current_platform

from tests.checkpoints import checkpoint, loader, serve_flags
from tests.models.answer import QUESTION, STEPS, TOP, Answer
from tests.models.media import content_part
from vllm_tofu.settings import Settings


def greedy(**tofu):
    extra_args = {f"tofu_{key}": value for key, value in tofu.items()}
    return SamplingParams(temperature=0, max_tokens=STEPS, logprobs=TOP, extra_args=extra_args)


def conversation(media, question=QUESTION):
    """`media` holds names from `media.frames`, or ready content parts."""
    parts = [content_part(item) if isinstance(item, str) else item for item in media]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


def shrink_encoders(module):
    """vLLM fixes their sizes in DeepSeek-OCR's code, at ten seconds a picture on a CPU."""
    clip = module.CLIPVisionConfig
    module.build_sam_vit_b = lambda: deepencoder._build_sam(32, 1, 2, [])
    small = {"num_hidden_layers": 1, "intermediate_size": 64}
    module.CLIPVisionConfig = lambda **sizes: clip(**sizes | small)


class Engine:
    def __init__(self, name):
        self.name, self.path = name, checkpoint(name)
        config = (self.path / "config.json").read_text()
        (architecture,) = json.loads(config)["architectures"]
        # Given a class and not its name, vLLM does not start an interpreter to inspect it.
        model_class = ModelRegistry.models[architecture].load_model_cls()
        ModelRegistry.register_model(architecture, model_class)
        if architecture == "DeepseekOCRForCausalLM":
            shrink_encoders(sys.modules[model_class.__module__])
        self.llm = LLM(
            str(self.path),
            additional_config={"tofu": {"allow": list(Settings.model_fields)}},
            trust_remote_code="--trust-remote-code" in serve_flags(name),
            load_format="auto" if any(self.path.glob("*.safetensors")) else loader.SEEDED,
            # Recurrent layers run in no other on a CPU.
            dtype="bfloat16" if "linear_attention" in config else "float32",
            enforce_eager=True,
            # The CPU's own rotary operator misreads the slice of each head that MLA gives it.
            compilation_config={"custom_ops": ["all", "-rotary_embedding"]}
            if "kimi" in name
            else None,
            max_model_len=2048,
            max_num_seqs=4,
            kv_cache_memory_bytes=2**26,
            gpu_memory_utilization=0.1,
            skip_mm_profiling=True,
            enable_prefix_caching=True,
            enable_prompt_embeds=True,
            enable_mm_embeds=True,
        )
        (self.model,) = self.llm.apply_model(lambda model: model)

    def close(self):
        self.llm.llm_engine.engine_core.shutdown()
        del self.llm, self.model
        gc.collect()

    def forget(self):
        self.llm.reset_prefix_cache()
        self.llm.llm_engine.reset_encoder_cache()

    def chat(self, media, question=QUESTION, **tofu):
        return self.llm.chat(conversation(media, question), greedy(**tofu), use_tqdm=False)[0]

    def ask(self, media, question=QUESTION, **tofu):
        return Answer.of(self.chat(media, question, **tofu))


@contextmanager
def results_of(owner, method):
    """Collects what a method returns."""
    original, results = getattr(owner, method), []

    def record(*args, **kwargs):
        results.append(original(*args, **kwargs))
        return results[-1]

    with patch.object(owner, method, record):
        yield results


running = []


def engine_for(name):
    """One engine runs at a time."""
    if running and running[0].name != name:
        running.pop().close()
    if not running:
        # On a CPU, vLLM 0.32 cannot do this once numba is loaded, so it is done once and first.
        getattr(current_platform, "register_triton_kernel_overrides", lambda: None)()
        current_platform.register_triton_kernel_overrides = lambda: None
        running.append(Engine(name))
    return running[0]


def call(name, function, *args, **kwargs):
    """Call "module:function" of this package with the engine for `name`."""
    return pkgutil.resolve_name(f"tests.models.{function}")(engine_for(name), *args, **kwargs)
