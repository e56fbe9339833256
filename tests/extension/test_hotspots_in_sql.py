"""Tests of dbscan_hotspots, and of summaries with aggregates, called from SQL."""

import psycopg
import pytest


def test_hotspots_writes_periods_and_p_values(sql):
    sql.execute("""CREATE TABLE calls AS
        SELECT n AS id, 'a' AS kind, timestamptz '2023-01-01' + n % 59 * interval '1 day' AS at,
            ST_Point(1000 * (n % 2) + sin(n), cos(n * n), 32632) AS geom
        FROM generate_series(1, 236) n WHERE n % 2 = 0 OR n % 59 < 31;
        CREATE TABLE city AS SELECT ST_MakeEnvelope(-500, -500, 1500, 500, 32632) AS geom""")
    call = """SELECT dbscan_hotspots('calls', key => 'id', eps => '10m', group_by => 'kind', time_column => 'at',
        period => 'month', simulations => 19, seed => 0, baseline => 'city', into_table => 'spots')"""
    for _ in range(2):
        assert sql.execute(call).fetchone()[0]["significant"] == 3
    rows = sql.execute("SELECT period::text, kind, size, status, p_value FROM spots ORDER BY hotspot_id, 1")
    assert rows.fetchall() == [
        ("2023-01-01", "a", 62, "new", 0.05),
        ("2023-02-01", "a", 0, "gone", None),
        ("2023-01-01", "a", 62, "new", 0.05),
        ("2023-02-01", "a", 56, "stable", 0.05),
    ]
    with pytest.raises(psycopg.Error, match="into_table"):
        sql.execute("SELECT dbscan_hotspots('calls', eps => '10m')")


def test_hotspots_takes_controls_weights_and_aggregates(sql):
    sql.execute("""CREATE TABLE calls AS
        SELECT n AS id, 2 AS injured, date '2023-01-02' + n AS day, ST_Point(n % 2, n % 3, 32632) AS geom
        FROM generate_series(0, 27) n;
        CREATE TABLE homes AS SELECT ST_Point(100 * n, 50, 32632) AS geom FROM generate_series(1, 200) n""")
    call = "SELECT dbscan_hotspots('calls', '10m', key => 'id', into_table => 'spots', overwrite => true, {})"
    for null in ("controls => 'homes'", "baseline => 'homes'"):
        sql.execute(call.format(f"simulations => 19, {null}"))
        assert sql.execute("SELECT size, p_value FROM spots").fetchall() == [(28, 0.05)]
    periods = "time_column => 'day', period => '1d', min_points => 1, change => 'share', max_width => '1km'"
    sql.execute(call.format(f"{periods}, baseline => 'history', simulations => 3"))
    assert sql.execute("SELECT count(*), min(p_value) FROM spots").fetchone() == (28, 1)
    sql.execute(call.format("weight => 'injured', min_weight => 10, aggregate => 'last_id=max(id)'"))
    assert sql.execute("SELECT weight, last_id FROM spots WHERE size > 0").fetchall() == [(56, 27)]


@pytest.mark.parametrize(
    "call",
    [
        "dbscan_hotspots('t', '2m', into_table => 'spots', simulations => 3, baseline => 'city.gpkg')",
        "dbscan_hotspots('t', '2m', into_table => 'spots', simulations => 3, controls => 'city.gpkg')",
        "dbscan_suggest('city.gpkg')",
    ],
)
def test_name_with_a_file_suffix_is_a_table(sql, call):
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, geom geometry(Point, 32632))")
    with pytest.raises(psycopg.Error, match=r"no table.*city\.gpkg"):
        sql.execute(f"SELECT * FROM {call}")


def test_cluster_writes_summary_with_aggregates(sql):
    sql.execute("""CREATE TABLE homes AS SELECT n AS id, n AS pop, ST_Point(n, 0, 32632) AS geom
        FROM generate_series(1, 5) n;
        CREATE FUNCTION lower(int) RETURNS int LANGUAGE sql AS 'SELECT $1 - 1'""")
    sql.execute("""SELECT dbscan_cluster('homes', key => 'id', eps => '2m', summary => 'plain', into_table => 'a'),
        dbscan_cluster('homes', key => 'id', eps => '2m', summary => 'summed', into_table => 'b',
            aggregate => 'pop=sum(pop); most=lower(max(pop))')""")
    assert sql.execute("SELECT size, width, center_key FROM plain").fetchall() == [(5, 4, 3)]
    assert sql.execute("SELECT pop, most FROM summed").fetchall() == [(15, 4)]
