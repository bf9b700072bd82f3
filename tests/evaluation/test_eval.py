"""`vllm-tofu eval` from its command line to its files, against the mock server."""

import base64

import pytest
from PIL import Image

from tests.evaluation.mock_server import (
    KV_BYTES_PER_TOKEN,
    completion,
    images_of,
    refusal,
    text_of,
)
from tests.evaluation.runs import question, read_lines
from vllm_tofu.measure.client import RETRIES
from vllm_tofu.tools.evaluation.folder import open_folder


def test_reports_each_setting_and_task_against_stock(work, capsys):
    rows = work.eval("-s", "0.25", "auto")
    assert list(rows) == ["tau=off", "tau=0.25", "tau=auto"]
    assert [row.right for row in rows.values()] == [3, 1, 3]
    assert [row.cost.kept for row in rows.values()] == [1, 0.25, 0.75]
    assert [row.agreement.value for row in rows.values()] == [1, 0, 1]
    difference = rows["tau=0.25"].difference
    assert difference.low < difference.value == -0.5 < difference.high
    assert [row.right for row in work.results.tasks["cold"]] == [2, 0, 2]
    assert rows["tau=0.25"].cost.kv_tokens_max == 10 + 32 + 2
    assert work.results.kv_bytes_per_token == KV_BYTES_PER_TOKEN
    changed = [(each["id"], each["change"]) for each in read_lines(work.output / "changed.jsonl")]
    assert changed == [("q0", "lost"), ("q2", "lost"), ("q3", "lost"), ("q1", "gained")]
    assert "lost q0 (tau=0.25): 'Red.' → 'Grey.'" in capsys.readouterr().out


def test_without_answers_it_reports_agreement(work, capsys):
    work.source = work.path / "pictures"
    work.source.mkdir()
    (work.path / "red.png").rename(work.source / "red.png")
    rows = work.eval("-s", "0.25", "0.9")
    assert [row.accuracy for row in rows.values()] == [None] * 3
    assert [row.agreement.value for row in rows.values()] == [1, 0, 1]
    assert rows["tau=0.9"].agreement.low < 0.25  # One question proves little.
    assert "against stock" not in capsys.readouterr().out


def test_no_request_can_hit_a_cache(work, mock):
    work.eval()
    urls = [body["messages"][0]["content"][0]["image_url"]["url"] for body in mock.asked]
    assert len(set(urls)) == len({body["cache_salt"] for body in mock.asked}) == 8
    files = tuple((work.path / name).read_bytes() for name in ("red.png", "blue.png"))
    assert all(base64.b64decode(url.split(",")[1]).startswith(files) for url in urls)


def test_a_failed_request_is_wrong_and_is_retried_alone(work, mock):
    def overloaded(body):
        if body["vllm_xargs"]["tofu_tau"] == "auto" and "picture 2" in text_of(body):
            return refusal(503, "busy")

    mock.intercept = overloaded
    with pytest.raises(SystemExit, match="counted as wrong: 1"):
        work.eval()
    row = work.rows["tau=auto"]
    assert (row.questions, row.failed, row.right, row.accuracy.value) == (4, 1, 2, 0.5)
    assert read_lines(work.output / "changed.jsonl")[0]["reply"] == "HTTP 503: busy"
    mock.intercept = lambda body: None
    assert work.eval()["tau=auto"].right == 3
    assert len(mock.asked) == 8 + RETRIES + 1


def test_a_request_that_stock_refuses_too_is_left_out_and_blocks_no_gate(work, mock):
    mock.intercept = lambda body: refusal(400, "no image") if "picture 2" in text_of(body) else None
    row = work.eval("--max-divergence", "1")["tau=auto"]
    assert (row.questions, row.failed, work.results.refused, work.results.unfinished) == (
        3,
        0,
        1,
        0,
    )


def test_a_busy_server_is_asked_again_and_the_wait_is_not_timed(work, mock):
    faults = [refusal(429, "full"), refusal(503, "busy"), "drop"]
    mock.intercept = lambda body: faults.pop() if faults and mock.asked else None
    mock.retry_after_ms = 300
    assert work.eval()["tau=off"].right == 3
    assert len(mock.asked) == 8 + 3
    assert max(each["seconds"] for each in read_lines(work.output / "outcomes.jsonl")) < 0.3


def test_a_damaged_image_fails_only_its_own_questions(work):
    (work.path / "blue.png").write_text("not a picture")
    with pytest.raises(SystemExit, match="counted as wrong: 4"):
        work.eval()
    assert work.results.tasks["warm"][1].failed == 0
    assert work.results.tasks["cold"][1].cost is None


def test_resumes_after_the_server_dies_and_a_line_is_torn(work, mock, monkeypatch):
    monkeypatch.setattr("vllm_tofu.measure.client.RETRIES", 0)
    work.write(*(question(number, answer="red") for number in range(20)))
    mock.intercept = lambda body: "drop" if len(mock.asked) > 7 else None
    with pytest.raises(SystemExit, match="stopped answering"):
        work.eval()
    assert len(mock.asked) < 15
    with (work.output / "replies.jsonl").open("a") as file:
        file.write('{"format":1,"key":"ab')
    mock.intercept, mock.chats = lambda body: None, []
    assert work.eval("--concurrency", "3")["tau=auto"].right == 20
    assert len(mock.asked) == 40 - 7
    assert work.results.concurrency == [1, 3]


def test_asks_again_only_what_has_changed(work, mock):
    def newly_asked(*flags):
        mock.chats.clear()
        work.eval(*flags)
        return len(mock.asked)

    assert newly_asked("--limit", "1") == 4
    assert newly_asked() == 4
    assert newly_asked() == 0
    assert newly_asked("-s", "auto", "0.9") == 4
    mock.auto_rule = "profile:1234"
    assert newly_asked() == 4
    Image.new("RGB", (64, 64), "blue").save(work.path / "red.png")
    assert newly_asked() == 4
    work.write(question(0, answer="blue"))
    assert newly_asked() == 0
    assert work.rows["tau=off"].right == 1


def test_report_only_needs_no_server_and_leaves_out_unfinished_questions(work, mock):
    work.eval("--limit", "1", "-s", "0.9", "0.25")
    mock.key = "refuses every request"
    assert list(work.eval("--report-only")) == ["tau=off", "tau=0.9", "tau=0.25"]
    assert work.results.unfinished == 2
    with pytest.raises(SystemExit, match="no question has been asked under all"):
        work.eval("--report-only", "-s", "0.5")


def test_refuses_to_mix_runs(work, mock):
    work.eval()
    with pytest.raises(SystemExit, match="another run is using it"), open_folder(work.output):
        work.eval()
    mock.model = "another"
    with pytest.raises(SystemExit, match="another model"):
        work.eval()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("1.5", "tau=1.5 failed: HTTP 400: tau must be at most 1"),
        ("tua=0.9", "no setting 'tua'"),
        ("tau=", "KEY=VALUE"),
        ("tau=0.9,size=3", "belong to method=smaller"),
        ("method=smaller", "give either size=N"),
        ("method=smaller,size=512,tau=0.9", "give either size=N"),
        ("method=smaller,via=num_crops,tau=0.9", "LOW..HIGH"),
    ],
)
def test_a_bad_setting_stops_the_run_before_any_question(work, mock, setting, message):
    with pytest.raises(SystemExit, match=message):
        work.eval("-s", setting)
    assert not mock.asked


def test_a_server_without_the_plugin_is_refused(work, mock):
    mock.intercept = lambda body: completion("Red.")
    with pytest.raises(SystemExit, match="--plugin tofu"):
        work.eval()


def test_the_api_key_comes_from_the_environment(work, mock, monkeypatch):
    mock.key = "secret"
    with pytest.raises(SystemExit, match="set VLLM_API_KEY"):
        work.eval()
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    work.url += "/v1/"
    assert work.eval()["tau=off"].right == 3


def test_random_sampling_has_a_fixed_seed_for_each_question(work, mock):
    def seeds(folder, setting):
        work.output, mock.chats = work.path / folder, []
        work.eval("-s", setting)
        return {body["vllm_xargs"].get("tofu_seed") for body in mock.asked} - {None}

    first = seeds("a", "method=random,tau=0.9")
    assert len(first) == 4
    assert seeds("b", "method=random,tau=0.9") == first
    assert not seeds("c", "method=random,tau=0.9,seed=1") & first


def test_smaller_images_at_a_stated_size_are_measured_against_stock(work, mock):
    row = work.eval("-s", "method=smaller,size=256")["method=smaller,size=256"]
    assert {images_of(body)[0].size for body in mock.asked} == {(256, 256), (512, 256), (256, 128)}
    assert (row.cost.kept, row.cost.kept_mean, row.cost.kept_sd) == (0.5, 0.625, 0.375)


@pytest.mark.parametrize(
    ("how", "tokens"),
    [("", [16, 16, 32, 32]), (",size=64..1024,via=size.longest_edge", [16, 16, 36, 36])],
)
def test_smaller_images_match_fusion_as_nearly_as_they_can(work, how, tokens):
    work.eval("-s", f"method=smaller,tau=0.25{how}")
    outcomes = read_lines(work.output / "outcomes.jsonl")
    assert [each["tokens_out"] for each in outcomes[1::3]] == [16, 16, 32, 32]
    assert [each["tokens_out"] for each in outcomes[2::3]] == tokens


def test_says_when_smaller_images_save_nothing(work, capsys):
    work.eval("-s", "method=smaller,size=4096")
    assert "saved no tokens" in capsys.readouterr().out


def test_publishable_files_hold_none_of_the_data(work):
    work.eval("-s", "0.25")
    for name in ("results.json", "outcomes.jsonl", "report.md"):
        text = (work.output / name).read_text().lower()
        assert not any(word in text for word in ("colour", "grey", "blue"))


def test_users_text_stays_text(work, capsys):
    task = "[/bold]|<b>x</b>\x1b[2J"
    work.write(question(0, task=task, id="[/red]\x1b[2J"), question(1))
    work.eval("-s", "0.25")
    shown = capsys.readouterr().out
    assert "[/bold]|<b>x</b>" in shown and "[/red]" in shown and "\x1b[2J" not in shown
    assert r"\[/bold\]\|\<b\>x" in (work.output / "report.md").read_text()
