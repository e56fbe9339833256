"""Reports that map a clustering or hot spots, as a self-contained HTML page or a PNG image."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dbscan_db.errors import InputError, require_extra
from dbscan_db.result import ResultBase
lazy from dbscan_db.formats.target import write_atomically
lazy from dbscan_db.reports.document import Document

DEFAULT_TILE_URL = "https://tile.openstreetmap.org/{z}/{x}/{y}.png"
_TILE_URL_PATTERN = re.compile(
    r"(https?://[\w.-]+(?::\d+)?)/(?=.*\{x\})(?=.*\{y\})(?=.*\{z\})(?:[^{}\s]|\{[xyzr]\})+", re.A
)


@dataclass(frozen=True)
class Report(ResultBase):
    """The result of `report`: the file that was written, and the counts that it shows."""

    database: str
    table: str
    labels: str
    file: str
    rows: int
    clusters: int
    core: int
    border: int
    noise: int
    quality: dict[str, Any] | None
    """The quality measures for a page, and None for an image."""
    notes: list[str]
    seconds: float


def is_page(path: Path) -> bool:
    """Return whether `path` has an HTML extension."""
    return path.suffix.lower() in (".html", ".htm")


@contextmanager
def open_report_writer(
    path: Path, overwrite: bool, tiles: str | None
) -> Iterator[Callable[[Document], object]]:
    """Validate the arguments before any work is done, and yield a function that renders a document to `path`."""
    if not is_page(path) and path.suffix.lower() != ".png":
        raise InputError(f"The name {path.name} does not give a format; end it with .html or .png.")
    if not (url_match := _TILE_URL_PATTERN.fullmatch(tiles or DEFAULT_TILE_URL)):
        raise InputError(f"`tiles` is not a tile URL template; give one such as {DEFAULT_TILE_URL}.")
    with require_extra("plot"):
        from dbscan_db.reports.page import render_page
        from dbscan_db.reports.picture import render_picture

    with write_atomically(path, overwrite) as draft:
        yield lambda document: draft.write_bytes(
            render_page(document, *url_match.group(0, 1)) if is_page(path) else render_picture(document)
        )
