"""An offline engine whose two trips can be taken one at a time, for `inspect` and `calibrate`."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from vllm import LLM, EngineArgs, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.inputs import MultiModalKwargsItem
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_tofu.errors import TofuError
from vllm_tofu.frontend.pipeline import Request
from vllm_tofu.frontend.rules import Choice
from vllm_tofu.integration import reading
from vllm_tofu.integration.flags import FROM_COMMAND_LINE
from vllm_tofu.integration.llm_engine import OFFLINE
from vllm_tofu.integration.prompts import RenderedPrompt
from vllm_tofu.profiles.format import ModelIdentity
from vllm_tofu.rows import Reduced
from vllm_tofu.settings import REQUEST_PREFIX, Settings


class Offline:
    def __init__(self, llm: LLM) -> None:
        """`llm` has the plugin on."""
        self.llm = llm
        self._front_end = OFFLINE.of(llm.renderer)
        self.adapter, self.config = self._front_end.adapter, self._front_end.config
        self.device: str = current_platform.device_type

    @property
    def identity(self) -> ModelIdentity:
        model, weights = self.adapter.model_config, self._front_end.status.weights
        return ModelIdentity(name=model.model, architecture=model.architecture, weights=weights)

    def render(self, messages: Sequence[object], **chat_options: object) -> RenderedPrompt:
        """A conversation as stock would run it, with every placeholder."""
        try:
            return self._front_end.prompt(self.llm._preprocess_chat_one(messages, **chat_options))
        except VLLMValidationError as error:
            raise TofuError(str(error)) from None

    def reduce(self, prompt: RenderedPrompt, **settings: object) -> list[Reduced]:
        """The server's first trip. `tau=1` gives the rows as they are, with layout `DROPPED`."""
        asked = {REQUEST_PREFIX + key: value for key, value in settings.items()}
        choice = self._front_end.pipeline.rules.choose(None, asked)
        return self._front_end.run(prompt, Request(choice)).images

    def with_rows(self, prompt: RenderedPrompt, images: list[Reduced]) -> RenderedPrompt:
        """The prompt with each image replaced by the given rows, which keep their positions."""
        names = [uuid.uuid4().hex for _ in images]
        request = Request(Choice(None, wants_positions=True))
        return self._front_end.pipeline.rewrite(prompt, images, names, request)

    def answer(self, prompt: RenderedPrompt, max_tokens: int) -> list[int]:
        """The greedy answer. `LLM.generate` would render the prompt again, and lose its images."""
        engine, outputs = self.llm.llm_engine, []
        greedy = SamplingParams(temperature=0, max_tokens=max_tokens)
        name = uuid.uuid4().hex  # As a salt, it makes the model read the whole prompt.
        try:
            engine.add_request(name, prompt.data | {"cache_salt": name}, greedy)
        except VLLMValidationError as error:
            raise TofuError(str(error)) from None
        while engine.has_unfinished_requests():
            outputs += engine.step()
        return list(outputs[-1].outputs[0].token_ids)

    def read(
        self, prompt: RenderedPrompt, answer: list[int], *, with_attention: bool = False
    ) -> reading.Reading:
        """Has the model read a given answer."""
        tokens = prompt.data["prompt_token_ids"] + answer[:-1]
        self.llm.collective_rpc(reading.begin, args=(len(answer), with_attention))
        try:
            self.answer(replace(prompt, data=prompt.data | {"prompt_token_ids": tokens}), 1)
        finally:
            parts = self.llm.collective_rpc(reading.finish)
        return reading.combine(parts)


def without_pixels(prompt: RenderedPrompt) -> RenderedPrompt:
    """They are many times the size of the rows, and `with_rows` does not need them."""
    items = {
        modality: [
            MultiModalKwargsItem(
                {key: part for key, part in item.items() if part.field.keep_on_cpu}
            )
            for item in items
        ]
        for modality, items in prompt.data["mm_kwargs"].items()
    }
    return replace(prompt, data=prompt.data | {"mm_kwargs": items})


@contextmanager
def start(model: str, flags: Sequence[str]) -> Iterator[Offline]:
    """An engine for one prompt at a time. `flags` are those of `vllm serve`."""
    load_general_plugins()
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm", usage="see vllm serve -h"))
    # A single image's memory is far below the default's worst case, and profiling that is slow.
    defaults = ["--skip-mm-profiling", "--max-model-len", "auto", "--gpu-memory-utilization", "0.7"]
    defaults += ["--mm-processor-cache-gb", "0"]
    # Hooks see nothing of a compiled model.
    needed = ["--plugin", "tofu", "--enforce-eager"]
    arguments = parser.parse_args(["--model", model, *defaults, *flags, *needed])
    engine_args = EngineArgs.from_cli_args(arguments)
    engine_args.additional_config["tofu"] |= {"allow": list(Settings.model_fields), "presets": {}}
    engine_args.disable_log_stats = True
    FROM_COMMAND_LINE.set(engine_args, False)
    llm = LLM.from_engine_args(engine_args)
    try:
        yield Offline(llm)
    finally:
        llm.llm_engine.engine_core.shutdown()
