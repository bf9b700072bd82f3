"""`report.html`: one file with the verdict, the plot and the worst cases."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.attachments import Attachment, attachments
from vllm_tofu.measure.client import inline
from vllm_tofu.measure.queries import Query
from vllm_tofu.tools.evaluation import report
from vllm_tofu.tools.evaluation.differences import Span, marked
from vllm_tofu.tools.evaluation.marking import Change
from vllm_tofu.tools.evaluation.results import Results
from vllm_tofu.tools.evaluation.verdict import findings

CASES_SHOWN = 20
PICTURES_SHOWN = 6
PICTURE_EDGE = 1280  # Small print must stay legible.
MAX_VIDEO_CHARS = 4 << 20


class Preview(NamedTuple):
    kind: str
    """`image` or `video` with a data URL, or `note` with the reason why there is none."""
    content: str


class WorstCase(NamedTuple):
    change: Change
    previews: list[Preview]
    stock: list[Span]
    reply: list[Span]


def render(
    results: Results, changed: Sequence[Change], queries: Mapping[str, Query], plot: Path
) -> str:
    cases = [
        WorstCase(change, _previews(queries[change.id]), *marked(change.stock, change.reply))
        for change in changed[:CASES_SHOWN]
    ]
    templates = Environment(
        loader=PackageLoader("vllm_tofu.tools.evaluation", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html").render(
        results=results,
        findings=findings(results),
        plot=inline("image/png", plot.read_bytes()),
        tables={title: report.cells(rows) for title, rows in report.sections(results).items()},
        notes=list(report.notes(results)),
        cases=cases,
        changed=len(changed),
    )


def _previews(query: Query) -> list[Preview]:
    try:
        found = attachments(query.body())
        previews = [_preview(each) for each in found[:PICTURES_SHOWN]]
    except TofuError as error:
        return [Preview("note", str(error))]
    if len(found) > PICTURES_SHOWN:
        previews.append(Preview("note", f"and {len(found) - PICTURES_SHOWN} more"))
    return previews


def _preview(attachment: Attachment) -> Preview:
    url = attachment.url
    if not url.startswith("data:"):
        return Preview("note", f"Linked: {url:.200}")
    if attachment.is_video:
        playable = len(url) <= MAX_VIDEO_CHARS and not url.startswith("data:video/jpeg")
        return Preview("video", url) if playable else Preview("note", "A video, not shown here")
    picture = attachment.picture()
    picture.thumbnail((PICTURE_EDGE, PICTURE_EDGE), Image.Resampling.LANCZOS)
    picture.save(buffer := io.BytesIO(), "WEBP", quality=80)
    return Preview("image", inline("image/webp", buffer.getvalue()))
