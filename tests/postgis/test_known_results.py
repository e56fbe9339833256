"""Results that other implementations published or computed, on public data."""

import json
from collections import Counter

import pytest
from oracle import STRATEGIES, cluster_table, fill_table, filter_by_role, get_cluster_members

import dbscan_db

pytestmark = pytest.mark.real_data


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_labels_match_postgis_regression_cases(conn, shared_data, strategy):
    cases = json.loads((shared_data / "postgis_expected.json").read_text())["cases"]
    assert len(cases) == 10
    for case in cases:
        fill_table(conn, case["wkt"], case["srid"])
        for key, ewkb_hex in enumerate(case.get("ewkb_hex", []), 1):
            conn.execute("UPDATE t SET geom = %s::geometry WHERE id = %s", [ewkb_hex, key])
        labels = cluster_table(
            conn, eps=f"{case['eps']!r}map", min_points=case["minpoints"], strategy=strategy
        )
        expected = {
            key: (None if label is None else label + 1, "") for key, label in enumerate(case["expected"], 1)
        }
        # A border that two clusters share joins its nearest core here, unlike in PostGIS.
        borders = filter_by_role(labels, "border")
        assert [keys - borders for keys in get_cluster_members(labels)] == [
            keys - borders for keys in get_cluster_members(expected)
        ], case["name"]
        assert filter_by_role(labels, "noise") == {
            key for key, (label, _) in expected.items() if not label
        }, case["name"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_iris_matches_r_dbscan(conn, url, shared_data, strategy):
    (case,) = json.loads((shared_data / "r_dbscan_expected.json").read_text())["cases"]
    dbscan_db.load(url, shared_data / case["data"], "t")
    features = "sepal_length,sepal_width,petal_length,petal_width"
    labels = cluster_table(
        conn, features=features, eps=case["eps"], min_points=case["minpoints"], strategy=strategy
    )
    assert Counter(str(label or 0) for label, _ in labels.values()) == case["label_counts"]


@pytest.mark.parametrize(
    ("name", "srid", "eps", "min_points", "clusters", "clustered"),
    [
        ("sequoia2000_ca", 0, 3000, 4, 1171, 56568),
        ("chicago_assaults", 32616, 150, 50, 218, 101133),
        ("liechtenstein_buildings", 32632, 25, 5, 290, 6579),
        ("porto_alegre_roads", 32722, 0, 3, 9, 15819),
    ],
)
def test_counts_match_st_clusterdbscan(
    conn, url, shared_data, name, srid, eps, min_points, clusters, clustered
):
    dbscan_db.load(url, shared_data / f"{name}.csv.gz", "t", srid=None if srid else 0)
    if srid:
        conn.execute(f"ALTER TABLE t ALTER geom TYPE geometry USING ST_Transform(geom, {srid})")
    labels = cluster_table(conn, url, eps=eps, min_points=min_points)
    assert (len(get_cluster_members(labels)), sum(map(len, get_cluster_members(labels)))) == (
        clusters,
        clustered,
    )
    assert cluster_table(conn, url, eps=eps, min_points=min_points, strategy="index") == labels


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("quakes_fiji", {"eps": "60km", "min_points": 8}),
        ("usgs_quakes_week", {"eps": "30km", "time": "time", "time_eps": "12h", "group_by": "category"}),
        ("liechtenstein_buildings", {"eps": "25m", "min_points": 5}),
        ("liechtenstein_buildings", {"eps": "10m", "min_area": "0.1ha"}),
        ("porto_alegre_roads", {"intersects": True, "min_points": 6}),
        ("nyc_tracts_2010", {"intersects": True, "weight": "population", "min_weight": 40000}),
        ("world_rivers", {"eps": "100km", "min_points": 3}),
    ],
)
def test_strategies_match_on_lonlat_data(conn, url, shared_data, name, options):
    dbscan_db.load(url, shared_data / f"{name}.csv.gz", "t")
    labels = cluster_table(conn, url, strategy="block", **options)
    assert len(get_cluster_members(labels)) > 3
    assert cluster_table(conn, url, strategy="index", **options) == labels


def test_cli_loads_clusters_and_reruns_without_writes(cli, shared_data):
    assert cli("load", shared_data / "chicago_assaults.csv.gz", "assaults").returncode == 0
    command = ["cluster", "assaults", "--eps", "150m", "--min-points", "50", "--json"]
    first, second = (
        json.loads(cli(*command, *extra_arguments).stdout)
        for extra_arguments in ([], ["--strategy", "index"])
    )
    assert (first["strategy"], first["rows"], first["written"]) == (
        "block",
        148636,
        first["core"] + first["border"],
    )
    assert (second["strategy"], second["clusters"], second["written"]) == ("index", first["clusters"], 0)
