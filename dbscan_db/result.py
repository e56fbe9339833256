"""The result of a run, and how results are displayed in a notebook or converted to frames."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any

lazy import pandas as pd

from dbscan_db.errors import require_extra


@dataclass(frozen=True)
class ResultBase:
    """The base class of results that consist of named statistics."""

    def as_dict(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        return asdict(self)

    def _repr_html_(self) -> str:
        """Return an HTML table with a row for each field that has a value."""
        rows = (
            f"<tr><th>{escape(name.replace('_', ' '))}</th>"
            f'<td style="text-align: left">{escape(_format_value(value))}</td></tr>'
            for name, value in self.as_dict().items()
            if value or (value == 0 and value is not False)
        )
        return f"<table>{''.join(rows)}</table>"


def format_html_table(cells: Sequence[Sequence[str]], *footnotes: str) -> str:
    """Return an escaped HTML table whose header is `cells[0]`, followed by a paragraph per footnote."""

    def wrap_in_tags(tag: str, texts: Iterable[str]) -> str:
        return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)

    lines = "".join(f"<tr>{wrap_in_tags('td' if k else 'th', line)}</tr>" for k, line in enumerate(cells))
    return f"<table>{lines}</table>{wrap_in_tags('p', footnotes)}"


type DataFrame = pd.DataFrame
"""The return type of `to_dataframe`, for modules that do not import pandas."""


def to_dataframe(records: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """Return `records` as a DataFrame. Raise `InputError` if pandas is not installed."""
    with require_extra("frames"):
        import pandas as pd

    return pd.DataFrame(records)


def _format_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_format_value(part)}" for name, part in value.items())
    if isinstance(value, Iterable) and not isinstance(value, str):
        return "; ".join(map(_format_value, value))
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)


@dataclass(frozen=True)
class Events:
    """Changes to the clusters since the previous labels."""

    born: list[int] = field(default_factory=list)
    """Clusters with no row from an earlier cluster."""
    merged: dict[int, list[int]] = field(default_factory=dict)
    """A cluster, and the earlier clusters that ended in it."""
    split: dict[int, list[int]] = field(default_factory=dict)
    """An earlier cluster, and the new clusters that came out of it."""
    gone: list[int] = field(default_factory=list)
    """Earlier clusters with no row left in any cluster."""


@dataclass(frozen=True)
class Result(ResultBase):
    """The counts, timings and warnings of a clustering run."""

    database: str
    table: str
    output: str
    rows: int
    """Rows that pass the filter, skipped ones included."""
    clusters: int
    core: int
    border: int
    noise: int
    skipped: int
    written: int
    """Rows whose label or role changed; in a dry run, those that would."""
    strategy: str
    seconds: float
    distance: str
    """A description of the neighborhood that was used."""
    dry_run: bool = False
    triggers: list[str] = field(default_factory=list)
    """The triggers that writing fires."""
    dropped: list[str] = field(default_factory=list)
    """The tables that writing drops, in order to recreate them."""
    warnings: list[str] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)
    """Seconds by phase."""
    events: Events = field(default_factory=Events, repr=False)

    def as_dict(self) -> dict[str, Any]:
        """Return the object that `--json` prints, with event counts and the ids that merged or split."""
        counts = {name: len(clusters) for name, clusters in vars(self.events).items()}
        event_ids = {"merged": self.events.merged, "split": self.events.split}
        return vars(self) | {"events": counts, "event_ids": event_ids}
