"""The client's side of `vllm-tofu bench`, against a mock. test_real_server.py has the rest."""

import json

import pytest
from PIL import Image

from tests.evaluation.mock_server import images_of, refusal, running_mock
from vllm_tofu.tools.bench.comparison import Round, summarise
from vllm_tofu.tools.bench.rounds import Spread
from vllm_tofu.tools.bench.timing import Timing
from vllm_tofu.tools.cli import main

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
TOKEN = {"choices": [{"delta": {"content": "a"}}]}
SMALL = ["--rounds", "2", "--requests", "2", "--concurrency", "2", "--max-tokens", "3"]


def stream(*events):
    return 200, "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"


def answer(body, cached=False):
    kept = round(100 * body["vllm_xargs"].get("tofu_keep", 1))
    tofu = {"tokens_in": 100, "tokens_out": kept, "encode_ms": 2, "fuse_ms": 1}
    last = {"choices": [], "usage": {"prompt_tokens": kept + 5}}
    tokens = [TOKEN] * body["max_tokens"]
    return stream(ROLE, *tokens, last | {"tofu": tofu | {"images": [{"cached": cached}]}})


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
            return Timing(sent=scale * sent, tokens=times, visual_tokens_in=1)

        return Round(timing(0, 1, 2), [timing(10, 2, 3), timing(11, 4, 7)])

    figures = summarise("", [one_round(1)], stock=[one_round(2)]).figures
    assert {key: figure.value.median for key, figure in figures.items()} == pytest.approx(
        {
            "first_token_alone": 1,
            "throughput": 2 / 8,
            "first_token_p50": 3,
            "latency_p99": 6.96,
            "token_gap_p99": 2.98,
        }
    )
    assert [figure.gain.median for figure in figures.values()] == pytest.approx([2] * 5)


def test_ratios_are_paired_and_few_rounds_show_their_whole_range():
    spread = Spread.of_ratios([2, 30, 400, 1, 9], [1, 10, 100, 1, 1])
    assert (spread.low, spread.median, spread.high) == (1, 3, 9)
