"""Each method on tables. Their definitions are tested in tests/engine."""

import json
import math
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from oracle import METRIC_SRID, fill_table, make_square, read_column
from samples import generate_blobs, label_points, normalize_labels

import dbscan_db
from dbscan_db import InputError
from dbscan_db.engine import memory

HDBSCAN_OPTIONS = {"method": "hdbscan"}
OPTICS_OPTIONS = {"method": "optics", "eps": 1000}
HIERARCHICAL_METHODS = pytest.mark.parametrize(
    "method", [HDBSCAN_OPTIONS, OPTICS_OPTIONS], ids=["hdbscan", "optics"]
)


def cluster_into_table(conn, **options):
    """Cluster t into a table and return its label and measure columns in key order. NULL is NaN; noise is -1."""
    conn.execute("DROP TABLE IF EXISTS labels")
    dbscan_db.cluster(conn, "t", into="labels", **options)
    rows = conn.execute("SELECT * FROM labels ORDER BY id").fetchall()
    assert all((role == "core") == (label is not None) for _, label, role, *_ in rows)
    return np.array([(label or -1, *measures) for _, label, _, *measures in rows], float).T


def cluster_points(conn, points, srid=METRIC_SRID, **options):
    fill_table(conn, list(map(tuple, points)), srid)
    return cluster_into_table(conn, **options)


@HIERARCHICAL_METHODS
@pytest.mark.parametrize("scale", [2.0**-400, 2.0**400])
def test_extreme_feature_scale_does_not_change_labels(conn, method, scale):
    x, y = generate_blobs(4).T
    actual = []
    for factor in (1, scale):
        fill_table(conn, [None] * len(x), a=("float8", x * factor), b=("float8", y * factor))
        options = method | ({"eps": 1000 * factor} if "eps" in method else {})
        actual.append(cluster_into_table(conn, features="a,b", metric="minkowski:16", **options)[:2])
    assert actual[0][0].max() > 1
    np.testing.assert_array_equal(*actual)


@HIERARCHICAL_METHODS
@pytest.mark.parametrize("count", [0, 1, 3])
def test_too_few_rows_are_noise(conn, method, count):
    fill_table(conn, [*range(count), None])
    result = dbscan_db.cluster(conn, "t", into="labels", **method)
    assert (result.clusters, result.noise, result.skipped) == (0, count, 1)


@HIERARCHICAL_METHODS
@pytest.mark.parametrize("dims", [1, 3, 6])
def test_features_and_three_d_match_frame_labels(conn, method, dims):
    points = generate_blobs(5, dims=dims)
    columns = {f"f{k}": ("float8", axis) for k, axis in enumerate(points.T)}
    fill_table(conn, [tuple(point) if dims == 3 else None for point in points], **columns)
    labels, *_ = actual = cluster_into_table(conn, features=list(columns), **method)
    expected = dbscan_db.labels(points, **method).cluster_id.fillna(-1)
    assert normalize_labels(labels) == normalize_labels(expected)
    if dims == 3:
        np.testing.assert_array_equal(cluster_into_table(conn, three_d=True, **method), actual)


@pytest.mark.parametrize("method", [HDBSCAN_OPTIONS, {"method": "optics", "eps": "50km", "xi": 0.7}])
@pytest.mark.parametrize("kind", ["geometry", "geography"])
def test_clusters_cross_the_antimeridian(conn, method, kind):
    blob_indices = np.arange(80) % 2
    points = np.array([(180, -17), (170, -17)])[blob_indices] + np.random.default_rng(0).uniform(
        -0.02, 0.02, (80, 2)
    )
    fill_table(conn, [((x + 180) % 360 - 180, y) for x, y in points], 4326, kind=kind)
    labels, *_ = cluster_into_table(conn, min_cluster_size=30, **method)
    assert normalize_labels(labels) == blob_indices.tolist()


@pytest.mark.parametrize(("degrees", "error"), [(1e-4, 1e-8), (0.1, 1e-8), (9, 2e-5), (60, 2e-3)])
@pytest.mark.parametrize("srid", [4326, 3857])
def test_reachability_is_in_meters_on_the_ground(conn, degrees, error, srid):
    fill_table(conn, [(10, 5), (10 + degrees / 2, 5 + degrees)], 4326)
    (meters,) = conn.execute("SELECT max(ST_Distance(a.geom::geography, b.geom)) FROM t a, t b").fetchone()
    conn.execute(f"UPDATE t SET geom = ST_Transform(geom, {srid})")
    for eps, expected in [(meters * (1 + error), meters), (meters * (1 - error), math.nan), (1e9, meters)]:
        *_, reachability = cluster_into_table(conn, method="optics", eps=f"{eps}m", min_points=2)
        np.testing.assert_allclose(reachability, [math.nan, expected], rtol=error)


@pytest.mark.parametrize(
    ("eps", "expected"), [("100", 10), ("100map", 10), ("100m", 3.048006), ("1mi", 3.048006)]
)
def test_reachability_on_a_map_in_feet_is_in_the_unit_of_eps(conn, eps, expected):
    *_, reachability = cluster_points(
        conn, [(1e6, 2e5), (1e6, 2e5 + 10)], 2263, method="optics", eps=eps, min_points=2
    )
    assert reachability[1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("method", "names"), [(HDBSCAN_OPTIONS, ["strength"]), (OPTICS_OPTIONS, ["ordering", "reachability"])]
)
@pytest.mark.parametrize("key", ["int", "text"])
def test_measures_go_to_columns_and_a_rerun_writes_nothing(conn, method, names, key):
    fill_table(conn, [*map(tuple, generate_blobs(6)), None])
    conn.execute(f"ALTER TABLE t ALTER id TYPE {key}")
    expected = cluster_into_table(conn, **method)
    assert dbscan_db.cluster(conn, "t", into="labels", **method).written == 0
    options = method | {f"{name}_column": f"my_{name}" for name in names}
    dbscan_db.cluster(conn, "t", **options)
    assert [label or -1 for label in read_column(conn)] == expected[0].tolist()
    for name, values in zip(names, expected[1:], strict=True):
        assert read_column(conn, f"my_{name}") == [None if math.isnan(value) else value for value in values]
    assert dbscan_db.cluster(conn, "t", **options).written == 0

    conn.execute("UPDATE t SET geom = NULL WHERE id::int = 7")
    dbscan_db.cluster(conn, "t", **options)
    assert conn.execute(f"SELECT cluster_id, my_{names[0]} FROM t WHERE id::int = 7").fetchone() == (
        None,
        None,
    )


@HIERARCHICAL_METHODS
def test_rerun_with_other_method_replaces_output(conn, method):
    labels, *_ = cluster_points(conn, generate_blobs(6), **method)
    dbscan_db.cluster(conn, "t", eps=2, summary="s")
    result = dbscan_db.cluster(conn, "t", summary="s", **method)
    assert normalize_labels([label or -1 for label in read_column(conn)]) == normalize_labels(labels)
    assert conn.execute("SELECT count(*) FROM s").fetchone() == (result.clusters,)


def test_cli_runs_hdbscan(conn, cli):
    labels, _ = cluster_points(conn, generate_blobs(7), **HDBSCAN_OPTIONS, min_cluster_size=15)
    process = cli(
        "cluster", "t", "--method", "hdbscan", "--min-cluster-size", 15, "--strength-column", "s", "--json"
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["clusters"] == labels.max()
    assert max(read_column(conn, "s")) == 1


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (HDBSCAN_OPTIONS | {"merge_within": "far"}, "`merge_within` cannot be"),
        (HDBSCAN_OPTIONS | {"geom": "lonlat", "merge_within": "1deg"}, "give `merge_within` in m"),
        (HDBSCAN_OPTIONS | {"features": "id", "geom": None, "merge_within": "1m"}, "bare number"),
        ({"eps": 1, "geom": "shape", "max_width": 5}, "single points"),
        ({"eps": 1, "geom": "shape", "accuracy": "id"}, "single points"),
        ({"eps": 1, "accuracy": "shape"}, "numeric"),
        ({"eps": 1, "accuracy": "below"}, "negative accuracy"),
        (OPTICS_OPTIONS | {"selection": "leaf"}, "add `method='hdbscan'`"),
        ({"method": "optics"}, "add `eps`"),
        (HDBSCAN_OPTIONS | {"xi": 0.1}, "add `method='optics'`"),
        (OPTICS_OPTIONS | {"xi": 1}, "between 0 and 1"),
        (OPTICS_OPTIONS | {"strength_column": "s"}, "Only hdbscan"),
        ({"eps": 5, "ordering_column": "o"}, "Only optics"),
        (HDBSCAN_OPTIONS | {"into": "u", "strength_column": "s"}, "makes all its own columns"),
        (OPTICS_OPTIONS | {"ordering_column": "o", "reachability_column": "o"}, "the same column"),
        (HDBSCAN_OPTIONS | {"intersects": True}, "drop `intersects`"),
        (OPTICS_OPTIONS | {"predicate": "true"}, "drop `predicate`"),
        (HDBSCAN_OPTIONS | {"weight": "id", "min_weight": 2}, "drop `weight`"),
        (OPTICS_OPTIONS | {"no_borders": True}, "drop `no_borders`"),
        (OPTICS_OPTIONS | {"strategy": "index"}, "drop `strategy`"),
        (HDBSCAN_OPTIONS | {"scheduler": "local"}, "drop `scheduler`"),
        (HDBSCAN_OPTIONS | {"min_cluster_size": 1}, "`min_cluster_size=2` or more"),
        (HDBSCAN_OPTIONS | {"geom": "shape"}, "single points"),
        (OPTICS_OPTIONS | {"geom": "shape"}, "single points"),
        (HDBSCAN_OPTIONS | {"geom": "lonlat", "metric": "manhattan"}, "in a plane"),
        (HDBSCAN_OPTIONS | {"geom": "lonlat", "three_d": True}, "in one unit"),
    ],
)
def test_invalid_method_options_are_rejected(conn, options, pattern):
    fill_table(
        conn,
        [0],
        below=("int", [-1]),
        shape=("geometry", [make_square(0, 0)]),
        lonlat=("geography", ["POINT(0 0)"]),
    )
    with pytest.raises(InputError, match=pattern):
        dbscan_db.cluster(conn, "t", **{"geom": "geom"} | options)


def test_hdbscan_accepts_point_on_surface_view(conn):
    points = generate_blobs(8)
    fill_table(conn, [make_square(x - 0.5, y - 0.5) for x, y in points], table="shapes")
    conn.execute("CREATE VIEW t AS SELECT id, ST_PointOnSurface(geom) AS geom FROM shapes")
    labels, _ = cluster_into_table(conn, key="id", **HDBSCAN_OPTIONS)
    assert normalize_labels(labels) == normalize_labels(label_points(points, **HDBSCAN_OPTIONS).cluster_id)


@HIERARCHICAL_METHODS
@pytest.mark.parametrize("dims", [2, 20])
def test_peak_memory_is_within_estimate(conn, method, dims, monkeypatch):
    names = [f"f{k}" for k in range(dims)]
    values = ", ".join(f"sin(id * {1 + k % 2}) AS {name}" for k, name in enumerate(names))
    conn.execute(f"CREATE TABLE t AS SELECT id, {values} FROM generate_series(1, 50000) id")
    options, estimates = method | {"key": "id", "features": names, "into": "labels"}, []
    dbscan_db.cluster(conn, "t", **options)  # loads the compiled code
    monkeypatch.setattr(
        memory,
        "require_memory",
        lambda subject, required_bytes, budget_bytes: estimates.append(required_bytes),
    )
    tracemalloc.start()
    try:
        dbscan_db.cluster(conn, "t", **options)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert estimates[0] / 3 < peak < estimates[0]


@pytest.mark.real_data
@pytest.mark.parametrize("method", [HDBSCAN_OPTIONS, {"method": "optics", "eps": "500km"}])
def test_fiji_quakes_cluster_across_the_antimeridian(conn, shared_data, method):
    points = np.loadtxt(shared_data / "quakes_fiji.csv.gz", delimiter=",", skiprows=1, usecols=(1, 2))
    labels, *_ = cluster_points(conn, points, 4326, min_cluster_size=40, min_points=10, **method)
    assert (set(labels[points[:, 0] > 0]) & set(labels[points[:, 0] < 0])) - {-1}


@pytest.mark.parametrize("method", ["hdbscan", "optics"])
def test_measures_are_independent_of_key_type(conn, method):
    points = [(k * k % 23, k % 5) for k in range(60)] + [None, (900, 900)]
    fill_table(conn, points, name=("text", [f"{k:03}" for k in range(62)]))
    options = {"method": method, "eps": 9 if method == "optics" else None}
    for key in ("id", "name"):
        dbscan_db.cluster(conn, "t", key=key, into=f"by_{key}", **options)
    by_id, by_name = (conn.execute(f"TABLE by_{key} ORDER BY 1").fetchall() for key in ("id", "name"))
    assert [row[1:] for row in by_id] == [row[1:] for row in by_name]
    assert {row[-1] is None for row in by_name} == {True, False}


@pytest.mark.parametrize("output", [{}, {"into": "labels"}])
def test_hdbscan_predicts_within_each_group(conn, output):
    rng, blob_indices = np.random.default_rng(0), np.arange(160) % 4
    points = np.c_[blob_indices // 2 * 1000, 0 * blob_indices] + rng.normal(0, 10, (160, 2))
    fill_table(conn, list(map(tuple, points)), kind_of=("text", [str(k % 2) for k in blob_indices]))
    new = [(0, 0), (1000, 5), (0, 0), (0, 0), (0, 5000), None]
    fill_table(conn, new, table="new", kind_of=("text", [*"101", "other", *"11"]))
    dbscan_db.cluster(
        conn, "t", **HDBSCAN_OPTIONS, min_cluster_size=25, group_by="kind_of", where="id > 0", **output
    )
    if not output:
        with pytest.raises(InputError, match="give the same `where`"):
            dbscan_db.predict(conn, "t", "new")
    dbscan_db.predict(conn, "t", "new", where="id > 0", **output)
    assert read_column(conn, table="new") == [2, 3, 2, None, None, None]


IN_MEMORY_OPTIONS = {
    "stays": {"method": "stays", "eps": 4, "time": "at", "min_duration": "3min", "group_by": "who"},
    "predecon": {"method": "predecon", "features": "a,b", "eps": 3, "variance": 1.5, "preference": 5},
    "max_width": {"eps": 3, "max_width": 5},
    "accuracy": {"eps": 3, "accuracy": "radius", "simulations": 10},
    "optics": OPTICS_OPTIONS | {"group_by": "who"},
}


@pytest.fixture
def track_points(conn):
    """The same rows as a table and as columns."""
    points, row = generate_blobs(3), np.arange(200)
    columns = {"a": points[:, 0], "b": points[:, 1], "who": row % 2, "radius": np.where(row % 9, 0.5, np.nan)}
    columns["at"] = pd.to_datetime(row, unit="m")
    stored = {
        name: ("float8", [None if math.isnan(v) else v for v in columns[name]]) for name in [*columns][:4]
    }
    fill_table(conn, list(map(tuple, points)), at=("timestamp", columns["at"].to_pydatetime()), **stored)
    return points, columns


@pytest.mark.parametrize("name", IN_MEMORY_OPTIONS)
def test_a_table_gets_the_labels_of_a_frame_and_can_be_reopened(conn, track_points, name, tmp_path, caplog):
    options = IN_MEMORY_OPTIONS[name]
    frame = pd.DataFrame(track_points[1])
    expected = (
        dbscan_db.labels(frame, **options)
        if "features" in options
        else label_points(*track_points, **options)
    )
    result = dbscan_db.cluster(conn, "t", **options, summary=None if "features" in options else "s")
    assert result.clusters > 1
    assert "None" not in result.distance
    assert [label or -1 for label in read_column(conn)] == expected.cluster_id.fillna(-1).tolist()
    if "accuracy" in options:
        np.testing.assert_array_equal(np.array(read_column(conn, "confidence"), float), expected.confidence)
    assert dbscan_db.cluster(conn, "t", **options).written == 0
    dbscan_db.cluster(conn, "t", **options, into="labels")
    assert read_column(conn, "role", "labels") == expected.role.tolist()
    for output in ({}, {"into": "labels"}):
        dbscan_db.report(conn, "t", tmp_path / "page.html", overwrite=True, **output)
        dbscan_db.quality(conn, "t", **output)
    assert "have changed" not in caplog.text


@pytest.mark.parametrize("name", IN_MEMORY_OPTIONS)
def test_in_memory_options_reject_tiling(conn, track_points, name, monkeypatch):
    for option in ({"strategy": "index"}, {"scheduler": "local"}):
        with pytest.raises(InputError, match="one way to run"):
            dbscan_db.cluster(conn, "t", **IN_MEMORY_OPTIONS[name], **option)
    monkeypatch.setattr(memory, "get_memory_budget", lambda request: 1000)
    with pytest.raises(InputError, match=f"{name}.* holds all rows in memory"):
        dbscan_db.cluster(conn, "t", **IN_MEMORY_OPTIONS[name])


def test_predict_ignores_accuracy_and_rejects_max_width(conn, track_points):
    conn.execute("CREATE TABLE new AS SELECT id, geom FROM t; ALTER TABLE new ADD PRIMARY KEY (id)")
    dbscan_db.cluster(conn, "t", **IN_MEMORY_OPTIONS["accuracy"])
    dbscan_db.predict(conn, "t", "new")
    assert read_column(conn, table="new") == read_column(conn)
    dbscan_db.cluster(conn, "t", **IN_MEMORY_OPTIONS["max_width"])
    assert set(read_column(conn, "confidence")) == {None}
    with pytest.raises(InputError, match="made with `max_width`"):
        dbscan_db.predict(conn, "t", "new")


@pytest.mark.parametrize("name", ["stays", "max_width", "accuracy"])
def test_multipoints_of_one_point_are_points(conn, track_points, name):
    expected = label_points(*track_points, **IN_MEMORY_OPTIONS[name]).cluster_id.tolist()
    conn.execute("UPDATE t SET geom = ST_Multi(geom)")
    dbscan_db.cluster(conn, "t", **IN_MEMORY_OPTIONS[name])
    assert [label or -1 for label in read_column(conn)] == expected
