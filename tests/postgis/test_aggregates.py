"""`aggregate`: columns of the user's own SQL in a summary."""

import pytest
from oracle import fill_table, limit_tile_rows, read_column

import dbscan_db
from dbscan_db import InputError, jobs

OPTIONS = {"eps": 1, "min_points": 2, "summary": "s"}


@pytest.fixture(autouse=True)
def homes(conn):
    names = ("text UNIQUE NOT NULL", [*"abcde;"])
    fill_table(conn, [0, 1, 2, 10, 11, 50], pop=("int", [5, None, 700, 1, 2, 9]), name=names)


def read_summary(conn, *names):
    return [tuple(row[name] for name in names) for row in dbscan_db.summary(conn, "s")]


@pytest.mark.parametrize(
    "extra_options",
    [
        {},
        {"key": "name"},
        {"strategy": "index"},
        {"predicate": "a.id > 0"},
        {"where": "now() > '2000-01-01'"},
    ],
)
def test_aggregates_are_computed_without_changing_labels(conn, extra_options):
    aggregates = [
        "pop = sum(t.pop) -- people; not homes",
        "\"All names\"=string_agg(name, ';'); share=count(pop) / count(*)::float8",
        "hull=ST_Collect(geom); each=array_agg(geom); median=percentile_disc(0.5) WITHIN GROUP (ORDER BY pop)",
    ]
    for tile_rows in (2, 100):
        with limit_tile_rows(tile_rows):
            dbscan_db.cluster(conn, "t", **OPTIONS, **extra_options, aggregate=aggregates)
        assert read_column(conn) == [1, 1, 1, 2, 2, None]
        assert read_summary(conn, "pop", "All names", "share", "median") == [
            (705, "a;b;c", 2 / 3, 5),
            (3, "d;e", 1, 1),
        ]
    assert [len(hull.geoms) for (hull,) in read_summary(conn, "hull")] == [3, 2]


def test_cli_accepts_repeated_aggregates_and_metadata_omits_their_sql(conn, cli):
    options = ["--eps", 1, "--min-points", 2, "--summary", "s"]
    process = cli("cluster", "t", *options, "--aggregate", "a=max(pop + 4242)", "--aggregate", "b=min(pop)")
    assert read_summary(conn, "a", "b") == [(4942, 5), (4244, 1)], process.stderr
    comments = str(
        conn.execute("SELECT description FROM pg_description WHERE description LIKE 'dbscan_db%'").fetchall()
    )
    assert '"aggregate": ["a", "b"]' in comments
    assert "sha256" not in comments
    assert "pop" not in comments
    assert dbscan_db.quality(conn, "t", min_points=2).clusters == 2


def test_aggregate_column_is_added_in_place_without_losing_data(conn):
    dbscan_db.cluster(conn, "t", **OPTIONS)
    conn.execute("ALTER TABLE s ADD mine bigint; UPDATE s SET mine = 7")
    dbscan_db.cluster(conn, "t", **OPTIONS, aggregate={"pop": "sum(pop)"})
    for aggregate in (None, "pop=sum(pop); mine=sum(pop)"):
        with pytest.raises(InputError, match="overwrite"):
            dbscan_db.cluster(conn, "t", **OPTIONS, aggregate=aggregate)
    conn.execute("DELETE FROM t WHERE id = 4")
    dbscan_db.cluster(conn, "t", **OPTIONS, aggregate="pop=sum(pop)")
    assert read_summary(conn, "size", "pop", "mine") == [(3, 705, 7), (0, None, 7)]


def test_job_updates_aggregates_when_no_label_changes(conn, url):
    jobs.add(url, "j", "t", **OPTIONS, aggregate="pop=sum(pop)", incremental=True)
    jobs.run(url, "j")
    conn.execute("UPDATE t SET pop = 100 WHERE id = 2")
    jobs.run(url, "j")
    assert read_summary(conn, "pop") == [(805,), (3,)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregate": "sum(pop)"}, "give a name"),
        ({"aggregate": "a=sum(pop); DELETE FROM t"}, "give a name"),
        ({"aggregate": "a=pop"}, "one SQL aggregate"),
        ({"aggregate": "a=sum(nothing)"}, "does not exist"),
        ({"aggregate": "a=sum(pop)), (sum(id)"}, "not valid here"),
        ({"aggregate": "a=unnest(array_agg(pop))"}, "not valid here"),
        ({"aggregate": "a=ROW(sum(pop), 1)"}, "no column can hold"),
        ({"aggregate": "a=sum(pop); a=sum(id)"}, "has a column a already"),
        ({"aggregate": "width=sum(pop)"}, "has a column width already"),
        ({"aggregate": "xmax=max(pop)"}, "has a column xmax already"),
        ({"aggregate": "a=sum(pop)", "summary": None}, "add `summary`"),
        ({"aggregate": "a=sum(pop)", "column": "pop", "overwrite": True}, "cannot be an output"),
        ({"aggregate": "a=max(nextval('counter'))"}, "read-only"),
        ({"aggregate": "a=sum(1 / (pop - 5))"}, "division by zero"),
    ],
)
def test_invalid_aggregate_changes_nothing(conn, options, message):
    conn.execute("CREATE SEQUENCE counter")
    before = conn.execute("TABLE t").fetchall()
    with pytest.raises(dbscan_db.Error, match=message):
        dbscan_db.cluster(conn, "t", **OPTIONS | options)
    assert conn.execute("TABLE t").fetchall() == before
    assert conn.execute("SELECT to_regclass('s')").fetchone() == (None,)
