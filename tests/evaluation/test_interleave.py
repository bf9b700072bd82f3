import pytest

from tests.evaluation.layouts import interleave_sample, write_interleave
from tests.evaluation.mock_server import text_of
from vllm_tofu.errors import TofuError
from vllm_tofu.tools.interleave import TASKS, load_interleave


def test_loads_the_nine_tasks_in_the_papers_order(tmp_path):
    datasets = [dataset for group in TASKS.values() for dataset in group]
    samples = [interleave_sample(dataset, "A") for dataset in reversed(datasets)]
    questions = load_interleave(write_interleave(tmp_path, samples))
    assert len(questions) == 23
    assert list(dict.fromkeys(question.task for question in questions)) == list(TASKS)


def test_images_keep_their_places_and_each_task_has_the_same_weight(work, mock):
    samples = [interleave_sample("RAVEN", "red")] * 3 + [interleave_sample("QBench", "B")]
    work.source = write_interleave(work.path / "bench", samples)
    row = work.eval("--interleave")["tau=auto"]
    assert (row.right, row.scored, row.accuracy.value) == (3, 4, 0.5)
    assert {text_of(body) for body in mock.asked} == {"One: <image> Two: <image> So?"}
    assert "| Puzzle | 3 | 2.00 | 8 | 4 |" in (work.output / "report.md").read_text()


def test_there_is_no_overall_score_until_a_judge_marks_the_open_ended_tasks(work, capsys):
    samples = [interleave_sample("RAVEN", "red"), interleave_sample("VIST", "A tale", "open-ended")]
    work.source = write_interleave(work.path / "bench", samples)
    assert work.eval("--interleave")["tau=auto"].accuracy is None
    assert "need --judge" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (interleave_sample("BLINK", "A"), "sample 0: 'BLINK' is in none"),
        (interleave_sample("RAVEN", "A", text="<image>"), "1 <image> marks for 2 images"),
        (interleave_sample("RAVEN", "A") | {"image": ["x.png"] * 2}, "no image file"),
        ({"image": []}, "0.conversations: Field required"),
    ],
)
def test_names_the_sample_that_is_wrong(tmp_path, sample, message):
    with pytest.raises(TofuError, match=message):
        load_interleave(write_interleave(tmp_path, [sample]))
