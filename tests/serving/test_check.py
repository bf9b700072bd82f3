"""`vllm-tofu check`, against a served model that the plugin has no entry for."""

import pytest

from tests.checkpoints import checkpoint
from tests.server import ROOT, serve
from tests.serving.support import ask_workers, picture
from vllm_tofu.tools.cli import main

pytestmark = pytest.mark.serving


@pytest.fixture(scope="module")
def unknown():
    with serve(
        checkpoint("mistral3"),
        *("--dtype", "float32", "--max-model-len", 2048),
        *("--worker-extension-cls", "tests.serving.faults.WrongTrips"),
        *("--middleware", "tests.serving.decoding.count"),
        env={"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(ROOT)},
    ) as server:
        yield server


def check(server, tmp_path, fault):
    """The exit status, and the summary's lines by outcome."""
    ask_workers(server, "spoil", fault)
    status, lines = 0, {}
    try:
        main(["check", "--url", server.url, "-o", str(tmp_path / "check.md")])
    except SystemExit as error:
        status = error.code
    for line in (tmp_path / "check.md").read_text().splitlines():
        outcome, _, rest = line.strip().partition(" ")
        lines.setdefault(outcome, []).append(rest.strip())
    return status, lines


def test_the_start_proves_the_model_and_counts_no_request(unknown):
    assert "gives stock's answers through both trips, for image" in unknown.log.read_text()
    assert unknown.metric("tofu_requests_total") == 0


def test_a_sound_server_passes(unknown, tmp_path):
    status, lines = check(unknown, tmp_path, "none")
    assert (status, len(lines["ok"]), len(lines["measured"])) == (0, 7, 1)
    assert lines["untested"] == ["the default reads small print: stock read none of 4 labels"]
    assert lines["vLLM:"][0].startswith("0.3")
    assert lines["rule:"] == ["cautious"]


@pytest.mark.parametrize(
    ("fault", "failing"), [("rows", ["τ = 1 is stock"] * 4), ("gaps", ["kept positions"])]
)
def test_wrong_rows_or_positions_fail(unknown, tmp_path, fault, failing):
    status, lines = check(unknown, tmp_path, fault)
    assert f"{len(failing)} failed" in status
    assert all(line.startswith(start) for line, start in zip(lines["FAILED"], failing, strict=True))


def test_a_picture_is_decoded_once_for_each_tenant(unknown):
    responses = [unknown.post([picture(1)], cache_salt=salt) for salt in "aab"]
    assert [response.json()["tofu"]["tokens_in"] > 0 for response in responses] == [True] * 3
    assert [response.headers["x-decoded"] for response in responses] == ["1", "0", "1"]
