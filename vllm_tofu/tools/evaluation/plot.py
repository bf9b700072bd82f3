"""Quality against visual tokens kept. A sweep of τ gives the paper's Figure 2."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vllm_tofu.measure.intervals import Interval
from vllm_tofu.measure.setting import format_setting, parse_setting
from vllm_tofu.measure.terminal import printable
from vllm_tofu.tools.evaluation.results import Averaging, Results, Row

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


@matplotlib.rc_context({"text.parse_math": False})  # A model's name may hold a `$`.
def draw(results: Results, path: Path) -> None:
    stock = results.overall[0]
    panels = [_draw_quality, _draw_divergence] if stock.divergence else [_draw_quality]
    figure = Figure(figsize=(4 + 4 * len(panels), 5.6), dpi=130, layout="constrained")
    figure.suptitle(printable(f"{results.model}, {stock.questions} questions"))
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), number)
        panel(axes, results)
        axes.set_xlim(0, max(105, min(axes.get_xlim()[1], 200)))
        axes.set_xlabel("Visual tokens kept, % (band: ± one standard deviation over questions)")
        axes.grid(alpha=0.25)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(path)


def _draw_quality(axes: Axes, results: Results) -> None:
    stock, *others = results.overall
    level = stock.accuracy.value if stock.accuracy else 1.0

    def quality(row: Row) -> Interval:
        if row.difference is None:
            return row.agreement
        return Interval(**{end: level + value for end, value in row.difference})

    axes.axhline(100 * level, color="C2", label="stock")
    _draw_lines(axes, series(others, quality, results.weighting))
    judged = " (model-labelled)" if results.judge else ""
    axes.set_ylabel(
        f"Accuracy, %{judged}\n(bar: 95 % interval of the difference from stock)"
        if stock.accuracy
        else f"Agreement with stock, %{judged}\n(bar: 95 % interval)"
    )


def _draw_divergence(axes: Axes, results: Results) -> None:
    stock, *others = results.overall
    levels = [
        (stock.divergence.value if stock.divergence else None, "noise", "C2"),
        (results.max_divergence, "limit", "black"),
    ]
    for level, name, colour in levels:
        if level is not None:
            axes.axhline(100 * level, color=colour, linewidth=1)
            axes.text(1, 100 * level, name, color=colour, va="bottom", fontsize=9)
    _draw_lines(axes, series(others, lambda row: row.divergence, results.weighting))
    axes.set_ylabel("Divergence, %: lower is better\n(bar: 95 % interval)")


def _draw_lines(axes: Axes, lines: dict[str, list[Point]]) -> None:
    for index, (name, points) in enumerate(lines.items()):
        if points:
            _draw_series(axes, name, sorted(points), COLOURS[index % len(COLOURS)])


def series(
    rows: list[Row], height: Callable[[Row], Interval | None], weighting: Averaging
) -> dict[str, list[Point]]:
    """Settings that differ only in one number form a line."""
    lines: dict[str, list[Point]] = {}
    for row in rows:
        setting = parse_setting(row.setting)
        swept = [key for key in SWEPT_KEYS if isinstance(setting.get(key), int | float)]
        # A line with no points still takes its colour, which is then the same in each panel.
        points = lines.setdefault(format_setting(setting | dict.fromkeys(swept, "…")), [])
        if row.cost and (shown := height(row)):
            kept = row.cost.kept if weighting == "questions" else row.cost.kept_mean
            values = (kept, row.cost.kept_sd, shown.value, shown.low, shown.high)
            x, sd, y, low, high = (100 * value for value in values)
            label = ", ".join(str(setting[key]) for key in swept)
            points.append(Point(x, sd, y, low, high, label))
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
