"""Checks that a server can be compared with itself, and advice where it cannot."""

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.client import RequestFailed
from vllm_tofu.measure.replies import Savings
from vllm_tofu.measure.setting import STOCK


def check_savings(tofu: Savings | None, label: str) -> Savings:
    if tofu is None:
        raise TofuError("the response has no `tofu` object; start vLLM with --plugin tofu")
    if label == STOCK and tofu.rule != "off":
        raise TofuError(
            f"stock was served under the rule {tofu.rule!r}; give --stock a preset whose tau is off"
        )
    return tofu


def setting_failed(label: str, error: RequestFailed) -> TofuError:
    advice = ""
    if "is not allowed here" in str(error):
        advice = ". Presets need no key: --stock NAME -s preset=NAME"
    return TofuError(f"a request with {label} failed: {error}{advice}")
