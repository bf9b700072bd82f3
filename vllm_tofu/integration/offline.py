"""An offline engine whose two trips can be taken one at a time, for `inspect` and `calibrate`."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from vllm import LLM, EngineArgs, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_tofu.errors import TofuError
from vllm_tofu.frontend.pipeline import Rewritten, Wishes
from vllm_tofu.integration import reading, workers
from vllm_tofu.integration.llm_engine import OFFLINE, answer_now
from vllm_tofu.integration.prompts import RenderedPrompt
from vllm_tofu.profiles.format import ModelIdentity, Profile
from vllm_tofu.profiles.resolution import Resolution
from vllm_tofu.settings import REQUEST_PREFIX, Settings
from vllm_tofu.worker.store import TensorStore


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

    def resolution(self, options: Mapping[str, object]) -> Resolution:
        return self._front_end.resolution(options)

    def use(self, profile: Profile | None, store: TensorStore | None = None) -> None:
        """From now on. With a `store`, the encoder's outputs are kept there, and reused."""
        self.llm.collective_rpc(workers.use, args=(profile, store))
        pipeline = self._front_end.pipeline
        pipeline.rules = replace(pipeline.rules, profile=profile)

    def render(self, messages: Sequence[object], **chat_options: object) -> RenderedPrompt:
        """A conversation as stock would run it, with every placeholder."""
        try:
            return self._front_end.prompt(self.llm._preprocess_chat_one(messages, **chat_options))
        except VLLMValidationError as error:
            raise TofuError(str(error)) from None

    def reduce(self, prompt: RenderedPrompt, **settings: object) -> Rewritten[RenderedPrompt]:
        """As the server does. `tau=1` gives the rows as they are, with layout `DROPPED`."""
        asked = {REQUEST_PREFIX + key: value for key, value in settings.items()}
        choice = self._front_end.pipeline.rules.choose(None, asked)
        return self._front_end.run(prompt, Wishes(choice))

    def answer(self, prompt: RenderedPrompt, max_tokens: int, *, cached: bool = False) -> list[int]:
        """The greedy one."""
        data = prompt.data | ({} if cached else {"cache_salt": uuid.uuid4().hex})
        greedy = SamplingParams(temperature=0, max_tokens=max_tokens)
        try:
            return list(answer_now(self.llm.llm_engine, data, greedy).token_ids)
        except VLLMValidationError as error:
            raise TofuError(str(error)) from None

    def read(
        self, prompt: RenderedPrompt, answer: list[int], *, with_attention: bool = False
    ) -> reading.Reading:
        """Has the model read a given answer. Only attention needs it to read the whole prompt."""
        tokens = prompt.data["prompt_token_ids"] + answer[:-1]
        whole = replace(prompt, data=prompt.data | {"prompt_token_ids": tokens})
        for cached in not with_attention, False:
            self.llm.collective_rpc(reading.begin, args=(len(answer), with_attention))
            try:
                self.answer(whole, 1, cached=cached)
            finally:
                shares = self.llm.collective_rpc(reading.finish)
            # The prefix cache may have held some of the answer too.
            if len((found := reading.combine(shares)).logprobs) == len(answer):
                break
        return found

    def words(self, tokens: list[int]) -> list[str]:
        return [self.llm.get_tokenizer().decode([token]) for token in tokens]


@contextmanager
def start(model: str, flags: Sequence[str]) -> Iterator[Offline]:
    """An engine for one prompt at a time. `flags` are those of `vllm serve`."""
    load_general_plugins()
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm", usage="see vllm serve -h"))
    # A single image's memory is far below the default's worst case, and profiling that is slow.
    defaults = ["--skip-mm-profiling", "--max-model-len", "auto", "--gpu-memory-utilization", "0.7"]
    # Hooks see nothing of a compiled model.
    needed = ["--plugin", "tofu", "--enforce-eager"]
    arguments = parser.parse_args(["--model", model, *defaults, *flags, *needed])
    engine_args = EngineArgs.from_cli_args(arguments)
    # Only questions that follow each other share an image, so a large cache would be wasted.
    own = {"allow": list(Settings.model_fields), "presets": {}, "cache_gb": 0.25}
    engine_args.additional_config["tofu"] |= own
    engine_args.disable_log_stats = True
    llm = LLM.from_engine_args(engine_args)
    try:
        yield Offline(llm)
    finally:
        llm.llm_engine.engine_core.shutdown()
