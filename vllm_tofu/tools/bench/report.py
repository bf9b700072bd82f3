"""A speed comparison as a table and a plot."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from vllm_tofu.measure.terminal import printable
from vllm_tofu.tools.bench.comparison import MEASURES, Side, Speeds
from vllm_tofu.tools.evaluation.report import name


def heading(results: Speeds) -> str:
    load = results.load
    return (
        f"{printable(results.model)}: {load.rounds} rounds of {load.requests} requests, "
        f"{load.concurrency} at once, {load.max_tokens} tokens an answer"
    )


def interval_kind(results: Speeds) -> str:
    return results.sides[0].figures["throughput"].gain.kind


def saved(side: Side) -> float:
    return 1 - side.visual_tokens_out / side.visual_tokens_in


def show(results: Speeds, console: Console) -> None:
    """One table for each setting, so that any number of them fits a narrow terminal."""
    stock, *others = results.sides
    console.print(Text(heading(results)))
    for side in others:
        titles = ("stock", printable(side.setting), f"times better [{interval_kind(results)}]")
        table = Table("", *(Column(Text(t), justify="right") for t in titles), box=box.SIMPLE_HEAD)
        tokens = (f"{each.visual_tokens_out:.0f}" for each in (stock, side))
        table.add_row("visual tokens a request", *tokens, f"{saved(side):.1%} saved")
        if (encoded := side.visual_tokens_encoded) is not None:
            spared = f"{1 - encoded / side.visual_tokens_in:.1%} saved"
            table.add_row("encoded", f"{stock.visual_tokens_in:.0f}", f"{encoded:.0f}", spared)
        for key, figure in side.figures.items():
            values = (f"{each.figures[key].value.median:.3f}" for each in (stock, side))
            table.add_row(MEASURES[key].title, *values, Text(f"{figure.gain:.2f}"))
        console.print(table)


@matplotlib.rc_context({"text.parse_math": False})  # A model's name may hold a `$`.
def draw(results: Speeds, path: Path) -> None:
    sides = results.sides
    keys = [key for key in MEASURES if all(key in side.figures for side in sides)]
    figure = Figure(figsize=(2.3 * len(keys) + 2, 1.7 + 0.45 * len(sides)), layout="constrained")
    figure.suptitle(heading(results), fontsize=10)
    caption = f"median of the rounds [{interval_kind(results)}], and times better"
    figure.supxlabel(caption, fontsize=9)
    labels = [f"{printable(name(side.setting))}\n{saved(side):.0%} saved" for side in sides]
    for key, axes in zip(keys, figure.subplots(1, len(keys), sharey=True), strict=True):
        for row, side in enumerate(sides):
            value, gain = side.figures[key].value, side.figures[key].gain
            reach = [[value.median - value.low], [value.high - value.median]]
            axes.barh(row, value.median, 0.6, xerr=reach, color=f"C{row - 1}" if row else "0.7")
            if row:
                axes.text(value.high, row, f" {gain.median:.2f}×", va="center", fontsize=9)
        axes.set_title(MEASURES[key].title, fontsize=9)
        axes.set_yticks(range(len(sides)), labels, fontsize=9)
        axes.set_ylim(len(sides) - 0.5, -0.5)
        axes.margins(x=0.35)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
