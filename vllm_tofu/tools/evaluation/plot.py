"""Quality against visual tokens kept. A sweep of τ gives the paper's Figure 2."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vllm_tofu.measure.setting import format_setting, parse_setting
from vllm_tofu.measure.terminal import printable
from vllm_tofu.tools.evaluation.results import Results, Row, Weighting

SWEPT_KEYS = ("tau", "keep", "budget", "size")
MARKERS = {"tofu": "o", "random": "X", "hired": "^", "smaller": "s"}
COLOURS = ["C0", "C1", "C4", "C5", "C6", "C7", "C8", "C9"]  # Green and red are taken.


class Point(NamedTuple):
    """In percent."""

    kept: float
    kept_sd: float
    quality: float
    low: float
    high: float
    label: str


def draw(results: Results, path: Path) -> None:
    stock, *others = results.overall
    level = stock.accuracy.value if stock.accuracy else 1.0
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(8, 5.6), dpi=130, layout="constrained")
        axes = figure.add_subplot()
        axes.axhline(100 * level, color="C2", label="stock")
        for index, (name, points) in enumerate(series(others, level, results.weighting).items()):
            _draw_series(axes, name, sorted(points), COLOURS[index % len(COLOURS)])
        judged = " (model-labelled)" if results.judge else ""
        axes.set(
            title=printable(f"{results.model}, {stock.questions} questions"),
            xlim=(0, max(105, min(axes.get_xlim()[1], 200))),
            xlabel="Visual tokens kept, % (band: ± one standard deviation over questions)",
            ylabel=f"Accuracy, %{judged}\n(bar: 95 % interval of the difference from stock)"
            if stock.accuracy
            else f"Agreement with stock, %{judged}\n(bar: 95 % interval)",
        )
        axes.grid(alpha=0.25)
        figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
        figure.savefig(path)


def series(rows: list[Row], level: float, weighting: Weighting) -> dict[str, list[Point]]:
    """Settings that differ only in one number form a line."""
    lines = defaultdict(list)
    for row in rows:
        if row.cost is None:
            continue
        setting = parse_setting(row.setting)
        swept = [key for key in SWEPT_KEYS if isinstance(setting.get(key), int | float)]
        shown, base = (row.difference, level) if row.difference else (row.agreement, 0)
        kept = row.cost.kept if weighting == "questions" else row.cost.kept_mean
        values = (kept, row.cost.kept_sd, base + shown.value, base + shown.low, base + shown.high)
        x, sd, y, low, high = (100 * value for value in values)
        label = ", ".join(str(setting[key]) for key in swept)
        name = format_setting(setting | dict.fromkeys(swept, "…"))
        lines[name].append(Point(x, sd, y, low, high, label))
    return lines


def _draw_series(axes: Axes, name: str, points: list[Point], colour: str) -> None:
    setting = parse_setting(name)
    method = str(setting.get("method", "tofu"))
    style, marker = ("--" if setting.get("scope") == "request" else "-"), MARKERS.get(method, "v")
    if method == "tofu" and setting.get("tau") == "paper":
        colour, marker = "C3", "D" if style == "--" else "o"
        axes.axhline(points[0].quality, color=colour, linestyle=style, linewidth=0.8)
    x, y = [point.kept for point in points], [point.quality for point in points]
    axes.plot(x, y, color=colour, marker=marker, linestyle=style, label=name, zorder=3)
    for point in points:
        left, right = max(0, point.kept - point.kept_sd), point.kept + point.kept_sd
        axes.hlines(point.quality, left, right, colour, linewidth=7, alpha=0.15)
        axes.vlines(point.kept, max(0, point.low), min(100, point.high), colour, alpha=0.4)
        axes.annotate(
            point.label,
            (point.kept, point.quality),
            xytext=(5, 6 if style == "--" else -12),
            textcoords="offset points",
            color=colour,
            fontsize=8,
        )
