"""The pages of a PDF as pictures."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

from PIL import Image

from vllm_tofu.errors import TofuError

if TYPE_CHECKING:
    from pypdfium2 import PdfDocument

DPI = 150
LONGEST_EDGE = 4096
_PDFIUM = Lock()  # It is not thread-safe.


def is_pdf(path: Path) -> bool:
    return path.suffix.lower() == ".pdf"


@contextmanager
def _opened(path: Path) -> Iterator["PdfDocument"]:
    try:
        import pypdfium2
    except ImportError:
        raise TofuError(f"{path}: PDFs need an extra: pip install '.[pdf]'") from None
    try:
        with _PDFIUM, closing(pypdfium2.PdfDocument(path)) as document:
            document.init_forms()  # Or what was typed into a form is not drawn.
            yield document
    except pypdfium2.PdfiumError as error:
        raise TofuError(f"{path}: not a readable PDF: {error}") from None


def page_numbers(path: Path) -> range:
    with _opened(path) as document:
        return range(1, len(document) + 1)


def render_page(path: Path, number: int) -> Image.Image:
    with _opened(path) as document, closing(document[number - 1]) as page:
        scale = min(DPI / 72, LONGEST_EDGE / max(page.get_size()))
        with closing(page.render(scale=scale)) as bitmap:
            return bitmap.to_pil().convert("RGB")
