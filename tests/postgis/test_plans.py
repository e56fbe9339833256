"""The range queries run on the GiST index, as the server's own plans show."""

import re

import pytest
from psycopg.sql import SQL

import dbscan_db
from dbscan_db.postgis.read.readers import ReaderPool


@pytest.fixture
def plans(monkeypatch):
    """The plan of every read in a run, under that read's planner settings."""
    recorded_plans, fetch_rows = [], ReaderPool.fetch_rows

    def explain_and_fetch(self, query, *args, **kwargs):
        recorded_plans.append(
            "\n".join(row[0] for row in fetch_rows(self, SQL("EXPLAIN {}").format(query), *args, **kwargs))
        )
        return fetch_rows(self, query, *args, **kwargs)

    monkeypatch.setattr(ReaderPool, "fetch_rows", explain_and_fetch)
    return recorded_plans


def create_point_grid(conn, kind, shape="p", index="geom"):
    conn.execute(f"CREATE TABLE t (id int PRIMARY KEY, geom {kind})")
    point = f"ST_Point(id % 71 * 0.01, id % 53 * 0.01, {kind[kind.index(',') + 1 : -1]})"
    conn.execute(f"INSERT INTO t SELECT id, {shape} FROM generate_series(1, 3000) id, {point} p")
    if index:
        conn.execute(f"CREATE INDEX the_gist ON t USING gist (({index}))")
    conn.execute("ANALYZE t")


@pytest.mark.parametrize("strategy", ["auto", "index"])
@pytest.mark.parametrize(
    ("kind", "index", "eps"),
    [
        ("geometry(Point,32632)", "geom", "0.01"),
        ("geometry(Point,4326)", "geom", "1200m"),
        ("geometry(Point,4326)", "geom::geography", "1200m"),
        ("geography(Point,4326)", "geom", "1200m"),
    ],
)
def test_points_are_found_through_the_index(conn, url, plans, strategy, kind, index, eps):
    create_point_grid(conn, kind, index=index)
    result = dbscan_db.cluster(url, "t", eps=eps, strategy=strategy, workers=2)
    assert result.strategy == {"auto": "block"}.get(strategy, strategy)
    searches = [plan for plan in plans if "st_dwithin" in plan and "__pairs" not in plan]
    assert len(searches) >= 2
    assert all("the_gist" in plan and "Index Cond" in plan and "Seq Scan" not in plan for plan in searches)


def test_intersection_is_pushed_down(conn, url, plans):
    create_point_grid(conn, "geometry(Polygon,32632)", "ST_Expand(p, 0.006)")
    dbscan_db.cluster(url, "t", intersects=True, strategy="index")
    searches = [plan for plan in plans if "st_intersects" in plan]
    assert searches
    assert all("the_gist" in plan and "Seq Scan" not in plan for plan in searches)


def test_geography_shapes_are_found_through_the_index(conn, url, plans):
    create_point_grid(conn, "geography(Polygon,4326)", "ST_Expand(p, 0.001)")
    dbscan_db.cluster(url, "t", eps="100m", strategy="index")
    searches = [plan for plan in plans if "__seeds" in plan]
    assert searches
    assert all("the_gist" in plan and "Seq Scan" not in plan for plan in searches)


def test_unindexed_table_is_copied_and_indexed(conn, url, plans, caplog):
    create_point_grid(conn, "geometry(Point,32632)", index=None)
    dbscan_db.cluster(url, "t", eps=0.01, strategy="index")
    assert "CREATE INDEX ON public.t USING gist (geom)" in caplog.text
    searches = [plan for plan in plans if "st_dwithin" in plan]
    assert searches
    assert all("dbscan_db_index_" in plan and re.search(r"Index Cond: .*__shape", plan) for plan in searches)


@pytest.mark.parametrize("key", ["id::text", "id"])
def test_a_predicate_finds_its_rows_by_index_whatever_the_key(conn, url, plans, key):
    point = "ST_Point(greatest(id, 3), 0, 32632)"
    conn.execute(f"CREATE TABLE u AS SELECT {key} AS id, {point} AS geom FROM generate_series(1, 9000) id")
    assert dbscan_db.cluster(url, "u", key="id", eps=0.5, predicate="true", into="o").strategy == "block"
    verification_plans = [plan for plan in plans if "__pairs" in plan]
    assert verification_plans
    assert all("Seq Scan" not in plan for plan in verification_plans)


@pytest.mark.parametrize(("eps", "warned"), [(None, True), (0.001, False)])
def test_a_predicate_alone_warns_of_all_pairs(conn, caplog, monkeypatch, eps, warned):
    monkeypatch.setattr("dbscan_db.postgis.read.range_queries._ALL_PAIRS_WARNING_ROWS", 2999)
    create_point_grid(conn, "geometry(Point,32632)")
    dbscan_db.cluster(conn, "t", predicate="a.id = b.id + 1", dry_run=True, eps=eps)
    assert ("all 9,000,000 pairs" in caplog.text) == warned


def test_a_predicate_joins_rows_by_their_groups(conn, plans):
    conn.execute("""CREATE TABLE t AS
        SELECT id, nullif(id / 4, 0) AS device, nullif(id / 2 % 2, 1 + id / 8) AS channel, id % 2 AS reading
        FROM generate_series(0, 1999) id;
        ALTER TABLE t ADD PRIMARY KEY (id); ANALYZE t""")
    dbscan_db.cluster(
        conn, "t", predicate="abs(a.reading - b.reading) <= 1", group_by="device,channel", min_points=2
    )
    labels = conn.execute("SELECT cluster_id FROM t ORDER BY id").fetchall()
    assert labels == [(row_id // 2 + 1,) for row_id in range(2000)]
    join_plans = [plan for plan in plans if "abs(" in plan]
    assert join_plans
    assert all(re.search(r"(Hash|Merge) Cond: .*device", plan) for plan in join_plans)
