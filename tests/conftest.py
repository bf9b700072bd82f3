import json
import os

import pytest

from tests.server import engine_environment, serve

os.environ.update(engine_environment())

SERVER_CONFIG = {
    "allow": ["tau", "keep", "budget", "scope", "skip", "positions", "method", "seed"],
    "presets": {"canary": {"keep": 0.5}, "plain": {"tau": "off"}},
}


@pytest.fixture(autouse=True)
def seeded():
    """No test's numbers depend on the run, or on the tests before it."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="session")
def server():
    """One server on a tiny generated InternVL, since a start takes a minute."""
    from tests.checkpoints import checkpoint, serve_flags

    with serve(
        checkpoint("internvl"),
        *serve_flags("internvl"),
        *("--served-model-name", "tiny", "canary", "plain"),
        *("--tofu-config", json.dumps(SERVER_CONFIG)),
        *("--dtype", "float32"),
        *("--max-num-batched-tokens", 1024),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        # Random weights would write white space for ever.
        *("--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}'),
        "--enable-prompt-tokens-details",
        "--enable-mm-embeds",
        "--trust-request-mm-kwargs",
        env={"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "1"},
    ) as running:
        yield running
