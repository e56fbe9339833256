"""The content of a page or an image as plain values. Neither it nor its renderers access a database."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray
from dbscan_db.reports.scene import BORDER_COLOR, NOISE_COLOR, PALETTE, Scene, SceneLayer
from dbscan_db.units import format_count
lazy from dbscan_db.analysis.k_distance import KDistanceCurve
lazy from dbscan_db.analysis.quality import Quality


class ReportColumn(NamedTuple):
    """A value for each cluster or each drawn row. NaN and entries beyond the end of `values` are blank."""

    heading: str
    values: NDArray[Any]
    kind: str = "number"
    """The display format: number, count, probability, id, area (from m²), or date or minute (from ms since 1970)."""
    unit: str = ""
    names: Sequence[str] | None = None
    """The texts of a text column. `values` then holds indices into them."""
    listed: bool = True
    """Whether the list shows the column. A cluster's details show all columns."""


class Step(NamedTuple):
    """The texts shown at one combination of slider positions."""

    subtitle: str
    statistics: dict[str, str]
    legend: list[tuple[str, int, str]]
    """The name, count and color of each entry."""
    command: str = ""

    @classmethod
    def from_counts(cls, subtitle: str, counts: Mapping[str, Any], command: str = "") -> Step:
        """Build a step from the `counts` of rows, clusters, core, border and noise. Unknown noise is None."""
        statistics = {
            format_count(counts[f"{noun}s"], noun).split()[1]: f"{counts[f'{noun}s']:,}"
            for noun in _COUNTED_NOUNS
        }
        if counts["noise"] is not None:
            statistics["in a cluster"] = f"{1 - counts['noise'] / max(counts['rows'], 1):.1%}"
        legend = [
            (role, counts[role], color) for role, color in _ROLE_COLORS.items() if counts[role] is not None
        ]
        return cls(subtitle, statistics, legend, command)


_COUNTED_NOUNS = "cluster", "row"
_ROLE_COLORS = {"core": PALETTE[0], "border": BORDER_COLOR, "noise": NOISE_COLOR}


class Slider(NamedTuple):
    """A slider on the page, with a label for each position and the initial position `start`."""

    name: str
    labels: list[str]
    start: int
    key: str
    values: list[str]
    """`key` and one of `values` stand for a position in a link."""


@dataclass(kw_only=True)
class Document:
    """Everything that a report shows."""

    title: str
    credit: str = ""
    scene: Scene
    steps: list[Step]
    """One per combination of slider positions, with the last slider varying fastest. Each has its own layer."""
    sliders: list[Slider] = field(default_factory=list)
    row_steps: IntArray | None = None
    """The step index of each drawn row. If set, the steps share one layer, and each shows only its rows."""
    details: list[ReportColumn] = field(default_factory=list)
    """Columns by cluster, in addition to the sizes, for a scene with one layer."""
    significant: BoolArray | None = None
    """Whether each cluster is significant, or None if no test was run."""
    featured: dict[int, str] = field(default_factory=dict)
    """The clusters that a picture names before any other, by index, each with a line on its figures."""
    background: FloatArray | None = None
    """Points in the plane that a picture draws behind the scene."""
    noun: str = "Cluster"
    unlabeled: str = "Noise"
    """The caption of a row that is in no cluster."""
    palette: Sequence[str] = PALETTE
    groups: list[ReportColumn] = field(default_factory=list)
    time: ReportColumn | None = None
    """`groups` and `time` are by drawn row, for the page's filters."""
    key: str = ""
    keys: IntArray | list[str] | None = None
    parameters: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    eps: float | None = None
    curve: KDistanceCurve | None = None
    reachability: tuple[FloatArray, IntArray] | None = None
    """The reachabilities and cluster ids of the rows, in OPTICS order."""
    quality: Quality | None = None

    @property
    def first_step(self) -> int:
        """The index in `steps` that the sliders' initial positions select."""
        step = 0
        for slider in self.sliders:
            step = step * len(slider.labels) + slider.start
        return step

    @property
    def name_column(self) -> ReportColumn | None:
        """The clusters' names, which are the first text column, or None if they have none."""
        column = next((column for column in self.details if column.names is not None), None)
        return column if column and column.heading == "Name" else None

    def list_columns(self, layer: SceneLayer) -> list[ReportColumn]:
        """Return the columns of the cluster list for `layer`: texts, then counts, then other numbers."""
        texts = [column for column in self.details if column.names is not None]
        counts = [
            ReportColumn("Rows", layer.sizes, "count"),
            ReportColumn("Core rows", layer.cores, "count", listed=False),
        ]
        return texts + counts + [column for column in self.details if column.names is None]
