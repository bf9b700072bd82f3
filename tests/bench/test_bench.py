"""The client's side of `vllm-tofu bench`, against a mock. test_real_server.py has the rest."""

import json
from statistics import fmean

import pytest
from PIL import Image

from tests.evaluation.logs import chat_body, responses_body
from tests.evaluation.mock_server import images_of, refusal, running_mock, text_of
from tests.evaluation.runs import write_lines
from tests.server import ROOT
from vllm_tofu.measure.client import user_message
from vllm_tofu.measure.replies import Savings
from vllm_tofu.tools.bench.comparison import Round, summarise
from vllm_tofu.tools.bench.rounds import Spread
from vllm_tofu.tools.bench.timing import Timing
from vllm_tofu.tools.cli import main

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
TOKEN = {"choices": [{"delta": {"content": "a"}}]}
PRESETS = {"plain": {"tofu_tau": "off"}, "canary": {"tofu_keep": 0.3, "tofu_skip": "true"}}
SMALL = ["--rounds", "2", "--requests", "2", "--concurrency", "2", "--max-tokens", "3"]


def stream(*events):
    return 200, "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"


def answer(body, cached=False):
    setting = PRESETS.get(body["model"]) or body["vllm_xargs"]
    kept = round(100 * setting.get("tofu_keep", 1))
    rule = "off" if setting.get("tofu_tau") == "off" else "keep"
    tofu = {"rule": rule, "tokens_in": 100, "tokens_out": kept, "images": [{"cached": cached}]}
    if setting.get("tofu_skip") == "true":
        tofu["tokens_encoded"] = 70
    if "input" in body:
        deltas = [{"type": "response.output_text.delta"}] * body["max_output_tokens"]
        done = {"response": {"usage": {"input_tokens": kept + 5}, "tofu": tofu, "error": None}}
        return stream({"type": "response.created", "response": {}}, *deltas, done)
    last = {"choices": [], "usage": {"prompt_tokens": kept + 5}, "tofu": tofu}
    return stream(ROLE, *[TOKEN] * body["max_tokens"], last)


@pytest.fixture
def mock():
    with running_mock() as server:
        server.intercept = answer
        yield server


@pytest.fixture
def bench(mock, tmp_path):
    (folder := tmp_path / "images").mkdir()
    for red in range(3):
        Image.new("RGB", (8, 8), (red, 0, 0)).save(folder / f"{red}.png")

    def run(*flags, source=folder):
        main(["bench", str(source), "--url", mock.url, "-o", str(tmp_path / "out"), *SMALL, *flags])
        return json.loads((tmp_path / "out/bench.json").read_text())

    return run


def reds(body):
    return [image.getpixel((0, 0))[0] for image in images_of(body)]


def test_reports_stock_beside_each_setting(bench, mock, tmp_path, capsys):
    mock.model = "[/red] $\\oops$ \x1b[2J"
    results = bench("-s", "keep=0.4", "off", "keep=0.4")
    sides = [(side["setting"], side["visual_tokens_out"]) for side in results["sides"]]
    assert (results["format"], sides) == (1, [("tau=off", 100), ("keep=0.4", 40)])
    printed = capsys.readouterr().out
    assert "60.0% saved" in printed and "[/red] $\\oops$" in printed and "\x1b" not in printed
    assert Image.open(tmp_path / "out/bench.png").width > 1000


def test_sides_take_turns_on_the_same_pictures_and_no_bytes_repeat(bench, mock):
    bench("-s", "keep=0.4", "--images", "2")
    timed = mock.chats[2:]
    order = "".join("f" if "tofu_keep" in body["vllm_xargs"] else "s" for body in timed)
    assert order == "sssffffffsss"
    stock, fused = ([reds(b) for b, o in zip(timed, order, strict=True) if o == x] for x in "sf")
    assert sorted(stock) == sorted(fused) == [[0, 1], [0, 1], [1, 2], [1, 2], [2, 0], [2, 0]]
    parts = [json.dumps(part) for b in mock.chats for part in b["messages"][0]["content"][:2]]
    assert len(set(parts)) == len(parts)
    assert len({body["cache_salt"] for body in mock.chats}) == len(mock.chats)


def test_presets_are_compared_by_name(bench, mock, capsys):
    stock, canary = bench("--stock", "plain", "-s", "preset=canary")["sides"]
    assert (stock["visual_tokens_out"], canary["visual_tokens_out"]) == (100, 30)
    assert not any("vllm_xargs" in body for body in mock.chats)
    assert "30.0% saved" in capsys.readouterr().out and canary["visual_tokens_encoded"] == 70
    with pytest.raises(SystemExit, match="stock was served under the rule 'keep'"):
        bench("--stock", "canary", "-s", "preset=plain")


def test_a_log_is_sampled_and_sent_to_its_own_routes(bench, mock, tmp_path):
    bodies = [chat_body(user=str(n), stop="x") for n in range(20)]
    bodies += [responses_body(user=str(n)) for n in range(20, 40)]
    results = bench("-s", "keep=0.4", source=write_lines(tmp_path / "log.jsonl", bodies))
    assert results["sides"][1]["visual_tokens_out"] == 40
    assert {"input" in body for body in mock.chats} == {True, False}
    assert len({body["user"] for body in mock.chats}) == 6
    assert all(body["tools"] and "stop" not in body for body in mock.chats)


@pytest.mark.parametrize("kind", ["log", "questions"])
def test_a_sorted_file_is_sampled_in_its_own_proportions(bench, mock, tmp_path, kind):
    def line(task):
        if kind == "log":
            return {"task": task, "body": {"messages": [user_message([picture, task])]}}
        return {"task": task, "images": [str(picture)], "question": task}

    picture, tasks = tmp_path / "images/0.png", ["rare"] * 60 + ["usual"] * 240
    source = write_lines(tmp_path / "sorted.jsonl", list(map(line, tasks)))
    bench("-s", "keep=0.4", "--requests", "24", source=source)
    assert 0.1 < fmean("rare" in text_of(body) for body in mock.chats) < 0.35


@pytest.mark.parametrize(("rounds", "kind"), [("5", "[range]"), ("6", "[95 %]")])
def test_an_interval_is_called_95_percent_only_when_it_is_one(bench, capsys, rounds, kind):
    bench("--rounds", rounds)
    assert f"times better {kind}" in capsys.readouterr().out


def test_questions_file_and_answers_of_one_token(bench, mock, tmp_path):
    question = {"id": "q", "images": ["images/2.png", "images/0.png"], "question": "Which?"}
    (file := tmp_path / "questions.jsonl").write_text(json.dumps(question))
    results = bench("--max-tokens", "1", source=file)
    assert {tuple(reds(body)) for body in mock.chats} == {(2, 0)}
    assert "token_gap_p99" not in results["sides"][1]["figures"]


@pytest.mark.parametrize(
    ("intercept", "message"),
    [
        (lambda body: refusal(429, "queue is full"), "tau=off failed: HTTP 429: queue is full"),
        (lambda body: "drop", "no answer"),
        (lambda body: stream(ROLE, TOKEN), "not a complete stream"),
        (lambda body: "cut", "no answer"),
        (lambda body: stream(TOKEN, {"error": {"message": "engine died"}}), "engine died"),
        (lambda body: (200, "data: {oops\n\n"), "not JSON"),
        (lambda body: stream(TOKEN, {"usage": {"prompt_tokens": 9}}), "--plugin tofu"),
        (lambda body: answer(body, cached=True), "used its cache"),
    ],
)
def test_a_run_that_would_mislead_stops(bench, mock, tmp_path, intercept, message):
    mock.intercept = intercept
    with pytest.raises(SystemExit, match=message):
        bench()
    assert list((tmp_path / "out").iterdir()) == []
    assert len(mock.chats) == 1  # A retry would have been timed.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--images", "4"], "there are 3"),
        (["--concurrency", "3"], "as many --requests"),
        (["-s", "keep="], "KEY=VALUE"),
    ],
)
def test_bad_arguments_send_nothing(bench, mock, flags, message):
    with pytest.raises(SystemExit, match=message):
        bench(*flags)
    assert mock.chats == []


def test_figures_follow_from_the_times():
    def one_round(scale):
        def timing(sent, *tokens):
            times = [scale * token for token in tokens]
            return Timing(sent=scale * sent, tokens=times, tofu=Savings(tokens_in=1, tokens_out=1))

        return Round(timing(0, 1, 2), [timing(10, 2, 3), timing(11, 4, 7)], devices=2)

    figures = summarise("", [one_round(1)], stock=[one_round(2)]).figures
    assert {key: figure.value.median for key, figure in figures.items()} == pytest.approx(
        {
            "first_token_alone": 1,
            "throughput": 2 / 8,
            "device_seconds": 2 * 8 / 2 * 1000,
            "first_token_p50": 3,
            "latency_p99": 6.96,
            "token_gap_p99": 2.98,
        }
    )
    assert [figure.gain.median for figure in figures.values()] == pytest.approx([2] * 6)


def test_ratios_are_paired_and_few_rounds_show_their_whole_range():
    spread = Spread.of_ratios([2, 30, 400, 1, 9], [1, 10, 100, 1, 1])
    assert (spread.low, spread.median, spread.high) == (1, 3, 9)
    assert spread.confidence == 15 / 16


@pytest.mark.parametrize(("count", "ranks"), [(6, (1, 6)), (9, (2, 8)), (20, (6, 15))])
def test_the_interval_of_a_median_is_that_of_the_sign_test(count, ranks):
    spread = Spread.of(range(count, 0, -1))
    assert (spread.low, spread.high) == ranks


def test_the_published_timings_still_open():
    for path in (ROOT / "benchmarks/results").glob("serving-*.json"):
        stored = json.loads(path.read_text())
        ratios = [row["ratio"] for row in stored.get("rows", [])]
        for spread in ratios or stored["added_ms"].values():
            assert Spread.model_validate(spread).median == spread["median"]
