"""A clustering that is ready to be written."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dbscan_db.engine import ids
from dbscan_db.engine.ids import IdAssignment, Labels, count_roles
from dbscan_db.engine.kernels.jit import FloatArray, IntArray
from dbscan_db.postgis.read.snapshot import Snapshot
from dbscan_db.postgis.write.copy_in import InMemoryLabels, LabelRows, LabelsById
from dbscan_db.postgis.write.output import Output
from dbscan_db.result import Events

_MAX_DISTORTION_SAMPLES = 1000  # points at which the projection's distortion is measured


class Relabeling(NamedTuple):
    """The state that `match='location'` needs to renumber the clusters of a pending write."""

    cluster_ids: IntArray
    """The current id of each cluster, in order of smallest core key."""
    apply: Callable[[IdAssignment], PendingWrite]


class PendingWrite(NamedTuple):
    """A run's changed labels and statistics, before they are published."""

    strategy: str
    distance: str
    roles: Sequence[int]
    """The counts of core, border, noise and skipped rows."""
    clusters: int
    highest_id: int
    events: Events
    changes: LabelRows
    written: int
    labels: LabelsById = InMemoryLabels()
    """The labels of every row, changed or not."""
    cluster_ids: Sequence[int] | None = None
    """The clusters that `labels` covers, if not all."""
    relabeling: Relabeling | None = None
    """Set only for `match='location'`, since it keeps the earlier labels in memory."""

    @classmethod
    def from_labels(
        cls,
        labels: Labels,
        previous: Labels,
        numbering: IdAssignment,
        output: Output,
        strategy: str,
        distance: str,
    ) -> PendingWrite:
        """Create a pending write from the differences between `labels` and `previous`, which are in memory."""
        changes = ids.diff_labels(labels, previous, roles=output.has_roles)

        def apply_numbering(other: IdAssignment) -> PendingWrite:
            cluster = ids.replace_ids(labels.cluster, numbering.ids, other.ids)
            return cls.from_labels(
                labels._replace(cluster=cluster), previous, other, output, strategy, distance
            )

        return cls(
            strategy=strategy,
            distance=distance,
            roles=count_roles(labels.role),
            clusters=len(numbering.ids),
            highest_id=numbering.highest_id,
            events=numbering.events,
            changes=InMemoryLabels(changes),
            written=len(changes.ids),
            labels=InMemoryLabels(labels),
            relabeling=Relabeling(numbering.ids, apply_numbering) if output.match == "location" else None,
        )


def describe_distance(snapshot: Snapshot, axes: Sequence[FloatArray] = ()) -> str:
    """Describe the neighborhood and any distortion by the projection. Passing `axes` saves a query."""
    space, description = snapshot.source.space, snapshot.source.description
    crs = space.geometry.crs if space.geometry and not space.on_spheroid and not space.intersects else None
    if crs and crs.kind != "none" and space.eps != 0 and snapshot.row_count:
        x, y, *_ = axes or snapshot.sample.T
        step = len(x) // _MAX_DISTORTION_SAMPLES + 1
        distortion = crs.measure_distortion(x[::step], y[::step])
        if distortion > 0.01:
            return f"{description}; over this data, the map distorts distances by up to {distortion:.1%}"
    return description
