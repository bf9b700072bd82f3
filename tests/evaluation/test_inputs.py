"""Logs, batch files, spreadsheets, videos and PDFs."""

import base64
import gzip
import hashlib
import json
import os
import tracemalloc

import pytest
from PIL import Image

from tests.evaluation.logs import RED, SCHEMA, batch_line, chat_body, responses_body
from tests.evaluation.mock_server import images_of
from tests.evaluation.runs import question, write_lines
from vllm_tofu.errors import TofuError
from vllm_tofu.measure.attachments import attachments
from vllm_tofu.measure.inputs import load_queries
from vllm_tofu.measure.replay import prepared

TEXT_ONLY = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda body: body,
        lambda body: batch_line("r1", body),
        lambda body: {"time": 1, "request": body},
        lambda body: {"request": {"body": json.dumps(body)}},
    ],
)
@pytest.mark.parametrize("zipped", [False, True])
def test_a_logged_request_loses_only_its_model_streaming_and_sampling(log, wrap, zipped):
    kept = chat_body(response_format={"type": "json_object"}, max_tokens=9, vllm_xargs={"a": 1})
    replaced = {"model": "gpt", "stream": True, "temperature": 0.7, "n": 2, "tofu_tau": 0.5}
    replaced["tofu"] = {"keep": 0.5}
    write_lines(log, [wrap(kept | replaced | {"vllm_xargs": {"a": 1, "tofu_keep": 0.1}})])
    if zipped:
        data, log = gzip.compress(log.read_bytes()), log.with_suffix(".jsonl.gz")
        log.write_bytes(data)
    [query] = load_queries(log)
    assert (query.body(), query.text, query.images) == (kept, "And this one?", 1)
    red = base64.b64decode(RED.split(",")[1])
    (image,) = attachments(query.body())
    assert image.digest() == hashlib.sha256(red).hexdigest()


def test_a_responses_request_has_a_chat_with_the_same_prompt(log):
    shape = {"name": "receipt", "schema": SCHEMA}
    body = responses_body(text={"format": {"type": "json_schema", **shape}}, max_output_tokens=9)
    [query] = load_queries(write_lines(log, [body]))
    assert query.body() == body
    wanted = {"type": "json_schema", "json_schema": shape}
    assert query.chat() == chat_body(response_format=wanted, max_tokens=9)


def test_eval_sends_each_request_to_its_route_as_it_is(work, mock):
    lines = [
        batch_line("c", chat_body(max_completion_tokens=50)) | {"answer": "red"},
        batch_line("r", responses_body(), "/v1/responses") | {"Answer": ["pink", "red"]},
    ]
    work.write(*lines)
    assert [row.right for row in work.eval("-s", "0.25").values()] == [2, 0]
    chat = next(body for body in mock.asked if "messages" in body)
    responses = next(body for body in mock.asked if "input" in body)
    assert (chat["max_tokens"], responses["max_output_tokens"]) == (50, 1024)
    assert chat["messages"][:-1] == chat_body()["messages"][:-1]
    assert responses["input"][:-1] == responses_body()["input"][:-1]
    mock.chats.clear()
    work.write(lines[0], batch_line("r", responses_body(instructions="Be long.")))
    work.eval("-s", "0.25")
    assert [body["instructions"] for body in mock.asked] == ["Be long."] * 2


def test_lines_that_cannot_be_used_are_counted(log, capsys):
    stored = [responses_body(previous_response_id="x"), responses_body(url=None)]
    write_lines(log, [{"event": "start"}, TEXT_ONLY, TEXT_ONLY, *stored, chat_body()])
    assert [query.id for query in load_queries(log)] == ["line-6"]
    assert (
        "1 with no chat or Responses request; 2 with no image or video; 2 that refer to a stored"
    ) in capsys.readouterr().err
    with pytest.raises(TofuError, match="no request to send; its lines: 1 with no image"):
        load_queries(write_lines(log, [TEXT_ONLY]))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (json.dumps(chat_body())[:-300], "not valid JSON"),
        (json.dumps(batch_line("a", chat_body())), "the custom_id 'a' is used twice"),
        (json.dumps(chat_body(answer="x", scoring=RED)), "scoring is"),
    ],
    ids=["torn", "repeated", "scoring"],
)
def test_a_bad_line_gets_its_number_and_no_base64(log, second, message):
    log.write_text(json.dumps(batch_line("a", chat_body())) + "\n" + second)
    with pytest.raises(TofuError, match=f"log.jsonl:2: {message}") as raised:
        load_queries(log)
    assert len(str(raised.value)) < len(str(log)) + 130


def test_a_large_log_is_read_in_little_memory(log):
    large = "data:image/png;base64," + "A" * (2 << 20)
    write_lines(log, [chat_body(large, str(number)) for number in range(40)])
    tracemalloc.start()
    few, more = load_queries(log, limit=5), load_queries(log, limit=30)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * len(large)
    assert (len(few), len(more)) == (5, 30)
    assert {query.id for query in few} < {query.id for query in more}
    assert all(query.body() == chat_body(large, query.text) for query in few)


def test_a_system_key_becomes_a_message(work):
    work.write(question(0, system="Be brief."))
    [asked] = load_queries(work.source)
    work.write({"system": "Be brief.", "messages": chat_body()["messages"][1:]})
    [logged] = load_queries(work.source)
    for query in (asked, logged):
        assert query.body()["messages"][0] == {"role": "system", "content": "Be brief."}


def test_videos_and_links_miss_the_caches_and_keep_their_urls():
    def sent(nonce):
        parts = [
            {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}},
            {"type": "image_url", "image_url": {"url": "file:///a.png"}, "uuid": "mine"},
        ]
        body = prepared({"messages": [{"role": "user", "content": parts}]}, "m", {}, nonce)
        return body["messages"][0]["content"]

    first, second = sent("1"), sent("2")
    assert len({part.pop("uuid") for part in first + second}) == 4
    assert first == second


@pytest.mark.parametrize(
    "text",
    [
        'id,images,question,answer\na,red.png;blue.png,"Well, which?",9.60\n',
        '\ufeffOur set;;\r\n;;\r\nID;Images;Question;Answer;\r\na;"red.png\r\nblue.png";Well, which?;9.60;\r\n;;;\r\n',  # noqa: E501
        "question\timage 1\timage 2\timage 3\tanswer\tid\nWell, which?\t.\\red.png\tblue.png\t\t9.60\ta",  # noqa: E501
        'id, images, question, answer\na, "[""red.png"", ""blue.png""]", "Well, which?", [9.60]\n',
    ],
)
def test_a_spreadsheet_gives_the_same_question_however_it_is_saved(work, text):
    (file := work.path / "questions.CSV").write_bytes(text.encode())
    [query] = load_queries(file)
    assert (query.id, query.text, query.expected.answer) == ("a", "Well, which?", "9.60")
    assert [image.width for image in images_of(query.body())] == [256, 512]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"picture,prompt\nred.png,Why?", "no header with the columns question and images"),
        (b"images,question\n\nred.png,Well, why?", ":3: more cells than columns"),
        (b'images,question\nred.png,"Why?\nred.png,How?', ":2: a quote is misplaced or open"),
        (b"images,question\nred.png,Caf\xe9?", "save it as UTF-8"),
    ],
)
def test_a_doubtful_spreadsheet_is_refused(work, data, message):
    (file := work.path / "questions.csv").write_bytes(data)
    with pytest.raises(TofuError, match=message):
        load_queries(file)


@pytest.mark.parametrize(
    ("fields", "right", "wrong"),
    [
        ({"answer": ["navy", "dark blue"]}, "Dark blue.", "blue"),
        ({"answer": [3, 4], "scoring": "Digits"}, "It is 4", "34"),
        ({"answer": True}, "True", "1"),
        ({"answer": {"a": 9.60, "b": ["X"]}}, '```json\n{"b":["x"],"a":9.6}\n```', '{"a": 9.6}'),
        ({"answer": [{"paid": True}, {"n": 1}]}, '{"n": 1.0}', '{"paid": 1}'),
        ({"answer": [1, 2], "scoring": "json"}, "[1,2]", "1"),
    ],
)
def test_an_answer_may_be_a_list_or_json(work, fields, right, wrong):
    work.write(question(0, **fields))
    [query] = load_queries(work.source)
    assert (query.expected.is_right(right), query.expected.is_right(wrong)) == (True, False)


def test_a_folder_may_hold_videos_and_pdfs(tmp_path, capsys):
    red, blue = (Image.new("RGB", (144, 72), colour) for colour in ("red", "blue"))
    red.save(tmp_path / "a.PDF", save_all=True, append_images=[blue])
    (tmp_path / "b.mp4").write_bytes(b"clip")
    (tmp_path / "c.heic").touch()
    first, second, clip = load_queries(tmp_path)
    assert "passed over: 1 .heic" in capsys.readouterr().err
    assert [first.id, second.id, clip.id] == ["a.PDF#page=1", "a.PDF#page=2", "b.mp4"]
    [page] = images_of(second.body())
    assert page.size == pytest.approx((300, 150), abs=1)
    assert page.getpixel((9, 9)) == pytest.approx((0, 0, 255), abs=3)
    video = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,Y2xpcA=="}}
    assert clip.body()["messages"][0]["content"][0] == video

    [whole] = load_queries(write_lines(tmp_path / "q.jsonl", [question(0, images="a.PDF")]))
    assert whole.images == len(images_of(whole.body())) == 2
    (tmp_path / "a.PDF").write_text("torn")
    with pytest.raises(TofuError, match=r"a\.PDF: not a readable PDF"):
        load_queries(tmp_path)


def test_a_pipe_is_refused_and_not_read_in_part(log):
    os.mkfifo(log)
    with pytest.raises(TofuError, match="a pipe cannot be read twice"):
        load_queries(log)
