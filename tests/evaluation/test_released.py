"""Folders and results that version 0.1.0 wrote."""

import json
import shutil

import pytest
from pydantic_core import to_jsonable_python

from tests.evaluation.mock_server import completion
from tests.evaluation.runs import read_lines
from tests.server import ROOT
from vllm_tofu.measure.jsonl import read_jsonl
from vllm_tofu.tools.evaluation.marking import Outcome
from vllm_tofu.tools.evaluation.report import markdown
from vllm_tofu.tools.evaluation.results import Results, summarise

RELEASED = ROOT / "tests/released/eval"
SETTINGS = ["tau=auto", "tau=0.9", "method=random,tau=auto", "method=smaller,size=32"]


def known_part(now, then):
    """`now` without the keys that were added since."""
    if isinstance(then, dict):
        return {key: known_part(now[key], value) for key, value in then.items()}
    if isinstance(then, list):
        return [known_part(*pair) for pair in zip(now, then, strict=True)]
    return now


def assert_same_figures(output):
    def read(folder):
        changed = read_lines(folder / "changed.jsonl")
        return [
            json.loads((folder / "results.json").read_text()),
            read_lines(folder / "outcomes.jsonl"),
            sorted(changed, key=lambda each: (each["id"], each["setting"])),
        ]

    then = read(RELEASED / "results")
    assert known_part(read(output), then) == then


@pytest.fixture
def released(work):
    """A copy that holds the work done, and none of the reports."""
    reports = shutil.ignore_patterns("results.json", "outcomes.jsonl", "changed.jsonl")
    copy = shutil.copytree(RELEASED, work.path / "released", ignore=reports)
    work.source, work.output = copy / "questions.jsonl", copy / "results"
    return work


def test_a_released_folder_gives_the_same_figures(released, mock):
    released.eval("--report-only")
    assert_same_figures(released.output)
    assert not mock.chats


def test_a_released_folder_resumes_without_asking_again(released, mock, monkeypatch):
    def as_the_server_was(body):
        rule = {"off": "off", "auto": "profile:705ff704", 0.9: "fixed"}
        tofu = {"rule": rule[body["vllm_xargs"]["tofu_tau"]], "tokens_in": 64, "tokens_out": 64}
        return completion("New.", tofu=tofu)

    mock.model, mock.intercept = "tiny", as_the_server_was
    monkeypatch.setattr("tests.evaluation.mock_server.KV_BYTES_PER_TOKEN", 1024)
    released.eval("--max-tokens", "4", "-s", *SETTINGS)
    assert not mock.asked
    assert released.rows["tau=0.9"].measured == 3  # Which it did not have.
    assert_same_figures(released.output)


@pytest.mark.parametrize("name", ["ablation", "quality", "small-print"])
def test_the_published_results_follow_from_their_outcomes(name):
    folder = ROOT / "benchmarks/results" / name
    stored = json.loads((folder / "results.json").read_text())
    results = Results.model_validate(stored)
    outcomes = list(read_jsonl(folder / "outcomes.jsonl", Outcome))
    again = to_jsonable_python(summarise(outcomes, results.weighting))
    assert known_part(again, then := [stored["overall"], stored["tasks"]]) == then
    assert f"| stock | {results.overall[0].right}/" in markdown(results)
