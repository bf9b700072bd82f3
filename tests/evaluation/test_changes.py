"""Which facts changed, and how the terminal and the HTML report show it."""

import re
from html.parser import HTMLParser

import pytest

from tests.evaluation.logs import chat_body, responses_body
from tests.evaluation.mock_server import text_of
from tests.evaluation.runs import question, read_lines
from vllm_tofu.tools.evaluation.differences import changed_facts
from vllm_tofu.tools.evaluation.records import Answer


def said(reply):
    fields = {"reply": reply} if isinstance(reply, str) else {"tool_calls": reply}
    return Answer(key="", id="", setting="", **fields)


def call(arguments, name="book"):
    return [{"name": name, "arguments": arguments}]


@pytest.mark.parametrize(
    ("stock", "reply", "wanted"),
    [
        ("It costs 1,200.50 for two.", "The price is $1200.5 for 2", None),
        ("Total 9.60, tax 0.50", "Total 9.80, tax 0.50", ("number", ["9.6 → 9.8"])),
        ("100 days", "10 days", ("number", ["100 → 10"])),
        ("It is -4", "It is 4", ("number", ["-4 → 4"])),
        ("Three dogs", "Some dogs", ("number", ["3 → absent"])),
        ('{"a": 1, "b": [2]}', '{"b":[2.0],"a":1}', None),
        ('{"a": [{"b": "X"}]}', '{"a": [{"b": "x"}]}', ("JSON field", ['a[0].b: "X" → "x"'])),
        ('{"a": 1}', '{"a": 1', ("JSON field", ["only one of the replies is valid JSON"])),
        (call('{"a": 1, "b": 2}'), call('{"b":2,"a":1}'), None),
        (call('{"a": 1}'), call('{"a": 2}'), ("tool call", ["book.a: 1 → 2"])),
        (call("{}"), "No.", ("tool call", ["book: {} → absent"])),
    ],
)
def test_changed_facts(stock, reply, wanted):
    assert changed_facts(said(stock), said(reply)) == wanted


def is_stock(body):
    return body["vllm_xargs"]["tofu_tau"] == "off"


def test_a_tool_calls_arguments_are_compared_on_both_routes(work, mock):
    work.write(chat_body(answer={"n": 1}), responses_body(answer={"n": 1}))
    mock.intercept = lambda b: mock.chat(b, "", call('{"n": 1}' if is_stock(b) else '{"n": 2}'))
    stock, fused = work.eval().values()
    assert (stock.right, fused.right, fused.facts_changed, fused.agreement.value) == (2, 0, 2, 0)
    assert read_lines(work.output / "changed.jsonl")[1]["reply"] == 'book({"n": 2})'


def test_changed_facts_come_first_and_the_terminal_shows_the_place(work, mock, capsys):
    def reply(body):
        endings = ("9.60", "9.80") if "picture 2" in text_of(body) else ("high", "low")
        return mock.chat(body, "A long opening. " * 20 + "It is " + endings[not is_stock(body)])

    work.write(*map(question, range(4)))
    mock.intercept = reply
    assert work.eval()["tau=auto"].facts_changed == 1
    assert read_lines(work.output / "changed.jsonl")[0]["id"] == "q2"
    shown = " ".join(capsys.readouterr().out.split())
    assert "a number changed: 9.6 → 9.8" in shown and "It is low'" in shown
    page = (work.output / "report.html").read_text()
    assert re.findall("<(?:del|ins)>(.*?)<", page)[:4] == ["9.60", "9.80", "high", "low"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_users_text_stays_text(work, mock):
    markup = '"><script>alert(1)</script>{{ 7 * 7 }}'
    mock.model = markup
    work.write(question(0, id=markup, task=markup, question=markup, answer=markup), question(1))
    mock.intercept = lambda body: mock.chat(body, markup if is_stock(body) else f"{markup} 1")
    work.eval()
    page = Page((work.output / "report.html").read_text())
    assert "script" not in page.tags and page.text.count(markup) >= 8
    assert [source[:15] for source in page.sources] == ["data:image/png;", *["data:image/webp"] * 2]
