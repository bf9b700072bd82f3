"""Results as tables, for a terminal and as Markdown."""

import re
from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from vllm_tofu.measure.intervals import Interval, outward
from vllm_tofu.measure.setting import STOCK
from vllm_tofu.measure.terminal import printable
from vllm_tofu.tools.evaluation.differences import excerpts
from vllm_tofu.tools.evaluation.marking import Change
from vllm_tofu.tools.evaluation.results import Cost, Results, Row
from vllm_tofu.tools.evaluation.verdict import findings

Columns = dict[str, Callable[[Row], str]]
CHANGES_SHOWN = 10


def name(setting: str) -> str:
    return "stock" if setting == STOCK else setting


def _spread(interval: Interval | None, sign: str = "") -> str:
    if interval is None:
        return "-"
    ends = outward(100 * interval.low, 100 * interval.high, 1, sign)
    return f"{100 * interval.value:{sign}.1f} [{ends}]"


def _plain(interval: Interval | None, digits: int) -> str:
    if interval is None:
        return "-"
    return f"{interval.value:.{digits}f} [{outward(interval.low, interval.high, digits)}]"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}"


def _of_cost(cell: Callable[[Cost], str]) -> Callable[[Row], str]:
    return lambda row: cell(row.cost) if row.cost else "-"


def _main_columns(rows: Sequence[Row]) -> Columns:
    quality: Columns = {"agree %": lambda r: "-" if r.setting == STOCK else _spread(r.agreement)}
    if rows[0].accuracy:
        quality = {
            "right": lambda r: f"{r.right}/{r.scored}",
            "%": lambda r: f"{100 * r.accuracy.value:.1f}" if r.accuracy else "-",
            "against stock": lambda r: _spread(r.difference, "+"),
            "agree %": lambda r: f"{100 * r.agreement.value:.1f}",
        }
    shares = {"kept %": _of_cost(lambda cost: _percent(cost.kept))}
    if any(row.cost and row.cost.encoded is not None for row in rows):
        shares["encoded %"] = _of_cost(lambda cost: _percent(cost.encoded))
    return (
        quality
        | shares
        | {
            "time s": _of_cost(lambda cost: f"{cost.seconds:.2f}"),
            "failed": lambda row: str(row.failed),
        }
    )


def _change_columns(rows: Sequence[Row]) -> Columns:
    columns: Columns = {}
    if any(row.divergence for row in rows):
        columns["divergence"] = lambda row: _plain(row.divergence, 3)
    columns["facts changed"] = lambda row: (
        "-" if row.setting == STOCK else f"{row.facts_changed}/{row.questions}"
    )
    if any(row.speedup for row in rows):
        columns["times as fast"] = lambda row: _plain(row.speedup, 2)
    return columns


def cells(rows: Sequence[Row], more: Columns | None = None) -> list[list[str]]:
    """A whole table, with its header first."""
    columns = _main_columns(rows) | _change_columns(rows) | (more or {})
    body = [[name(row.setting), *(cell(row) for cell in columns.values())] for row in rows]
    return [["setting", *columns], *body]


def _paper_columns(results: Results) -> Columns:
    per_token = results.kv_bytes_per_token
    unit, scale = ("MiB", per_token / 2**20) if per_token else ("tokens", 1)
    return {
        "kept % per question": _of_cost(
            lambda c: f"{100 * c.kept_mean:.1f} ± {100 * c.kept_sd:.1f}"
        ),
        f"mean KV {unit}": _of_cost(lambda cost: f"{cost.kv_tokens_mean * scale:.1f}"),
        f"max KV {unit}": _of_cost(lambda cost: f"{cost.kv_tokens_max * scale:.1f}"),
    }


def sections(results: Results) -> dict[str, list[Row]]:
    overall = "Overall" if results.weighting == "questions" else "Overall (mean of the tasks)"
    tasks = results.tasks if len(results.tasks) > 1 else {}
    return {f"Task {task}": rows for task, rows in tasks.items()} | {overall: results.overall}


def notes(results: Results) -> Iterator[str]:
    stock, at_once = results.overall[0], " or ".join(map(str, results.concurrency))
    yield (
        f"{results.model}, {stock.questions} questions, greedy, at most {results.max_tokens} new "
        f"tokens. Times are means with cold caches, at concurrency {at_once or '-'}. "
        "Brackets are 95 % intervals; differences are paired, in points."
    )
    if stock.divergence:
        yield (
            "Divergence is the chance that a sampled token differs from stock's, along stock's "
            "answer. Stock's own is the noise floor."
        )
        if missing := sum(row.questions - row.measured for row in results.overall):
            yield f"Replies whose divergence was not measured: {missing}."
    if stock.cut_off:
        yield f"Stock's replies that were cut off at their token limit: {stock.cut_off}."
    if results.refused:
        yield f"Left out: {results.refused} requests that stock refuses too."
    if results.unfinished:
        yield f"Left out: {results.unfinished} questions not yet asked under every setting."
    if 0 < stock.scored < stock.questions:
        yield (
            f"Only {stock.scored} questions are scored: the others have no answer, or need --judge."
        )
    if judge := results.judge:
        yield (
            f"Verdicts are model-labelled, by {judge.model}. {judge.failed} of {judge.verdicts} "
            f"failed, and count as no match. The judge agrees with the scoring rule on "
            f"{judge.agree_with_rule} of the {judge.also_scored_by_rule} replies that have both."
        )
    for row in results.overall:
        if row.setting.startswith("method=smaller") and row.cost and row.cost.kept >= 1:
            yield (
                f"{row.setting} saved no tokens. If this model's processor picks its own size, "
                "name its setting with via=, such as via=size.longest_edge."
            )


def _terminal_table(rows: Sequence[Row], columns: Columns) -> Table:
    table = Table(
        Column("setting", overflow="fold"),
        *(Column(header, justify="right", no_wrap=True) for header in columns),
        box=box.SIMPLE_HEAD,
        padding=0,
        show_edge=False,
    )
    for row in rows:
        setting = Text(printable(name(row.setting)).replace(",", " "))
        table.add_row(setting, *(Text(cell(row)) for cell in columns.values()))
    return table


def show(results: Results, changed: Sequence[Change], console: Console) -> None:
    def say(text: str, style: str = "") -> None:
        console.print(Text(printable(text), style))

    for title, rows in sections(results).items():
        say(title, "bold")
        # Two tables, since one would not fit in 80 columns.
        for columns in (_main_columns(rows), _change_columns(rows)):
            console.print(_terminal_table(rows, columns), "")
    for note in notes(results):
        say(note)
    if changed:
        console.print()
        say(f"{len(changed)} replies differ from stock's:", "bold")
    for each in changed[:CHANGES_SHOWN]:
        stock, reply = excerpts(each.stock, each.reply)
        say(f"{each.change} {each.id} ({each.setting}): {stock!r} → {reply!r}")
        if each.fact:
            say(f"  a {each.fact} changed: {'; '.join(each.details):.200}", "bold")
    console.print()
    for finding in findings(results):
        say(f"{finding.setting}: {finding.headline}", "bold")


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#!~$])", r"\\\1", printable(text))


def _markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *rows))


def markdown(results: Results) -> str:
    blocks = ["# Answers with and without fusion", *map(_escaped, notes(results))]
    blocks.append(
        "KV is the cache that one request fills, prompt and reply, and not the memory that vLLM "
        "reserves at start."
    )
    blocks.append("![Quality against visual tokens kept](plot.png)")
    for title, rows in sections(results).items():
        header, *body = cells(rows, _paper_columns(results))
        body = [[_escaped(setting), *figures] for setting, *figures in body]
        blocks += [f"## {_escaped(title)}", _markdown_table(header, body)]
    sizes = [
        [_escaped(task), str(row.questions), f"{row.images:.2f}"]
        + [f"{row.cost.tokens_in / n:.0f}" if row.cost else "-" for n in (1, row.images)]
        for task, (row, *_) in results.tasks.items()
    ]
    header = ["task", "questions", "images", "visual tokens", "tokens an image"]
    blocks += ["## The mean question of each task, under stock", _markdown_table(header, sizes)]
    return "\n\n".join(blocks) + "\n"
