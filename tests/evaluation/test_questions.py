import base64
import io
import json

import pytest
from PIL import Image

from tests.evaluation.runs import question, write_lines
from vllm_tofu.errors import TofuError
from vllm_tofu.measure.client import data_url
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
        ("exact", "Cafe\u0301", "caf\u00e9", True),
        ("exact", "cafe", "caf\u00e9", False),
        ("relaxed", "caf\u00e9", "CAFE\u0301", True),
        ("relaxed", "9.7", "9,6", True),
        ("digits", "RM 9.60", "9.6", True),
        ("digits", "130.00", "130", True),
        ("digits", "1300", "130", False),
        ("digits", "05/12/2018", "5/12/2018", True),
        ("digits", "4172", "17", False),
        ("digits", "19.60", "9.60", False),
        ("digits", "9.605", "9.60", False),
        ("digits", "1,009.60", "9.60", False),
        ("digits", "960", "9.60", False),
        ("digits", "17.50", "17", False),
        ("digits", "1.7", "17", False),
        ("digits", "It is .17", "17", False),
        ("digits", "1 bag and 7 boxes", "17", False),
        ("digits", "Of 4172, only 17.", "17", True),
        ("digits", "RM9,60", "9.60", True),
        ("digits", "1.200,50 €", "1200.50", True),
        ("digits", "1 200,50 €", "1,200.50", True),
        ("digits", "12,34,567", "1234567", True),
        ("digits", "Table 5 120.50", "120.50", True),
        ("digits", "555-1234", "5551234", True),
        ("digits", "１７", "17", True),
        ("digits", "On 25.12.2018.", "25/12/2018", True),
        ("digits", "25/12/2018", "5/12/2018", False),
        ("letter", "Answer is B", "A", False),
        ("letter", "Answer is B", "B", True),
        ("letter", "A is wrong, so the answer is **C**.", "C", True),
        ("letter", "The answer is a dog.", "A", False),
        ("letter", "A dog, so (D).", "D", True),
        ("letter", "A dog", "A", False),
        ("letter", "Because it barks", "B", False),
        ("letter", "I think it's B", "B", True),
        ("letter", "A is right", "A", True),
        ("letter", "A or B", "A", False),
        ("letter", "Answer: (A) or (B)", "A", False),
        ("letter", "C. A T-shirt, size M", "(c)", True),
        ("letter", " b", "B", True),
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
        (question(1, images=[]), "images: name at least one"),
        (question(1, scoring="fuzzy"), "scoring is 'fuzzy'"),
        (question(1, answer="none", scoring="digits"), "the answer has no digits"),
        (question(1, question="<image> or <image>?"), "2 <image> marks for 1 images"),
        (question(1, answer="yes", scoring="letter"), "the answer has no letter"),
        (question(1, answer="a", Answer="b"), "answer is given twice"),
        ([question(1)], "each line must be one JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names_the_line_and_the_cause(file, second, message):
    with pytest.raises(TofuError, match=f"questions.jsonl:2: {message}"):
        load_questions(write_lines(file, [question(0), second]))


def test_keeps_numbers_as_written_and_reads_keys_in_any_case(file, capsys):
    file.write_text('{"ID": 1.10, "Images": ["red.png"], "question": "", "Answer ": 9.60, "by": 1}')
    [read] = load_questions(file)
    assert (read.id, read.answer) == ("1.10", "9.60")
    assert capsys.readouterr().err.endswith("not used: 'by'\n")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "no questions"),
        (b"\xff\xfe{\0", "UTF-8"),
        (b"x" * 6001, ":1: a line may have at most 6,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses_a_file_that_is_no_json_lines(file, data, message, monkeypatch):
    monkeypatch.setattr("vllm_tofu.measure.jsonl.MAX_LINE_CHARS", 6000)
    file.write_bytes(data)
    with pytest.raises(TofuError, match=message):
        load_questions(file)


def test_refuses_json_that_is_nested_too_deeply(file):
    file.write_bytes(b'{"a":' + b"[" * 10**6)
    with pytest.raises(TofuError, match=":1: the JSON is nested too deeply"):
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
