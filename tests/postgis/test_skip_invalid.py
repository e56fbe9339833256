"""`skip_invalid` on tables: rows outside the range of longitude and latitude are skipped and counted."""

import pytest
from oracle import STRATEGIES, cluster_table, fill_table, filter_by_role, get_cluster_members, limit_tile_rows

import dbscan_db
from dbscan_db import InputError, jobs

OPTIONS = {"eps": "5m", "min_points": 2, "skip_invalid": True}
# On the globe, (181, 91) would wrap to (1, 89).
POINTS = [(1, 89), (1, 89), (181, 91), (181, 91), (-999, 0), None]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("kind", "first", "index"),
    [
        ("geometry(Point, 4326)", (1, 89), True),
        ("geometry", (1, 89), False),
        ("geometry", "LINESTRING(1 89, 1 88)", True),
    ],
)
def test_impossible_coordinates_are_refused_or_skipped(conn, strategy, kind, first, index):
    fill_table(conn, [first, *POINTS[1:]], 4326, kind=kind, index=index)
    conn.execute("CREATE INDEX ON t USING gist ((geom::geography))" if index else "SELECT")
    with pytest.raises(InputError, match=r"id = 3 .*`skip_invalid`"):
        cluster_table(conn, eps="5m", strategy=strategy)
    labels = cluster_table(conn, strategy=strategy, summary="s", **OPTIONS)
    assert (get_cluster_members(labels), filter_by_role(labels, "skipped")) == ([{1, 2}], {3, 4, 5, 6})
    assert conn.execute("SELECT size FROM s").fetchall() == [(2,)]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_longitudes_up_to_360_stay_valid(conn, strategy):
    fill_table(conn, [(350, 0), (-10, 0), (710, 0)], 4326)
    labels = cluster_table(conn, strategy=strategy, **OPTIONS)
    assert (get_cluster_members(labels), filter_by_role(labels, "skipped")) == ([{1, 2}], {3})


def test_tiles_skip_the_same_rows(conn):
    fill_table(conn, [(k * 1e-5, 91 if k % 50 == 0 else 0) for k in range(600)], 4326)
    options = OPTIONS | {"eps": "1.5m"}
    expected = cluster_table(conn, **options)
    with limit_tile_rows(100):
        assert cluster_table(conn, strategy="block", **options) == expected
    assert len(get_cluster_members(expected)) == len(filter_by_role(expected, "skipped")) == 12


def test_job_skips_and_counts_them(conn):
    fill_table(conn, POINTS, 4326)
    jobs.add(conn, "j", "t", incremental=True, **OPTIONS)
    result = jobs.run(conn, "j")
    assert (result.clusters, result.skipped) == (1, 4)
    assert "skip-invalid" in result.why_full


def test_stored_labels_remember_the_option(conn):
    fill_table(conn, POINTS, 4326)
    dbscan_db.cluster(conn, "t", **OPTIONS)
    fill_table(conn, POINTS[:1], 4326, table="new")
    dbscan_db.predict(conn, "t", "new")
    assert conn.execute("SELECT cluster_id FROM new").fetchall() == [(1,)]
