"""The intervals, the search for a smaller image, and the plot."""

import asyncio
import math
import random

import pytest
from PIL import ExifTags, Image

from tests.evaluation.mock_server import images_of
from vllm_tofu.measure.client import user_message
from vllm_tofu.measure.intervals import Estimate, mean_of, mean_of_chances, outward, ratio_of_sums
from vllm_tofu.measure.workers import progress_bar
from vllm_tofu.tools.evaluation.plot import draw, series
from vllm_tofu.tools.evaluation.smaller import nearest, shrunk


@pytest.mark.parametrize(("count", "lost", "gained"), [(20, 0.1, 0.02), (200, 0.15, 0.05)])
@pytest.mark.parametrize("tasks", [1, 3])
def test_the_interval_of_a_difference_covers_the_truth(count, lost, gained, tasks):
    draws, weights, covered = random.Random(0), [lost, 1 - lost - gained, gained], 0
    for _ in range(500):
        samples = [draws.choices([-1, 0, 1], weights, k=count) for _ in range(tasks)]
        interval = mean_of(list(map(Estimate.difference, samples))).interval()
        covered += interval.low <= gained - lost <= interval.high
    assert 0.93 <= covered / 500 <= (0.98 if count > 100 else 1)


@pytest.mark.parametrize("count", [3, 20, 100])
def test_the_interval_of_a_skewed_mean_covers_the_truth(count, monkeypatch):
    monkeypatch.setattr("vllm_tofu.measure.intervals.DRAWS", 400)
    draws = random.Random(0)
    samples = [[draws.betavariate(0.5, 12) for _ in range(count)] for _ in range(400)]
    intervals = [mean_of_chances([values]) for values in samples]
    covered = sum(each.low <= 0.04 <= each.high for each in intervals)
    assert 0.94 <= covered / 400 <= (0.99 if count == 100 else 1)


def test_the_interval_of_a_speedup_covers_the_truth(monkeypatch):
    monkeypatch.setattr("vllm_tofu.measure.intervals.DRAWS", 200)
    draws = random.Random(0)
    samples = [[(draws.uniform(8, 12), draws.uniform(2, 8)) for _ in range(40)] for _ in range(200)]
    covered = sum(each.low <= 2 <= each.high for each in map(ratio_of_sums, samples))
    assert 0.9 <= covered / 200 <= 0.99


def test_printed_ends_hide_no_slowdown():
    assert (outward(0.9946, 1.141, 2), outward(0.29, 1.1, 2)) == ("0.99, 1.15", "0.29, 1.10")


def test_the_interval_of_a_share_is_near_the_exact_one():
    interval = Estimate.share([True] * 70 + [False] * 30).interval()
    assert (interval.low, interval.high) == pytest.approx((0.600, 0.788), abs=0.01)


@pytest.mark.parametrize(("target", "size"), [(1, 512), (200, 512), (280, 1024), (900, 1536)])
def test_the_search_finds_the_nearest_step_and_its_largest_size(target, size):
    tried = []

    async def tokens(edge):
        tried.append(edge)
        return 64 * (math.ceil(edge / 512) ** 2 + 1)

    assert 0.98 * size <= asyncio.run(nearest(tokens, 100, 1536, target)) <= size
    assert len(tried) < 20


def test_a_shrunk_photo_stays_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("CMYK", (400, 200)).save(path := tmp_path / "photo.jpg", exif=exif)
    [sent] = images_of(shrunk({"messages": [user_message([path])]}, 100, via=None))
    assert (sent.size, sent.mode) == ((50, 100), "RGB")


def test_a_sweep_is_drawn_as_a_line_for_each_scope(work, mock):
    mock.model = r"$\broken{$"
    taus = ["0.25", "0.75", "paper"]
    work.eval("-s", *(f"scope={scope},tau={tau}" for tau in taus for scope in ("image", "request")))
    lines = series(work.results.overall[1:], lambda row: row.accuracy, "questions")
    assert [len(points) for points in lines.values()] == [2, 2, 1, 1]
    points = lines["tau=…,scope=request"]
    assert [(point.kept, point.quality) for point in points] == [(25, 25), (75, 75)]
    draw(work.results, path := work.path / "plot.png")
    with Image.open(path) as picture:
        assert (214, 39, 40) in {colour[:3] for _, colour in picture.getcolors(1 << 20)}  # paper's


def test_a_log_gets_a_line_of_progress_each_minute(capsys):
    with progress_bar() as bar:
        now = 0
        bar.get_time = lambda: now
        task = bar.add_task("Asking", total=6)
        for now in (10, 70, 80, 120, 135):  # noqa: B007
            bar.advance(task)
        assert capsys.readouterr().err.splitlines() == ["Asking: 2 of 6", "Asking: 5 of 6"]
