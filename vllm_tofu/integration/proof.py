"""Before an unknown model is served: do both trips give stock's answers about test pictures?"""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

import torch
from vllm.exceptions import VLLMClientError
from vllm.multimodal.inputs import PlaceholderRange

from vllm_tofu.errors import TofuError
from vllm_tofu.frontend.pipeline import Courier, Limits, Pipeline, Rewritten, Wishes
from vllm_tofu.frontend.rules import Choice
from vllm_tofu.integration.prompts import PromptDict, RenderedPrompt
from vllm_tofu.integration.specimens import SMALL, Specimens, picture
from vllm_tofu.measure.divergence import Steps, until_parting
from vllm_tofu.models.generic import Generic
from vllm_tofu.rule import Rule, Threshold

logger = logging.getLogger("vllm.tofu")

ANSWER_TOKENS = 2
"""The second is decoded, from another source of positions."""
NOISE, LEAST_NOISE = 0.3, 0.002
"""What may be rounding: a share of what another picture changes, or else this divergence."""
UNMERGED = Choice(Rule("fixed", Threshold(1)), wants_positions=True)


@dataclass
class Proof:
    pipeline: Pipeline
    adapter: Generic
    specimens: Specimens
    courier: Courier
    answer: Callable[[PromptDict], Awaitable[Steps]]
    """Greedy, with the prompt as it is."""
    _findings: list[str] = field(default_factory=list)

    async def run(self) -> None:
        """Switches off what is not confirmed, and raises if that leaves nothing."""
        traits, confirmed = self.adapter.traits, []
        findings, gaps_hold = self._findings, True
        findings += traits.findings
        for modality in traits.modalities:
            try:
                gaps_hold &= await self._check(modality)
                confirmed.append(modality)
            except (TofuError, VLLMClientError, ValueError) as error:
                findings.append(f"{modality} is not fused: {error}")
        name = self.adapter.model_config.architecture
        if not confirmed:
            causes = "; ".join(found for found in findings if "not fused" in found)
            raise TofuError(f"{name} cannot be served: {causes or 'it takes no pictures'}")
        if not gaps_hold:
            self.pipeline.positions = replace(self.pipeline.positions, gaps="never")
        closed = self.pipeline.positions.gaps == "never"
        findings.append(f"tokens {'cannot keep' if closed else 'keep'} their positions")
        self.adapter.learn(replace(traits, modalities=tuple(confirmed), findings=tuple(findings)))
        message = "tofu: %s gives stock's answers through both trips, for %s; %s"
        level = logging.WARNING if any("not fused" in f for f in findings) else logging.INFO
        logger.log(level, message, name, " and ".join(confirmed), "; ".join(findings))

    async def _check(self, modality: str) -> bool:
        """Whether gaps in the positions work too."""
        prompt, other = (self.specimens.render(modality, picture(SMALL, n)) for n in (0, 1))
        if prompt.length + ANSWER_TOKENS > self.pipeline.positions.max_length:
            raise TofuError(f"its test takes {prompt.length} tokens, so raise --max-model-len")
        stock = await self.answer(prompt.data)
        unlimited = replace(self.pipeline, limits=Limits(*[prompt.length] * 3))
        fused = await unlimited.run(prompt, Wishes(UNMERGED), self.courier)
        # The other picture comes between the trips, in case the encoder leaves something behind.
        noise = max(NOISE * _distance(stock, await self.answer(other.data)), LEAST_NOISE)
        if noise == LEAST_NOISE:
            self._findings.append(f"the test of {modality} is weak: pictures barely change answers")
        if (found := _distance(stock, await self.answer(fused.prompt.data))) > noise:
            raise TofuError(f"at τ = 1 its answer differs from stock's by {found:.3f}")
        if self.pipeline.positions.gaps != "optional":
            return True
        return await self._shift(prompt, fused) <= noise

    async def _shift(self, prompt: RenderedPrompt, fused: Rewritten[RenderedPrompt]) -> float:
        """A gap before a prompt's first token moves all alike, which relative positions ignore."""
        ((modality, _, place),), (image,) = prompt.places, fused.images
        tokens, count = prompt.data["prompt_token_ids"], len(image.rows)
        rows = [tokens[offset] for offset in prompt.row_offsets()[0].tolist()]
        start = {
            "prompt_token_ids": rows + tokens[place.offset + place.length :],
            "mm_placeholders": {modality: [PlaceholderRange(0, count)]},
        }
        bare = replace(prompt, data=prompt.data | start)
        half = replace(image, rows=image.rows[count // 2 :], kept=torch.arange(count // 2, count))
        answers = []
        for keeps in True, False:
            wishes = Wishes(replace(UNMERGED, wants_positions=keeps))
            shifted = self.pipeline.rewrite(bare, [half], [f"tofu-proof-{modality}"], wishes)
            answers.append(await self.answer(shifted.data))
        return _distance(*answers)


def _distance(stock: Steps, other: Steps) -> float:
    return max(until_parting(_as_shares(stock), _as_shares(other)))


def _as_shares(steps: Steps) -> Steps:
    """A server may be set to give logits."""
    shares = (torch.tensor([*likeliest.values()]).log_softmax(0).tolist() for _, likeliest in steps)
    return [(token, dict(zip(likeliest, next(shares), strict=True))) for token, likeliest in steps]
