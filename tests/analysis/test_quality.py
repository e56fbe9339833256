"""The quality measures match a published example, scikit-learn, hdbscan and pyproj."""

import json
import random
from itertools import combinations

import numpy as np
import pyproj
import pytest
from hdbscan.validity import validity_index
from oracle import fill_table, make_square, read_column
from sklearn.metrics import silhouette_samples, silhouette_score

import dbscan_db
from dbscan_db.analysis import quality as quality_module


def generate_blobs(seed, count, size, side=60):
    rng = np.random.default_rng(seed)
    centers, spread = rng.uniform(0, side, (count, 2)), rng.uniform(0.3, 2, count)
    center_indices = rng.integers(count, size=count * size)
    return centers[center_indices] + rng.normal(size=(len(center_indices), 2)) * spread[center_indices, None]


def select_clustered(conn, points):
    labels = np.array([label or 0 for label in read_column(conn)])
    return points[labels > 0], labels[labels > 0]


def test_matches_published_example(conn, cli):
    rng = random.Random(42)
    gaussians = ((2, 2, 0.4), (7, 7, 0.5), (2, 7, 0.4))
    fill_table(conn, [(rng.gauss(x, s), rng.gauss(y, s)) for x, y, s in gaussians for _ in range(50)], 0)
    result = dbscan_db.cluster(conn, "t", eps=0.65, min_points=5)
    assert (result.clusters, result.noise) == (3, 0)
    quality = json.loads(cli("quality", "t", "--json").stdout)
    measures = [round(quality[name], 2) for name in ("silhouette", "intra_cluster", "inter_cluster")]
    assert measures == [0.84, 0.54, 5.76]
    assert "0.84" in cli("quality", "t").stdout


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize("min_points", [1, 5])
def test_silhouette_matches_scikit_learn(conn, metric, min_points):
    points = generate_blobs(min_points, 20, 40)
    fill_table(conn, [*map(tuple, points)])
    dbscan_db.cluster(conn, "t", eps=1, min_points=min_points, metric=metric)
    quality, (members, names) = dbscan_db.quality(conn, "t"), select_clustered(conn, points)
    assert quality.silhouette == pytest.approx(silhouette_score(members, names, metric=metric))
    assert (quality.rows, quality.clusters, quality.unit, quality.sampled) == (
        len(members),
        names.max(),
        "m",
        False,
    )

    order = {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf}[metric]
    centers = np.array([members[names == name].mean(axis=0) for name in range(1, names.max() + 1)])
    assert quality.intra_cluster == pytest.approx(
        np.linalg.norm(members - centers[names - 1], order, 1).mean()
    )
    gaps = [a - b for a, b in combinations(centers, 2)]
    assert quality.inter_cluster == pytest.approx(np.linalg.norm(gaps, order, 1).mean())


def test_a_sample_is_close_and_repeatable(conn, monkeypatch):
    fill_table(conn, [*map(tuple, generate_blobs(0, 40, 150, 150))])
    dbscan_db.cluster(conn, "t", eps=1, into="labels")
    exact = dbscan_db.quality(conn, "t", into="labels")
    limits = {
        "MAX_EXACT_ROWS": 1000,
        "MAX_SILHOUETTE_SEEDS": 1000,
        "MAX_SAMPLED_MEMBERS": 60,
        "MAX_CENTER_PAIRS": 1000,
        "MAX_DBCV_OPERATIONS": 1,
    }
    for name, value in limits.items():
        monkeypatch.setattr(quality_module, name, value)
    quality = dbscan_db.quality(conn, "t", into="labels")
    assert quality.sampled
    assert quality == dbscan_db.quality(conn, "t", into="labels")
    assert quality.silhouette == pytest.approx(exact.silhouette, abs=0.03)
    assert quality.inter_cluster == pytest.approx(exact.inter_cluster, rel=0.05)
    assert quality.dbcv != exact.dbcv == pytest.approx(quality.dbcv, abs=0.1)


def read_zero_based_labels(conn):
    return np.array([label or 0 for label in read_column(conn)]) - 1


@pytest.mark.parametrize(
    ("metric", "dimensions", "digits"),
    [("euclidean", 2, 9), ("euclidean", 2, 0), ("manhattan", 3, 9), ("chebyshev", 2, 9), ("euclidean", 1, 9)],
)
def test_dbcv_matches_hdbscan_package(conn, metric, dimensions, digits):
    points = np.c_[generate_blobs(0, 12, 60), generate_blobs(1, 12, 60, 2)][:, :dimensions].round(digits)
    names = dict(zip("abc", [("float8", axis.tolist()) for axis in points.T], strict=False))
    fill_table(conn, [0] * len(points), **names)
    eps = {1: 0.2, 2: 1.1, 3: 2.5}[dimensions]
    assert dbscan_db.cluster(conn, "t", eps=eps, features=[*names], metric=metric, min_points=3).noise
    expected = validity_index(points, read_zero_based_labels(conn), metric.replace("manhattan", "cityblock"))
    assert dbscan_db.quality(conn, "t").dbcv == pytest.approx(expected, abs=1e-6)


def test_dbcv_ranks_rings_above_halves_unlike_silhouette(conn):
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 600)
    points = np.c_[np.cos(angles), np.sin(angles)] * np.resize([10, 30], 600)[:, None]
    fill_table(conn, [*map(tuple, points)], half=("int", (1 + (points[:, 0] > 0)).tolist()))
    dbscan_db.cluster(conn, "t", eps=8)
    rings, halves = (dbscan_db.quality(conn, "t", column=name) for name in ("cluster_id", "half"))
    assert rings.dbcv > 0.5 > 0 > halves.dbcv
    assert rings.silhouette < halves.silhouette


def test_dbcv_compares_clusters_within_their_group(conn):
    parts = [generate_blobs(1, 6, 30), generate_blobs(2, 6, 50), generate_blobs(3, 1, 9) / 100]
    fill_table(
        conn,
        [*map(tuple, np.concatenate(parts))],
        g=("int", [k for k, part in enumerate(parts) for _ in part]),
    )
    dbscan_db.cluster(conn, "t", eps=1, group_by="g")
    labels = np.split(read_zero_based_labels(conn), [180, 480])
    scores = [validity_index(parts[k], np.unique(labels[k], return_inverse=True)[1] - 1) for k in (0, 1)]
    assert dbscan_db.quality(conn, "t").dbcv == pytest.approx(
        np.average(scores, weights=[180, 300]), abs=1e-6
    )


@pytest.mark.parametrize(
    ("kind", "srid", "eps"),
    [("geometry", 4326, "900m"), ("geography", 4326, "900m"), ("geometry", 3857, "900m")],
)
def test_distances_across_antimeridian_match_pyproj(conn, kind, srid, eps):
    points = generate_blobs(1, 6, 40) / 100
    points += [180, 50] - points[0]
    points[:, 0] = (points[:, 0] + 180) % 360 - 180
    fill_table(conn, [*map(tuple, points)], 4326, kind=kind)
    if srid != 4326:
        conn.execute(f"UPDATE t SET geom = ST_Transform(geom, {srid})")
    dbscan_db.cluster(conn, "t", eps=eps)
    quality, (members, names) = dbscan_db.quality(conn, "t"), select_clustered(conn, points)
    assert any(np.ptp(members[names == name, 0]) > 359 for name in names)

    geod, (i, j) = pyproj.Geod(ellps="WGS84"), np.indices((len(members),) * 2).reshape(2, -1)
    distances = geod.inv(*members[i].T, *members[j].T)[2].reshape(len(members), -1)
    assert quality.silhouette == pytest.approx(
        silhouette_score(distances, names, metric="precomputed"), rel=1e-6
    )
    members[:, 0] %= 360
    centers = np.array([members[names == name].mean(axis=0) for name in range(1, names.max() + 1)])
    assert quality.intra_cluster == pytest.approx(
        geod.inv(*members.T, *centers[names - 1].T)[2].mean(), rel=1e-3
    )
    gaps = [geod.inv(*a, *b)[2] for a, b in combinations(centers, 2)]
    assert (quality.inter_cluster, quality.unit) == (pytest.approx(np.mean(gaps), rel=1e-3), "m")


@pytest.mark.parametrize("options", [{"intersects": True}, {"eps": "0.001deg"}, {"eps": "10m"}])
def test_lonlat_shapes_are_measured_at_centroids(conn, options):
    fill_table(conn, [make_square(x, -0.5) for x in (0, 1, 10, 11)] + [None], 4326)
    dbscan_db.cluster(conn, "t", min_points=2, **options)
    quality, degree = dbscan_db.quality(conn, "t"), 111_319.5
    assert (quality.intra_cluster, quality.inter_cluster) == pytest.approx(
        (degree / 2, degree * 10), rel=1e-4
    )


def test_centroid_wraps_across_antimeridian(conn):
    fill_table(conn, ["LINESTRING(179.5 0,-179.5 0)", "LINESTRING(178.5 0,179.5 0)"], 4326, kind="geography")
    dbscan_db.cluster(conn, "t", eps=1, min_points=2)
    assert dbscan_db.quality(conn, "t").intra_cluster == pytest.approx(111_319.5 / 2, rel=1e-4)


def test_clusters_are_compared_within_their_group(conn):
    points = np.r_[generate_blobs(2, 8, 40), [(0, 0)] * 5]
    group = np.r_[np.arange(320) % 2, [2] * 5]
    fill_table(conn, [*map(tuple, points)], g=("int", group.tolist()))
    dbscan_db.cluster(conn, "t", eps=1.5, group_by="g")
    members, names = select_clustered(conn, np.c_[points, group])
    scores = [silhouette_samples(members[members[:, 2] == g], names[members[:, 2] == g]) for g in (0, 1)]
    assert dbscan_db.quality(conn, "t").silhouette == pytest.approx(np.concatenate(scores).mean())


def test_standardization_uses_filtered_rows(conn):
    points = generate_blobs(3, 4, 50) * [1, 1000]
    fill_table(conn, [None] * 200, u=("float8", points[:, 0].tolist()), v=("float8", points[:, 1].tolist()))
    options = {"features": "u,v", "standardize": True, "where": "id <= 150"}
    dbscan_db.cluster(conn, "t", eps=0.1, role_column="part", **options)
    members, names = select_clustered(conn, points / points[:150].std(axis=0))
    assert dbscan_db.quality(conn, "t").silhouette == pytest.approx(silhouette_score(members, names))


@pytest.mark.parametrize("output", [{}, {"role_column": "part"}, {"into": "labels"}])
@pytest.mark.parametrize("where", [None, "id > 0"])
def test_dbcv_counts_the_noise_of_the_run_and_no_later_row(conn, output, where):
    fill_table(conn, [0, 20, 100, 120, 900])
    dbscan_db.cluster(conn, "t", eps=25, min_points=2, where=where, **output)
    conn.execute("INSERT INTO t (id, geom) VALUES (6, 'SRID=32632;POINT(2000 0)')")
    assert dbscan_db.quality(conn, "t", into=output.get("into")).dbcv == pytest.approx(0.64, abs=0.005)


def test_grouped_dbcv_requires_where(conn):
    fill_table(conn, [0, 20, 100, 120, 900], g=("int", [1] * 5))
    dbscan_db.cluster(conn, "t", eps=25, min_points=2, where="id > 0", group_by="g")
    with pytest.raises(dbscan_db.InputError, match="give the same `where`"):
        dbscan_db.quality(conn, "t")
    assert dbscan_db.quality(conn, "t", where="id > 0").dbcv == pytest.approx(0.64, abs=0.005)


def test_measures_are_none_with_too_few_clusters(conn, cli):
    fill_table(conn, [0, 2, 50])
    dbscan_db.cluster(conn, "t", eps=2, min_points=2)
    quality = dbscan_db.quality(conn, "t")
    assert (quality.silhouette, quality.intra_cluster, quality.inter_cluster) == (None, 1, None)
    dbscan_db.cluster(conn, "t", eps=1, min_points=2)
    assert dbscan_db.quality(conn, "t").intra_cluster is None
    assert "none" in cli("quality", "t").stdout


def test_external_labels_need_no_options(conn):
    fill_table(conn, [0, 2, 10, 12, 99], cid=("int", [0, 0, 1, 1, None]))
    with pytest.raises(dbscan_db.InputError, match="ids below 1"):
        dbscan_db.quality(conn, "t", column="cid")
    conn.execute("UPDATE t SET cid = cid + 1")
    quality = dbscan_db.quality(conn, "t", column="cid")
    assert (quality.clusters, quality.inter_cluster) == (2, 10)


def test_a_predicate_alone_is_refused(conn):
    fill_table(conn, [0, 1])
    dbscan_db.cluster(conn, "t", predicate="a.id + b.id > 0", min_points=2)
    with pytest.raises(dbscan_db.InputError, match="predicate alone"):
        dbscan_db.quality(conn, "t")
