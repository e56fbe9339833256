"""Stays in GPS tracks: periods in which a track remains within eps of one fix for a minimum duration."""

from dataclasses import dataclass
from datetime import timedelta
from typing import ClassVar

lazy import numpy as np

from dbscan_db import units
from dbscan_db.engine.methods import Method
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError
from dbscan_db.options import declare_option
lazy from dbscan_db.engine.kernels import tracks
lazy from dbscan_db.engine.kernels.distance import DistanceBounds
lazy from dbscan_db.engine.neighborhoods import Neighborhood
lazy from dbscan_db.engine.partition import Partition
lazy from dbscan_db.engine.problem import Problem

_MICROSECOND = timedelta(microseconds=1)


@dataclass(frozen=True)
class Stays(Method):
    """Stay detection, in which each group is one track."""

    name = "stays"
    title = "Stays"
    unsupported_options: ClassVar = {
        **dict.fromkeys(("intersects", "predicate"), "follows a track by distance alone"),
        **dict.fromkeys(("weight", "min_area"), "goes by duration, not density"),
        "min_points": "goes by duration, and takes `min_cluster_size` for the fewest fixes",
        "no_borders": "has no border rows",
    }
    density_option = "min_duration"

    min_duration: str | None = declare_option(str, "T", "The least time that a stay lasts, such as 10min.")
    max_outliers: int = declare_option(
        int,
        "N",
        "How many fixes in a row may lie outside eps without ending a stay. They are noise.",
        1,
        least=0,
    )
    gap_eps: str | None = declare_option(
        str, "D", "A larger eps for the fixes at both ends of a silence of at least the minimum duration."
    )

    def __post_init__(self) -> None:
        if self.gap_eps is not None:
            units.parse_length("`gap_eps`", self.gap_eps)

    @property
    def duration(self) -> timedelta:
        """The parsed `min_duration`, or zero if it is not set."""
        return units.parse_duration("`min_duration`", self.min_duration or "0s")

    def check_request(self, request: Request) -> None:
        """Require `time` and `min_duration`, and reject a `time_eps` under which `gap_eps` could never apply."""
        if not request.neighborhood.time or not self.duration:
            raise InputError(
                "`method='stays'` needs a `time` column and a `min_duration` above 0, "
                "as in `time='seen_at'` `min_duration='10min'`."
            )
        time_span = request.neighborhood.time_span
        if self.gap_eps is not None and time_span is not None and time_span < self.duration:
            raise InputError(
                f"`gap_eps` applies to silences of at least `min_duration` {self.min_duration}, but `time_eps` "
                f"{request.neighborhood.time_eps} ends a stay at each of them; increase `time_eps`, or drop it."
            )

    def check_neighborhood(self, neighborhood: Neighborhood) -> None:
        """Also reject a `gap_eps` below eps."""
        super().check_neighborhood(neighborhood)
        if self._convert_gap_eps(neighborhood) < neighborhood.max_distance:
            raise InputError(
                f"`gap_eps` {self.gap_eps} is smaller than `eps`; give a larger distance, or drop `gap_eps`."
            )

    def _convert_gap_eps(self, neighborhood: Neighborhood) -> float:
        """Return `gap_eps` in the unit of eps, or eps if it was not given."""
        return (
            neighborhood.max_distance
            if self.gap_eps is None
            else neighborhood.convert_length("`gap_eps`", self.gap_eps)
        )

    @property
    def expects_single_cluster(self) -> bool:
        """True, since a whole track may be one stay."""
        return True

    @property
    def hint(self) -> str:
        """The advice to set `gap_eps`, unless it is set."""
        if self.gap_eps is not None:
            return ""
        return "If the device stops recording while it is still, add `gap_eps`: how far it may move before the next fix."

    def get_default_min_points(self, request: Request) -> int:
        """Return 2, the fewest fixes that span a duration."""
        return 2

    def estimate_bytes_per_row(self, neighborhood: Neighborhood) -> int:
        """Return the peak memory per row, including the sorted copy of the fixes."""
        return 130 + 32 * neighborhood.dimensions

    def find_partition(self, problem: Problem, request: Request) -> Partition:
        """Sort the fixes by track and time, and label each stay as a cluster."""
        rows, neighborhood = problem.rows, problem.neighborhood
        assert rows.time is not None
        group = np.zeros_like(rows.time) if rows.group is None else rows.group
        order = np.lexsort((rows.time, group))
        time, same_track = rows.time[order], np.diff(group[order]) == 0
        gap = np.diff(time)
        if (tied := same_track & (gap == 0)).any():  # simultaneous fixes are ordered by their coordinates
            tied_indices = np.flatnonzero(np.r_[tied, False] | np.r_[False, tied])
            order[tied_indices] = order[tied_indices][
                np.lexsort(
                    [sort_key[order[tied_indices]] for sort_key in (*rows.axes[::-1], rows.time, group)]
                )
            ]
        follows = (
            same_track
            if neighborhood.time_span is None
            else same_track & (gap <= neighborhood.time_span // _MICROSECOND)
        )
        points = np.column_stack([axis[order] for axis in neighborhood.get_coordinates(rows)])
        duration = self.duration // _MICROSECOND
        is_silence = follows & (gap >= duration)
        rule = tracks.StayRule(
            DistanceBounds(
                *neighborhood.radius_bounds,
                neighborhood.minkowski_power,
                neighborhood.dimensions,
                np.empty(0),
            ),
            DistanceBounds(
                *neighborhood.replace_eps(self._convert_gap_eps(neighborhood)).radius_bounds,
                neighborhood.minkowski_power,
                neighborhood.dimensions,
                np.empty(0),
            ),
            duration,
            self.max_outliers,
        )
        fixes = tracks.Tracks(
            points, time, np.r_[False, follows], np.r_[False, is_silence] | np.r_[is_silence, False]
        )
        cluster = np.empty_like(order)
        cluster[order] = tracks.find_stays(fixes, rule, problem.threads)
        return Partition(cluster >= 0, cluster)


METHOD = Stays
