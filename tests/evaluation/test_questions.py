import base64
import io
import json

import pytest
from PIL import Image

from tests.evaluation.runs import question, write_lines
from vllm_tofu.errors import TofuError
from vllm_tofu.measure.client import data_url
from vllm_tofu.measure.jsonl import MAX_LINE_CHARS
from vllm_tofu.measure.questions import load_questions, sample
from vllm_tofu.measure.scoring import RULES


@pytest.fixture
def file(tmp_path):
    (tmp_path / "red.png").touch()
    return tmp_path / "questions.jsonl"


@pytest.mark.parametrize(
    ("rule", "reply", "answer", "right"),
    [
        ("exact", "  Navy\nblue. ", "navy blue", True),
        ("exact", "navy", "navy blue", False),
        ("relaxed", "105%.", "100", True),
        ("relaxed", "105.1", "100", False),
        ("relaxed", "-1,040", "-1000", True),
        ("relaxed", "1,04", "104", False),
        ("relaxed", "0.001", "0", False),
        ("relaxed", "u.s.", "U.S.", True),
        ("relaxed", "NaN", "4", False),
        ("digits", "Total: RM 1,200.50", "$1200.50", True),
        ("digits", "120.5", "120.50", False),
        ("letter", "Answer: (b) a dog", "B", True),
        ("letter", "Answer: C", "A", False),
        ("letter", "", "A", False),
    ],
)
def test_scoring(rule, reply, answer, right):
    assert RULES[rule](reply, answer) is right


def test_reads_a_file_as_windows_saves_it(file):
    lines = [json.dumps(question(0, id=7, answer=4)), "", json.dumps(question(1, answer=" "))]
    file.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    first, second = load_questions(file)
    assert (first.id, first.is_right("4."), second.is_right("")) == ("7", True, None)
    assert first.parts() == [file.with_name("red.png"), "What colour is picture 0?"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (question(0), "the id 'q0' is used twice"),
        (question(1, "green"), "no image file"),
        (question(1, images=[]), "images: "),
        (question(1, scoring="fuzzy"), "scoring is 'fuzzy'"),
        (question(1, answer="none", scoring="digits"), "the answer has no digits"),
        (question(1, question="<image> or <image>?"), "2 <image> marks for 1 images"),
        (question(1, question="x" * MAX_LINE_CHARS), "a line may have at most"),
        (question(1, deep=json.loads("[" * 300 + "]" * 300)), "Invalid JSON: recursion limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names_the_line_and_the_cause(file, second, message):
    with pytest.raises(TofuError, match=f"questions.jsonl:2: {message}"):
        load_questions(write_lines(file, [question(0), second]))


@pytest.mark.parametrize(("data", "message"), [(b"\n", "no questions"), (b"\xff\xfe{\0", "UTF-8")])
def test_refuses_an_empty_or_wrongly_encoded_file(file, data, message):
    file.write_bytes(data)
    with pytest.raises(TofuError, match=message):
        load_questions(file)


def test_a_folder_gives_a_question_for_each_image(tmp_path):
    (tmp_path / "more").mkdir()
    for name in ("a.JPG", "more/b.png", "._a.JPG", "notes.txt"):
        (tmp_path / name).touch()
    assert [each.id for each in load_questions(tmp_path)] == ["a.JPG", "more/b.png"]


def test_a_larger_sample_contains_a_smaller_one(file):
    questions = load_questions(write_lines(file, [question(n, task=n % 2) for n in range(40)]))
    few, more = sample(questions, 3), sample(questions, 9)
    assert sorted(each.task for each in few) == list("000111")
    assert set(few) < set(more)


@pytest.mark.parametrize("suffix", ["bmp", "gif", "jpg", "png", "tif", "webp"])
def test_unique_bytes_leave_the_pixels_as_they_are(tmp_path, suffix):
    Image.radial_gradient("L").convert("RGB").save(path := tmp_path / f"picture.{suffix}")
    sent = base64.b64decode(data_url(path, unique=True).split(",")[1])
    assert sent != path.read_bytes()
    with Image.open(path) as original:
        assert Image.open(io.BytesIO(sent)).tobytes() == original.tobytes()
