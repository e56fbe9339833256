"""The keyword options of the public verbs, for type checkers and editors. Written by `make generated`."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict

lazy from dbscan_db.options.arguments import ColumnLike, SqlLike, TableLike


class ReadKeywords(TypedDict, total=False):
    """Options for reading a file."""

    x: ColumnLike | None
    """The column of longitudes or eastings."""
    y: ColumnLike | None
    """The column of latitudes or northings."""
    z: ColumnLike | None
    """A column of heights, for 3D points."""
    latlon: ColumnLike | None
    """A column of coordinate pairs such as (47.37, 8.54)."""
    srid: int | None
    """The EPSG code of the file's coordinates; 0 is plain x, y."""
    crs: Any | None
    """The coordinate system, if it has no EPSG code: WKT or PROJ text."""
    skip_invalid: bool | None
    """Skip the rows whose coordinates are impossible."""
    layer: str | None
    """Which layer or sheet, or which file of an archive."""
    encoding: str | None
    """The text encoding, such as cp1250 or shift_jis."""
    header: int | None
    """The line that names the columns."""
    quotes: Literal["enclose", "text"] | None
    """Whether quotation marks enclose values, or are text."""
    decimal: Literal["point", "comma"] | None
    """How to read 1,234."""
    dates: Literal["dmy", "mdy"] | None
    """How to read 01/02/2024."""
    text: ColumnLike | Sequence[ColumnLike] | None
    """Columns to keep as text."""


class RowKeywords(ReadKeywords, total=False):
    """Options that select rows and measure distances."""

    geom: ColumnLike | None
    """The geometry column, if there are several."""
    key: ColumnLike | Sequence[ColumnLike] | None
    """The unique key; by default the primary key."""
    where: SqlLike | None
    """Cluster only the rows that pass this filter."""
    group_by: ColumnLike | Sequence[ColumnLike] | None
    """Cluster each value of these columns apart."""
    three_d: bool | None
    """Measure in x, y and z."""
    features: ColumnLike | Sequence[ColumnLike] | None
    """Numeric columns in place of a geometry."""
    standardize: bool | None
    """Scale each feature to mean 0 and deviation 1."""
    metric: str | None
    """euclidean, manhattan, chebyshev, minkowski:P, or cosine for `features`."""
    workers: int | None
    """Threads and reading connections; at most 4 by default."""
    timeout: str | timedelta | None
    """Give up after this long, changing nothing: 90s, 1h."""
    memory: str | None
    """The most to use, such as 1GB; by default, what is available."""


class SuggestKeywords(RowKeywords, total=False):
    """Options of `suggest`."""

    min_points: int | None
    """Rows in a core's neighborhood, itself included: 4 by default, 2 with `intersects`, and
    `min_cluster_size` with hdbscan."""


class SweepKeywords(RowKeywords, total=False):
    """Options of `sweep`."""

    intersects: bool | None
    """Shapes that intersect are neighbors."""
    predicate: SqlLike | None
    """A condition on rows a and b; it must hold both ways."""
    time: ColumnLike | None
    """A date or timestamp column, or its parts: DATE,TIME or YEAR,MONTH,DAY[,HOUR,MINUTE]."""
    time_eps: str | timedelta | None
    """How far apart in time neighbors may be: 10min, 3d."""
    weight: ColumnLike | None
    """A numeric column to sum over the neighborhood."""
    min_weight: float | None
    """The summed weight that makes a core."""
    min_area: str | float | None
    """The summed area that makes a core: 500m2, 2ha, 1km2."""
    no_borders: bool | None
    """Leave border rows as noise (DBSCAN*)."""
    min_cluster_size: int | None
    """Smaller clusters become noise; for hdbscan, 5 by default."""


class LabelKeywords(SuggestKeywords, SweepKeywords, total=False):
    """Options of `labels`."""

    eps: str | float | None
    """The distance: 150m, 2km, 500ft, 1mi, or 150map for map units."""
    max_width: str | float | None
    """Cluster wider clusters again, at a smaller eps, until they fit."""
    accuracy: ColumnLike | None
    """Each point's 68% error radius in meters; gives each label a confidence."""
    simulations: int | None
    """The trials behind the confidence: 100 by default."""
    seed: int | None
    """The seed of those trials: 1 by default."""
    method: Literal["dbscan", "hdbscan", "optics", "predecon", "stays"] | None
    """One of dbscan, hdbscan, optics, predecon, stays."""
    selection: Literal["mass", "leaf"] | None
    """For hdbscan: take the clusters that last longest (mass) or the innermost (leaf)."""
    merge_within: str | float | None
    """For hdbscan: keep together the clusters that are linked within this distance."""
    allow_single: bool | None
    """For hdbscan: let the whole table, or group, be one cluster."""
    xi: float | None
    """For optics: the steepness that bounds a cluster; 0.05 by default."""
    variance: float | None
    """For predecon: a row prefers a feature if its neighbors' mean squared distance along it is at most
    this."""
    preference: float | None
    """For predecon: how many times a preferred feature counts in a squared distance."""
    max_preferred: int | None
    """For predecon: the most features that a core prefers; by default, all."""
    min_duration: str | timedelta | None
    """For stays: the least time that a stay lasts, such as 10min."""
    max_outliers: int | None
    """For stays: how many fixes in a row may lie outside eps without ending a stay. They are noise."""
    gap_eps: str | float | None
    """For stays: a larger eps for the fixes at both ends of a silence of at least the minimum duration."""
    column: str | None
    """The label column: cluster_id by default."""
    role_column: str | None
    """Also write core, border, noise or skipped here."""
    confidence_column: str | None
    """With `accuracy`, its column: confidence by default."""
    strength_column: str | None
    """For hdbscan: also write membership strength here."""
    ordering_column: str | None
    """For optics: also write the cluster order here."""
    reachability_column: str | None
    """For optics: also write the reachability here."""


class StoredKeywords(LabelKeywords, total=False):
    """Options that identify a stored clustering."""

    into: TableLike | None
    """Write key, cluster_id and role to this table instead."""
    strategy: Literal["auto", "index", "block"] | None
    """auto, index or block."""


class ClusterKeywords(TypedDict, total=False):
    """Options of `cluster`."""

    geom: ColumnLike | None
    """The geometry column, if there are several."""
    key: ColumnLike | Sequence[ColumnLike] | None
    """The unique key; by default the primary key."""
    where: SqlLike | None
    """Cluster only the rows that pass this filter."""
    group_by: ColumnLike | Sequence[ColumnLike] | None
    """Cluster each value of these columns apart."""
    skip_invalid: bool | None
    """Skip and count rows with impossible coordinates, such as latitude 91."""
    eps: str | float | None
    """The distance: 150m, 2km, 500ft, 1mi, or 150map for map units."""
    intersects: bool | None
    """Shapes that intersect are neighbors."""
    predicate: SqlLike | None
    """A condition on rows a and b; it must hold both ways."""
    time: ColumnLike | None
    """A date or timestamp column, or its parts: DATE,TIME or YEAR,MONTH,DAY[,HOUR,MINUTE]."""
    time_eps: str | timedelta | None
    """How far apart in time neighbors may be: 10min, 3d."""
    three_d: bool | None
    """Measure in x, y and z."""
    features: ColumnLike | Sequence[ColumnLike] | None
    """Numeric columns in place of a geometry."""
    standardize: bool | None
    """Scale each feature to mean 0 and deviation 1."""
    metric: str | None
    """euclidean, manhattan, chebyshev, minkowski:P, or cosine for `features`."""
    min_points: int | None
    """Rows in a core's neighborhood, itself included: 4 by default, 2 with `intersects`, and
    `min_cluster_size` with hdbscan."""
    weight: ColumnLike | None
    """A numeric column to sum over the neighborhood."""
    min_weight: float | None
    """The summed weight that makes a core."""
    min_area: str | float | None
    """The summed area that makes a core: 500m2, 2ha, 1km2."""
    no_borders: bool | None
    """Leave border rows as noise (DBSCAN*)."""
    min_cluster_size: int | None
    """Smaller clusters become noise; for hdbscan, 5 by default."""
    max_width: str | float | None
    """Cluster wider clusters again, at a smaller eps, until they fit."""
    accuracy: ColumnLike | None
    """Each point's 68% error radius in meters; gives each label a confidence."""
    simulations: int | None
    """The trials behind the confidence: 100 by default."""
    seed: int | None
    """The seed of those trials: 1 by default."""
    method: Literal["dbscan", "hdbscan", "optics", "predecon", "stays"] | None
    """One of dbscan, hdbscan, optics, predecon, stays."""
    selection: Literal["mass", "leaf"] | None
    """For hdbscan: take the clusters that last longest (mass) or the innermost (leaf)."""
    merge_within: str | float | None
    """For hdbscan: keep together the clusters that are linked within this distance."""
    allow_single: bool | None
    """For hdbscan: let the whole table, or group, be one cluster."""
    xi: float | None
    """For optics: the steepness that bounds a cluster; 0.05 by default."""
    variance: float | None
    """For predecon: a row prefers a feature if its neighbors' mean squared distance along it is at most
    this."""
    preference: float | None
    """For predecon: how many times a preferred feature counts in a squared distance."""
    max_preferred: int | None
    """For predecon: the most features that a core prefers; by default, all."""
    min_duration: str | timedelta | None
    """For stays: the least time that a stay lasts, such as 10min."""
    max_outliers: int | None
    """For stays: how many fixes in a row may lie outside eps without ending a stay. They are noise."""
    gap_eps: str | float | None
    """For stays: a larger eps for the fixes at both ends of a silence of at least the minimum duration."""
    column: str | None
    """The label column: cluster_id by default."""
    into: TableLike | None
    """Write key, cluster_id and role to this table instead."""
    role_column: str | None
    """Also write core, border, noise or skipped here."""
    summary: TableLike | None
    """Also write a table with a row for each cluster."""
    aggregate: str | Sequence[str] | Mapping[str, SqlLike] | None
    """Add a column to the summary, such as pop=sum(pop). Repeat it, or join several with semicolons."""
    overwrite: bool | None
    """Replace data that is not this clustering's own."""
    fire_triggers: bool | None
    """Let a first write to a column fire the table's triggers."""
    dry_run: bool | None
    """Say what would change, and change nothing."""
    match: Literal["rows", "location"] | None
    """How a cluster finds its earlier id: by shared rows, or by location in the summary. Later runs
    remember it."""
    confidence_column: str | None
    """With `accuracy`, its column: confidence by default."""
    strength_column: str | None
    """For hdbscan: also write membership strength here."""
    ordering_column: str | None
    """For optics: also write the cluster order here."""
    reachability_column: str | None
    """For optics: also write the reachability here."""
    strategy: Literal["auto", "index", "block"] | None
    """auto, index or block."""
    workers: int | None
    """Threads and reading connections; at most 4 by default."""
    timeout: str | timedelta | None
    """Give up after this long, changing nothing: 90s, 1h."""
    memory: str | None
    """The most to use, such as 1GB; by default, what is available."""
    scheduler: Any | None
    """Run the tiles on this Dask scheduler's workers."""


class HotSpotKeywords(ReadKeywords, total=False):
    """Options of `hotspots`."""

    geom: ColumnLike | None
    """The geometry column, if there are several."""
    key: ColumnLike | Sequence[ColumnLike] | None
    """The unique key; by default the primary key."""
    where: SqlLike | None
    """Cluster only the rows that pass this filter."""
    group_by: ColumnLike | Sequence[ColumnLike] | None
    """Cluster each value of these columns apart."""
    eps: str | float | None
    """The distance: 150m, 2km, 500ft, 1mi, or 150map for map units."""
    min_points: int | None
    """Rows within eps of a core in one period, itself included: 4 by default."""
    weight: ColumnLike | None
    """A numeric column to sum over the neighborhood."""
    min_weight: float | None
    """The summed weight that makes a core."""
    min_cluster_size: int | None
    """Smaller clusters are no hot spots."""
    max_width: str | float | None
    """Cluster wider clusters again, at a smaller eps, until they fit."""
    time: ColumnLike | None
    """The date or timestamp column that puts each row in a period."""
    period: str | timedelta | None
    """Cluster each day, week, month, quarter or year apart, or each span such as 28d."""
    timezone: str | None
    """Where days begin for times with a zone; by default, in the session's or the column's."""
    change: Literal["rate", "share"] | None
    """What a status compares: the rate of rows, or their share of all rows of the period and group."""
    simulations: int | None
    """Compute p-values from this many trials, such as 999."""
    baseline: Any | None
    """Where rows are expected: history (the default with `period`), uniform, or polygons, lines or points."""
    controls: Any | None
    """A sample of points from the population, to pool with the rows and relabel."""
    seed: int | None
    """The seed of the simulations: 1 by default."""
    into: TableLike | None
    """The table to write, with a row for each hot spot and period."""
    aggregate: str | Sequence[str] | Mapping[str, SqlLike] | None
    """With `into`, add a column such as pop=sum(pop). Repeat it, or join several with semicolons."""
    overwrite: bool | None
    """Replace data that is not this clustering's own."""
    dry_run: bool | None
    """Say what would change, and change nothing."""
    workers: int | None
    """Threads and reading connections; at most 4 by default."""
    timeout: str | timedelta | None
    """Give up after this long, changing nothing: 90s, 1h."""
    memory: str | None
    """The most to use, such as 1GB; by default, what is available."""
