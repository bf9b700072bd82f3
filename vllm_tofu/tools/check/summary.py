"""The findings and the versions, as Markdown for a bug report. It holds no address and no key."""

import json
import platform
from importlib.metadata import version

from prometheus_client.parser import text_string_to_metric_families

from vllm_tofu.measure.client import Client, RequestFailed
from vllm_tofu.tools.check.checks import Finding


async def versions_of(client: Client) -> dict[str, str]:
    """A gateway may hide the routes that tell the server's."""
    found = {"model": client.model}
    try:
        found["vLLM"] = json.loads(await client.get("version"))["version"]
        for family in text_string_to_metric_families(await client.get("metrics")):
            if family.name == "tofu_info":
                labels = family.samples[0].labels
                found |= {"vllm-tofu": labels["version"], "rule": labels["rule"]}
    except RequestFailed as error:
        found["the server's other versions"] = f"not available (HTTP {error.status})"
    return found | {"check": f"{version('vllm-tofu')} on Python {platform.python_version()}"}


def markdown(findings: list[Finding], versions: dict[str, str]) -> str:
    lines = [*map(str, findings), "", *(f"{name}: {value}" for name, value in versions.items())]
    # An indented block stays text, whatever the server called its model.
    block = (f"    {' '.join(line.splitlines())}".rstrip() for line in lines)
    return "\n".join(["## vllm-tofu check", "", *block, ""])
