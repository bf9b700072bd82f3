"""The arithmetic of divergence, how `eval` measures it, and the gate."""

import subprocess
import sys

import numpy as np
import pytest

from tests.evaluation.logs import chat_body
from tests.evaluation.runs import question
from vllm_tofu.measure.divergence import divergence, total_variation
from vllm_tofu.settings import Settings
from vllm_tofu.tools.evaluation.variants import KEYS
from vllm_tofu.tools.evaluation.verdict import findings


def logs(**chances):
    return {ord(token): np.log(chance) for token, chance in chances.items()}


@pytest.mark.parametrize(
    ("stock", "other", "wanted"),
    [
        (logs(a=0.5, b=0.3), logs(a=0.5, b=0.3), 0),
        (logs(a=0.5, b=0.3), logs(a=0.3, b=0.5), 0.2),
        (logs(a=0.5, b=0.3), logs(a=0.4, b=0.2), 0.2),
        (logs(a=0.9), logs(b=0.95), 0.85),
        (logs(a=0.5, b=0.1), logs(a=0.5, c=0.1), 0),
    ],
)
def test_total_variation(stock, other, wanted):
    assert total_variation(stock, other) == pytest.approx(wanted)
    assert divergence([stock, stock], [other, stock]) == pytest.approx(wanted / 2)


def test_short_lists_come_near_the_whole_distributions_from_below():
    def top(chances):
        return {token: np.log(chances[token]) for token in np.argsort(chances)[-20:]}

    random, whole, short = np.random.default_rng(0), [], []
    for _ in range(100):
        logits = 5 * random.normal(size=2000)
        p, q = (np.exp(x) / np.exp(x).sum() for x in (logits, logits + random.normal(size=2000)))
        whole.append(np.abs(p - q).sum() / 2)
        short.append(total_variation(top(p), top(q)))
    assert np.all(np.array(short) <= np.array(whole) + 1e-9)
    assert np.mean(short) > 0.9 * np.mean(whole)


def test_the_arithmetic_imports_nothing_heavy():
    check = "import sys, vllm_tofu.measure.divergence; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", check], text=True).split()
    assert not {"torch", "vllm", "numpy", "openai"} & set(loaded)


def test_divergence_is_measured_along_stocks_answer_beside_the_noise(work, mock):
    rows = work.eval("-s", "0.25", "1")
    found = [row.divergence.value for row in rows.values()]
    assert found == pytest.approx([0.01, 0.9 * 0.75, 0])
    read = {body["messages"][-1]["content"] for body in mock.readings if "prompt_logprobs" in body}
    assert read == {"Red.", "Blue."}
    mock.readings.clear()
    work.eval("-s", "0.25", "1")
    assert not mock.readings


def test_under_a_grammar_stock_writes_with_it_and_all_read_without(work, mock):
    work.write(chat_body(response_format={"type": "json_object"}, tool_choice="required"))
    rows = work.eval()
    written, *read = mock.readings
    assert (written["tool_choice"], "response_format" in written) == ("required", True)
    assert [(b["tool_choice"], "response_format" in b) for b in read] == [("none", False)] * 3
    assert [row.divergence.value for row in rows.values()] == pytest.approx([0, 0.225])


def test_the_gate(work):
    work.write(*map(question, range(20)))
    work.eval("-s", "0.9", "--max-divergence", "0.12")
    with pytest.raises(SystemExit, match=r"^vllm-tofu: tau=0.5 diverges by 0.45, above 0.12$"):
        work.eval("-s", "0.9", "0.5", "--max-divergence", "0.12")
    assert [finding.tone for finding in findings(work.results)] == ["good", "bad"]
    work.eval("-s", "0.9", "--max-divergence", "0.12", "--limit", "2")
    assert "more questions" in findings(work.results)[0].headline
    work.write(*map(question, range(21)))
    with pytest.raises(SystemExit, match="not yet asked: 1"):
        work.eval("-s", "0.9", "--max-divergence", "0.12", "--report-only")


def test_what_was_not_measured_is_said_and_does_not_pass_the_gate(work, mock, capsys):
    mock.max_logprobs = 5
    assert work.eval()["tau=auto"].divergence is None
    assert "more log-probabilities than allowed" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="not measured for 4 of its questions"):
        work.eval("--max-divergence", "1")
    mock.max_logprobs, mock.readings = 20, []
    work.eval("--no-divergence")
    assert not mock.readings
    work.eval("--max-divergence", "1")


def test_presets_are_compared_where_no_key_is_allowed(work, mock):
    mock.presets = {"mock": "auto", "plain": "off", "1.10": 0.25}
    with pytest.raises(SystemExit, match="--stock NAME -s preset=NAME"):
        work.eval()
    with pytest.raises(SystemExit, match="stock was served under the rule 'cautious'"):
        work.eval("--stock", "mock", "-s", "preset=plain")
    flags = ["--stock", "plain", "-s", "preset=1.10", "method=smaller,size=256"]
    assert [row.cost.kept for row in work.eval(*flags).values()] == [1, 0.25, 0.5]
    mock.presets["1.10"] = 0.5
    assert work.eval(*flags)["preset=1.10"].cost.kept == 0.5


def test_the_servers_settings_pass_and_the_share_encoded_is_shown(work, mock, capsys):
    assert set(Settings.model_fields) <= set(KEYS)
    rows = work.eval("-s", "positions=close,skip=true,tau=auto")
    assert [row.cost.encoded for row in rows.values()] == [None, 0.5]
    sent = {"tofu_tau": "auto", "tofu_skip": "true", "tofu_positions": "close"}
    assert mock.asked[-1]["vllm_xargs"] == sent
    assert "encoded %" in capsys.readouterr().out
