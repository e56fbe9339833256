"""Each feature as a workload of the suite `inputs`: the library call, and its usual alternative."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from hdbscan import HDBSCAN
from matplotlib.figure import Figure
from sklearn.cluster import OPTICS
from sklearn.metrics import silhouette_score
from sklearn.neighbors import NearestNeighbors

import dbscan_db
from benchmarks import data
from benchmarks.harness import Bench
from benchmarks.kinds import KINDS
from dbscan_db import jobs

BASE_OPTIONS = {"eps": "50m", "min_points": 10}
COLUMNS = (
    "timestamptz '2024-01-01' + random() * interval '365 days' AS at, random() * 2 AS mass, "
    "'g' || id % 4 AS team, ST_X(p) * {scale} AS a, ST_Y(p) * {scale} AS b, random() * 100 AS c"
)


class Peer(NamedTuple):
    """An alternative implementation, and its untimed setup."""

    name: str
    run: Callable[[Bench], object]
    """May leave tables named theirs and cores."""
    setup: Callable[[Bench], object] = lambda bench: None
    is_shared: bool = False
    """Whether several features are compared with it, so that it must run to completion."""


class Workload(NamedTuple):
    """A library call, its untimed setup, and the peer to compare it with."""

    run_library: Callable[[], object]
    setup: Callable[[], object]
    peer: Peer


class Case:
    """One kind of table at one size. Tables are created on first use."""

    def __init__(self, bench: Bench, kind: str, count: int) -> None:
        self.bench, self.count = bench, count
        self.generate_points, self.layout = KINDS[kind]
        # The peers have no spheroid, so they get degrees, which is faster than a correct distance would be.
        self.units_per_meter = 1 / 111_000 if "srid" in self.layout else 1
        self.exit_stack = ExitStack()
        self.directory = Path(self.exit_stack.enter_context(TemporaryDirectory()))
        self.peer_timings: dict[str, tuple[float, bool]] = {}

    def create_table(self, name: str, points: np.ndarray | None = None, **overrides: str) -> str:
        """Create table `name` with this case's layout and `overrides`, and return its name."""
        columns = ", ".join(
            filter(None, [COLUMNS.format(scale=1 / self.units_per_meter), self.layout.get("columns")])
        )
        points = self.generate_points(self.count) if points is None else points
        data.create_table(self.bench, name, points, **self.layout | {"columns": columns} | overrides)
        return name

    @cached_property
    def points(self) -> str:
        """The name of the table of points."""
        return self.create_table("t")

    @cached_property
    def shapes(self) -> str:
        """The name of a table of octagons, 8 to 24 m across."""
        kind = self.layout.get("column_type", f"geometry(Point, {data.SRID})").replace("Point", "Polygon")
        return self.create_table(
            "shapes", shape=f"ST_Buffer(p, {self.units_per_meter} * (4 + 8 * random()), 2)", column_type=kind
        )

    @cached_property
    def labels(self) -> str:
        """The name of a table of labels for `points`."""
        self.bench.execute("DROP TABLE IF EXISTS labels")
        dbscan_db.cluster(self.bench.url, self.points, into="labels", **BASE_OPTIONS)
        self.bench.execute("VACUUM ANALYZE labels")
        return "labels"

    @cached_property
    def clustered(self) -> str:
        """The name of a copy of `points` with a filled label column."""
        dbscan_db.cluster(self.bench.url, _copy_table(self.bench, "r", self.points), **BASE_OPTIONS)
        self.bench.execute("VACUUM ANALYZE r")
        return "r"

    def create_workload(
        self, verb: str, peer: Peer, *arguments: object, setup: object = None, **options: object
    ) -> Workload:
        """Return a workload that calls `verb`. The default `setup` drops the output tables."""
        call = partial(getattr(dbscan_db, verb), self.bench.url, *arguments, **options)
        drop_outputs = partial(self.bench.execute, "DROP TABLE IF EXISTS o, s")
        return Workload(call, setup or drop_outputs, peer)

    def create_cluster_workload(self, peer: Peer, **options: object) -> Workload:
        """Return a workload that clusters `points` into a new table."""
        return self.create_workload("cluster", peer, self.points, into="o", **options)

    def build_peer_query(
        self, table: str = "t", eps: float = 50, min_points: int = 10, over: str = ""
    ) -> str:
        """Return a query that labels `table` with ST_ClusterDBSCAN. `eps` is in meters."""
        label = f"ST_ClusterDBSCAN(geom::geometry, {eps * self.units_per_meter}, {min_points}) OVER ({over})"
        return f"SELECT id, {label} AS label FROM {table}"

    @property
    def default_peer(self) -> Peer:
        """The ST_ClusterDBSCAN peer for `BASE_OPTIONS`."""
        return create_sql_peer("ST_ClusterDBSCAN", self.build_peer_query())._replace(is_shared=True)


def create_sql_peer(name: str, select: str, *preceding_statements: str) -> Peer:
    """Return a peer that stores the rows of `select` in a new table."""
    return Peer(name, lambda bench: bench.execute(*preceding_statements, f"CREATE TABLE theirs AS {select}"))


def fetch_array(bench: Bench, *values: str, rows: str = "t") -> np.ndarray:
    """Fetch `values` as floats in the fastest way, so that a Python peer's time is almost all its own computation."""
    values = values or ("a", "b")
    packed = " || ".join(f"float8send({value})" for value in values)
    packed_rows = bench.conn.execute(
        f"SELECT string_agg({packed}, '') FROM {rows}".encode(), binary=True
    ).fetchall()
    return np.frombuffer(packed_rows[0][0] or b"", ">f8").astype(np.float64).reshape(-1, len(values))


def prepare_groups(case: Case) -> Workload:
    """Compare `group_by` with a partitioned window."""
    peer = create_sql_peer("ST_ClusterDBSCAN by partition", case.build_peer_query(over="PARTITION BY team"))
    return case.create_cluster_workload(peer, **BASE_OPTIONS, group_by="team")


def prepare_features(case: Case) -> Workload:
    """Compare clustering on three features with the package dbscan."""
    # It starts its threads on import, and they would not survive the fork of the peer's process.
    assert "dbscan" not in sys.modules, "Run this suite before the suite frames."
    peer = Peer(
        "the package dbscan",
        lambda bench: import_module("dbscan").DBSCAN(fetch_array(bench, "a", "b", "c"), 50, 10),
        lambda bench: import_module("dbscan"),
    )
    return case.create_workload(
        "cluster", peer, case.points, features="a,b,c", eps=50, min_points=10, dry_run=True
    )


def prepare_predicate(case: Case) -> Workload:
    """Compare `predicate` with a self-join that only stores the pairs."""
    within_eps = f"ST_DWithin(a.geom, b.geom, {10 * case.units_per_meter if 'geography' not in str(case.layout) else 10})"
    pairs = f"SELECT a.id AS seed, b.id FROM t a JOIN t b ON {within_eps} AND abs(a.c - b.c) < 20"
    peer = create_sql_peer("storing the pairs", pairs)
    return case.create_cluster_workload(peer, eps="10m", predicate="abs(a.c - b.c) < 20")


def prepare_shapes(case: Case, **options: object) -> Workload:
    """Compare clustering of polygons with ST_ClusterDBSCAN."""
    eps, min_points = (0, 2) if "intersects" in options else (20, 4)
    peer = create_sql_peer(f"ST_ClusterDBSCAN at {eps} m", case.build_peer_query("shapes", eps, min_points))
    return case.create_workload("cluster", peer, case.shapes, into="o", **options)


def prepare_hdbscan(case: Case) -> Workload:
    """Compare HDBSCAN* with the package hdbscan."""
    # This peer's min_samples leaves the row itself out.
    peer = Peer("the package hdbscan", lambda bench: HDBSCAN(25, min_samples=9).fit(fetch_array(bench)))
    return case.create_workload(
        "cluster", peer, case.points, method="hdbscan", min_points=10, min_cluster_size=25, dry_run=True
    )


def prepare_optics(case: Case) -> Workload:
    """Compare OPTICS with scikit-learn's."""
    peer = Peer(
        "scikit-learn's OPTICS", lambda bench: OPTICS(min_samples=10, max_eps=500).fit(fetch_array(bench))
    )
    return case.create_workload(
        "cluster", peer, case.points, method="optics", eps="500m", min_points=10, dry_run=True
    )


def prepare_summary(case: Case) -> Workload:
    """Compare `summary` with ST_ClusterDBSCAN and ST_ConcaveHull."""
    members = case.build_peer_query().replace("SELECT id", "SELECT geom::geometry")
    grouped = (
        f"SELECT label, count(*), ST_Collect(geom) AS rows FROM ({members}) m WHERE label >= 0 GROUP BY label"
    )
    select = f"SELECT label, count, ST_Centroid(rows), ST_ConcaveHull(rows, 0.3) FROM ({grouped}) g"
    return case.create_cluster_workload(
        create_sql_peer("ST_ClusterDBSCAN with ST_ConcaveHull", select), **BASE_OPTIONS, summary="s"
    )


def prepare_suggest(case: Case) -> Workload:
    """Compare `suggest` with scikit-learn's nearest neighbors."""

    def run_peer(bench: Bench) -> None:
        points = fetch_array(bench)
        NearestNeighbors(n_neighbors=10, n_jobs=-1).fit(points).kneighbors(points[:2000])

    return case.create_workload(
        "suggest", Peer("scikit-learn's neighbors", run_peer), case.points, min_points=10
    )


def prepare_quality(case: Case) -> Workload:
    """Compare `quality` with scikit-learn's silhouette score."""

    def run_peer(bench: Bench) -> None:
        rows = fetch_array(bench, "a", "b", "coalesce(cluster_id, 0)", rows="t JOIN labels USING (id)")
        rows[:2, 2] = -1, -2  # it fails on a single cluster
        silhouette_score(rows[:, :2], rows[:, 2], sample_size=min(10_000, len(rows)), random_state=0)

    return case.create_workload(
        "quality", Peer("scikit-learn's silhouette", run_peer), case.points, into=case.labels
    )


def prepare_predict(case: Case) -> Workload:
    """Compare `predict` with a nearest-core query."""
    points = case.generate_points(case.count)[::10]
    case.create_table(
        "new", points + np.random.default_rng(0).normal(0, 30 * case.units_per_meter, points.shape)
    )
    nearest = f"SELECT cluster_id FROM cores c WHERE ST_DWithin(c.geom, n.geom::geometry, {50 * case.units_per_meter})"
    peer = create_sql_peer(
        "a nearest-core query",
        f"SELECT n.id, ({nearest} ORDER BY c.geom <-> n.geom::geometry LIMIT 1) FROM new n",
        "CREATE TABLE cores AS SELECT geom::geometry, cluster_id FROM t JOIN labels USING (id) WHERE role = 'core'",
        "CREATE INDEX ON cores USING gist (geom)",
        "ANALYZE cores",
    )
    return case.create_workload("predict", peer, case.points, "new", into=case.labels, new_into="o")


def prepare_report(case: Case, extension: str) -> Workload:
    """Compare a report in the format of `extension` with a matplotlib scatter plot."""

    def run_peer(bench: Bench) -> None:
        x, y, label = fetch_array(
            bench, "a", "b", "coalesce(cluster_id, 0)", rows="t JOIN labels USING (id)"
        ).T
        figure = Figure((12, 9))
        figure.subplots().scatter(x, y, s=1, c=label % 20, cmap="tab20", linewidths=0)
        figure.savefig(case.directory / "theirs.png")

    file = case.directory / f"map.{extension}"
    scatter = Peer("a matplotlib scatter plot", run_peer, is_shared=True)
    return case.create_workload("report", scatter, case.points, file, into=case.labels, overwrite=True)


def prepare_new_column(case: Case) -> Workload:
    """Compare writing a label column with an UPDATE from ST_ClusterDBSCAN."""
    update = _build_update(case, "c", "cluster_id")
    peer = Peer(
        "UPDATE from ST_ClusterDBSCAN", lambda bench: bench.execute(update), partial(_copy_table, name="c")
    )
    return case.create_workload(
        "cluster", peer, "c", setup=partial(_copy_table, case.bench, "c", case.points), **BASE_OPTIONS
    )


def prepare_rerun(case: Case) -> Workload:
    """Compare a rerun on unchanged rows with an UPDATE that writes no row."""
    return case.create_workload("cluster", _create_rerun_peer(case), case.clustered, **BASE_OPTIONS)


def prepare_incremental(case: Case) -> Workload:
    """Compare an incremental run with a peer's rerun, after 1% of the rows have moved, or 100 if that is fewer."""
    jobs.add(case.bench.url, "moved", case.clustered, incremental=True, overwrite=True, **BASE_OPTIONS)
    jobs.run(case.bench.url, "moved")
    case.bench.execute("VACUUM ANALYZE")
    shift = f"{case.units_per_meter} * (200 * random() - 100)"
    sample_query = f"SELECT id FROM r ORDER BY random() LIMIT {min(case.count // 100, 100)}"
    move = f"UPDATE r SET geom = ST_Translate(geom::geometry, {shift}, {shift}) WHERE id IN ({sample_query})"
    case.exit_stack.callback(jobs.remove, case.bench.url, "moved")
    run = partial(jobs.run, case.bench.url, "moved")
    return Workload(run, partial(case.bench.execute, move), _create_rerun_peer(case))


def _create_rerun_peer(case: Case) -> Peer:
    """Return the peer's rerun in its best case: it compares every label, and writes none."""
    update = f"{_build_update(case, case.points, 'c')} AND p.label < 0 * t.c"
    return Peer("that UPDATE with no row to write", lambda bench: bench.execute(update), is_shared=True)


def _build_update(case: Case, table: str, column: str) -> str:
    return f"UPDATE {table} SET {column} = p.label FROM ({case.build_peer_query(table)}) p WHERE p.id = {table}.id"


def _copy_table(bench: Bench, name: str, table: str = "t") -> str:
    bench.execute(
        f"DROP TABLE IF EXISTS {name}",
        f"CREATE TABLE {name} AS SELECT *, NULL::int8 AS cluster_id FROM {table}",
        f"ALTER TABLE {name} ADD PRIMARY KEY (id)",
        f"CREATE INDEX ON {name} USING gist (geom)",
        f"VACUUM ANALYZE {name}",
    )
    return name


FEATURES: dict[str, Callable[[Case], Workload]] = {
    "new table": lambda case: case.create_cluster_workload(case.default_peer, **BASE_OPTIONS),
    "under --memory": lambda case: case.create_cluster_workload(
        case.default_peer, **BASE_OPTIONS, memory="300MB"
    ),
    "time": lambda case: case.create_cluster_workload(
        case.default_peer, **BASE_OPTIONS, time="at", time_eps="90d"
    ),
    "weights": lambda case: case.create_cluster_workload(
        case.default_peer, eps="50m", weight="mass", min_weight=10
    ),
    "groups": prepare_groups,
    "features": prepare_features,
    "predicate": prepare_predicate,
    "intersects": partial(prepare_shapes, intersects=True),
    "shapes within eps": partial(prepare_shapes, eps="20m"),
    "HDBSCAN*": prepare_hdbscan,
    "OPTICS": prepare_optics,
    "summary": prepare_summary,
    "suggest": prepare_suggest,
    "quality": prepare_quality,
    "predict": prepare_predict,
    "HTML report": partial(prepare_report, extension="html"),
    "PNG report": partial(prepare_report, extension="png"),
    "new column": prepare_new_column,
    "rerun": prepare_rerun,
    "incremental": prepare_incremental,
}
